"""Ties classic deliveries to publications of the same text at the same broker."""

from collections import Counter, defaultdict

import numpy as np

from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.parcels import Inbox, Outbox
from pubsub_udp.analysis.steps import tables
from pubsub_udp.analysis.steps.tables import ClassicMessage, TopicTally
from pubsub_udp.analysis.steps.topics import name_by_number, send_to_topic


def match_classic_text(inbox: Inbox, outbox: Outbox) -> None:
    publications: list[ClassicMessage] = []
    accounted_for: Counter[str] = Counter()  # publications that came before each subscriber's last delivery
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    latencies: dict[str, list[int]] = defaultdict(list)
    for message in sorted(inbox.notes(tables.CLASSIC_MESSAGES), key=lambda message: message[:4]):
        if not message.from_broker:
            publications.append(message)
            counts[_name(message)]["published_classic"] += 1
            continue
        # With several publications to choose from, a match would be a guess.
        origin = publications[-1] if len(publications) == accounted_for[message.client] + 1 else None
        accounted_for[message.client] = len(publications)
        if origin and None not in (origin.name, message.name) and origin.name != message.name:
            origin = None
        name = message.name or _name(origin or message)
        counts[name].update(offered=1, delivered=int(message.received))
        if origin and message.received:
            latencies[name].append(message.time_ns - origin.time_ns)
    for name, tally in counts.items():
        send_to_topic(TopicTally(name, **tally), Histogram.of(np.array(latencies[name], np.int64)), outbox)


def _name(message: ClassicMessage) -> str:
    return name_by_number(message.number, message.client) if message.name is None else message.name
