"""From streams to publishers and topics. A stream and an index identify a message on every link."""

from collections.abc import Sequence
from typing import Any

from pubsub_udp.analysis import results
from pubsub_udp.analysis.grouping import fingerprint, hexadecimal
from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.parcels import Inbox, Key, Outbox
from pubsub_udp.analysis.steps import message_tables
from pubsub_udp.analysis.steps.hops import send_to_hops
from pubsub_udp.analysis.steps.message_tables import Carrier, Outcomes, Part, Role, TopicTally
from pubsub_udp.capture.columns import Column


def sum_up_stream(inbox: Inbox, outbox: Outbox) -> None:
    carriers = inbox.notes(message_tables.CARRIERS)
    messages = max(carrier.last for carrier in carriers) - min(carrier.first for carrier in carriers) + 1
    roles = {carrier.role for carrier in carriers}
    name = _topic_name(carriers)
    if roles == {Role.FORWARDING} and name.startswith("$"):
        return  # every client's arrival is announced to a rendezvous broker, on a topic of its own
    saw_publisher = Role.PUBLISHING in roles
    uncounted = Outcomes(in_doubt=sum(carrier.was_cut_off for carrier in carriers))
    outcomes = Outcomes(*map(sum, zip(uncounted, *inbox.notes(message_tables.OUTCOMES), strict=True)))
    tally = TopicTally(
        name,
        min(inbox.notes(message_tables.PUBLISHER_NAMES), default=None),
        published=messages if saw_publisher else 0,
        only_forwarded=0 if saw_publisher else messages,
        from_elsewhere=messages if Role.FORWARDING in roles and not saw_publisher else 0,
        left_capture=bool(inbox.notes(message_tables.LAST_SEEN_HOPS)),
        **outcomes._asdict(),
        provisional=any(carrier.is_provisional for carrier in carriers),
    )
    outbox.note(
        results.STREAMS, inbox.key, {"stream": inbox.key.owner, "topic": name, "publisher": tally.publisher}
    )
    send_to_topic(tally, inbox.rows(message_tables.STREAM_LATENCIES), outbox)
    send_to_hops(tally.name, carriers, inbox, outbox)


def send_to_topic(tally: TopicTally, latencies: Column, outbox: Outbox) -> None:
    """`latencies` are rows as in STREAM_LATENCIES."""
    columns = {name: latencies[name] for name in ("part", "ns", "weight")}
    for tallies, sums, owner in (
        (message_tables.TOPIC_TALLIES, message_tables.TOPIC_LATENCIES, fingerprint(tally.name)),
        (message_tables.PUBLISHER_TALLIES, message_tables.PUBLISHER_LATENCIES, fingerprint(repr(tally[:2]))),
    ):
        outbox.note(tallies, Key(owner), tally)
        outbox.add(sums, len(latencies), owner=owner, **columns)


def sum_up_topic(inbox: Inbox, outbox: Outbox) -> None:
    tallies, latencies = inbox.notes(message_tables.TOPIC_TALLIES), inbox.rows(message_tables.TOPIC_LATENCIES)
    histogram = {"latency_histogram": _part(latencies, Part.WHOLE).buckets_ms()}
    outbox.note(
        results.TOPICS, inbox.key, {"name": tallies[0].name} | _figures(tallies, latencies) | histogram
    )


def sum_up_publisher(inbox: Inbox, outbox: Outbox) -> None:
    tallies, latencies = (
        inbox.notes(message_tables.PUBLISHER_TALLIES),
        inbox.rows(message_tables.PUBLISHER_LATENCIES),
    )
    names = {"topic": tallies[0].name, "publisher": tallies[0].publisher}
    outbox.note(results.PUBLISHERS, inbox.key, names | _figures(tallies, latencies))


def _figures(tallies: Sequence[TopicTally], latencies: Column) -> dict[str, Any]:
    _, _, *counts = zip(*tallies, strict=True)
    total = TopicTally("", None, *map(sum, counts))
    # The broker gives a classic publisher's messages a stream, so those two counts are of the same messages.
    published = total.published + max(total.published_classic, total.only_forwarded)
    if total.from_elsewhere > total.published_classic:
        published = 0  # a link carries only what somebody beyond it wants
    undelivered = max(0, total.undelivered)
    # With no subscriber in sight, the capture may just have been taken elsewhere.
    is_certain = bool(undelivered or (total.delivered and not total.left_capture)) and not total.in_doubt
    if total.provisional and len(tallies) > 1:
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
    """Numbers mean something only to one connection. No real name has a `#`, which is a wildcard."""
    return f"#{number}@{sender}"


def _topic_name(carriers: Sequence[Carrier]) -> str:
    if names := [carrier.name for carrier in carriers if carrier.name is not None]:
        return min(names)
    # A subscriber's channel is the better guide: it carries all publishers of its topic.
    _, connection, topic = min((-c.role, c.connection, c.topic) for c in carriers)
    return name_by_number(topic, hexadecimal(connection))
