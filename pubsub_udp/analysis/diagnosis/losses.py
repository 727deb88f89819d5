"""Finds the periods in which one direction lost too many of its datagrams.

A period is a maximum subarray: each lost datagram counts for it, and each datagram a little against it.
Within a link that loses a little all the time, a worse period counts only if chance does not explain it.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.analysis.diagnosis.thresholds import LOSS_DATAGRAMS, LOSS_SHARE
from pubsub_udp.analysis.diagnosis.traffic import Period, Traffic, touches
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.capture.columns import Column

_CHANCE: Final = 0.01


class Loss(NamedTuple):
    side: bool
    period: Period
    bins: Rows

    @property
    def lost(self) -> int:
        return int(self.bins["lost"].sum())

    @property
    def sent(self) -> int:
        return int(self.bins["sent"].sum())


def unexplained_bins(traffic: Traffic, side: bool, explained: Iterable[Period]) -> Rows:
    bins = traffic.bins[side]
    return bins.take(np.flatnonzero(~touches(bins["first_ns"], bins["last_ns"], explained)))


def find_losses(side: bool, bins: Rows) -> Iterator[Loss]:
    lost, sent = bins["lost"], bins["sent"]
    searches = [(0, len(bins), 0.0)]  # Each is a range of bins, with its usual loss rate.
    while searches:
        start, end, usual = searches.pop()
        if lost[start:end].sum() < LOSS_DATAGRAMS:
            continue
        penalty = max(LOSS_SHARE / 2, 2 * usual)
        first, last = (
            start + place for place in _maximum_subarray(lost[start:end] - penalty * sent[start:end])
        )
        its_lost, its_sent = int(lost[first:last].sum()), int(sent[first:last].sum())
        if its_lost < LOSS_DATAGRAMS:
            continue
        searches += [(start, first, usual), (last, end, usual)]
        others = int(sent[start:end].sum()) - its_sent
        elsewhere = usual or (int(lost[start:end].sum()) - its_lost) / max(others, 1)
        if its_lost < LOSS_SHARE * its_sent:
            if its_lost / its_sent > usual:
                searches.append((first, last, its_lost / its_sent))
        elif _is_beyond_chance(its_lost, its_sent, min(elsewhere, usual or LOSS_SHARE / 4), others):
            found = bins.take(np.arange(first, last))
            yield Loss(side, Period(int(found["first_ns"][0]), int(found["last_ns"][-1])), found)


def _maximum_subarray(scores: Column) -> tuple[int, int]:
    sums = np.append(0, np.cumsum(scores))
    end = int(np.argmax(sums - np.minimum.accumulate(sums)))
    return int(np.argmin(sums[: end + 1])), end


def _is_beyond_chance(lost: int, sent: int, usual: float, others: int) -> bool:
    """Return whether the usual loss is unlikely to lose this many in any such period, by Chernoff's bound."""
    if (expected := usual * sent) <= 0:
        return True
    surprise = lost * math.log(lost / expected) - lost + expected
    return lost > expected and surprise > math.log((1 + others / sent) / _CHANCE)
