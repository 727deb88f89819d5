"""Follows one block of one stream's messages from their publisher to each subscriber."""

from typing import Final

import numpy as np

from pubsub_udp.analysis.grouping import run_starts
from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.parcels import Inbox, Key, Outbox
from pubsub_udp.analysis.spans import count_indices
from pubsub_udp.analysis.steps import tables
from pubsub_udp.analysis.steps.intervals import send_interval_latencies
from pubsub_udp.analysis.steps.tables import INDEX_BLOCK, Outcomes, Part
from pubsub_udp.capture.columns import Column

_INDEX_BITS: Final = 40  # for an index within its block, which leaves the rest for the subscriber

Spans = tuple[Column, Column]


class _Routes:
    """The channels that carried the block."""

    def __init__(self, inbox: Inbox) -> None:
        routes = inbox.rows(tables.ROUTES)
        self._routes = routes.take(np.argsort(routes["channel"]))
        self._base = inbox.key.block * INDEX_BLOCK

    def of(self, rows: Column) -> Column:
        return np.searchsorted(self._routes["channel"], rows["channel"])

    def __getitem__(self, name: str) -> Column:
        return np.ascontiguousarray(self._routes[name])

    def spans(self, rows: Column, route: Column) -> Spans:
        """Indices that are moved apart for each subscriber, so that all can be counted at once."""
        subscribers = np.sort(self["subscriber"])
        shift = np.searchsorted(subscribers, self["subscriber"])[route] << _INDEX_BITS + 2
        reach = 1 << _INDEX_BITS
        first, last = (np.clip(rows[name] - self._base, -reach, reach) + shift for name in ("first", "last"))
        return first, last


def follow_messages(inbox: Inbox, outbox: Outbox) -> None:
    deliveries, gaps = inbox.rows(tables.DELIVERIES), inbox.rows(tables.GAPS)
    if not len(deliveries) and not len(gaps):
        return
    routes = _Routes(inbox)
    route = routes.of(deliveries)
    is_incomplete = routes["has_holes"] | routes["starts_late"]
    received = deliveries["state"] >= np.where(is_incomplete, tables.BEHIND_HOLE, tables.HANDED_ON)[route]
    stream = inbox.key.owner
    outcomes = _outcomes(deliveries, route, received, gaps, routes)
    skipped = _lost_between_connections(deliveries, route, gaps, routes)
    hidden = Outcomes()
    if routes["hides_packets"][route].any():
        # A snap length can hide deliveries without a trace, so any that are unaccounted for are in doubt.
        seen = [deliveries, inbox.rows(tables.ARRIVALS)]
        first, last = (np.concatenate([rows[end] for rows in seen]) for end in ("first", "last"))
        possible = int(last.max() - first.min() + 1) * len(np.unique(routes["subscriber"][route]))
        hidden = Outcomes(in_doubt=max(0, possible - outcomes.delivered - outcomes.undelivered))
    outbox.note(tables.OUTCOMES, Key(stream), outcomes, skipped, hidden)

    flight_ns = routes["flight_ns"][route]
    timed = np.flatnonzero(received & (deliveries["age_ns"] >= 0) & (flight_ns >= 0))
    deliveries, flight_ns = deliveries.take(timed), flight_ns[timed]
    count = deliveries["last"] - deliveries["first"] + 1
    latency_ns = deliveries["age_ns"] + flight_ns
    joined, parts = _parts(deliveries, flight_ns, inbox.rows(tables.ARRIVALS), routes)
    histograms = {Part.WHOLE: Histogram.of(latency_ns, count)}
    histograms |= {part: Histogram.of(samples, count[joined]) for part, samples in parts.items()}
    for part, (ns, weight) in histograms.items():
        outbox.add(tables.STREAM_LATENCIES, len(ns), owner=stream, part=part, ns=ns, weight=weight)
    send_interval_latencies(inbox.timeline, deliveries["time_ns"], latency_ns, count, outbox)


