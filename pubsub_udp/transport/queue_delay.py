"""Estimates from a datagram's send stamp how long it has waited in the network's queues.

No clock is shared, so the time from a stamp to its arrival has an unknown offset. Its lowest value is the
*floor*, and the rise above the floor is time in a queue. Two clocks drift apart, which would look like a
queue that grows for ever. But drift cancels in a round trip, so each round trip lifts the floor until the
rise is no more than the round trip's own. Between round trips, the rise is cut by what drift could explain.
"""

from typing import Final

from pubsub_udp.transport.rtt import RttEstimator
from pubsub_udp.wire.header import STAMP_MASK, STAMPS_PER_SECOND

TICK: Final = 1 / STAMPS_PER_SECOND
PERIOD: Final = (STAMP_MASK + 1) * TICK
DRIFT: Final = 1e-4  # about 9 s a day, which is twice what a cheap crystal does


class QueueDelay:
    __slots__ = ("_checked_at", "_floor", "_rtt")

    def __init__(self, rtt: RttEstimator, now: float) -> None:
        self._rtt = rtt
        self._floor: float | None = None
        self._checked_at = now

    def on_round_trip(self, sample: float, held: float, stamp: int, now: float) -> None:
        """Take a round trip that ends with this stamp. The time for which the peer `held` it is left out."""
        rise, doubt = self._rise(stamp, now), DRIFT * held + TICK
        if sample > 0:
            self._rtt.minimum = min(self._rtt.minimum, sample + doubt)
        allowed = max(0.0, sample - doubt - self._rtt.minimum)
        self._floor = now - stamp * TICK - min(max(rise, 0.0), allowed)
        self._checked_at = now

    def of(self, stamp: int, now: float) -> float:
        """Return how long the datagram with this stamp has been queued."""
        rise = self._rise(stamp, now)
        # A fall by more than the path's length is a datagram so late that its stamp has wrapped.
        if self._floor is None or -self._rtt.minimum - 1 < rise < 0:
            self._floor = now - stamp * TICK
        return max(0.0, rise - TICK - DRIFT * (now - self._checked_at))

    def _rise(self, stamp: int, now: float) -> float:
        if self._floor is None:
            return 0.0
        return (now - stamp * TICK - self._floor + PERIOD / 2) % PERIOD - PERIOD / 2
