"""Finds where one end stopped answering although the link went on carrying datagrams to it.

Such an end sends nothing: its datagram numbers have no hole. What was sent to it in that time is acknowledged
afterwards, all at once. An outage loses datagrams instead.
"""

from collections.abc import Iterator
from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.analysis.diagnosis.thresholds import OVERDUE, QUEUE_NS, SHORTEST_NS
from pubsub_udp.analysis.diagnosis.traffic import SIDES, Period, Traffic
from pubsub_udp.analysis.keys import NEVER
from pubsub_udp.analysis.results import Evidence
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.stages.client_tables import BIN_NS
from pubsub_udp.capture.columns import Column

_SHORTEST_WAIT_NS: Final = 400_000_000  # ACKs are never held this long on purpose.
_PROBES: Final = 2  # A sender that gets no answer for a second has sent at least this many.


class Silence(NamedTuple):
    side: bool  # the direction in which nothing was sent
    since_ns: int  # the last datagram before it
    period: Period  # from the first datagram that had to wait
    evidence: list[Evidence]
    held_sides: tuple[bool, ...]  # Their datagrams came late, so their senders ran and the link held them.

    @property
    def was_held_by_link(self) -> bool:
        return self.side in self.held_sides


def gaps_in(first_ns: Column, last_ns: Column, end_ns: int | None = None) -> list[Period]:
    """Return the long gaps between spans of time. With `end_ns`, also the one after the last."""
    order = np.argsort(first_ns, kind="stable")
    reached_ns, next_ns = np.maximum.accumulate(last_ns[order]), np.append(first_ns[order][1:], end_ns or 0)
    rows = np.flatnonzero(next_ns[: len(order)] - reached_ns >= SHORTEST_NS)
    return list(map(Period, reached_ns[rows].tolist(), next_ns[rows].tolist()))


def quiet_periods(traffic: Traffic, side: bool, end_ns: int | None = None) -> list[Period]:
    """Return the periods in which the capture shows nothing of one direction."""
    seen = traffic.bins[side][traffic.bins[side]["seen"] > 0]
    handshakes_ns = np.array(
        [each.time_ns for each in traffic.handshakes if each.from_listener == side], np.int64
    )
    first_ns, last_ns = (np.append(seen[name], handshakes_ns) for name in ("first_seen_ns", "last_seen_ns"))
    return gaps_in(first_ns, last_ns, end_ns)


def find_silences(traffic: Traffic, side: bool) -> Iterator[Silence]:
    quiet = np.array(quiet_periods(traffic, side), np.int64).reshape(-1, 2)
    waits_ns = np.maximum(_waits_in_sight(traffic, side, quiet), _waits_before_capture(traffic, side, quiet))
    if not side:
        waits_ns = np.maximum(waits_ns, _missed_heartbeats(traffic, quiet))
    was_held = [_at_the_ends(bins, "held_ns", quiet) >= SHORTEST_NS for bins in traffic.bins]
    for row in np.flatnonzero(waits_ns >= _SHORTEST_WAIT_NS):
        gap = Period(*quiet[row].tolist())
        inside = traffic.bins_in(side, gap.widened(-1, -1))
        was_closed = (traffic.connection_at(gap.start_ns).closed_ns or NEVER) < gap.end_ns
        if was_closed or (inside["sent"] > inside["seen"]).any():
            continue
        period = Period(max(gap.end_ns - int(waits_ns[row]), gap.start_ns), gap.end_ns)
        before, after = (traffic.bins_in(side, Period(time_ns, time_ns + BIN_NS)) for time_ns in gap)
        if traffic.is_stamped and len(after) and QUEUE_NS <= after["least_queue_ns"][0] < NEVER:
            continue  # It was sending, and its datagrams were in a queue.
        asks = traffic.bins_in(not side, period.widened(0, BIN_NS))
        evidence = [
            *traffic.evidence("its last datagram before", before, 0, "last_frame"),
            *traffic.evidence("a datagram that waited for it", asks, 0),
            *traffic.evidence("its next datagram", after, 0),
        ]
        yield Silence(
            side, gap.start_ns, period, evidence, tuple(each for each in SIDES if was_held[each][row])
        )


def _waits_in_sight(traffic: Traffic, side: bool, quiet: Column) -> Column:
    """Return how long the first datagram that arrived in each period waited, if none before it failed."""
    other = traffic.bins[not side]
    asked_ns, failed_ns = (
        np.sort(np.append(other[name], NEVER)) for name in ("first_arrived_ask_ns", "first_failure_ns")
    )
    asked_ns, failed_ns = (
        each[np.searchsorted(each, quiet[:, 0], side="right")] for each in (asked_ns, failed_ns)
    )
    wait_ns = quiet[:, 1] - np.minimum(asked_ns, quiet[:, 1]) - traffic.round_trip_ns
    return np.where(asked_ns < failed_ns, wait_ns - _queues_after(traffic, not side, quiet), 0)


def _waits_before_capture(traffic: Traffic, side: bool, quiet: Column) -> Column:
    """Return how long datagrams had waited before they were captured, at the end of each quiet period.

    A node's own `--pcap` stops when the node does. What had waited in its socket then shows at the period's
    end. A wait that began well before the period was on the link, since the node was still running then."""
    other = traffic.bins[not side]
    if traffic.is_stamped:
        wait_ns = _at_the_ends(other, "held_ns", quiet)
    else:
        probed = other[(other["resent"] >= _PROBES) & (other["sent"] == other["seen"])]
        wait_ns = np.where(_at_the_ends(probed, "resent", quiet) > 0, quiet[:, 1] - quiet[:, 0], 0)
    waits_ns = wait_ns - _queues_after(traffic, not side, quiet)
    return np.where(waits_ns > quiet[:, 1] - quiet[:, 0] + SHORTEST_NS, 0, waits_ns)


def _missed_heartbeats(traffic: Traffic, quiet: Column) -> Column:
    """Return how long the client sent nothing, by its own numbers and stamps, where that is too long."""
    keepalive_ns = max(each.keepalive_ns or 0 for each in traffic.connections)
    idle_ns = _at_the_ends(traffic.bins[False], "idle_ns", quiet)
    return np.where(keepalive_ns and idle_ns >= OVERDUE * keepalive_ns, idle_ns, 0)


def _at_the_ends(bins: Rows, name: str, quiet: Column) -> Column:
    """Return a column's value in the bin that begins as each period ends, or 0 if there is none."""
    bins = bins.take(np.flatnonzero(bins[name] > 0))
    place = np.searchsorted(bins["first_ns"], quiet[:, 1] - BIN_NS // 2)
    is_there = np.append(bins["first_ns"], NEVER)[place] <= quiet[:, 1] + BIN_NS // 2
    return np.where(is_there, np.append(bins[name], 0)[place], 0)


def _queues_after(traffic: Traffic, side: bool, quiet: Column) -> Column:
    """Return the queueing delay soon after each period. The link caused that much of a wait."""
    timed = traffic.bins[side][traffic.bins[side]["least_queue_ns"] != NEVER]
    places = np.searchsorted(timed["first_ns"], quiet[:, 1] + BIN_NS)
    return np.append(timed["least_queue_ns"], 0).take(places).clip(0)
