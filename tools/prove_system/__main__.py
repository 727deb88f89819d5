"""Run the whole product on real processes, with faults, and account for every message and for the memory.

Four systems run side by side on loopback: an edge broker and its hub, two more routed networks, and a ring.
The exit status is 1 if a message is lost, repeated or out of order against a promise, if no fault excuses a
gap, or if the memory of a process that is never killed still rises in the later half. The logs and the
clients' journals are then kept.
"""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from random import Random

import click

from tools.broker_processes import clean_up_on_signals, require
from tools.prove_system import memory
from tools.prove_system.deployment import Deployment, environments_in, free_addresses
from tools.prove_system.report import print_counts, print_memory
from tools.prove_system.systems import SYSTEMS
from tools.prove_system.trial import SETTLING_TIME, Trial, run

SHOWN_COMPLAINTS = 15


@click.command(help=__doc__)
@click.option("--minutes", type=click.FloatRange(0.1), default=60.0, show_default=True)
@click.option("--seed", type=int, help="Inject the same faults as in another run.")
@click.option("--system", "names", type=click.Choice(list(SYSTEMS)), multiple=True, help="Run only these.")
def main(minutes: float, seed: int | None, names: Sequence[str]) -> None:
    clean_up_on_signals()
    seed = Random().randrange(10**6) if seed is None else seed
    folder, start = Path(tempfile.mkdtemp(prefix="prove-system-")), time.monotonic()
    click.echo(f"seed {seed}, {minutes:g} minutes; the logs and journals are in {folder}")
    with ExitStack() as stack:
        environments, addresses, trials = environments_in(folder), free_addresses(), []
        for name in dict.fromkeys(names or SYSTEMS):
            deployment = Deployment(SYSTEMS[name], folder / name, stack, environments, addresses)
            deployment.start_network(seed)
            deployment.start_clients()
            trials.append(Trial(deployment, seed))
            stack.callback(_save_evidence, trials[-1])
            trials[-1].await_clients()
        click.echo(f"{sum(len(each.deployment.processes) for each in trials)} processes are running")
        run(trials, 60 * minutes)
        deadline = time.monotonic() + SETTLING_TIME
        complaints = sum(_judge(trial, deadline, minutes) for trial in trials)
    click.echo(
        f"\nall processes together used {sum(os.times()[:4]) / (time.monotonic() - start):.2f} of a core"
    )
    require(not complaints, f"{complaints:,} checks failed; see {folder}")
    shutil.rmtree(folder)
    if minutes < memory.SHORTEST_MINUTES:
        click.echo(
            f"every message is accounted for; judging the memory takes {memory.SHORTEST_MINUTES} minutes"
        )
    else:
        click.echo("every message is accounted for, and the memory has levelled off")


def _judge(trial: Trial, deadline: float, minutes: float) -> int:
    """Print a trial's results, and return how many checks it failed."""
    accounting, complaints = trial.settle(deadline)
    print_counts(trial, accounting)
    print_memory(trial)
    if minutes >= memory.SHORTEST_MINUTES:
        rising = [name for name, samples in trial.samples.items() if not memory.has_levelled_off(samples)]
        complaints = [f"the memory of {name} still rises" for name in rising] + complaints
    for complaint in complaints[:SHOWN_COMPLAINTS]:
        click.echo(f"FAILED: {complaint}")
    return len(complaints)


def _save_evidence(trial: Trial) -> None:
    evidence = {"faults": [asdict(each) for each in trial.faults], "memory": trial.samples}
    (trial.deployment.folder / "trial.json").write_text(json.dumps(evidence))


if __name__ == "__main__":
    main()
