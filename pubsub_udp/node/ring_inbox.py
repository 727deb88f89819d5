"""Puts what a ring sends for one MQTT subscription into delivery queues, as a lone broker's core would."""

from collections import deque
from functools import partial
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.delivery_queue import DeliveryQueue, Item
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.sink import Sink
from pubsub_udp.client.inbox import Inbox, Release, log_position
from pubsub_udp.client.message import Gap
from pubsub_udp.transport.records import cost
from pubsub_udp.wire.batch import decode_batch_head
from pubsub_udp.wire.control import GapNotice, GapReason

FEW_QUEUES: Final = 64


class RingInbox(Inbox):
    """Credit returns when the client acknowledges a batch, so a slow one's backlog stays at the owner."""

    def __init__(self, number: int, is_durable: bool, is_member: bool, sink: Sink) -> None:
        super().__init__(set(), is_durable)
        self._number = number
        self._is_member = is_member
        self._sink = sink
        self._queues: dict[str, tuple[DeliveryQueue, deque[tuple[Release, int]]]] = {}  # with the credit owed
        self._tidy_above = FEW_QUEUES

    def put_batch(self, topic: str, body: bytes, born: float, release: Release, now: float) -> None:
        head = decode_batch_head(body)
        log_id, offset = log_position(body) if self._is_durable else (0, 0)
        batch = Batch(head, body, born, now, 0, log_id, offset)
        if not (self._is_member or head.handling.is_retained_copy):  # A new owner may send a batch again.
            position = self._position_of(head.stream, now)
            if head.last <= position.reached:
                release(cost(len(body)), now)
                return
            if head.first <= position.reached:
                (batch,) = OpenedBatch(batch).parts(
                    range(position.reached + 1 - head.first, head.messages), False
                )
            position.reached = head.last
        self._put(topic, batch).append((release, cost(len(body))))

    def put_gap(self, topic: str, notice: GapNotice, now: float) -> None:
        self._put(topic, notice)

    def report(self, gap: Gap) -> None:
        self._put(gap.topic, GapNotice(GapReason.CUT_OFF))

    def clear(self, now: float) -> None:
        queues, self._queues = self._queues, {}
        for queue, owed in queues.values():
            self._sink.withdraw(queue, now)
            for release, credit in owed:
                release(credit, now)

    def start_over(self, now: float) -> None:
        """Keep the queues when the subscription is renumbered, since their messages may be in flight."""

    def _put(self, topic: str, item: Item) -> deque[tuple[Release, int]]:
        if topic not in self._queues:
            if len(self._queues) > self._tidy_above:
                self._queues = {name: each for name, each in self._queues.items() if not each[0].is_empty}
                self._tidy_above = max(FEW_QUEUES, 2 * len(self._queues))
            owed: deque[tuple[Release, int]] = deque()
            on_left = partial(_return_credit, owed)
            self._queues[topic] = DeliveryQueue(topic, 0, self._number, on_left, self._is_durable, True), owed
        queue, owed = self._queues[topic]
        queue.put(item)
        self._sink.offer(queue)
        return owed


def _return_credit(owed: deque[tuple[Release, int]], batch: Batch, is_delivered: bool, now: float) -> None:
    release, credit = owed.popleft()
    release(credit, now)
