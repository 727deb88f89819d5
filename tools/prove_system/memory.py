"""This decides whether a process's memory has levelled off, from samples at even intervals."""

from collections.abc import Sequence
from statistics import median
from typing import Final

# Pages of program files are left out, because other programs make the system map and drop them.
FIGURE: Final = "RssAnon"
# This is in MiB. In an hour's run, a leak of 150 bytes for each message or 2.5 KiB for each visit exceeds it.
TOLERANCE: Final = 0.5
SHORTEST_MINUTES: Final = 20  # Buffers and caches are still filling in the later half of a shorter run.


def by_period(samples: Sequence[float], periods: int) -> list[float]:
    """Return the median of each period, so that a peak during a fault does not count."""
    periods = min(periods, len(samples))
    bounds = [len(samples) * number // periods for number in range(periods + 1)]
    return [median(samples[bounds[number] : bounds[number + 1]]) for number in range(periods)]


def late_rise(samples: Sequence[float]) -> float:
    """Return the rise from the first third of the run's later half to its last third."""
    thirds = by_period(samples[len(samples) // 2 :], 3)
    return thirds[-1] - thirds[0]


def has_levelled_off(samples: Sequence[float]) -> bool:
    return late_rise(samples) <= TOLERANCE
