"""The round-trip estimate of RFC 9002, section 5."""

from typing import Final

TIMER_GRANULARITY: Final = 0.001


class RoundTrip:
    __slots__ = ("latest", "minimum", "smoothed", "variation")

    def __init__(self, first_sample: float) -> None:
        self.latest = self.smoothed = self.minimum = first_sample
        self.variation = first_sample / 2

    def update(self, sample: float, held: float) -> float:
        """Takes a sample, and returns the network's share of it.

        No ACK is delayed on purpose, so the time that one was held is the peer being busy.
        Time-outs must allow for that; the path's minimum must not.
        """
        on_the_path = sample - held if held < sample else sample
        self.latest = sample
        self.minimum = min(self.minimum, on_the_path)
        self.variation += (abs(self.smoothed - sample) - self.variation) / 4
        self.smoothed += (sample - self.smoothed) / 8
        return on_the_path

    @property
    def probe_timeout(self) -> float:
        return self.smoothed + max(4 * self.variation, TIMER_GRANULARITY)
