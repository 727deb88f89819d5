"""Run seeds of the whole simulated system. With one seed, it replays that and tells what happened."""

import os
import sys
import traceback
from collections import Counter
from collections.abc import Sequence
from functools import partial
from multiprocessing import Pool

import click

from pubsub_udp.sim.hunt.trial import FEATURES, Trial
from pubsub_udp.sim.promises import BrokenPromise


def attempt(features: Sequence[str] | None, seed: int) -> tuple[int, str, str | None]:
    """Run a seed, and return it, its shape, and what went wrong."""
    trial = Trial(seed, features)
    try:
        trial.run()
    except BrokenPromise as error:
        return seed, trial.plan.shape, str(error)
    except Exception:
        return seed, trial.plan.shape, traceback.format_exc(limit=-2)
    return seed, trial.plan.shape, None


def replay(seed: int, features: Sequence[str] | None) -> None:
    trial = Trial(seed, features)
    click.echo(f"{trial.plan}, with {list(trial.features)}")
    try:
        trial.run()
    finally:
        click.echo("\n".join(trial.context.injector.event_log if trial.context else ()))
    click.echo("every promise was kept")


def count_failures(seeds: range, jobs: int, features: Sequence[str] | None = None) -> int:
    shapes, failures = Counter[str](), 0
    flags = "".join(f" --feature {each}" for each in features or ())
    with Pool(jobs) as pool:
        for seed, shape, failure in pool.imap_unordered(partial(attempt, features), seeds, 10):
            shapes[shape] += 1
            if failure:
                failures += 1
                click.echo(f"python -m tools.soak --seed {seed}{flags}  # {shape}: {failure[:500]}")
            if shapes.total() % 500 == 0:
                click.echo(f"{shapes.total():,} seeds so far", err=True)
    click.echo(f"{failures} of {shapes.total():,} seeds broke a promise; they were {dict(shapes)}")
    return failures


@click.command(help=__doc__)
@click.option("--seed", type=int, help="Replay this one.")
@click.option("--first", default=0, show_default=True)
@click.option("--count", type=click.IntRange(1), default=20_000, show_default=True)
@click.option("--jobs", type=click.IntRange(1), default=os.cpu_count(), show_default=True)
@click.option(
    "--feature", "features", multiple=True, type=click.Choice(list(FEATURES)), help="Use this in every seed."
)
def main(seed: int | None, first: int, count: int, jobs: int, features: tuple[str, ...]) -> None:
    if seed is not None:
        replay(seed, features or None)
    elif count_failures(range(first, first + count), jobs, features or None):
        sys.exit(1)


if __name__ == "__main__":
    main()
