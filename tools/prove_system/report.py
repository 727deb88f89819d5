"""These print a trial's counts and memory."""

from collections import Counter
from typing import Final

import click

from tools.prove_system import memory
from tools.prove_system.accounting import OUTCOMES, Accounting
from tools.prove_system.trial import Trial

PERIODS: Final = 12


def print_counts(trial: Trial, accounting: Accounting) -> None:
    kinds = sorted(Counter(fault.kind for fault in trial.faults).items())
    faults = ", ".join(f"{kind} {count}" for kind, count in kinds) or "none"
    click.echo(
        f"\n{trial.system.name}: {len(accounting.publications):,} messages published; faults: {faults}"
    )
    columns = ("owed", *OUTCOMES, "repeats", "gaps")
    click.echo(f"{'subscriber':16}" + "".join(f"{column:>10}" for column in columns))
    for name, account in accounting.accounts.items():
        counts = account.counts + Counter(owed=sum(account.counts[each] for each in OUTCOMES))
        click.echo(f"{name:16}" + "".join(f"{counts[column]:10,}" for column in columns))


def print_memory(trial: Trial) -> None:
    click.echo("resident MiB without program files, by period, and the rise in the later half")
    for name, samples in trial.samples.items():
        periods = "".join(f"{each:6.1f}" for each in memory.by_period(samples, PERIODS))
        click.echo(f"{name:16}{periods}{memory.late_rise(samples):+8.2f}")
