"""Draws the report's plots, as SVG.

They hold no names: the page writes those, in any script and as plain text."""

import base64
import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Final

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from pubsub_udp.analysis.figures import Row, member
from pubsub_udp.analysis.wording import TimeFormatter

_RED, _BLUE, _AMBER, _GREY = "#c2362b", "#2563a8", "#d98e04", "#8a94a0"
_WIDE, _SMALL, _TALL = (10.5, 2.1), (3.5, 1.9), (10.5, 3.6)
_MARKS: Final = {
    "acknowledged": ("#23794a", "_", 3),
    "sent": (_BLUE, ".", 2.5),
    "resent": (_AMBER, "^", 4),
    "lost": (_RED, "x", 4),
}
_STYLE: Final[dict[str, Any]] = {
    "font.size": 9,
    "svg.hashsalt": "pubsub-udp",  # the same figures give the same file
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
}

Reading = Callable[[Row], float | None]


def loss_over_time(intervals: Sequence[Row], timeline: TimeFormatter) -> str:
    def percent_of(name: str) -> Reading:
        return lambda row: 100 * row[name] / row["sent"] if row["sent"] and row[name] is not None else None

    with _axes(_WIDE) as axes:
        _steps(axes, intervals, timeline, percent_of("lost"), "lost", _RED, filled=True)
        _steps(axes, intervals, timeline, percent_of("retransmitted"), "resent", _AMBER)
        axes.set(ylabel="% of datagrams", ylim=(0, max(axes.get_ylim()[1], 1)))
        return _finish_over_time(axes, intervals, timeline)


def latency_over_time(intervals: Sequence[Row], timeline: TimeFormatter) -> str:
    def percentile(name: str) -> Reading:
        return lambda row: member(row, "latency_ms", name)

    with _axes(_WIDE) as axes:
        for name, colour in (("max", _GREY), ("p99", _AMBER), ("p50", _BLUE)):
            _steps(axes, intervals, timeline, percentile(name), name, colour)
        timed = [row["latency_ms"] for row in intervals if row["latency_ms"]]
        lowest, highest = min(each["p50"] for each in timed), max(each["max"] for each in timed)
        if lowest > 0 and highest > 30 * lowest:
            axes.set(yscale="log", ylabel="ms (log scale)")
            axes.yaxis.set_major_formatter(FuncFormatter(_plain))
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set(ylabel="ms", ylim=(0, 1.1 * highest or 1))
        return _finish_over_time(axes, intervals, timeline)


def traffic_over_time(intervals: Sequence[Row], timeline: TimeFormatter) -> str:
    def rate_of(name: str) -> Reading:
        return lambda row: None if row[name] is None else row[name] * 1e9 / (row["end_ns"] - row["start_ns"])

    with _axes(_WIDE) as axes:
        _steps(axes, intervals, timeline, rate_of("sent"), "datagrams sent", _GREY, filled=True)
        _steps(axes, intervals, timeline, rate_of("delivered"), "messages delivered", _BLUE)
        axes.set(ylabel="a second", ylim=(0, None))
        axes.yaxis.set_major_formatter(EngFormatter())
        return _finish_over_time(axes, intervals, timeline)


def time_sequence(marks: Sequence[Row], verdict: Row, timeline: TimeFormatter) -> str:
    """Draw datagram numbers against time, as tcptrace does. A new connection starts from 1 again."""
    with _axes(_TALL) as axes:
        axes.axvspan(
            *(timeline.seconds(verdict[end]) for end in ("start_ns", "end_ns")),
            color=_AMBER,
            alpha=0.15,
            lw=0,
        )
        for event, (colour, marker, size) in _MARKS.items():
            if own := [mark for mark in marks if mark["event"] == event]:
                times, numbers = (
                    [timeline.seconds(each["time_ns"]) for each in own],
                    [each["number"] for each in own],
                )
                axes.plot(times, numbers, marker, color=colour, markersize=size, label=event)
        times = [timeline.seconds(mark["time_ns"]) for mark in marks]
        axes.set(
            xlim=(min(times) - 0.1, max(times) + 0.1),
            xlabel="seconds into the capture",
            ylabel="datagram number",
        )
        axes.yaxis.set_major_formatter(FuncFormatter(_plain))
        axes.legend(
            loc="lower right", bbox_to_anchor=(1, 1), ncols=len(_MARKS), borderaxespad=0, markerscale=2
        )
        return _data_url(axes)


def latency_distribution(buckets: Sequence[Row]) -> str:
    """Draw a histogram.

    Both scales are logarithmic, because the few late messages are the ones of interest."""
    with _axes(_SMALL) as axes:
        ends = [bucket["to_ms"] or 0.001 for bucket in buckets]
        starts = [bucket["from_ms"] or end * 0.8 for bucket, end in zip(buckets, ends, strict=True)]
        widths = [end - start for start, end in zip(starts, ends, strict=True)]
        counts = [bucket["count"] for bucket in buckets]
        axes.bar(starts, counts, widths, align="edge", color=_BLUE, edgecolor="white", linewidth=0.4)
        axes.set(xscale="log", yscale="log", xlabel="latency, ms", ylabel="messages")
        axes.set(xlim=(min(starts) / 2, max(ends) * 2), ylim=(0.5, max(*counts, 5) * 2))
        is_narrow = max(ends) < 20 * min(starts)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)) if is_narrow else LogLocator(numticks=6))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(_plain))
            axis.set_minor_formatter(NullFormatter())
        axes.tick_params(which="minor", left=False)
        return _data_url(axes)


@contextmanager
def _axes(size: tuple[float, float]) -> Iterator[Axes]:
    """Yield axes that need no display, and ignore the user's matplotlibrc."""
    with style.context(["default", _STYLE]):
        figure = Figure(size, layout=None if size == _WIDE else "constrained")
        if size == _WIDE:  # fixed margins line up the time axes of all plots
            figure.subplots_adjust(left=0.07, right=0.99, bottom=0.21, top=0.87)
        yield figure.add_subplot()


def _steps(
    axes: Axes,
    intervals: Sequence[Row],
    timeline: TimeFormatter,
    reading: Reading,
    label: str,
    colour: str,
    filled: bool = False,
) -> None:
    """Draw a level for each interval, and a hole where the value is unknown or there was no traffic."""
    times: list[float] = []
    values: list[float] = []
    for row in intervals:
        start, end, value = timeline.seconds(row["start_ns"]), timeline.seconds(row["end_ns"]), reading(row)
        if times and start > times[-1]:
            times.append(start)
            values.append(math.nan)
        times += [start, end]
        values += [math.nan if value is None else value] * 2
    if all(map(math.isnan, values)):
        return
    axes.plot(
        times, values, color=colour, linewidth=1.4, label=label, zorder=4 if filled else 3, clip_on=False
    )
    if filled:
        axes.fill_between(times, values, color=colour, alpha=0.3, linewidth=0)


def _finish_over_time(axes: Axes, intervals: Sequence[Row], timeline: TimeFormatter) -> str:
    limits = timeline.seconds(intervals[0]["start_ns"]), timeline.seconds(intervals[-1]["end_ns"])
    axes.set(xlim=limits, xlabel="seconds into the capture")
    axes.xaxis.set_major_locator(MaxNLocator(12, steps=[1, 2, 5, 10]))
    if axes.lines:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=3, borderaxespad=0)
    return _data_url(axes)


def _plain(value: float, _position: int) -> str:
    return f"{value:,.0f}" if value >= 1 else f"{value:g}"


def _data_url(axes: Axes) -> str:
    svg = io.BytesIO()
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
