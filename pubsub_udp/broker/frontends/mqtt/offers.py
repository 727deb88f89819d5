"""Chooses which of a session's queues is next, so that messages of different topics keep their order."""

from collections import Counter, deque
from typing import Final

from pubsub_udp.broker.delivery_queue import DeliveryQueue, Item

MAX_REPEATS: Final = 10_000  # Beyond so many waiting batches, the queues only take turns.


class Offers:
    """The core offers a queue for each batch that it adds, so the offers come in the order of the batches."""

    def __init__(self) -> None:
        self._order: deque[DeliveryQueue] = deque()
        self._counts: Counter[DeliveryQueue] = Counter()

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, queue: DeliveryQueue) -> None:
        if len(self._order) < MAX_REPEATS or queue not in self._counts:
            self._order.append(queue)
            self._counts[queue] += 1

    def remove(self, queue: DeliveryQueue) -> None:
        self._counts.pop(queue, None)

    def take(self, now: float) -> tuple[DeliveryQueue, Item] | None:
        while self._order:
            queue = self._order.popleft()
            if (count := self._counts.pop(queue, 0)) > 1:
                self._counts[queue] = count - 1
            if count and (item := queue.take(now)):
                if count == 1 and queue.has_more:
                    self.add(queue)
                return queue, item
        return None
