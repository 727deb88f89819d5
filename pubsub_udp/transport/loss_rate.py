"""Measures how much one direction of a link has lost lately, and whether its losses come in bursts.

Repair and liveness use this slow average, which either end can measure and which leaves outages out.
Congestion control must react within a few round trips, so it has its own short `LossHistory`.
"""

from math import exp
from typing import Final

MEMORY: Final = 512  # datagrams, after which a loss counts for 1/e
LONGEST_BURST: Final = 12  # a longer run of losses is an outage, and says nothing of the link otherwise
FEWEST_SAMPLES: Final = 10  # added to the count, so that one early loss is not taken for a dead link
BURSTY: Final = 0.25  # the chance of a loss after a loss
FEW_RUNS: Final = 3
PRIOR_LOSSES: Final = 2  # that count as independent, so that one pair of losses is not taken for a habit


class LossRate:
    """The average is updated only at a loss or when it is read, so a clean link costs nothing."""

    __slots__ = ("_decayed_at", "_first", "_lost", "_runs", "has_lost", "largest")

    def __init__(self, first: int) -> None:
        self.has_lost = False
        self.largest = self._decayed_at = first - 1  # the highest number whose fate is known
        self._first = first
        self._lost = self._runs = 0.0

    def on_gap(self, count: int, largest: int) -> None:
        """Note a run of missing datagrams below the one numbered `largest`."""
        self.largest = max(self.largest, largest)
        if count <= LONGEST_BURST:
            self._decay()
            self._lost, self._runs, self.has_lost = self._lost + count, self._runs + 1, True

    def on_spurious_loss(self, count: int) -> None:
        """Take back losses that were only late."""
        if self._lost:
            self._decay()
            share = max(0.0, 1 - count / max(self._lost, 1e-9))
            self._lost, self._runs = self._lost * share, self._runs * share

    @property
    def samples(self) -> int:
        return self.largest + 1 - self._first

    @property
    def chance(self) -> float:
        """Return the chance that a datagram is lost."""
        if not self.has_lost:
            return 0.0
        self._decay()
        return self._lost / (MEMORY * (1 - exp(-self.samples / MEMORY)) + FEWEST_SAMPLES)

    @property
    def chance_after_loss(self) -> float:
        """Return the chance that a datagram is lost if the one before it was."""
        chance = self.chance
        return max(chance, (self._lost - self._runs + PRIOR_LOSSES * chance) / (self._lost + PRIOR_LOSSES))

    @property
    def may_be_bursty(self) -> bool:
        """Return whether losses have come in runs, or there have been too few to say that they do not."""
        chance = self.chance
        return self.chance_after_loss > max(BURSTY, 3 * chance) or (
            self.samples < MEMORY and 0.5 < self._runs < FEW_RUNS
        )

    def _decay(self) -> None:
        factor, self._decayed_at = exp((self._decayed_at - self.largest) / MEMORY), self.largest
        self._lost, self._runs = self._lost * factor, self._runs * factor
