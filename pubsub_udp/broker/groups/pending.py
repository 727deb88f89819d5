"""Holds the messages that a group has taken from its source, until a member acknowledges them."""

from bisect import bisect_right
from dataclasses import replace
from heapq import heappop, heappush
from typing import Final

from pubsub_udp.broker.batch import BOOKKEEPING, Batch
from pubsub_udp.broker.delivery_queue import DeliveryQueue, Item
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.wire.control import ConsumedOffset

MESSAGE_BOOKKEEPING: Final = 300  # Python needs about so many bytes for a pending message.
SHRINK_BELOW: Final = 1 / 4  # A batch is cut down once only this share of it is left.


class PendingBatch:
    """This is a batch, or a gap, which then counts as one message with the index 0."""

    def __init__(self, number: int, topic: "PendingTopic", item: Item) -> None:
        self.number = number
        self.topic = topic
        self.item = item
        indices = range(item.head.first, item.head.last + 1) if isinstance(item, Batch) else range(1)
        self.indices = indices
        self.messages = {index: PendingMessage(self, index) for index in indices}  # unacknowledged, in order
        size = item.weight if isinstance(item, Batch) else BOOKKEEPING
        self.weight = size + MESSAGE_BOOKKEEPING * len(indices)
        self._parts = [item] if isinstance(item, Batch) else []  # These hold all that is unacknowledged.
        self._in_parts = len(indices)

    def cut(self, first: int, count: int) -> Batch:
        """Return these unacknowledged messages as a batch."""
        part = self._parts[bisect_right(self._parts, first, key=lambda each: each.head.first) - 1]
        start = first - part.head.first
        return OpenedBatch(part).parts(range(start, start + count), filtered=True)[0]

    def shrink(self) -> int:
        """Free the acknowledged messages if they are most, and return the change in weight.

        Otherwise one message that keeps failing would hold its whole batch in memory.
        """
        if not isinstance(self.item, Batch) or len(self.messages) > self._in_parts * SHRINK_BELOW:
            return 0
        parts = []
        for part in self._parts:
            indices = range(part.head.first, part.head.last + 1)
            parts += OpenedBatch(part).parts(
                [at for at, index in enumerate(indices) if index in self.messages], True
            )
        self.item, self._parts, self._in_parts = replace(self.item, body=b""), parts, len(self.messages)
        self.messages = dict(self.messages)
        before, self.weight = (
            self.weight,
            sum(each.weight for each in parts) + MESSAGE_BOOKKEEPING * self._in_parts,
        )
        return self.weight - before


class PendingMessage:
    __slots__ = ("batch", "deadline", "deliveries", "holder", "index", "is_taken")

    def __init__(self, batch: PendingBatch, index: int) -> None:
        self.batch = batch
        self.index = index
        self.deliveries = 0
        self.holder = 0  # This is the id of the member that has it, or 0.
        self.is_taken = False  # The member's application has it, and not only its inbox.
        self.deadline = 0.0

    @property
    def is_acknowledged(self) -> bool:
        return self.index not in self.batch.messages


class PendingTopic:
    """Keeps one topic's pending messages in their first order, however often they are given back."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.queues: dict[DeliveryQueue, None] = {}  # These may have more.
        self.batches: dict[int, PendingBatch] = {}  # oldest first
        self.held = 0  # Members have so many of its messages.
        self.last_holder = 0
        self.delayed = 0  # So many wait for the pause after a failure.
        self._waiting: list[tuple[int, int, PendingMessage]] = []  # a heap
        self._end = ConsumedOffset(name, 0, 0)

    def add(self, batch: PendingBatch) -> None:
        """Add the newest batch. Call this only while no message waits."""
        self.batches[batch.number], item = batch, batch.item
        self._waiting = [(batch.number, index, message) for index, message in batch.messages.items()]
        if isinstance(item, Batch):
            self._end = ConsumedOffset(self.name, item.log_id, item.offset + item.head.messages)
        elif item.log:
            self._end = ConsumedOffset(self.name, item.log, item.offset)

    def messages(self) -> list[PendingMessage]:
        return [message for batch in self.batches.values() for message in batch.messages.values()]

    def first_waiting(self) -> PendingMessage | None:
        while self._waiting and self._waiting[0][2].is_acknowledged:  # Its acknowledgement came late.
            heappop(self._waiting)
        return self._waiting[0][2] if self._waiting else None

    def take_run(self, most: int) -> list[PendingMessage]:
        """Take the first waiting message, and those that can go with it as one batch."""
        waiting = self._waiting
        run = [first := heappop(waiting)[2]]
        unacknowledged = first.batch.messages
        while waiting and len(run) < most:
            message = waiting[0][2]
            if (
                message is not unacknowledged.get(first.index + len(run))
                or message.deliveries != first.deliveries
            ):
                break
            run.append(heappop(waiting)[2])
        return run

    def put_back(self, message: PendingMessage) -> None:
        heappush(self._waiting, (message.batch.number, message.index, message))

    @property
    def has_offsets(self) -> bool:
        """Return whether all that is pending came from a log. Other gaps could not be read again."""
        items = (each.item for each in self.batches.values())
        return bool(self._end.log) and all(isinstance(each, Batch) or each.log for each in items)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def acknowledged_offset(self) -> ConsumedOffset | None:
        """Return the offset before which all is acknowledged, or None while a gap is the oldest."""
        if (oldest := next(iter(self.batches.values()), None)) is None:
            return self._end
        if not isinstance(item := oldest.item, Batch):
            return None
        return ConsumedOffset(
            self.name, item.log_id, item.offset + next(iter(oldest.messages)) - item.head.first
        )
