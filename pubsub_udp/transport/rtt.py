"""Estimates the round-trip time as in RFC 9002, section 5."""

from typing import Final

TIMER_GRANULARITY: Final = 0.001


class RttEstimator:
    __slots__ = ("_is_a_guess", "_is_a_new_path", "latest", "minimum", "smoothed", "variation")

    def __init__(self, first_sample: float) -> None:
        """The first sample is the handshake's, and stands only until an ACK gives one."""
        self.latest = self.smoothed = self.minimum = first_sample
        self.variation = first_sample / 2
        self._is_a_guess = True
        self._is_a_new_path = False

    def on_new_path(self) -> None:
        """Let the next sample replace the minimum, so that a longer path is not taken for a queue."""
        self._is_a_new_path = True

    def update(self, sample: float, held: float) -> float:
        """Take a sample, and return the network's share of it.

        `held` is how long the peer kept the ACK, because it was busy or waited for a confirmation.
        Time-outs must allow for that; the path's minimum must not.
        """
        on_the_path = sample - held if held < sample else sample
        self.latest = sample
        self.minimum = on_the_path if self._is_a_new_path else min(self.minimum, on_the_path)
        self._is_a_new_path = False
        if self._is_a_guess:
            self.smoothed, self.variation, self._is_a_guess = sample, sample / 2, False
        self.variation += (abs(self.smoothed - sample) - self.variation) / 4
        self.smoothed += (sample - self.smoothed) / 8
        return on_the_path

    @property
    def probe_timeout(self) -> float:
        return self.smoothed + max(4 * self.variation, TIMER_GRANULARITY)
