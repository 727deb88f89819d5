"""Follows one block of one stream's messages from their publisher to each subscriber.

It counts each subscriber's delivered and undelivered messages, and times the deliveries with
`message_paths.py`. A message must count once for each subscriber, however many connections carried it. One
that may only be missing from the capture is also counted as in doubt."""

from typing import NamedTuple

import numpy as np

from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.keys import groups, key_runs, run_starts
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.spans import count_indices
from pubsub_udp.analysis.stages import client_tables, message_tables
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
    def of(cls, group: Group) -> "MessageBlock":
        routes = Routes(group.array(message_tables.ROUTES), group.key[1] * INDEX_BLOCK)
        transfers = timed_transfers(group, routes)
        published, forwards = (routes.in_role(transfers, role) for role in (Role.PUBLISHING, Role.FORWARDING))
        arrivals = Rows.joined([published, forwards[routes.received(forwards)]])
        arrivals = arrivals[arrivals["age_ns"] >= 0]
        return cls(routes, transfers, arrivals, MessagePaths(arrivals, routes))


def follow_messages(group: Group, output: Collector) -> None:
    routes, transfers, arrivals, paths = block = MessageBlock.of(group)
    if len(arrivals):
        index = arrivals["last"].max()
        time_ns = arrivals["time_ns"][arrivals["last"] == index].min()
        rows = message_tables.LAST_ARRIVALS.of(1, index=index, time_ns=time_ns)
        output.write_array(message_tables.LAST_ARRIVALS, group.key[:1], rows)
    _write_message_bins(arrivals, routes, output)
    if len(forwards := routes.in_role(transfers, Role.FORWARDING)):
        measure_hops(group.key[0], forwards, routes, paths, output)
    deliveries = routes.in_role(transfers, Role.DELIVERING)
    gaps = _gaps(group, routes)
    if len(deliveries) or len(gaps):
        _count_deliveries(group.key[0], deliveries, gaps, arrivals, routes, output)
        received = first_receipts(deliveries, routes.received(deliveries), routes)
        _time_deliveries(group, received, block, output)
        _write_message_bins(received, routes, output)


def _gaps(group: Group, routes: Routes) -> Rows:
    found = group.array(message_tables.GAPS)
    columns = {name: found[name] for name in message_tables.GAPS.columns}
    return routes.in_role(Rows(len(found), columns | {"route": routes.of(found["channel"])}), Role.DELIVERING)


def _write_message_bins(received: Rows, routes: Routes, output: Collector) -> None:
    """Count the messages on each client's link by when they were published, by the capture's clock."""
    rows = received[(received["age_ns"] >= 0) & (received["delay_ns"] >= 0)]
    if not len(rows):
        return
    bins = (rows["received_ns"] - rows["age_ns"] - rows["delay_ns"]) // client_tables.BIN_NS
    starts = key_runs(bins, rows["route"])
    starts = np.arange(len(rows)) if starts is None else starts
    count, route = rows["last"] - rows["first"] + 1, rows["route"][starts]
    output.add(
        client_tables.MESSAGE_BINS,
        len(starts),
        client=routes["client"][route],
        role=routes["role"][route],
        bin=bins[starts],
        messages=np.add.reduceat(count, starts),
        resent=np.add.reduceat(count * (rows["resend_ns"] > 0), starts),
    )


def _by_client(rows: Rows, routes: Routes) -> dict[int, Rows]:
    rows = rows.copy()
    rows["client"] = routes["client"][rows["route"]]
    return {int(own["client"][0]): own for own in groups(rows, "client")}


