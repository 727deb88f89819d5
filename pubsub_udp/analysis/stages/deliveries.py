"""Lists the deliveries of one block of one stream's messages, for the table of messages."""

import numpy as np

from pubsub_udp.analysis import results
from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.stages.message_tables import UNKNOWN, Part, Role
from pubsub_udp.analysis.stages.messages import MessageBlock
from pubsub_udp.analysis.stages.receipts import first_receipts
from pubsub_udp.capture.columns import Column


def list_deliveries(group: Group, output: Collector) -> None:
    block = MessageBlock.of(group)
    routes = block.routes
    sent = routes.in_role(block.transfers, Role.DELIVERING)
    deliveries = first_receipts(sent, routes.received(sent), routes)
    if (index := group.timeline.message) is not None:
        deliveries = deliveries.take(
            np.flatnonzero((deliveries["first"] <= index) & (index <= deliveries["last"]))
        )
    route = deliveries["route"]

    latencies = block.paths.latencies(deliveries, route)
    timed, traced = latencies.timed, latencies.timed[latencies.traced]
    last_hop = deliveries.take(timed)
    low_ns, high_ns = block.paths.latency_range(last_hop, route[timed], latencies)
    hides_delays = deliveries["hides_delays"] | (routes["is_sealed"] & ~routes["is_stamped"])[route]
    low_ns[(hides_delays & (deliveries["last"] > deliveries["first"]))[timed]] = 0
    # Near the receiver, it is only inferred which of the lost datagrams' records a symbol has recovered.
    is_inferred = (routes["has_repair"] & ~routes["is_seen_at_sender"])[route]
    low_ns = np.maximum(low_ns - (deliveries["resend_ns"] * is_inferred)[timed], 0)

    def spread(rows: Column, ns: Column) -> Column:
        column = np.full(len(deliveries), UNKNOWN)
        column[rows] = ns
        return column

    parts = {part: spread(traced, ns) for part, ns in latencies.parts.items()}
    rows = results.DELIVERIES.of(
        len(deliveries),
        stream=group.key[0],
        first=deliveries["first"],
        last=deliveries["last"],
        connection=routes["connection"][route],
        received_ns=deliveries["received_ns"],
        latency_ns=spread(timed, latencies.ns),
        latency_low_ns=spread(timed, low_ns),
        latency_high_ns=spread(timed, high_ns),
        publisher_ns=parts[Part.PUBLISHER],
        flight_ns=spread(traced, latencies.parts[Part.NETWORK] - latencies.parts[Part.QUEUE]),
        queue_ns=parts[Part.QUEUE],
        retransmission_ns=parts[Part.RETRANSMISSION],
        broker_ns=parts[Part.BROKER],
        last_hop_queue_ns=spread(timed, last_hop["queue_ns"]),
        last_hop_retransmission_ns=spread(timed, last_hop["resend_ns"]),
    )
    output.write_array(results.DELIVERIES, (), rows)
