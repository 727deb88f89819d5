"""All links and topics together, in steps of time."""

from pubsub_udp.analysis import results
from pubsub_udp.analysis.histogram import Histogram, rounded
from pubsub_udp.analysis.parcels import Inbox, Outbox
from pubsub_udp.analysis.steps import message_tables
from pubsub_udp.analysis.timeline import Timeline
from pubsub_udp.capture.columns import Column


def send_interval_latencies(
    timeline: Timeline, time_ns: Column, latency_ns: Column, count: Column | int, outbox: Outbox
) -> None:
    if timeline.interval_ns:
        start_ns = timeline.interval_starts(time_ns)
        outbox.add(
            message_tables.INTERVAL_LATENCIES,
            len(time_ns),
            owner=start_ns,
            ns=rounded(latency_ns),
            weight=count,
        )


def sum_up_interval(inbox: Inbox, outbox: Outbox) -> None:
    start_ns, length_ns = inbox.key.owner, inbox.timeline.interval_ns
    assert length_ns is not None
    traffic = inbox.rows(message_tables.TRAFFIC)
    sent, judged, lost, retransmitted, hiding = (
        int(traffic[name].sum()) for name in ("sent", "judged", "lost", "retransmitted", "hiding")
    )
    size = int(inbox.rows(message_tables.GOODPUT)["size"].sum())
    latencies = Histogram.from_rows(inbox.rows(message_tables.INTERVAL_LATENCIES))
    row = {
        "start_ns": start_ns,
        "end_ns": start_ns + length_ns,
        "sent": sent,
        "lost": lost if judged else None,
        "retransmitted": retransmitted,
        "goodput_bps": size * 8e9 / length_ns if (judged or size) and not hiding else None,
        "delivered": int(latencies.weight.sum()),
        "latency_ms": latencies.summary_ms(),
    }
    outbox.note(results.INTERVALS, inbox.key, row)
