"""Measure pubsub-udp beside NATS, ZeroMQ, Mosquitto and Zenoh.

ROWS picks some rows. It fails if a target is missed.
"""

import compileall
import math
import os
import platform
import random
from pathlib import Path
from statistics import median

import click

from pubsub_udp import compiled
from tools.bench.mqtt_rows import MQTT_ROWS
from tools.bench.processes import ROOT
from tools.bench.reading_rows import READING_ROWS, ReadingRow
from tools.bench.readings import FEWEST_READINGS, SECONDS, run_together
from tools.bench.rows import PLOTTED_LOSSES, ROWS, Row
from tools.bench.targets import Figures
from tools.broker_processes import clean_up_on_signals

ALL_ROWS = READING_ROWS | ROWS | MQTT_ROWS


def number(value: float) -> str:
    if not math.isfinite(value):
        return "did not finish"
    rounded = float(f"{value:.3g}")
    return f"{rounded:g}" if rounded < 1000 else f"{rounded:,.0f}"


def spread(runs: list[float]) -> str:
    finished = list(filter(math.isfinite, runs))
    parts = [f"{number(min(finished))} to {number(max(finished))}"] if finished else []
    if unfinished := len(runs) - len(finished):
        parts.append(f"{unfinished} of {len(runs)} did not finish")
    return "; ".join(parts)


def measure(row: Row, seed: int) -> Figures:
    """Measure a row.

    Within a run the systems take turns, so a drift of the machine's speed meets them all.
    """
    random.seed(seed)  # A delay line takes its seed from here.
    return row.measure()


def measure_readings(names: list[str], seeds: range, seconds: float) -> dict[str, list[Figures]]:
    """Run these rows at the same time, once for each seed."""
    trials = list(dict.fromkeys(trial for name in names for trial in READING_ROWS[name].trials))
    if seconds < SECONDS:
        click.echo(
            f"This is a short run. A p99 needs {FEWEST_READINGS:,} readings, which take {SECONDS:g} s."
        )
    outcomes = []
    for seed in seeds:
        click.echo(f"seed {seed}: measuring {', '.join(names)} at once, for {seconds:g} s")
        outcomes.append(run_together(trials, seed, seconds))
    return {name: list(map(READING_ROWS[name].figures, outcomes)) for name in names}


def report(row: Row | ReadingRow, results: dict[str, list[float]]) -> bool:
    """Return whether all targets are met."""
    medians, are_met = {name: median(runs) for name, runs in results.items()}, []
    for name, runs in results.items():
        click.echo(f"  {name:<27}{number(medians[name]):>15}   ({spread(runs)})")
    for target in row.targets:
        figure = target.figure({name: target.summary(runs) for name, runs in results.items()})
        are_met.append(target.least <= figure <= target.most)
        bound = f"at least {number(target.least)}" if target.least else f"at most {number(target.most)}"
        shown = number(figure) if math.isfinite(figure) else "unknown"
        click.echo(f"  {'met' if are_met[-1] else 'MISSED'}: {target.title} is {shown}, for {bound}")
    return all(are_met)


@click.command(help=__doc__, epilog=f"Rows: {', '.join(ALL_ROWS)}.")
@click.argument("names", metavar="[ROWS]...", nargs=-1, type=click.Choice(list(ALL_ROWS)))
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True)
@click.option(
    "--seconds",
    type=click.FloatRange(1),
    default=SECONDS,
    show_default=True,
    help=f"How long a run measures, in the rows {', '.join(READING_ROWS)}.",
)
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw latency against loss.")
def main(names: tuple[str, ...], runs: int, seconds: float, plot: Path | None) -> None:
    clean_up_on_signals()
    compileall.compile_dir(ROOT / "pubsub_udp", quiet=1)  # pip did the same for the other libraries.
    plotted = [f"loss-{loss}" for loss in PLOTTED_LOSSES]
    chosen = [*(names or (name for name in ALL_ROWS if name not in plotted)), *(plotted if plot else ())]
    click.echo(f"{os.cpu_count()} cores, Python {platform.python_version()}; median and range of {runs} runs")
    click.echo(f"core: {compiled.describe()}")
    results, missed, seeds = {}, [], range(1, runs + 1)
    together = [name for name in READING_ROWS if name in chosen and not os.geteuid()]
    readings = measure_readings(together, seeds, seconds) if together else {}
    for name in dict.fromkeys(chosen):
        row = ALL_ROWS[name]
        click.echo(f"\n{name}: {row.title}")
        if row.needs_root and os.geteuid():
            if name in names or name in plotted:
                raise click.ClickException(f"{name} makes network namespaces, which needs root")
            click.echo("  skipped: network namespaces need root")
            continue
        measured = readings.get(name) or [measure(row, seed) for seed in seeds]
        results[name] = {label: [figures[label] for figures in measured] for label in measured[0]}
        if not report(row, results[name]):
            missed.append(name)
    if plot:
        from tools.bench.plot import plot_latency

        plot_latency(results, plot)
    if missed:
        raise click.ClickException(f"targets were missed in: {', '.join(missed)}")


if __name__ == "__main__":
    main()
