"""Sums up all links and topics together, in steps of time."""

from pubsub_udp.analysis import results
from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.histogram import Histogram, rounded
from pubsub_udp.analysis.stages import message_tables
from pubsub_udp.analysis.timeline import Timeline
from pubsub_udp.capture.columns import Column


def write_interval_latencies(
    timeline: Timeline, time_ns: Column, latency_ns: Column, count: Column | int, output: Collector
) -> None:
    if timeline.interval_ns:
        start_ns = timeline.interval_starts(time_ns)
        output.add(
            message_tables.INTERVAL_LATENCIES,
            len(time_ns),
            start_ns=start_ns,
            ns=rounded(latency_ns),
            weight=count,
        )


def summarise_interval(group: Group, output: Collector) -> None:
    (start_ns,), length_ns = group.key, group.timeline.interval_ns
    assert length_ns is not None
    traffic = group.array(message_tables.TRAFFIC)
    sent, judged, lost, retransmitted, hiding = (
        int(traffic[name].sum()) for name in ("sent", "judged", "lost", "retransmitted", "hiding")
    )
    size = int(group.array(message_tables.GOODPUT)["size"].sum())
    latencies = Histogram.from_rows(group.array(message_tables.INTERVAL_LATENCIES))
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
    output.write(results.INTERVALS, (), row)
