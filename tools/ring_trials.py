"""Run COUNT seeds of the simulated ring, from FIRST on. A lone seed is narrated."""

import sys

import click

from pubsub_udp.sim.promises import BrokenPromise
from pubsub_udp.sim.ring_trial import RingTrial


@click.command(help=__doc__)
@click.argument("first", type=int)
@click.argument("count", type=click.IntRange(1), default=1)
def main(first: int, count: int) -> None:
    failures = 0
    for seed in range(first, first + count):
        trial = RingTrial(seed)
        try:
            trial.run()
        except (BrokenPromise, TimeoutError) as error:
            failures += 1
            click.echo(f"seed {seed}: {error}"[:400])
        except Exception as error:
            error.add_note(f"in seed {seed}")
            raise
        finally:
            if count == 1:
                click.echo("\n".join(trial.event_log))
    click.echo(f"{count - failures} of {count} seeds kept every promise")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
