"""Lays out the small charts of a link over time, which the page draws as inline SVG.

A report has up to thousands of them, and matplotlib takes a tenth of a second for each.
"""

from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

from matplotlib.ticker import EngFormatter, MaxNLocator

from pubsub_udp.analysis.figures import Row, Span
from pubsub_udp.analysis.wording import TimeFormatter

WIDTH: Final = 330
HEIGHT: Final = 90
_SIDES: Final = ("to_broker", "to_client")

_Values = Sequence[float | None]


class Chart(NamedTuple):
    title: str
    paths: dict[str, str]  # by direction
    times: list[tuple[int, str]]  # each tick's x and text
    levels: list[tuple[int, str]]  # each tick's y and text
    bands: list[tuple[int, int]]  # each incident's x and width


def _loss(series: Row) -> _Values:
    return [
        100 * lost / sent if sent else None for lost, sent in zip(series["lost"], series["sent"], strict=True)
    ]


_READINGS: Final[dict[str, Callable[[Row], _Values]]] = {
    "one-way delay, ms": lambda series: series["delay_ms"],
    "lost or unanswered, %": _loss,
    "bytes in flight": lambda series: series["in_flight_bytes"],
}


def charts_of(link: Row, shown: Span, incidents: Sequence[Span], timeline: TimeFormatter) -> list[Chart]:
    """Return the charts of one link, which is a row of `timelines`."""

    def x(time_ns: float) -> int:
        return round(
            WIDTH * min(max((time_ns - shown.start_ns) / max(shown.end_ns - shown.start_ns, 1), 0), 1)
        )

    first, last = map(timeline.seconds, shown)
    ticks = [
        each for each in MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(first, last) if first <= each <= last
    ]
    times = [(x(timeline.start_ns + each * 1e9), f"{each + 0.0:,.10g}") for each in ticks]
    bands = [(x(start_ns), max(x(end_ns) - x(start_ns), 2)) for start_ns, end_ns in incidents]
    steps = [
        (place, x(start_ns), x(end_ns))
        for place, (start_ns, end_ns) in enumerate(zip(link["start_ns"], link["end_ns"], strict=True))
        if end_ns > shown.start_ns and start_ns < shown.end_ns
    ]
    charts = []
    for title, reading in _READINGS.items():
        series = {side: reading(link[side]) for side in _SIDES}
        highest = max((values[place] or 0 for values in series.values() for place, *_ in steps), default=0)
        levels = MaxNLocator(3, steps=[1, 2, 5, 10]).tick_values(0, highest or 1)
        scale, label = HEIGHT / levels[-1], EngFormatter(sep="") if levels[-1] >= 10_000 else "{:,g}".format
        paths = {side: _path(steps, values, scale) for side, values in series.items()}
        charts.append(
            Chart(
                title, paths, times, [(round(HEIGHT - each * scale), label(each)) for each in levels], bands
            )
        )
    return charts


def _path(steps: Sequence[tuple[int, int, int]], values: _Values, scale: float) -> str:
    """Return an SVG path with a level for each step, and a hole where the value is unknown."""
    commands: list[str] = []
    last_y = None
    for place, left, right in steps:
        y = None if (value := values[place]) is None else round(HEIGHT - value * scale)
        if y is not None and y == last_y:
            commands[-1] = f"H{right}"
        elif y is not None:
            commands += [f"M{left} {y}" if last_y is None else f"V{y}", f"H{right}"]
        last_y = y
    return "".join(commands)
