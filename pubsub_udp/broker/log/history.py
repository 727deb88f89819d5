"""Keeps the last messages of each topic in memory, for subscribers that come late."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from sortedcontainers import SortedList  # type: ignore[import-untyped]

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.batch_queue import BatchQueue, QueuedBatch
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.matching.filters import Filter

# Each step of a search gives the work done, and a topic's next batch if one is ready.
Search = Iterator[tuple[int, tuple[str, Batch] | None]]


class History:
    """Keeps whole batches, so a topic may hold a few messages more than its depth.

    When all topics together are over their limit, the batch that was published first goes.
    """

    def __init__(self, topic_bytes: int, total_bytes: int) -> None:
        self.bytes = 0
        self.evicted: Counter[str] = Counter(history_bytes=0, total_history_bytes=0)  # messages, by limit
        self.damaged: dict[str, int] = {}  # by topic: the offset at which the last hole in its history ends
        self.on_evicted: Callable[[str], None] = lambda topic: None
        self._topic_bytes = topic_bytes
        self._total_bytes = total_bytes
        self.topics: dict[str, BatchQueue] = {}
        # This sorts the topics by when their first batch was published. Batches do not arrive
        # in that order when they are read from a store, or when a topic moves here in a ring.
        self._by_age = SortedList()

    def add(self, topic: str, batch: QueuedBatch, depth: int) -> None:
        kept = self.topics.get(topic)
        if kept is None:
            kept = self.topics[topic] = BatchQueue()
            self._by_age.add((batch.born, topic))
        kept.append(batch)
        self.bytes += batch.weight
        self.trim(topic, depth)
        while self.bytes > self._total_bytes:
            _, oldest = self._by_age[0]
            self._evict(oldest, "total_history_bytes")

    def trim(self, topic: str, depth: int) -> None:
        """Apply the topic's own limits. What could never fit the total goes here, at no cost to others."""
        while kept := self.topics.get(topic):
            if kept.messages - kept.batches[0].messages >= depth:
                self._drop_first(topic)
            elif kept.weight > self._topic_bytes:
                self._evict(topic, "history_bytes")
            elif kept.batches[-1].weight > self._total_bytes:
                self._evict(topic, "total_history_bytes")
            else:
                return

    def oldest_offset(self, topic: str, default: int) -> int:
        return self.topics[topic].batches[0].offset if topic in self.topics else default

    def batches(self, topic: str) -> tuple[QueuedBatch, ...]:
        return tuple(self.topics[topic].batches)

    def _evict(self, topic: str, limit: str) -> None:
        self.evicted[limit] += self._drop_first(topic)
        self.on_evicted(topic)

    def _drop_first(self, topic: str) -> int:
        """Remove the topic's first batch, and return how many messages it had."""
        kept = self.topics[topic]
        batch = kept.pop_oldest()
        self.bytes -= batch.weight
        self._by_age.remove((batch.born, topic))
        if kept.batches:
            self._by_age.add((kept.batches[0].born, topic))
        else:
            del self.topics[topic]
        return batch.messages


def look_up(kept: Iterable[tuple[str, Sequence[QueuedBatch], int]], where: Filter, count: int) -> Search:
    """Find each topic's last `count` messages that match, given its batches and its history depth."""
    for topic, batches, depth in kept:
        found: list[Batch] = []
        wanted = count
        for queued in reversed(batches):
            if wanted <= 0 or depth <= 0:
                break
            opened, size = OpenedBatch(queued.decode()), queued.messages
            positions = [each for each in opened.positions_matching(where) if each >= size - depth][-wanted:]
            found += reversed(opened.parts(positions, bool(where)))
            wanted -= len(positions)
            depth -= size
            yield size, None
        for batch in reversed(found):
            yield 1, (topic, batch)
