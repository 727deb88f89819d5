"""Sums up streams by publisher and by topic. A stream and an index identify a message on every link."""

from collections.abc import Sequence
from typing import Any

from pubsub_udp.analysis import results
from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.keys import fingerprint, hexadecimal
from pubsub_udp.analysis.stages import message_tables
from pubsub_udp.analysis.stages.hops import write_to_hops
from pubsub_udp.analysis.stages.message_tables import Outcomes, Part, Role, StreamChannel, TopicSummary
from pubsub_udp.analysis.stages.subscriptions import write_progress, write_unsent
from pubsub_udp.capture.columns import Column


def summarise_stream(group: Group, output: Collector) -> None:
    channels = group.rows(message_tables.STREAM_CHANNELS)
    messages = max(channel.last for channel in channels) - min(channel.first for channel in channels) + 1
    roles = {channel.role for channel in channels}
    name = _topic_name(channels)
    if roles == {Role.FORWARDING} and name.startswith("$"):
        return  # every client's arrival is announced to a rendezvous broker, on a topic of its own
    saw_publisher = Role.PUBLISHING in roles
    uncounted = Outcomes(in_doubt=sum(channel.was_cut_off for channel in channels))
    outcomes = Outcomes(*map(sum, zip(uncounted, *group.rows(message_tables.OUTCOMES), strict=True)))
    summary = TopicSummary(
        name,
        min(group.rows(message_tables.PUBLISHER_NAMES), default=None),
        published=messages if saw_publisher else 0,
        only_forwarded=0 if saw_publisher else messages,
        from_elsewhere=messages if Role.FORWARDING in roles and not saw_publisher else 0,
        left_capture=int(bool(group.rows(message_tables.LAST_SEEN_HOPS))),
        **outcomes._asdict(),
        provisional=int(any(channel.is_provisional for channel in channels)),
    )
    output.write(results.STREAMS, (), {"stream": group.key[0], "topic": name, "publisher": summary.publisher})
    write_to_topic(summary, group.array(message_tables.STREAM_LATENCIES), output)
    write_progress(name, channels, group, output)
    write_to_hops(summary.name, channels, group, output)


def write_to_topic(summary: TopicSummary, latencies: Column, output: Collector) -> None:
    """Add a summary to its topic and its publisher. `latencies` are rows as in STREAM_LATENCIES."""
    columns = {name: latencies[name] for name in ("part", "ns", "weight")}
    topic, publisher = fingerprint(summary.name), fingerprint(repr(summary.publisher))
    output.write(message_tables.TOPIC_SUMMARIES, (topic,), summary)
    output.add(message_tables.TOPIC_LATENCIES, len(latencies), topic=topic, **columns)
    output.write(message_tables.PUBLISHER_SUMMARIES, (topic, publisher), summary)
    output.add(
        message_tables.PUBLISHER_LATENCIES, len(latencies), topic=topic, publisher=publisher, **columns
    )


def summarise_topic(group: Group, output: Collector) -> None:
    summaries, latencies = (
        group.rows(message_tables.TOPIC_SUMMARIES),
        group.array(message_tables.TOPIC_LATENCIES),
    )
    write_unsent(group, output)
    histogram = {"latency_histogram": _part(latencies, Part.WHOLE).buckets_ms()}
    output.write(results.TOPICS, (), {"name": summaries[0].name} | _figures(summaries, latencies) | histogram)


def summarise_publisher(group: Group, output: Collector) -> None:
    summaries, latencies = (
        group.rows(message_tables.PUBLISHER_SUMMARIES),
        group.array(message_tables.PUBLISHER_LATENCIES),
    )
    names = {"topic": summaries[0].name, "publisher": summaries[0].publisher}
    output.write(results.PUBLISHERS, (), names | _figures(summaries, latencies))


def _figures(summaries: Sequence[TopicSummary], latencies: Column) -> dict[str, Any]:
    _, _, *counts = zip(*summaries, strict=True)
    total = TopicSummary("", None, *map(sum, counts))
    # The broker gives a classic publisher's messages a stream, so those two counts are of the same messages.
    published = total.published + max(total.published_classic, total.only_forwarded)
    if total.from_elsewhere > total.published_classic:
        published = 0  # The count is unknown, since a link carries only what somebody beyond it wants.
    undelivered = max(0, total.undelivered)
    # With no subscriber in sight, the capture may just have been taken elsewhere.
    is_certain = bool(undelivered or (total.delivered and not total.left_capture)) and not total.in_doubt
    if total.provisional and len(summaries) > 1:
        published, is_certain = 0, False  # one stream may be here under two ids
    elif total.provisional and undelivered:
        is_certain = False  # they may have been delivered on another connection, under the stream's own id
    parts = {
        name: _part(latencies, Part[name.upper()]).summary_with_mean_ms() for name in results.LATENCY_PARTS
    }
    return {
        "published": published or None,
        "delivered": total.delivered if is_certain or total.delivered else None,
        "undelivered": undelivered if is_certain else None,
        "latency_ms": _part(latencies, Part.WHOLE).summary_ms(),
        "latency_parts_ms": parts if any(parts.values()) else None,
        "queue_ms": _part(latencies, Part.QUEUE).summary_with_mean_ms(),
    }


def _part(latencies: Column, part: Part) -> Histogram:
    chosen = latencies["part"] == part
    return Histogram(latencies["ns"][chosen], latencies["weight"][chosen])


def name_by_number(number: int, sender: str) -> str:
    """Return a name for a topic whose real name the capture lacks.

    A number means something only on one connection. No real name has a `#`, which is a wildcard."""
    return f"#{number}@{sender}"


def _topic_name(channels: Sequence[StreamChannel]) -> str:
    if names := [channel.name for channel in channels if channel.name is not None]:
        return min(names)
    # A subscriber's channel is the better guide: it carries all publishers of its topic.
    _, connection, topic = min((-c.role, c.connection, c.topic) for c in channels)
    return name_by_number(topic, hexadecimal(connection))
