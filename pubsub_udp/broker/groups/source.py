"""Takes a group's messages from the queues of its subscription, and forgets them once they are acknowledged.

It is that subscription's sink. It takes a batch only when a member has room, so the backlog stays in the
subscription's queues or in the log, under the limits that hold for any subscription.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.context import Context
from pubsub_udp.broker.delivery_queue import DeliveryQueue, Item, spool_gap
from pubsub_udp.broker.groups.pending import PendingBatch, PendingMessage, PendingTopic
from pubsub_udp.broker.holes import hole_before
from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.transport.cursors import Cursors, Position
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import GapNotice


class _StreamCursor(Position):
    __slots__ = ("arrived", "told_before")

    def __init__(self) -> None:
        super().__init__()
        self.arrived = -NEVER  # when the last batch that was taken had been queued
        self.told_before = 0  # What a spool has dropped before this index is reported.


class PendingBytes:
    """Counts what all groups together have taken from their sources."""

    total = 0


class Source:
    def __init__(
        self, context: Context, log: MessageLog, shared: PendingBytes, wake: Callable[[], None]
    ) -> None:
        self.batches: dict[int, PendingBatch] = {}  # by number
        self.active: OrderedDict[PendingTopic, None] = OrderedDict()  # These may have messages that wait.
        self.advanced: dict[PendingTopic, None] = {}  # These may have a new offset to commit.
        self.has_listeners: Callable[[float], bool] = lambda now: False
        self.skip_from = NEVER  # Another broker gives the group what was published from this time.
        self.has_skipped = False
        self._settings = context.settings
        self._log = log
        self._shared = shared
        self._wake = wake
        self.topics: dict[str, PendingTopic] = {}
        self._cursors = Cursors(_StreamCursor, context.settings.max_streams)
        self._bytes = 0
        self._has_made_room = False
        # A random start keeps a client's acknowledgements from fitting the batches of another broker or run.
        self._last_number = context.random.getrandbits(62)

    def offer(self, queue: DeliveryQueue) -> None:
        topic = self.topics.get(queue.topic) or self.topics.setdefault(queue.topic, PendingTopic(queue.topic))
        topic.queues[queue] = self.active[topic] = None
        self._wake()

    def withdraw(self, queue: DeliveryQueue, now: float) -> None:
        if topic := self.topics.get(queue.topic):
            topic.queues.pop(queue, None)

    def is_responsive(self, now: float) -> bool:
        return self.has_listeners(now)

    def has_made_room(self, queues: Iterable[DeliveryQueue]) -> bool:
        has_made_room, self._has_made_room = self._has_made_room, False
        return has_made_room

    @property
    def is_empty(self) -> bool:
        return not self.batches and not any(topic.queues for topic in self.active)

    def next_message(self, topic: PendingTopic, now: float) -> PendingMessage | None:
        """Return the topic's first waiting message, and take another batch if there is none."""
        while (message := topic.first_waiting()) is None and topic.queues and not self.is_full:
            queue = min(topic.queues, key=lambda each: each.nice)
            if (item := queue.take(now)) is None:
                del topic.queues[queue]
                continue
            if isinstance(item, Batch) and (dropped := self._dropped_before(item, now)):
                queue.rewind()  # The gap goes first, so that no offset is committed past it unreported.
                self._add(topic, dropped)
                continue
            queue.acknowledge(now)
            if hole := self._hole_before(item, now):  # No member sees enough to notice.
                queue.put(hole)
            self._add(topic, item)
        if message is None and not topic.queues:
            del self.active[topic]
            self.forget_if_idle(topic)
        return message

    def put_back(self, message: PendingMessage) -> None:
        message.batch.topic.put_back(message)
        self.active[message.batch.topic] = None

    def remove(self, message: PendingMessage) -> None:
        batch = message.batch
        del batch.messages[message.index]
        self.advanced[batch.topic], self._has_made_room = None, True
        if not batch.messages:
            del self.batches[batch.number], batch.topic.batches[batch.number]
            self._count(-batch.weight)

    def shrink(self, batch: PendingBatch) -> None:
        self._count(batch.shrink())

    def forget_if_idle(self, topic: PendingTopic) -> None:
        is_idle = not (topic.batches or topic in self.active or topic in self.advanced)
        if is_idle and self.topics.get(topic.name) is topic:
            del self.topics[topic.name]

    def discard(self, topic: PendingTopic, now: float) -> None:
        """Forget all of a topic, and commit none of it. No member may hold any of its messages."""
        gaps = {queue: [each for each in queue.gaps if not each.log] for queue in topic.queues}
        for queue in topic.queues:
            while queue.take(now):
                queue.acknowledge(now)
        for message in topic.messages():
            self.remove(message)
        self.active.pop(topic, None)
        self.advanced.pop(topic, None)
        del self.topics[topic.name]
        for queue, kept in gaps.items():  # No log would report these again.
            for gap in kept:
                queue.put(gap)
                self.offer(queue)

    def close(self) -> None:
        self._count(-self._bytes)

    @property
    def is_full(self) -> bool:
        is_over_total = self._bytes > 0 and self._shared.total > self._settings.total_queue_bytes
        return self._bytes > self._settings.queue_bytes or is_over_total

    def _add(self, topic: PendingTopic, item: Item) -> None:
        self._last_number += 1
        batch = self.batches[self._last_number] = PendingBatch(self._last_number, topic, item)
        topic.add(batch)
        self._count(batch.weight)
        if isinstance(item, Batch) and item.born >= self.skip_from:
            self.has_skipped = True
            for message in list(batch.messages.values()):
                self.remove(message)

    def _count(self, change: int) -> None:
        self._bytes += change
        self._shared.total += change

    def _hole_before(self, item: Item, now: float) -> GapNotice | None:
        """A cursor from before a ring's handover shows no hole, as another owner served the group since."""
        if isinstance(item, Batch):
            cursor = self._cursors.of(item.head.stream, now)
            if cursor.arrived <= self._log.handed_over_at:
                cursor.reached = 0
            cursor.arrived = item.arrived
        return hole_before(item, self._cursors, now)

    def _dropped_before(self, batch: Batch, now: float) -> GapNotice | None:
        """Return a gap for what a spool has dropped before the batch, unless that is reported already."""
        head = batch.head
        if not head.handling.dropped or batch.born >= self.skip_from:
            return None
        cursor = self._cursors.of(head.stream, now)
        if cursor.told_before >= head.first:
            return None
        cursor.told_before = head.first
        return spool_gap(head)
