"""Plot latency against loss, from the rows `loss-N`."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from tools.bench.rows import ALL, PLOTTED_LOSSES


def plot_latency(results: dict[str, dict[str, list[float]]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for system, marker in zip(ALL, "os^D", strict=True):
        runs = [results[f"loss-{loss}"][system] for loss in PLOTTED_LOSSES]
        (line,) = axes.plot(PLOTTED_LOSSES, list(map(median, runs)), marker=marker, label=system)
        lowest, highest = list(map(min, runs)), list(map(max, runs))
        axes.fill_between(PLOTTED_LOSSES, lowest, highest, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(xlabel="packets lost, %", ylabel="p99 latency, ms", yscale="log", xticks=PLOTTED_LOSSES)
    axes.set_title(
        "50 messages a second, from publisher to subscriber: median and range of the runs", size=10
    )
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
