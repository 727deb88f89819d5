"""Says which time an analysis looks at, in which intervals, and by whose clock."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Final, Literal

import numpy as np

from pubsub_udp.capture.columns import Column
from pubsub_udp.errors import InvalidArgument

Interval = float | Literal["auto"]
Span = tuple[int, int]

_SECOND: Final = 10**9
_LATEST_NS: Final = (1 << 63) - 1
# A time from here up is epoch nanoseconds. As seconds it would be 30,000 years.
_EPOCH_NS_FROM: Final = 10**12
_MIN_INTERVAL: Final = 1e-6
_MAX_AUTO_INTERVALS: Final = 200
_ROUND_LENGTHS_NS: Final = [
    *(ms * 10**6 for ms in (1, 2, 5, 10, 20, 50, 100, 200, 500)),
    *(seconds * _SECOND for seconds in (1, 2, 5, 10, 15, 30)),
    *(minutes * 60 * _SECOND for minutes in (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, 1440)),
]


@dataclass(frozen=True)
class FileClock:
    """Says how a file's clock differs from the one that the analysis goes by."""

    steps: tuple[tuple[int, int], ...] = ()  # each is the first frame after a step, and its nanoseconds
    offset_ns: int = 0  # how far it is ahead at `time_ns`, without the steps
    drift: float = 0.0
    time_ns: int = 0

    def corrected(self, frame: Column, time_ns: Column) -> Column:
        for first_frame, step_ns in self.steps:
            time_ns = time_ns - step_ns * (frame >= first_frame)
        time_ns = time_ns - self.offset_ns
        drifted_ns = (time_ns - self.time_ns) * (self.drift / (1 + self.drift))
        return np.asarray(time_ns - drifted_ns.astype(np.int64))


@dataclass(frozen=True)
class Timeline:
    since_ns: int | None = None
    until_ns: int | None = None
    interval_ns: int | None = None
    clocks: Mapping[str, FileClock] = field(default_factory=dict)  # of the files that need a correction
    for_plots: bool = False  # also follow each client's links over time
    message: int | None = None  # the index of the messages whose story is wanted

    def holds(self, time_ns: Column) -> Column:
        held = np.ones(len(time_ns), bool)
        if self.since_ns is not None:
            held &= time_ns >= self.since_ns
        if self.until_ns is not None:
            held &= time_ns < self.until_ns
        return held

    def holds_one(self, time_ns: int) -> bool:
        is_early = self.since_ns is not None and time_ns < self.since_ns
        return not is_early and (self.until_ns is None or time_ns < self.until_ns)

    def interval_starts(self, time_ns: Column) -> Column:
        """Return the start of each time's interval.

        Starts are multiples of the length, so they are round times."""
        assert self.interval_ns is not None
        return np.asarray(time_ns // self.interval_ns * self.interval_ns)


def check_times(since: float | None, until: float | None, interval: Interval | None) -> None:
    for name, value in (("since", since), ("until", until)):
        if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise InvalidArgument(f"{name} must be seconds or epoch nanoseconds, from 0 up, not {value!r}")
    is_length = isinstance(interval, int | float) and _MIN_INTERVAL <= interval < math.inf
    if interval not in (None, "auto") and not is_length:
        raise InvalidArgument(f'the interval must be "auto" or at least a microsecond, not {interval!r}')
    comparable = since is not None and until is not None and _is_absolute(since) == _is_absolute(until)
    if comparable and until <= since:  # type: ignore[operator]
        raise InvalidArgument(f"until ({until}) must be later than since ({since})")


def plan_timeline(
    since: float | None,
    until: float | None,
    interval: Interval | None,
    find_span: Callable[[], Span],
    clocks: Mapping[str, FileClock],
) -> Timeline:
    """Resolve the window and the interval into a Timeline.

    `find_span` gives the capture's first and last time. It is called only if the arguments need it."""
    check_times(since, until, interval)
    span = cache(find_span)

    def resolve(value: float | None) -> int | None:
        if value is None:
            return None
        return min(int(value) if _is_absolute(value) else span()[0] + round(value * _SECOND), _LATEST_NS)

    since_ns, until_ns = resolve(since), resolve(until)
    interval_ns: int | None
    if interval == "auto":
        first_ns, last_ns = span()
        interval_ns = _round_length(min(last_ns, until_ns or last_ns) - max(first_ns, since_ns or first_ns))
    else:
        interval_ns = None if interval is None else min(round(interval * _SECOND), _LATEST_NS)
    return Timeline(since_ns, until_ns, interval_ns, clocks)


def _is_absolute(value: float) -> bool:
    return value >= _EPOCH_NS_FROM


def _round_length(duration_ns: int) -> int:
    shortest = duration_ns // _MAX_AUTO_INTERVALS
    day = _ROUND_LENGTHS_NS[-1]
    return next((length for length in _ROUND_LENGTHS_NS if length >= shortest), (shortest // day + 1) * day)
