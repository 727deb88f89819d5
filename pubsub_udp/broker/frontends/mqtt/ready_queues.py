"""Chooses which of a session's queues is next, so that messages of different topics keep their order."""

from collections import Counter, deque
from collections.abc import Callable
from itertools import islice
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.delivery_queue import DeliveryQueue, Item

MAX_REPEATS: Final = 10_000  # Beyond so many waiting batches, the queues only take turns.
MAX_MERGED: Final = 16  # So many overlapping subscriptions can share one copy of a message.


class ReadyQueues:
    """The core offers a queue for each batch that it adds, so the offers come in the order of the batches."""

    def __init__(self) -> None:
        self._order: deque[DeliveryQueue] = deque()
        self._counts: dict[str, dict[DeliveryQueue, int]] = {}  # by topic: the offers that are not used up
        # These offers were used out of turn, and are still in `_order`.
        self._used: Counter[DeliveryQueue] = Counter()

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, queue: DeliveryQueue) -> None:
        counts = self._counts.setdefault(queue.topic, {})
        if len(self._order) < MAX_REPEATS or queue not in counts:
            self._order.append(queue)
            counts[queue] = counts.get(queue, 0) + 1

    def remove(self, queue: DeliveryQueue) -> None:
        counts = self._counts.get(queue.topic, {})
        if count := counts.pop(queue, 0):
            self._used[queue] += count
            if not counts:
                del self._counts[queue.topic]

    def take(self, now: float) -> tuple[DeliveryQueue, Item] | None:
        while self._order:
            queue = self._order.popleft()
            if self._used and (used := self._used.pop(queue, 0)):
                if used > 1:
                    self._used[queue] = used - 1
                continue
            item = queue.take(now)
            self._use_offer(queue)
            if item:
                return queue, item
        return None

    def take_same(
        self, topic: str, batch: Batch, may_merge: Callable[[DeliveryQueue], bool]
    ) -> list[tuple[DeliveryQueue, Batch]]:
        """Take the batch from the topic's other queues that have it next."""
        taken = []
        for queue in list(islice(self._counts.get(topic, ()), MAX_MERGED)):
            if may_merge(queue) and (same := queue.take_same(batch)):
                taken.append((queue, same))
                self._used[queue] += 1
                self._use_offer(queue)
        return taken

    def _use_offer(self, queue: DeliveryQueue) -> None:
        counts = self._counts[queue.topic]
        counts[queue] -= 1
        if not counts[queue]:
            del counts[queue]
            if not counts:
                del self._counts[queue.topic]
            if queue.has_more:
                self.add(queue)
