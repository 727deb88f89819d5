"""Remembers which of the last datagrams were lost, and decides how much loss is too much to be chance.

A bottleneck with hardly any queue shows congestion only as heavy loss. But a bad radio link loses as much at
any rate. So heavy loss cuts the window until that is much smaller, and if the loss is still there, it is
taken for the link's own. That test is called a trial. After it, only loss well above the link's own counts as
heavy.
"""

from typing import Final

LENGTH: Final = 200
HEAVY: Final = 30  # of the last LENGTH datagrams, on a link that has shown no loss of its own
MARGIN: Final = 30  # above a link's own loss; about five standard deviations
HEAVIEST: Final = 120
TRIAL_SHARE: Final = 0.4  # of the window at which the loss became heavy
TRIAL_LENGTH: Final = 60
TRIAL_LOSSES: Final = 5  # that show the loss to be the link's own
_MASK: Final = (1 << LENGTH) - 1


class LossHistory:
    __slots__ = ("_heavy_at", "_limit", "_trial_from", "_trial_lost", "_trial_seen", "bits")

    def __init__(self) -> None:
        self.bits = 0  # one for each datagram, set if it was lost
        self._limit = HEAVY
        self._heavy_at = 0.0  # the window when the loss became heavy, or 0
        self._trial_from = 0  # the first number that was sent with a much smaller window, or 0
        self._trial_seen = self._trial_lost = 0

    @property
    def is_heavy(self) -> bool:
        return self.bits.bit_count() > self._limit

    @property
    def is_on_trial(self) -> bool:
        return self._trial_from > 0

    def on_acked(self, number: int, count: int) -> None:
        self.bits = self.bits << count & _MASK
        if self._trial_from and number >= self._trial_from:
            self._trial_seen += count
        if self._limit > HEAVY:
            self._limit = max(HEAVY, min(self._limit, 2 * self.bits.bit_count() + MARGIN // 2))

    def on_lost(self, number: int, count: int) -> None:
        self.bits = ((self.bits + 1 << count) - 1) & _MASK
        if self._trial_from and number >= self._trial_from:
            self._trial_seen, self._trial_lost = self._trial_seen + count, self._trial_lost + count

    def on_spurious_loss(self) -> None:
        self.bits &= self.bits - 1

    def on_heavy_cut(self, before: float, after: float, next_number: int) -> None:
        """Take the window's size before and after a cut for heavy loss."""
        self._heavy_at = self._heavy_at or before
        if not self._trial_from and (after <= TRIAL_SHARE * self._heavy_at or after == before):
            self._trial_from = next_number

    def end_trial(self) -> bool:
        """Return whether a trial has just shown that the loss is the link's own."""
        if self._trial_seen < TRIAL_LENGTH and (self._trial_from or not self._heavy_at or self.is_heavy):
            return False
        if is_own := self._trial_lost * TRIAL_LENGTH >= TRIAL_LOSSES * self._trial_seen > 0:
            self._limit = min(self.bits.bit_count() + MARGIN, HEAVIEST)
        self._heavy_at, self._trial_from, self._trial_seen, self._trial_lost = 0.0, 0, 0, 0
        return is_own
