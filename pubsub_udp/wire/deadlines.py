"""Converts between a request's deadline and its time to live, since two nodes share no clock."""

from typing import Final

LONGEST_WAIT: Final = 1e9  # seconds; it stands for a caller without a time-out


def ttl_until(deadline: float, now: float) -> int:
    """Return the time to live, in microseconds, of a request that is sent now."""
    return int(min(max(deadline - now, 0.0), LONGEST_WAIT) * 1e6)


def deadline_of(ttl_us: int | None, born: float) -> float:
    """Return when the caller gives up. The first release sends no time to live."""
    return born + (LONGEST_WAIT if ttl_us is None else ttl_us / 1e6)
