"""Lists the deliveries of one block of one stream's messages, for the table of messages."""

import numpy as np

from pubsub_udp.analysis import results
from pubsub_udp.analysis.parcels import Inbox, Outbox
from pubsub_udp.analysis.spans import merge_spans
from pubsub_udp.analysis.steps.message_tables import UNKNOWN, Part, Role
from pubsub_udp.analysis.steps.messages import MessageBlock, first_receipts
from pubsub_udp.analysis.steps.routes import Routes
from pubsub_udp.capture.columns import Column


def list_deliveries(inbox: Inbox, outbox: Outbox) -> None:
    if (block := MessageBlock.of(inbox)) is None:
        return
    routes = block.routes
    sent = routes.in_role(block.passages, Role.DELIVERING)
    is_received = routes.received(sent, routes.of(sent))
    deliveries = first_receipts(sent[is_received], routes)
    route = routes.of(deliveries)

    latencies = block.ways.latencies(deliveries, route)
    timed, traced = latencies.timed, latencies.timed[latencies.traced]
    low_ns, high_ns = block.ways.latency_range(deliveries.take(timed), route[timed], latencies)
    low_ns[_may_have_come_earlier(deliveries.take(timed), sent[~is_received], routes)] = 0
    hides_delays = deliveries["hides_delays"] | (routes["is_sealed"] & ~routes["is_stamped"])[route]
    low_ns[(hides_delays & (deliveries["last"] > deliveries["first"]))[timed]] = 0

    def spread(rows: Column, ns: Column) -> Column:
        column = np.full(len(deliveries), UNKNOWN)
        column[rows] = ns
        return column

    parts = {part: spread(traced, ns) for part, ns in latencies.parts.items()}
    last_hop = deliveries.take(timed)
    rows = results.DELIVERIES.of(
        len(deliveries),
        stream=inbox.key.owner,
        first=deliveries["first"],
        last=deliveries["last"],
        connection=routes["connection"][route],
        received_ns=deliveries["received_ns"],
        latency=spread(timed, latencies.ns),
        latency_low=spread(timed, low_ns),
        latency_high=spread(timed, high_ns),
        publisher=parts[Part.PUBLISHER],
        flight=spread(traced, latencies.parts[Part.NETWORK] - latencies.parts[Part.QUEUE]),
        queue=parts[Part.QUEUE],
        retransmission=parts[Part.RETRANSMISSION],
        broker=parts[Part.BROKER],
        last_hop_queue=spread(timed, last_hop["queue_ns"]),
        last_hop_retransmission=spread(timed, last_hop["resend_ns"]),
    )
    outbox.send(results.DELIVERIES, inbox.key, rows)


def _may_have_come_earlier(deliveries: Column, unanswered: Column, routes: Routes) -> Column:
    """Return which of them were also sent on a connection that broke, and may have lost only their ACK."""
    if not len(unanswered):
        return np.zeros(len(deliveries), bool)
    starts, ends = merge_spans(*routes.spans(unanswered, routes.of(unanswered)))
    first, last = routes.spans(deliveries, routes.of(deliveries))
    place = np.searchsorted(starts, last, side="right") - 1
    return np.asarray((place >= 0) & (first <= ends[place]))
