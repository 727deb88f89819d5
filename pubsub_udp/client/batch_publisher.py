"""Publishes batches that are already made, and reports each one's fate. A ring's MQTT sessions use it."""

from collections import deque
from collections.abc import Callable
from random import Random

from pubsub_udp.client.publisher import MAX_STREAMS, Publisher
from pubsub_udp.client.stream import SentBatch, Stream
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import Code, Outcome

OnOutcome = Callable[[Outcome, float], None]


class BatchPublisher(Publisher):
    def __init__(self, name: str, random: Random, changed: set[object]) -> None:
        super().__init__(name, random, changed)
        self._unconfirmed: dict[Stream, deque[tuple[int, OnOutcome]]] = {}  # with their last indices

    def add(self, topic: str, salt: int, body: bytes, last: int, then: OnOutcome, now: float) -> bool:
        """Take the batch, or return False while the topic's former stream is unconfirmed."""
        stream = self._streams.get(topic)
        if stream and stream.creation.request != salt:
            if stream in self.busy:
                return False
            self._retire(stream, now)
        elif stream is None and len(self._streams) >= MAX_STREAMS:
            if (idle := next((each for each in self._streams.values() if not each.weight), None)) is None:
                return False
            self._retire(idle, now)
        stream = self._streams.get(topic) or self._streams.setdefault(topic, Stream(topic, salt, self._name))
        stream.add_batch(SentBatch(last, body, now, NEVER, len(body)))  # It is resent however late.
        self._weight += len(body)
        self._unconfirmed.setdefault(stream, deque()).append((last, then))
        self.busy[stream] = None
        self._wake(stream)
        return True

    def on_outcome(self, connection: Connection, channel: int, outcome: Outcome, now: float) -> None:
        stream = self._by_channel.get((connection, channel))
        super().on_outcome(connection, channel, outcome, now)
        if stream is None or (waiting := self._unconfirmed.get(stream)) is None:
            return
        has_failed = outcome.code not in (Code.OK, Code.UNAVAILABLE)
        while waiting and (waiting[0][0] <= outcome.request or has_failed):
            last, then = waiting.popleft()
            then(Outcome(0) if last <= outcome.request else outcome, now)
        if not waiting:
            self._unconfirmed.pop(stream, None)

    def fail(self, stream: Stream, cause: str, now: float) -> None:
        """Keep no error for a flush, since `on_outcome` reports the refusal."""
        self._weight -= stream.weight
        self._retire(stream, now)
