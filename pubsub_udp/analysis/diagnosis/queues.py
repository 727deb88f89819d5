"""Finds the periods in which even the fastest datagrams of one direction were well above the lowest delay."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.analysis.diagnosis.thresholds import QUEUE_NS, SHORTEST_NS
from pubsub_udp.analysis.diagnosis.traffic import Period, Traffic, touches
from pubsub_udp.analysis.keys import NEVER, run_starts
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.capture.frames import SECOND_NS

# One incident may pause this long, since a sender backs off and tries again.
_LONGEST_LULL_NS: Final = 2 * SECOND_NS
_LONGEST_STEP_NS: Final = SECOND_NS  # One datagram stands for at most this much time.
_FEWEST_BINS: Final = 2


class Queue(NamedTuple):
    side: bool
    period: Period
    bins: Rows  # those above the threshold


def find_queues(traffic: Traffic, side: bool, explained: Iterable[Period]) -> Iterator[Queue]:
    bins = traffic.bins[side]
    bins = bins[(bins["least_queue_ns"] != NEVER) & ~touches(bins["first_ns"], bins["last_ns"], explained)]
    if not (is_high := bins["least_queue_ns"] >= QUEUE_NS).any():
        return
    # A bin stands for the time up to half-way to each neighbour.
    steps_ns = np.clip(bins["first_ns"][1:] - bins["last_ns"][:-1], 0, _LONGEST_STEP_NS) // 2
    start_ns, end_ns = bins["first_ns"] - np.append(0, steps_ns), bins["last_ns"] + np.append(steps_ns, 0)
    # An incident takes in the rise before it and the fall after it.
    slopes = np.cumsum(run_starts(bins["most_queue_ns"] >= QUEUE_NS // 2))
    high = np.flatnonzero(is_high)
    is_apart = (start_ns[high[1:]] - end_ns[high[:-1]] > _LONGEST_LULL_NS) & (np.diff(high) > 1)
    for first, end in pairwise([0, *(np.flatnonzero(is_apart) + 1).tolist(), len(high)]):
        rows = high[first:end]
        is_reached = bins["most_queue_ns"][max(rows[0] - 1, 0) : rows[-1] + 2] >= QUEUE_NS
        edges = np.setdiff1d(np.flatnonzero(is_reached) + max(rows[0] - 1, 0), rows)
        lasted_ns = (end_ns - start_ns)[rows].sum() + (end_ns - start_ns)[edges].sum() // 2
        is_standing = np.count_nonzero(np.diff(rows) == 1) >= max(_FEWEST_BINS - 1, len(rows) // 2)
        if is_standing and lasted_ns >= SHORTEST_NS:
            low = np.searchsorted(slopes, slopes[rows[0]])
            top = np.searchsorted(slopes, slopes[rows[-1]], side="right") - 1
            period = Period(
                int(max(start_ns[low], start_ns[rows[0]] - _LONGEST_LULL_NS)),
                int(min(end_ns[top], end_ns[rows[-1]] + _LONGEST_LULL_NS)),
            )
            yield Queue(side, period, bins.take(rows))
