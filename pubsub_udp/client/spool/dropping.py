"""Drops a full spool's oldest messages, so that each subscriber can be told exactly how many it has missed.

The count of what is dropped goes to the next message of the same topic and recipient, which takes it to the
subscribers. So the newest of those always stays. A message that was sent stays too, since the broker may
have it, and then it would be counted as missed although it had arrived.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

from pubsub_udp.client.spool.storage import STREAM_OVERHEAD, SpoolStorage, StoredStream
from pubsub_udp.client.spool.topic import SpooledTopic
from pubsub_udp.errors import SpoolError
from pubsub_udp.wire.batch import UNKNOWN_COUNT

Age = tuple[int, float]  # a boot, and a time in it


class Candidate(NamedTuple):
    age: Age
    key: int
    weight: int
    dropped: int
    topic: SpooledTopic
    stream: StoredStream
    successor: int = 0  # a key


class DropQueue:
    """Keeps topics in the order of their oldest messages, so that a drop reads only the topics that it hits.

    A topic's place may be too early, since its messages leave by other ways too. That is corrected when it
    comes first.
    """

    def __init__(self, storage: SpoolStorage, includes: Callable[[SpooledTopic], bool]) -> None:
        self._storage = storage
        self._includes = includes
        self._heap: list[tuple[Age, int, SpooledTopic]] = []
        self._queued: set[SpooledTopic] = set()
        self._numbers = count()  # These break ties.

    def __len__(self) -> int:
        return len(self._heap)

    def add(self, topic: SpooledTopic) -> None:
        """Note that the topic may have a message to drop."""
        if topic not in self._queued and self._may_drop_from(topic):
            self._queued.add(topic)
            heapq.heappush(self._heap, (topic.waiting_since, next(self._numbers), topic))

    def prune(self) -> None:
        """Forget the topics that have nothing to drop."""
        self._heap = sorted(each for each in self._heap if self._may_drop_from(each[2]))
        self._queued = {topic for _, _, topic in self._heap}

    def drop_oldest(self, weight: float) -> list[Candidate]:
        """Drop messages until that weight is free or none may go, and return them."""
        dropped, counts, by_stream = [], Counter[int](), Counter[StoredStream]()
        emptied: list[SpooledTopic] = []
        try:
            for each in self._oldest_first(emptied):
                missed = counts[each.successor] + 1 + each.dropped + counts.pop(each.key, 0)
                counts[each.successor] = min(missed, UNKNOWN_COUNT)
                dropped.append(each)
                by_stream[each.stream] += 1
                weight -= each.weight + STREAM_OVERHEAD * (by_stream[each.stream] == each.stream.count)
                if weight <= 0:
                    break
            if dropped:
                self._storage.drop([each.key for each in dropped], counts)
        except SpoolError:
            for topic in emptied:  # Their messages are still there.
                self.add(topic)
            raise
        for each in dropped:
            each.topic.subtract(each.stream, 1, each.weight)
        return dropped

    def _may_drop_from(self, topic: SpooledTopic) -> bool:
        return topic.count > 1 and self._includes(topic)

    def _oldest_first(self, emptied: list[SpooledTopic]) -> Iterator[Candidate]:
        """Yield the candidates of all topics. A topic that has no more moves from the queue to `emptied`."""
        heap = self._heap
        readers: dict[SpooledTopic, Iterator[Candidate]] = {}
        upcoming: dict[SpooledTopic, Candidate] = {}
        while heap:
            age, number, topic = heap[0]
            if age < topic.waiting_since:
                heapq.heapreplace(heap, (topic.waiting_since, number, topic))
                continue
            if topic in upcoming:
                yield upcoming.pop(topic)
            elif self._may_drop_from(topic):
                readers[topic] = _candidates(topic)
            if topic in readers and (candidate := next(readers[topic], None)):
                upcoming[topic] = candidate
                heapq.heapreplace(heap, (candidate.age, number, topic))
            else:
                self._queued.remove(heapq.heappop(heap)[2])
                emptied.append(topic)


def _candidates(topic: SpooledTopic) -> Iterator[Candidate]:
    latest: dict[bytes, Candidate] = {}  # by recipient
    for stream, row in topic.rows(is_unsent=True):
        if not row.is_damaged:  # A damaged one is reported when its turn comes.
            if before := latest.get(row.recipient):
                yield before._replace(successor=row.key)
            age = stream.boot, row.time
            latest[row.recipient] = Candidate(age, row.key, row.weight, row.dropped, topic, stream)
