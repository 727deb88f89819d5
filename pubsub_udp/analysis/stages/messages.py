"""Follows one block of one stream's messages from their publisher to each subscriber."""

from typing import NamedTuple

import numpy as np

from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.keys import run_starts
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.spans import count_indices
from pubsub_udp.analysis.stages import message_tables
from pubsub_udp.analysis.stages.blocks import INDEX_BLOCK
from pubsub_udp.analysis.stages.hops import measure_hops
from pubsub_udp.analysis.stages.intervals import write_interval_latencies
from pubsub_udp.analysis.stages.message_paths import MessagePaths
from pubsub_udp.analysis.stages.message_tables import Outcomes, Part, Role
from pubsub_udp.analysis.stages.one_way import timed_transfers
from pubsub_udp.analysis.stages.receipts import first_receipts
from pubsub_udp.analysis.stages.routes import Routes
from pubsub_udp.capture.columns import Column


class MessageBlock(NamedTuple):
    routes: Routes
    transfers: Rows  # from `timed_transfers`
    arrivals: Rows  # those that reached a broker
    paths: MessagePaths

    @classmethod
    def of(cls, group: Group) -> "MessageBlock | None":
        """Return None if the capture shows the messages only on their way from the publisher."""
        routes = Routes(group.array(message_tables.ROUTES), group.key[1] * INDEX_BLOCK)
        if (routes["role"] == Role.PUBLISHING).all():
            return None
        transfers = timed_transfers(group, routes)
        published, forwards = (routes.in_role(transfers, role) for role in (Role.PUBLISHING, Role.FORWARDING))
        arrivals = Rows.joined([published, forwards[routes.received(forwards)]])
        arrivals = arrivals[arrivals["age_ns"] >= 0]
        return cls(routes, transfers, arrivals, MessagePaths(arrivals, routes))


def follow_messages(group: Group, output: Collector) -> None:
    if (block := MessageBlock.of(group)) is None:
        return
    routes, transfers, arrivals, paths = block
    if len(forwards := routes.in_role(transfers, Role.FORWARDING)):
        measure_hops(group.key[0], forwards, routes, paths, output)
    deliveries = routes.in_role(transfers, Role.DELIVERING)
    gaps = _gaps(group, routes)
    if len(deliveries) or len(gaps):
        received = _count_deliveries(group.key[0], deliveries, gaps, arrivals, routes, output)
        _time_deliveries(
            group,
            first_receipts(deliveries, received, routes),
            block,
            output,
        )


def _gaps(group: Group, routes: Routes) -> Rows:
    found = group.array(message_tables.GAPS)
    columns = {name: found[name] for name in message_tables.GAPS.columns}
    return routes.in_role(Rows(len(found), columns | {"route": routes.of(found["channel"])}), Role.DELIVERING)


def _count_deliveries(
    stream: int, deliveries: Rows, gaps: Rows, arrivals: Rows, routes: Routes, output: Collector
) -> Column:
    """Returns which of them were received."""
    route = deliveries["route"]
    received = routes.received(deliveries)
    outcomes = _outcomes(deliveries, route, received, gaps, routes)
    skipped = _lost_between_connections(deliveries, route, gaps, routes)
    hidden = Outcomes()
    if routes["hides_packets"][route].any():
        # A snap length can hide deliveries without a trace, so any that are unaccounted for are in doubt.
        seen = [deliveries, arrivals]
        first, last = (np.concatenate([rows[end] for rows in seen]) for end in ("first", "last"))
        possible = int(last.max() - first.min() + 1) * len(np.unique(routes["subscriber"][route]))
        hidden = Outcomes(in_doubt=max(0, possible - outcomes.delivered - outcomes.undelivered))
    output.write(message_tables.OUTCOMES, (stream,), outcomes, skipped, hidden)
    return received


def _time_deliveries(group: Group, deliveries: Rows, block: MessageBlock, output: Collector) -> None:
    latencies = block.paths.latencies(deliveries, deliveries["route"])
    count = (deliveries["last"] - deliveries["first"] + 1)[latencies.timed]
    histograms = {Part.WHOLE: Histogram.of(latencies.ns, count)}
    histograms |= {part: Histogram.of(ns, count[latencies.traced]) for part, ns in latencies.parts.items()}
    for part, (ns, weight) in histograms.items():
        output.add(
            message_tables.STREAM_LATENCIES, len(ns), stream=group.key[0], part=part, ns=ns, weight=weight
        )
    write_interval_latencies(
        group.timeline, deliveries["received_ns"][latencies.timed], latencies.ns, count, output
    )


def _outcomes(deliveries: Rows, route: Column, received: Column, gaps: Rows, routes: Routes) -> Outcomes:
    """Each subscriber's messages count once, however many of its connections carried them."""
    first, last = routes.spans(deliveries)
    delivered = count_indices(first.compress(received), last.compress(received))
    if received.all() and not len(gaps):
        return Outcomes(delivered)
    gap_first, gap_last = routes.spans(gaps)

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
    # A subscriber that went on elsewhere may have had them: its ACK died with the broker, and none is resent.
    _, subscriber = np.unique(routes["subscriber"][route], return_inverse=True)
    reached = np.zeros(len(route), np.int64)
    np.maximum.at(reached, subscriber[received], deliveries["last"][received])
    is_passed = deliveries["last"] < reached[subscriber]
    in_doubt = with_gaps(received | routes["has_holes"][route] | is_passed) - settled
    return Outcomes(delivered, outstanding + missed - delivered_anyway, in_doubt)


def _lost_between_connections(deliveries: Rows, route: Column, gaps: Rows, routes: Routes) -> Outcomes:
    """What died with a broker is in no GAP. It shows as a hole before the next connection's first batch."""
    if len(np.unique(routes["subscriber"])) == len(routes["subscriber"]):
        return Outcomes()
    gap_route = gaps["route"]
    first, last = map(np.append, routes.spans(deliveries), routes.spans(gaps))
    order = np.argsort(first, kind="stable")
    route = np.append(route, gap_route)[order]
    follows = np.append(deliveries["follows"], np.zeros(len(gaps), bool))[order]
    holes = first[order][1:] - np.maximum.accumulate(last[order])[:-1] - 1
    before, after = route[:-1], route[1:]
    is_same_subscriber = routes["subscriber"][before] == routes["subscriber"][after]
    counted = (holes > 0) & follows[1:] & (before != after) & is_same_subscriber
    # On a sealed connection it may be a new subscription, which was not owed what lies between.
    doubtful = counted & (routes["has_holes"][before] | (routes["has_holes"] | routes["is_sealed"])[after])
    return Outcomes(0, int(holes[counted].sum()), int(holes[doubtful].sum()))
