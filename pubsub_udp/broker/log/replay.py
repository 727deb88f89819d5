"""Keeps the latest batches of this broker's publishers, for subscribers and brokers that come back late.

One limit in bytes and one in age hold for all topics together. The oldest batch goes first.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.batch_queue import BatchQueue, QueuedBatch
from pubsub_udp.broker.log.history import Search
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.selector import Selector
from pubsub_udp.wire.control import Cursor

MAX_DROPPED_TOPICS: Final = 10_000


class ReplayBuffer:
    def __init__(self, max_bytes: int, max_age: float) -> None:
        self._max_bytes = max_bytes
        self._max_age = max_age
        self._bytes = 0
        self._by_topic: dict[str, BatchQueue] = {}
        self._arrivals: deque[str] = deque()
        self._dropped_at: OrderedDict[str, float] = OrderedDict()  # by topic, the oldest first
        self._others_dropped_at: float | None = None

    @property
    def topics(self) -> Iterable[str]:
        return self._by_topic

    def add(self, topic: str, batch: QueuedBatch) -> None:
        if topic not in self._by_topic:
            self._by_topic[topic] = BatchQueue()
        self._by_topic[topic].append(batch)
        self._bytes += batch.weight
        self._arrivals.append(topic)
        while self._bytes > self._max_bytes:
            self._drop_oldest()

    def since(self, topic: str, time: float) -> Iterator[Batch]:
        """Return what is held now. Each batch is decoded when it is reached, so a search can go in slices."""
        batches = self._by_topic[topic].batches if topic in self._by_topic else ()
        return map(QueuedBatch.decode, [batch for batch in batches if batch.arrived >= time])

    def last_dropped(self) -> Iterator[tuple[str | None, float]]:
        """Yield each topic with the arrival of its last batch that is gone. None stands for any topic."""
        if self._others_dropped_at is not None:
            yield None, self._others_dropped_at
        yield from self._dropped_at.items()

    def expire(self, now: float) -> None:
        while self._arrivals and now - self._by_topic[self._arrivals[0]].batches[0].arrived > self._max_age:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        topic = self._arrivals.popleft()
        queue = self._by_topic[topic]
        batch = queue.pop_oldest()
        self._bytes -= batch.weight
        if not queue.batches:
            del self._by_topic[topic]
        if not batch.is_addressed and topic[0] != "$":
            self._dropped_at[topic] = batch.arrived
            self._dropped_at.move_to_end(topic)
            if len(self._dropped_at) > MAX_DROPPED_TOPICS:
                _, self._others_dropped_at = self._dropped_at.popitem(last=False)


def replay(
    recent: Iterable[tuple[str, Iterable[Batch]]], selector: Selector, cursors: Iterable[Cursor]
) -> Search:
    """Yield the cost of each step, and each selected batch that the subscriber's cursors have not passed."""
    reached = {cursor.stream: cursor.reached for cursor in cursors}
    for topic, batches in recent:
        for batch in batches:
            is_for_it = batch.head.handling.recipient in (None, selector.client)
            if is_for_it and batch.head.last > reached.get(batch.head.stream, 0):
                for part in OpenedBatch(batch).narrowed(selector.where):
                    yield 1, (topic, part)
            yield batch.head.messages if selector.where else 1, None
