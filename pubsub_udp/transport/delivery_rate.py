"""Measures how fast the path delivers, which says how large a window fills it without a long queue."""

from typing import Final

STALE_QUEUE: Final = 1.0  # seconds; so long a queue shows that the link is slower than it was
PEAK_DECAY: Final = 0.6


class DeliveryRate:
    """Rates are in bytes a second, each over at least a round trip, so they err on the low side."""

    __slots__ = ("_since", "acked", "latest", "peak")

    def __init__(self) -> None:
        self.acked = 0  # bytes, in the present interval
        self.latest = self.peak = 0.0
        self._since = 0.0

    def on_rtt_sample(self, sample: float, queue: float, now: float) -> None:
        elapsed = now - self._since
        rate = self.acked / max(elapsed, sample, 1e-6)
        self.peak = max(self.peak, rate)
        if elapsed >= 2 * sample:
            self.acked, self.latest, self._since = 0, rate, now
            if queue > STALE_QUEUE:
                self.peak = max(PEAK_DECAY * self.peak, rate)
