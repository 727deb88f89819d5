"""Estimates the offset between two clocks from one-way delays that were measured across them.

Such a delay is the true one plus the offset in one direction, and minus the offset in the other. No delay is
negative, so the lowest of each direction bound the offset from both sides. The estimate is the middle, as in
NTP: it takes the path to be equally long both ways. Queues only lengthen delays, so they leave it alone.
"""

from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.capture.columns import Column

_WANDER: Final = 5e-6  # A clock's rate strays this far from its mean as its temperature changes.
_NOISE_NS: Final = 400_000  # A drift that explains no more than this is ignored.
# This is a share of the time span. Where the samples hardly depend on the drift, the smallest is chosen.
_SMALLEST_GAIN: Final = 0.1
_BISECTIONS: Final = 30


class Delays(NamedTuple):
    """Holds one-way delays of one direction, each with the time at which it was measured."""

    time_ns: Column
    ns: Column

    def lowest(self, count: int) -> "Delays":
        """Return at most `count` delays: the lowest of each group of consecutive ones."""
        width = -(-len(self.ns) // count)
        if width <= 1:
            return self
        padded = np.pad(self.ns, (0, -len(self.ns) % width), mode="edge").reshape(-1, width)
        rows = padded.argmin(axis=1) + width * np.arange(len(padded))
        return Delays(self.time_ns[rows], self.ns[rows])


class ClockOffset:
    """Estimates how far the clock at the far end of `there` is ahead.

    Each direction needs at least one delay."""

    def __init__(self, there: Delays, back: Delays, fastest_drift: float) -> None:
        self.start_ns = int(min(there.time_ns.min(), back.time_ns.min()))
        self._base_ns = int(there.ns.min())  # It is subtracted, so that floats keep their nanoseconds.
        self._there = self._relative(there, -self._base_ns)
        self._back = self._relative(back, self._base_ns)
        self.drift = self._fit_drift(fastest_drift)
        high, back_low = self._floors(self.drift)
        self.start_offset_ns = self._base_ns + round((high - back_low) / 2)
        self.uncertainty_ns = round(abs(high + back_low) / 2)

    def bounds_ns(self, time_ns: Column) -> tuple[Column, Column]:
        """Return the least and the greatest offset that the delays allow at these times."""
        time = (time_ns - self.start_ns).astype(np.float64)
        low, high = -_envelope(self._back, -self.drift, time), _envelope(self._there, self.drift, time)
        return low.astype(np.int64) + self._base_ns, high.astype(np.int64) + self._base_ns

    def _relative(self, delays: Delays, shift_ns: int) -> Delays:
        order = np.argsort(delays.time_ns, kind="stable")
        time_ns, ns = delays.time_ns[order] - self.start_ns, delays.ns[order] + shift_ns
        return Delays(time_ns.astype(np.float64), ns.astype(np.float64))

    def _floors(self, drift: float) -> tuple[float, float]:
        there, back = self._there, self._back
        return (there.ns - drift * there.time_ns).min(), (back.ns + drift * back.time_ns).min()

    def _fit_drift(self, fastest: float) -> float:
        """Return the drift that leaves the most room between the two directions' lowest delays."""
        there, back = self._there, self._back
        span = max(there.time_ns[-1], back.time_ns[-1])

        def gain(drift: float) -> float:
            """Return how fast that room grows with the drift. It falls as the drift rises."""
            lowest_back = back.time_ns[(back.ns + drift * back.time_ns).argmin()]
            return float(lowest_back - there.time_ns[(there.ns - drift * there.time_ns).argmin()])

        if min(there.time_ns[-1], back.time_ns[-1]) - max(there.time_ns[0], back.time_ns[0]) <= span / 4:
            return 0.0  # The directions were measured at different times, which any drift would explain.
        least = _NOISE_NS / span
        sign = next((each for each in (1, -1) if each * gain(each * least) > _SMALLEST_GAIN * span), 0)
        if not sign or least >= fastest:
            return 0.0
        low, high = least, fastest
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (
                (middle, high) if sign * gain(sign * middle) > _SMALLEST_GAIN * span else (low, middle)
            )
        drift = float(sign * low)
        floors = self._floors(drift)
        rises = there.ns - drift * there.time_ns - floors[0], back.ns + drift * back.time_ns - floors[1]
        jitter_ns = sum(np.percentile(each, 25) for each in rises)
        return drift if sum(floors) - sum(self._floors(0)) > jitter_ns else 0.0


def _envelope(delays: Delays, drift: float, time: Column) -> Column:
    """Return the lowest delay as it would be at each time, if the clock may have wandered in between."""
    place = np.searchsorted(delays.time_ns, time)
    rising, falling = drift + _WANDER, drift - _WANDER
    earlier = np.append(np.inf, np.minimum.accumulate(delays.ns - rising * delays.time_ns))
    later = np.append(np.minimum.accumulate((delays.ns - falling * delays.time_ns)[::-1])[::-1], np.inf)
    lowest: Column = np.minimum(earlier[place] + rising * time, later[place] + falling * time)
    return lowest