def _outcomes(deliveries: Column, route: Column, received: Column, gaps: Column, routes: _Routes) -> Outcomes:
    """Each subscriber's messages count once, however many of its connections carried them."""
    first, last = routes.spans(deliveries, route)
    delivered = count_indices(first[received], last[received])
    if received.all() and not len(gaps):
        return Outcomes(delivered)
    gap_first, gap_last = routes.spans(gaps, routes.of(gaps))

    def with_gaps(chosen: Column) -> int:
        return count_indices(np.append(first[chosen], gap_first), np.append(last[chosen], gap_last))

    # A GAP may be repeated, or grown, on a new connection; and it may name what had got through unconfirmed.
    order = np.argsort(gap_first)
    missed = int(
        np.maximum.reduceat(gaps["missed"][order], np.flatnonzero(run_starts(gap_first[order]))).sum()
    )
    settled = with_gaps(received)
    delivered_anyway = delivered + count_indices(gap_first, gap_last) - settled
    outstanding = with_gaps(np.ones_like(received)) - settled
    in_doubt = with_gaps(received | routes["has_holes"][route]) - settled
    return Outcomes(delivered, outstanding + missed - delivered_anyway, in_doubt)


def _lost_between_connections(deliveries: Column, route: Column, gaps: Column, routes: _Routes) -> Outcomes:
    """What died with a broker is in no GAP. It shows as a hole before the next connection's first batch."""
    if len(np.unique(routes["subscriber"])) == len(routes["subscriber"]):
        return Outcomes()
    gap_route = routes.of(gaps)
    first, last = map(np.append, routes.spans(deliveries, route), routes.spans(gaps, gap_route))
    order = np.argsort(first, kind="stable")
    route = np.append(route, gap_route)[order]
    follows = np.append(deliveries["follows"], np.zeros(len(gaps), bool))[order]
    holes = first[order][1:] - np.maximum.accumulate(last[order])[:-1] - 1
    before, after = route[:-1], route[1:]
    is_same_subscriber = routes["subscriber"][before] == routes["subscriber"][after]
    counted = (holes > 0) & follows[1:] & (before != after) & is_same_subscriber
    doubtful = counted & (routes["has_holes"][before] | routes["has_holes"][after])
    return Outcomes(0, int(holes[counted].sum()), int(holes[doubtful].sum()))


def _parts(
    deliveries: Column, flight_ns: Column, arrivals: Column, routes: _Routes
) -> tuple[Column, dict[Part, Column]]:
    """The deliveries whose way to the broker the capture shows too, and where their time went.

    Only ages are compared, so the two hops may have been captured by different clocks.
    """
    first_flight_ns = routes["flight_ns"][routes.of(arrivals)]
    usable = np.flatnonzero(first_flight_ns >= 0)
    if not len(usable):
        return usable, {}
    # The youngest copy of a batch is the one that the broker took.
    usable = usable[np.lexsort((arrivals["age_ns"][usable], arrivals["first"][usable]))]
    usable = usable[run_starts(arrivals["first"][usable])]
    place = np.searchsorted(arrivals["first"][usable], deliveries["first"], side="right") - 1
    joined = np.flatnonzero((place >= 0) & (deliveries["first"] <= arrivals["last"][usable[place]]))
    origin = usable[place[joined]]

    first_age_ns, first_resend_ns = arrivals["age_ns"][origin], arrivals["resend_ns"][origin]
    after_arrival_ns = np.maximum(deliveries["age_ns"][joined] - first_age_ns - first_flight_ns[origin], 0)
    resend_ns = np.minimum(deliveries["resend_ns"][joined], after_arrival_ns)
    return joined, {
        Part.PUBLISHER: first_age_ns - first_resend_ns,
        Part.NETWORK: first_flight_ns[origin] + flight_ns[joined],
        Part.RETRANSMISSION: np.minimum(first_resend_ns, first_age_ns) + resend_ns,
        Part.BROKER: after_arrival_ns - resend_ns,
    }
