"""From streams to topics. A stream and an index identify a message on every link that it crosses."""

from collections.abc import Sequence

from pubsub_udp.analysis.grouping import fingerprint, groups, hexadecimal
from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.parcels import Inbox, Key, Outbox
from pubsub_udp.analysis.spans import count_indices
from pubsub_udp.analysis.steps import tables
from pubsub_udp.analysis.steps.tables import Carrier, TopicTally


def sum_up_stream(inbox: Inbox, outbox: Outbox) -> None:
    carriers = inbox.notes(tables.CARRIERS)
    messages = max(carrier.last for carrier in carriers) - min(carrier.first for carrier in carriers) + 1
    saw_publisher = not all(carrier.from_listener for carrier in carriers)
    offered = delivered = in_doubt = 0
    for spans in groups(inbox.rows(tables.SUBSCRIBER_SPANS), "subscriber"):
        received = spans[spans["received"]]
        its_offered = count_indices(spans["first"], spans["last"])
        its_delivered = count_indices(received["first"], received["last"])
        offered += its_offered
        delivered += its_delivered
        in_doubt += its_offered - its_delivered if spans["has_holes"].any() else 0
    tally = TopicTally(
        _topic_name(carriers),
        published=messages if saw_publisher else 0,
        only_forwarded=0 if saw_publisher else messages,
        offered=offered,
        delivered=delivered,
        in_doubt=in_doubt,
    )
    latencies = inbox.rows(tables.STREAM_LATENCIES)
    send_to_topic(tally, Histogram(latencies["ns"], latencies["weight"]), outbox)


def send_to_topic(tally: TopicTally, latencies: Histogram, outbox: Outbox) -> None:
    key = Key(fingerprint(tally.name))
    outbox.note(tables.TOPIC_TALLIES, key, tally)
    rows = tables.TOPIC_LATENCIES.of(len(latencies.ns), ns=latencies.ns, weight=latencies.weight)
    outbox.send(tables.TOPIC_LATENCIES, key, rows)


def sum_up_topic(inbox: Inbox, outbox: Outbox) -> None:
    names, *counts = zip(*inbox.notes(tables.TOPIC_TALLIES), strict=True)
    total = TopicTally(names[0], *map(sum, counts))
    latencies = inbox.rows(tables.TOPIC_LATENCIES)
    # The broker gives a classic publisher's messages a stream, so those two counts are of the same messages.
    published = total.published + max(total.published_classic, total.only_forwarded)
    # With no subscriber in sight, the capture may just have been taken elsewhere.
    is_certain = total.offered > 0 and not total.in_doubt
    topic = {
        "name": total.name,
        "published": published or None,
        "delivered": total.delivered if is_certain or total.delivered else None,
        "undelivered": total.offered - total.delivered if is_certain else None,
        "latency_ms": Histogram(latencies["ns"], latencies["weight"]).summary_ms(),
    }
    outbox.note(tables.TOPIC_RESULTS, inbox.key, topic)


def name_by_number(number: int, sender: str) -> str:
    """Numbers mean something only to one connection. No real name has a `#`, which is a wildcard."""
    return f"#{number}@{sender}"


def _topic_name(carriers: Sequence[Carrier]) -> str:
    if names := [carrier.name for carrier in carriers if carrier.name is not None]:
        return min(names)
    # A subscriber's channel is the better guide: it carries all publishers of its topic.
    _, connection, topic = min((not c.from_listener, c.connection, c.topic) for c in carriers)
    return name_by_number(topic, hexadecimal(connection))
