"""The last messages of each topic, for subscribers that come late."""

from collections import deque
from collections.abc import Iterable

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.selection import OpenedBatch
from pubsub_udp.matching.filters import Filter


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
    def topics(self) -> Iterable[str]:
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

    def latest(self, topic: str, depth: int, where: Filter, count: int) -> list[Batch]:
        """The last `count` that match, among the topic's last `depth` messages. Oldest first."""
        found: list[Batch] = []
        for batch in reversed(self._by_topic[topic].batches if topic in self._by_topic else deque()):
            if count <= 0 or depth <= 0:
                break
            opened, size = OpenedBatch(batch), batch.head.messages
            positions = [each for each in opened.positions_matching(where) if each >= size - depth][-count:]
            found += reversed(opened.parts(positions, bool(where)))
            count -= len(positions)
            depth -= size
        return found[::-1]

    def _account(self, kept: _Kept, batch: Batch, sign: int) -> None:
        kept.messages += sign * batch.head.messages
        kept.bytes += sign * batch.weight
        self.bytes += sign * batch.weight
