"""Runs the pipeline, and runs it again with corrected times if a file's clock steps or is off."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar

from pubsub_udp.analysis import results
from pubsub_udp.analysis.file_clocks import clock_rows
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.results import ClockFault, Figures
from pubsub_udp.analysis.stages.clock_faults import merged_faults, without_steps
from pubsub_udp.analysis.tables import Table
from pubsub_udp.analysis.timeline import FileClock, Interval, Span, Timeline, plan_timeline

Clocks = Mapping[str, FileClock]


class Pipeline(Protocol):
    def collect(self, tables: Sequence[Table]) -> Group:
        """Run the stages that these tables of results still need, and return the tables."""

    def release(self) -> None:
        """Free what the stages have kept."""


P = TypeVar("P", bound=Pipeline)


class Measurement(NamedTuple, Generic[P]):
    pipeline: P
    corrections: Clocks  # those that the pipeline has applied
    faults: list[ClockFault]
    clocks: list[Figures]  # as they were before their offsets were taken out


def measure(
    start: Callable[[Timeline], P],
    find_span: Callable[[Clocks], Span],
    since: float | None,
    until: float | None,
    interval: Interval | None,
) -> Measurement[P]:
    """Run the pipeline, and repeat it with clock corrections if it finds that any are needed.

    Most captures have one sound clock, and are read once. A window is applied only once the clocks are
    known."""

    def as_asked(clocks: Clocks) -> P:
        return start(plan_timeline(since, until, interval, partial(find_span, clocks), clocks))

    def whole(clocks: Clocks) -> P:
        return start(Timeline(clocks=clocks)) if has_window else as_asked(clocks)

    has_window, of_clocks = (since, until) != (None, None), (results.CLOCK_FAULTS, results.CLOCK_RELATIONS)
    found = (pipeline := whole({})).collect(of_clocks)
    faults = merged_faults(found.rows(results.CLOCK_FAULTS))
    if stepped := without_steps(faults):
        pipeline.release()
        found = (pipeline := whole(stepped)).collect(of_clocks)
    clocks = clock_rows(found.rows(results.CLOCK_RELATIONS))
    is_off = any(abs(row["offset_ms"]) > row["uncertainty_ms"] or row["drift_ppm"] for row in clocks)
    corrections = without_offsets(stepped, clocks) if is_off else stepped
    if is_off or has_window:
        pipeline.release()
        pipeline = as_asked(corrections)
    return Measurement(pipeline, corrections, faults, clocks)


def without_offsets(known: Clocks, rows: Sequence[Figures]) -> Clocks:
    """Return the known corrections, extended by the offset and the drift in each row of `clocks`."""
    return dict(known) | {
        row["file"]: replace(
            known.get(row["file"], FileClock()),
            offset_ns=round(row["offset_ms"] * 1e6),
            drift=row["drift_ppm"] / 1e6,
            time_ns=row["time_ns"],
        )
        for row in rows
    }
