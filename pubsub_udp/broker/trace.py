"""Collects a broker's routing decisions for the `$trace` topic, while somebody subscribes to that."""

from typing import Any

from pubsub_udp.broker.batch import Batch
from pubsub_udp.wire.control import TRACE_TOPIC


class Trace:
    def __init__(self) -> None:
        self.watchers = 0
        self.events: list[dict[str, Any]] = []

    def note(self, action: str, what: str, topic: str, **details: object) -> None:
        if self.watchers:
            given = {key: value for key, value in details.items() if value not in (None, "")}
            self.events.append({"action": action, "what": what, "topic": topic, **given})

    def note_batch(self, action: str, topic: str, batch: Batch, **details: object) -> None:
        if self.watchers and topic != TRACE_TOPIC:
            head = batch.head
            indices = {"client": head.publisher, "first": head.first, "last": head.last}
            self.note(action, "publication", topic, **indices, **details)
