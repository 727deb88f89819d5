"""pubsub-udp beside NATS, ZeroMQ and Mosquitto. ROWS picks some by name. It fails if a target is missed."""

import compileall
import os
import platform
from pathlib import Path
from statistics import median

import click

from tools.bench.processes import ROOT
from tools.bench.rows import PLOTTED_LOSSES, ROWS, Row
from tools.broker_processes import clean_up_on_signals


def number(value: float) -> str:
    rounded = float(f"{value:.3g}")
    return f"{rounded:g}" if rounded < 1000 else f"{rounded:,.0f}"


def measure(row: Row, runs: int) -> dict[str, list[float]]:
    """Within a run the systems take turns, so a drift of the machine's speed meets them all."""
    results = [row.measure() for _ in range(runs)]
    return {name: [figures[name] for figures in results] for name in results[0]}


def report(row: Row, results: dict[str, list[float]]) -> bool:
    """Returns whether all targets are met."""
    medians, are_met = {name: median(runs) for name, runs in results.items()}, []
    for name, runs in results.items():
        click.echo(f"  {name:<22}{number(medians[name]):>11}   ({number(min(runs))} to {number(max(runs))})")
    for target in row.targets:
        figure = target.figure(medians)
        are_met.append(target.least <= figure <= target.most)
        bound = f"at least {number(target.least)}" if target.least else f"at most {number(target.most)}"
        click.echo(f"  {'met' if are_met[-1] else 'MISSED'}: {target.title} is {number(figure)}, for {bound}")
    return all(are_met)


@click.command(help=__doc__, epilog=f"Rows: {', '.join(ROWS)}.")
@click.argument("names", metavar="[ROWS]...", nargs=-1, type=click.Choice(list(ROWS)))
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True)
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw latency against loss.")
def main(names: tuple[str, ...], runs: int, plot: Path | None) -> None:
    clean_up_on_signals()
    compileall.compile_dir(ROOT / "pubsub_udp", quiet=1)  # as pip did for the other libraries
    plotted = [f"loss-{loss}" for loss in PLOTTED_LOSSES]
    chosen = [*(names or (name for name in ROWS if name not in plotted)), *(plotted if plot else ())]
    click.echo(f"{os.cpu_count()} cores, Python {platform.python_version()}; median and range of {runs} runs")
    results, missed = {}, []
    for name in dict.fromkeys(chosen):
        row = ROWS[name]
        click.echo(f"\n{name}: {row.title}")
        if row.needs_root and os.geteuid():
            if name in names or name in plotted:
                raise click.ClickException(f"{name} makes network namespaces, which needs root")
            click.echo("  skipped: network namespaces need root")
            continue
        results[name] = measure(row, runs)
        if not report(row, results[name]):
            missed.append(name)
    if plot:
        from tools.bench.plot import plot_latency

        plot_latency(results, plot)
    if missed:
        raise click.ClickException(f"targets were missed in: {', '.join(missed)}")


if __name__ == "__main__":
    main()
