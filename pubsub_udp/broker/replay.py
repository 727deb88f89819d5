"""The last few batches of all topics, for subscribers that come back after their publishers."""

from collections import deque
from collections.abc import Iterable, Iterator

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.history import Step
from pubsub_udp.broker.selection import OpenedBatch
from pubsub_udp.broker.wish import Wish
from pubsub_udp.wire.control import Cursor


class ReplayBuffer:
    def __init__(self, max_bytes: int, max_age: float) -> None:
        self._max_bytes = max_bytes
        self._max_age = max_age
        self._bytes = 0
        self._by_topic: dict[str, deque[Batch]] = {}
        self._arrivals: deque[str] = deque()

    @property
    def topics(self) -> Iterable[str]:
        return self._by_topic

    def add(self, topic: str, batch: Batch) -> None:
        if topic not in self._by_topic:
            self._by_topic[topic] = deque()
        self._by_topic[topic].append(batch)
        self._arrivals.append(topic)
        self._bytes += batch.weight
        while self._bytes > self._max_bytes:
            self._drop_oldest()

    def since(self, topic: str, time: float) -> list[Batch]:
        return [batch for batch in self._by_topic.get(topic, ()) if batch.arrived >= time]

    def expire(self, now: float) -> None:
        while self._arrivals and now - self._by_topic[self._arrivals[0]][0].arrived > self._max_age:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        topic = self._arrivals.popleft()
        batches = self._by_topic[topic]
        self._bytes -= batches.popleft().weight
        if not batches:
            del self._by_topic[topic]


def replay(
    recent: Iterable[tuple[str, list[Batch]]], wish: Wish, cursors: Iterable[Cursor]
) -> Iterator[Step]:
    reached = {cursor.stream: cursor.reached for cursor in cursors}
    for topic, batches in recent:
        for batch in batches:
            is_for_it = batch.head.handling.recipient in (None, wish.client)
            if is_for_it and batch.head.last > reached.get(batch.head.stream, 0):
                yield from ((1, (topic, part)) for part in OpenedBatch(batch).narrowed(wish.where))
            yield batch.head.messages if wish.where else 1, None