def _count_deliveries(
    stream: int, deliveries: Rows, gaps: Rows, arrivals: Rows, routes: Routes, output: Collector
) -> None:
    sent_to, told, nothing = _by_client(deliveries, routes), _by_client(gaps, routes), np.arange(0)
    found = []
    for client in sent_to.keys() | told.keys():
        own, its_gaps = sent_to.get(client, deliveries.take(nothing)), told.get(client, gaps.take(nothing))
        found += [_outcomes(own, its_gaps, routes), _lost_between_connections(own, its_gaps, routes)]
        output.write(client_tables.CLIENT_OUTCOMES, (client,), *filter(any, found[-2:]))
        if not own["follows"].all():
            output.write(message_tables.FILTERING_CLIENTS, (stream,), client)
    outcomes, route = Outcomes(*map(sum, zip(*found, strict=True))), deliveries["route"]
    hidden = Outcomes()
    if routes["hides_packets"][route].any():
        # A snap length can hide deliveries without a trace, so any that are unaccounted for are in doubt.
        seen = [deliveries, arrivals]
        first, last = (np.concatenate([rows[end] for rows in seen]) for end in ("first", "last"))
        possible = int(last.max() - first.min() + 1) * len(np.unique(routes["subscriber"][route]))
        hidden = Outcomes(in_doubt=max(0, possible - outcomes.delivered - outcomes.undelivered))
        for client in sent_to if hidden.in_doubt else ():
            output.write(client_tables.CLIENT_OUTCOMES, (client,), hidden)
    output.write(message_tables.OUTCOMES, (stream,), outcomes, hidden)


def _time_deliveries(group: Group, deliveries: Rows, block: MessageBlock, output: Collector) -> None:
    latencies = block.paths.latencies(deliveries, deliveries["route"])
    count = (deliveries["last"] - deliveries["first"] + 1)[latencies.timed]
    timed = Rows(
        len(count), {"route": deliveries["route"][latencies.timed], "ns": latencies.ns, "count": count}
    )
    wholes = {
        client: Histogram.of(own["ns"], own["count"])
        for client, own in _by_client(timed, block.routes).items()
    }
    for client, (ns, weight) in wholes.items():
        output.add(client_tables.CLIENT_LATENCIES, len(ns), client=client, ns=ns, weight=weight)
    histograms = {Part.WHOLE: Histogram.merged(wholes.values())}
    histograms |= {part: Histogram.of(ns, count[latencies.traced]) for part, ns in latencies.parts.items()}
    for part, (ns, weight) in histograms.items():
        output.add(
            message_tables.STREAM_LATENCIES, len(ns), stream=group.key[0], part=part, ns=ns, weight=weight
        )
    write_interval_latencies(
        group.timeline, deliveries["received_ns"][latencies.timed], latencies.ns, count, output
    )


def _outcomes(deliveries: Rows, gaps: Rows, routes: Routes) -> Outcomes:
    """Count the delivered and undelivered messages, once for each subscriber over all its connections."""
    route, received = deliveries["route"], routes.received(deliveries)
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
    # A subscriber that received later messages may have had these too, if its ACK was lost with the broker
    # and they were not resent.
    _, subscriber = np.unique(routes["subscriber"][route], return_inverse=True)
    reached = np.zeros(len(route), np.int64)
    np.maximum.at(reached, subscriber[received], deliveries["last"][received])
    is_passed = deliveries["last"] < reached[subscriber]
    in_doubt = with_gaps(received | routes["has_holes"][route] | is_passed) - settled
    is_recent = deliveries["time_ns"] > routes["settled_ns"][route]
    under_way = outstanding + settled - with_gaps(received | ~is_recent)
    return Outcomes(delivered, outstanding + missed - delivered_anyway, in_doubt, under_way)


def _lost_between_connections(deliveries: Rows, gaps: Rows, routes: Routes) -> Outcomes:
    """Count the messages that were lost with a broker.

    No GAP names them. They show as a hole before the next connection's first batch."""
    if len(np.unique(routes["subscriber"])) == len(routes["subscriber"]):
        return Outcomes()
    gap_route = gaps["route"]
    first, last = map(np.append, routes.spans(deliveries), routes.spans(gaps))
    order = np.argsort(first, kind="stable")
    route = np.append(deliveries["route"], gap_route)[order]
    follows = np.append(deliveries["follows"], np.zeros(len(gaps), bool))[order]
    holes = first[order][1:] - np.maximum.accumulate(last[order])[:-1] - 1
    before, after = route[:-1], route[1:]
    is_same_subscriber = routes["subscriber"][before] == routes["subscriber"][after]
    counted = (holes > 0) & follows[1:] & (before != after) & is_same_subscriber
    # On a sealed connection it may be a new subscription, which was not owed what lies between.
    doubtful = counted & (routes["has_holes"][before] | (routes["has_holes"] | routes["is_sealed"])[after])
    return Outcomes(0, int(holes[counted].sum()), int(holes[doubtful].sum()))
