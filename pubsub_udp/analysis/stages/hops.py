"""Measures what crossed from broker to broker in each block of a stream, and sums it up by topic and hop."""

from collections.abc import Sequence

import numpy as np

from pubsub_udp.analysis import results
from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.keys import fingerprint
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.spans import count_indices
from pubsub_udp.analysis.stages import link_tables, message_tables
from pubsub_udp.analysis.stages.message_paths import UNSEEN, MessagePaths, Parts, youngest_copies
from pubsub_udp.analysis.stages.message_tables import HopCounts, HopSummary, Part, StreamChannel
from pubsub_udp.analysis.stages.routes import Routes
from pubsub_udp.capture.columns import Column


def measure_hops(stream: int, forwards: Rows, routes: Routes, paths: MessagePaths, output: Collector) -> None:
    route = forwards["route"]
    # On a link, `previous` is the publisher's, so it cannot tell what a batch that the capture lacks held.
    received = routes.received(forwards) & (forwards["age_ns"] >= 0)
    hop_of_forward, hop_of_arrival = routes["hop"][route], routes["hop"][paths.route]
    for hop in np.unique(hop_of_forward).tolist():
        own = hop_of_forward == hop
        timed = youngest_copies(paths.arrivals, np.flatnonzero(hop_of_arrival == hop))
        unsure = _write_delays(stream, hop, timed, paths, output)
        messages = _count(forwards[own & received])
        unacknowledged = _count(forwards[own]) - messages
        in_doubt = unacknowledged * bool(routes["has_holes"][route[own]].any())
        counts = HopCounts(
            hop, messages, _count(forwards[own & forwards["resent"]]), unacknowledged, in_doubt, unsure
        )
        output.write(message_tables.STREAM_HOP_COUNTS, (stream,), counts)


def _count(transfers: Rows) -> int:
    return count_indices(transfers["first"], transfers["last"])


def _write_delays(stream: int, hop: int, rows: Column, paths: MessagePaths, output: Collector) -> int:
    """Write a hop's delays. Return how many of the rows do not show their wait for a retransmission."""
    transfers, before = paths.arrivals.take(rows), paths.before[rows]
    count = transfers["last"] - transfers["first"] + 1

    def write(chosen: Column, parts: Parts) -> None:
        for part, samples in parts.items():
            ns, weight = Histogram.of(samples, count[chosen])
            output.add(
                message_tables.STREAM_HOP_DELAYS,
                len(ns),
                stream=stream,
                hop=hop,
                part=part,
                ns=ns,
                weight=weight,
            )

    traced = before != UNSEEN
    parts, _ = paths.last_hop(transfers[traced], before[traced])
    del parts[Part.QUEUE]
    write(traced, parts | {Part.WHOLE: np.sum(list(parts.values()), axis=0)})
    write(~traced, {Part.NETWORK: transfers["delay_ns"][~traced]})
    sure = ~traced & transfers["saw_departure"]
    write(sure, {Part.RETRANSMISSION: transfers["resend_ns"][sure]})
    write(np.arange(len(rows)), {Part.AGE: paths.ages_ns(rows)})
    return int((~traced & ~sure).sum())


def write_to_hops(topic: str, channels: Sequence[StreamChannel], group: Group, output: Collector) -> None:
    """Pass the counts and delays of the stream in `group` on to the hops of its topic."""
    if not (counted := group.rows(message_tables.STREAM_HOP_COUNTS)):
        return
    hops = {hop.id: hop for hop in sorted((c.hop for c in channels if c.hop), key=_addresses, reverse=True)}
    key = fingerprint(topic)
    last_seen = set(group.rows(message_tables.LAST_SEEN_HOPS))
    for counts in counted:
        hop = counts.hop
        output.write(
            message_tables.HOP_SUMMARIES, (key, hop), HopSummary(topic, hops[hop], counts, hop in last_seen)
        )
    delays = group.array(message_tables.STREAM_HOP_DELAYS)
    columns = {name: delays[name] for name in message_tables.STREAM_HOP_DELAYS.columns}
    output.add(message_tables.HOP_DELAYS, len(delays), topic=key, **columns)


def _addresses(hop: link_tables.Hop) -> tuple[str, str]:
    return hop.src, hop.dst


def summarise_hop(group: Group, output: Collector) -> None:
    summaries, delays = group.rows(message_tables.HOP_SUMMARIES), group.array(message_tables.HOP_DELAYS)
    total = HopCounts(*map(sum, zip(*(summary.counts for summary in summaries), strict=True)))
    times = {
        part: Histogram.from_rows(delays[delays["part"] == part]).summary_with_mean_ms() for part in Part
    }
    if total.unsure_resends and not times[Part.WHOLE]:
        times[Part.RETRANSMISSION] = None  # The only samples are of messages that needed no retransmission.
    parts = {name: times[Part[name.upper()]] for name in results.HOP_PARTS}
    row = {
        "topic": summaries[0].topic,
        **min((summary.hop for summary in summaries), key=_addresses)._asdict(),
        "messages": total.messages or None,
        "resent": total.resent,
        "unacknowledged": None if total.in_doubt else total.unacknowledged,
        "delay_ms": times[Part.WHOLE],
        "delay_parts_ms": parts if any(parts.values()) else None,
        "age_ms": times[Part.AGE],
        "leaves_capture": any(summary.leaves_capture for summary in summaries),
    }
    output.write(results.HOPS, (), row)
