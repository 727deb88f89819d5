"""Takes a subscription from its place in a log to the log's end."""

from bisect import bisect_left
from functools import partial
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.commits import batch_of
from pubsub_udp.broker.log.storage import Entry, Read, StorageQueue
from pubsub_udp.broker.log.topic_log import TopicLog
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.wire.control import GapNotice, GapReason

READ_SIZE: Final = 512 << 10
READS_AT_ONCE: Final = 8  # for each subscription
DURABLE_WINDOW: Final = 2 << 20  # what it has in memory; the rest waits in storage


class CatchUpReader:
    """For one topic. A durable subscription always gets its messages this way, and only once they are kept.
    Any other is read up to the end that it found, and then gets them as they come."""

    def __init__(self, scheduler: "CatchUpScheduler", log: TopicLog, start: int, end: int) -> None:
        self.log = log
        self.start = self.next = start
        self.end = end
        self.is_reading = False
        self._is_closed = False
        self.scheduler = scheduler
        self._subscription = scheduler.subscription
        self._handed_to = start
        if start < end and not self._subscription.is_durable:
            self._subscription.hold_topic(log.topic)
        self._queue_up()

    def place(self, known: int) -> int:
        """Before which offset the subscription has had all, given that it has had all before `known`."""
        if self._subscription.awaits_history:
            return known
        if self._subscription.is_durable:
            return max(known, self.next) if known >= self._handed_to else known
        delivered_to = self._subscription.delivered_to(self.log.topic, self.log.head.log)
        if delivered_to is None:
            return self.next if self.next < self.end else self.log.end
        return max(known, min(delivered_to, self.log.end))

    def note_history(self, batch: Batch) -> None:
        """Its subscription is given this, from before the start."""
        if self._handed_to <= self.start:
            self._handed_to = batch.offset + batch.head.messages

    def is_open(self) -> bool:
        return not self._is_closed

    def skip_to(self, offset: int) -> None:
        self.next = max(self.next, offset)

    def on_kept(self, end: int, batch: Batch | None, now: float) -> None:
        if self._subscription.is_durable:
            self.end = end
            if batch and batch.offset == self.next and not self.is_reading and self.scheduler.has_room:
                self._hand(batch, now)
            self._queue_up()

    def close(self, now: float) -> None:
        self._is_closed = True
        self.scheduler.behind.pop(self, None)
        self._subscription.release_topic(self.log.topic, now, deliver=False)

    def take(self, entries: list[Entry], log_start: int, asked_to: int, now: float) -> None:
        """`log_start` is one that storage has, or a crash could bring back what was told missing."""
        for entry in entries:
            self._pass_over(max(entry.start, min(log_start, entry.end)))
            if entry.end > self.next:
                self._hand(batch_of(entry, self.log, now), now)
        if not entries:
            self._pass_over(asked_to)
        if self.next >= self.end:
            self._subscription.release_topic(self.log.topic, now, deliver=True)
        self._queue_up()

    def _queue_up(self) -> None:
        if self.next < self.end and not self.is_reading:
            self.scheduler.behind[self] = None
            self.scheduler.wake()

    def _hand(self, batch: Batch, now: float) -> None:
        subscription, skipped = self._subscription, self.next - batch.offset
        self.next = batch.offset + batch.head.messages
        if batch.head.handling.recipient not in (None, subscription.client):
            return
        opened = OpenedBatch(batch)
        positions = opened.positions_matching(subscription.where)
        positions = positions[bisect_left(positions, skipped) :]
        for part in opened.parts(positions, bool(subscription.where)):
            subscription.put_from_log(self.log.topic, part, now)
            self._handed_to = part.offset + part.head.messages

    def _pass_over(self, offset: int) -> None:
        """Report what is missing up to the offset. Within the log, only damage leaves a hole."""
        self._tell_gap(min(offset, self.log.head.start), GapReason.RETENTION)
        self._tell_gap(offset, GapReason.STORE_DAMAGED)

    def _tell_gap(self, offset: int, reason: GapReason) -> None:
        if offset > self.next:
            subscription = self._subscription
            # Only a durable one's client knows offsets, and can take off what it has had without our knowing.
            is_countable = (
                subscription.is_durable and not subscription.where and self.log.addressed_end <= self.next
            )
            missed = offset - self.next if is_countable else 0
            gap = GapNotice(reason, missed=missed, log=self.log.head.log, offset=offset)
            subscription.report_gap(self.log.topic, gap)
            self.next = self._handed_to = offset


class CatchUpScheduler:
    """One subscription's readers. Those that are behind take turns."""

    def __init__(
        self, subscription: Subscription, disk: StorageQueue, awake: dict["CatchUpScheduler", None]
    ) -> None:
        """It enters itself in `awake` when it has something to read, and room for it."""
        self.subscription = subscription
        self.readers: dict[str, CatchUpReader] = {}
        self.behind: dict[CatchUpReader, None] = {}
        self._disk = disk
        self._awake = awake
        self._reads = 0
        subscription.on_room = self.wake

    @property
    def has_room(self) -> bool:
        return not self.subscription.is_durable or self.subscription.queued_bytes < DURABLE_WINDOW

    @property
    def can_read(self) -> bool:
        return bool(self.behind) and self._reads < READS_AT_ONCE and self.has_room

    def wake(self) -> None:
        if self.can_read:
            self._awake[self] = None

    def read(self) -> None:
        while self.can_read:
            reader = next(iter(self.behind))
            del self.behind[reader]
            reader.is_reading = True
            self._reads += 1
            read = Read(reader.log.topic, reader.next, reader.end, READ_SIZE)
            then = partial(self._on_read, reader, reader.log.head.start, reader.end)
            self._disk.read(read, then, reader.is_open)

    def _on_read(
        self, reader: CatchUpReader, log_start: int, asked_to: int, entries: list[Entry], now: float
    ) -> None:
        self._reads -= 1
        reader.is_reading = False
        if reader.is_open():
            reader.take(entries, 0 if self._disk.problem else log_start, asked_to, now)
        self.wake()
