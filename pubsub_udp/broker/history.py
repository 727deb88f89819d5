"""The last messages of each topic, for subscribers that come late."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.selection import OpenedBatch
from pubsub_udp.matching.filters import Filter

Step = tuple[int, tuple[str, Batch] | None]  # the work done, and a topic's next batch if one is ready


class _Kept:
    """Whole batches, so the oldest may hold a few messages more than the depth."""

    def __init__(self) -> None:
        self.batches: deque[Batch] = deque()
        self.messages = 0
        self.bytes = 0


class History:
    def __init__(self, topic_bytes: int, total_bytes: int) -> None:
        self.bytes = 0
        self._topic_bytes = topic_bytes
        self._total_bytes = total_bytes
        self._by_topic: dict[str, _Kept] = {}

    @property
    def topics(self) -> Collection[str]:
        return self._by_topic

    def add(self, topic: str, batch: Batch, depth: int) -> None:
        kept = self._by_topic.get(topic) or self._by_topic.setdefault(topic, _Kept())
        kept.batches.append(batch)
        self._account(kept, batch, 1)
        self.trim(topic, depth)

    def trim(self, topic: str, depth: int) -> None:
        kept = self._by_topic.get(topic)
        while kept and (
            kept.messages - kept.batches[0].head.messages >= depth
            or kept.bytes > self._topic_bytes
            or self.bytes > self._total_bytes
        ):
            self._account(kept, kept.batches.popleft(), -1)
            if not kept.batches:
                del self._by_topic[topic]
                return

    def oldest(self, topic: str) -> Batch | None:
        return self._by_topic[topic].batches[0] if topic in self._by_topic else None

    def batches(self, topic: str) -> list[Batch]:
        return list(self._by_topic[topic].batches)

    def _account(self, kept: _Kept, batch: Batch, sign: int) -> None:
        kept.messages += sign * batch.head.messages
        kept.bytes += sign * batch.weight
        self.bytes += sign * batch.weight


def look_up(kept: Iterable[tuple[str, list[Batch], int]], where: Filter, count: int) -> Iterator[Step]:
    """For each topic with its batches and depth: the last `count` messages that match, within that depth."""
    for topic, batches, depth in kept:
        found: list[Batch] = []
        wanted = count
        while batches and wanted > 0 and depth > 0:
            opened, size = OpenedBatch(batches[-1]), batches.pop().head.messages
            positions = [each for each in opened.positions_matching(where) if each >= size - depth][-wanted:]
            found += reversed(opened.parts(positions, bool(where)))
            wanted -= len(positions)
            depth -= size
            yield size, None
        for batch in reversed(found):
            yield 1, (topic, batch)
