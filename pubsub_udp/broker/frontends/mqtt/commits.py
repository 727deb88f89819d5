"""Tells the core what the client has acknowledged: a queue in memory, a log by offset, a group by message."""

from collections import deque
from functools import partial

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.delivery_queue import DeliveryQueue
from pubsub_udp.broker.frontends.mqtt.backend import Backend
from pubsub_udp.broker.frontends.mqtt.outgoing import Outgoing
from pubsub_udp.broker.frontends.mqtt.state import SessionRecord
from pubsub_udp.broker.frontends.mqtt.subscriptions import Subscriptions, ignore
from pubsub_udp.broker.receipt import Answer
from pubsub_udp.wire.control import (
    PACKED_DELIVERY_TAG,
    Consumed,
    ConsumedOffset,
    MessageRange,
    MessageState,
    Settlement,
)


class _Progress:
    """This is what a durable subscription has consumed since its last commit."""

    def __init__(self) -> None:
        self.marks: dict[str, ConsumedOffset] = {}
        self.indices: dict[int, int] = {}  # by stream


class Commits:
    def __init__(self, record: SessionRecord, subscriptions: Subscriptions, backend: Backend) -> None:
        self._sent_to = record.sent_to
        self._subscriptions = subscriptions
        self._backend = backend
        self._taken: dict[DeliveryQueue, deque[Outgoing]] = {}
        self._progress: dict[int, _Progress] = {}  # by subscription, as are the next two
        self._ranges: dict[int, list[MessageRange]] = {}
        self._committing: set[int] = set()  # One commit is under way at a time, so that marks gather.

    @property
    def is_pending(self) -> bool:
        return bool(self._progress or self._ranges)

    @property
    def has_retained(self) -> bool:
        """Return whether a retained message has been taken and is not done."""
        return any(each.stream < 0 for taken in self._taken.values() for each in taken)

    def add(self, queue: DeliveryQueue, outgoing: Outgoing) -> None:
        (self._taken.get(queue) or self._taken.setdefault(queue, deque())).append(outgoing)

    def withdraw(self, queue: DeliveryQueue) -> None:
        for outgoing in self._taken.pop(queue, ()):
            outgoing.queue = None

    def note_settled(self, outgoing: Outgoing, first: int, count: int) -> None:
        """Acknowledge some of a group's messages. The others of the batch may yet go to another member."""
        item = outgoing.item
        if isinstance(item, Batch):
            number = PACKED_DELIVERY_TAG.unpack(item.body[-PACKED_DELIVERY_TAG.size :])[0]
            ranges = self._ranges.setdefault(outgoing.subscription, [])
            ranges.append(MessageRange(number, first, count, MessageState.ACKNOWLEDGED))

    def advance(self, queue: DeliveryQueue, now: float) -> None:
        """Acknowledge the queue's oldest items, as far as they are done."""
        taken = self._taken.get(queue)
        while taken and taken[0].is_done:
            self._note_done(queue, taken.popleft())
            queue.acknowledge(now)
        if not taken:
            self._taken.pop(queue, None)

    def flush(self, now: float, is_last: bool = False) -> None:
        subscriptions = self._subscriptions
        while self._ranges:
            number, ranges = self._ranges.popitem()
            self._backend.submit(Settlement(0, number, subscriptions.group_window, ranges), ignore, now)
        for number in [each for each in self._progress if is_last or each not in self._committing]:
            progress = self._progress.pop(number)
            if subscription := subscriptions.by_number.get(number):
                self._committing.add(number)
                request = Consumed(0, 0, subscription.durable, list(progress.marks.values()))
                self._backend.submit(request, partial(self._on_committed, number, progress), now)

    def _note_done(self, queue: DeliveryQueue, outgoing: Outgoing) -> None:
        item, number = outgoing.item, outgoing.subscription
        if item is None or (outgoing.is_shared and isinstance(item, Batch)):
            return
        if isinstance(item, Batch):
            mark = ConsumedOffset(queue.topic, item.log_id, item.offset + item.head.messages)
            last = item.head.last
        elif outgoing.is_shared:  # A group numbers its gaps as it does its batches.
            settled = MessageRange(
                item.log, item.first, item.last - item.first + 1, MessageState.ACKNOWLEDGED
            )
            self._ranges.setdefault(number, []).append(settled)
            return
        else:
            mark, last = ConsumedOffset(queue.topic, item.log, item.offset), 0
        if queue.is_durable and mark.log:
            progress = self._progress.get(number) or self._progress.setdefault(number, _Progress())
            progress.marks[queue.topic], progress.indices[outgoing.stream] = mark, last
        elif outgoing.stream > 0:  # `settle_retained` forgets the retained ones.
            self._forget(number, outgoing.stream, last)

    def _on_committed(self, number: int, progress: _Progress, answer: Answer, now: float) -> None:
        self._committing.discard(number)
        for stream, last in progress.indices.items():
            self._forget(number, stream, last)
        if number in self._progress:
            self.flush(now)

    def _forget(self, number: int, stream: int, last: int) -> None:
        """Forget how far a stream was sent, once the core will not offer any of that again."""
        if self._sent_to.get((number, stream), last + 1) <= last:
            del self._sent_to[number, stream]
