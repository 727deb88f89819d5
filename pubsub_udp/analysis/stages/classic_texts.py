"""Ties classic deliveries to publications of the same text at the same broker."""

from collections import Counter, defaultdict

import numpy as np

from pubsub_udp.analysis import results
from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.stages import classic_tables, message_tables
from pubsub_udp.analysis.stages.classic_tables import ClassicMessage
from pubsub_udp.analysis.stages.intervals import write_interval_latencies
from pubsub_udp.analysis.stages.message_tables import Part, TopicSummary
from pubsub_udp.analysis.stages.topics import name_by_number, write_to_topic


def match_classic_text(group: Group, output: Collector) -> None:
    publications: list[ClassicMessage] = []
    # For each subscriber, this counts the publications that came before its last delivery.
    accounted_for: Counter[str] = Counter()
    counts: dict[tuple[str, str | None], Counter[str]] = defaultdict(Counter)  # by topic and publisher
    latencies: dict[tuple[str, str | None], list[tuple[int, int, int]]] = defaultdict(list)
    for message in sorted(group.rows(classic_tables.CLASSIC_MESSAGES), key=lambda message: message[:4]):
        if not message.from_broker:
            publications.append(message)
            counts[_name(message), message.client]["published_classic"] += 1
            continue
        # With several publications to choose from, a match would be a guess.
        origin = publications[-1] if len(publications) == accounted_for[message.client] + 1 else None
        accounted_for[message.client] = len(publications)
        if origin and None not in (origin.name, message.name) and origin.name != message.name:
            origin = None
        source = (message.name or _name(origin or message), origin.client if origin else None)
        counts[source]["delivered" if message.received else "undelivered"] += 1
        parts = _parts(origin, message) if origin else {}
        if message.received:
            durations = map(parts.get, (Part.WHOLE, Part.NETWORK, Part.RETRANSMISSION, Part.BROKER))
            output.write(
                results.CLASSIC_DELIVERIES,
                (),
                results.ClassicDelivery(*source, message.client, message.time_ns, *durations),
            )
        if origin and message.received:
            latencies[source] += [(part, ns, 1) for part, ns in parts.items()]
            time_ns, latency_ns = np.array([[message.time_ns], [parts[Part.WHOLE]]])
            write_interval_latencies(group.timeline, time_ns, latency_ns, 1, output)
    for (name, publisher), summary in counts.items():
        rows = np.array(latencies[name, publisher], message_tables.STREAM_LATENCIES.dtype)
        write_to_topic(TopicSummary(name, publisher, **summary), rows, output)


def _parts(origin: ClassicMessage, delivery: ClassicMessage) -> dict[Part, int]:
    """Return a latency and its parts.

    Classic packets carry no age, so the wait in the publisher is unknown."""
    whole_ns = max(0, delivery.time_ns - origin.time_ns)
    network_ns = min(whole_ns, origin.flight_ns + delivery.flight_ns)
    resend_ns = min(whole_ns - network_ns, origin.resend_ns + delivery.resend_ns)
    return {
        Part.WHOLE: whole_ns,
        Part.NETWORK: network_ns,
        Part.RETRANSMISSION: resend_ns,
        Part.BROKER: whole_ns - network_ns - resend_ns,
    }


def _name(message: ClassicMessage) -> str:
    return name_by_number(message.number, message.client) if message.name is None else message.name
