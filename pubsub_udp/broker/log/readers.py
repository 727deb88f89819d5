"""Takes a subscription from its committed offset in a log to the log's end.

A durable subscription gets all its messages this way, and only once they are kept. Any other subscription is
read up to the end that the log had when it returned, and its live messages are held back until then. One
that starts from a time reads on to the log's present end, a window at a time, so nothing is held for it. A
reader passes each offset once and in order: it delivers the message, filters it out, or reports a gap.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.storage import Entry, Read, StorageQueue
from pubsub_udp.broker.log.topic_log import TopicLog
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.wire.batch import decode_batch_head, decode_batch_lazily
from pubsub_udp.wire.control import GapNotice, GapReason

READ_SIZE: Final = 512 << 10
READS_AT_ONCE: Final = 8  # for each subscription
DURABLE_WINDOW: Final = 2 << 20  # bytes that a subscription has in memory; the rest waits in storage


def _do_nothing() -> None:
    pass


class CatchUpReader:
    """Reads one topic for one subscription."""

    def __init__(self, scheduler: "CatchUpScheduler", log: TopicLog, start: int, end: int) -> None:
        self.log = log
        self.start = self.next = start
        self.end = end
        self.since = -inf
        self.skipped_to = 0  # All before this offset is older than `since`.
        self._since_until = 0  # What was appended after this offset is wanted, however old it is.
        self._on_skipped: Callable[[], None] = _do_nothing
        self.is_reading = False
        self.is_durable = scheduler.subscription.is_durable
        self._scheduler = scheduler
        self._subscription = scheduler.subscription
        self._sent_to = start  # the end of the last batch or gap that the subscription was given
        scheduler.readers[log.topic] = self
        if start < end and not self.is_durable:
            self._subscription.hold_topic(log.topic)
        self._schedule()

    def skip_older_than(self, since: float, on_skipped: Callable[[], None]) -> None:
        """Pass over what is too old, and call `on_skipped` after each read that has moved `skipped_to`."""
        self.since, self._since_until, self._on_skipped = since, self.log.end, on_skipped

    def reached(self, committed: int) -> int:
        """Return the offset before which the subscription has had everything, given its committed one."""
        if self._subscription.awaits_history:
            return committed
        if self.is_durable:
            return max(committed, self.next if committed >= self._sent_to else self.skipped_to)
        delivered_to = self._subscription.delivered_to(self.log.topic, self.log.head.log)
        if delivered_to is None:
            return self.next if self.next < self.end else self.log.end
        return max(committed, min(delivered_to, self.log.end))

    def note_history(self, batch: Batch) -> None:
        """Note that the subscription is given this batch, which is from before the reader's start."""
        if self._sent_to <= self.start:
            self._sent_to = batch.offset + batch.head.messages

    def is_open(self) -> bool:
        return self._scheduler.readers.get(self.log.topic) is self

    def on_kept(self, end: int, batch: Batch | None, now: float) -> None:
        """Let a durable reader go on to `end`. One that has caught up takes the batch without a read."""
        self.end = end
        if batch and batch.offset == self.next and not self.is_reading and self._scheduler.has_room:
            self._deliver(batch, now)
        self._schedule()

    def close(self, now: float) -> None:
        self._scheduler.readers.pop(self.log.topic, None)
        self._scheduler.behind.pop(self, None)
        self._subscription.release_topic(self.log.topic, now, deliver=False)

    def take(self, entries: list[Entry], log_start: int, asked_to: int, now: float) -> None:
        """Deliver what was read. `log_start` is on disk already, so a crash cannot undo a retention gap."""
        skipped_to = self.skipped_to
        for entry in entries:
            self._skip_to(max(entry.start, min(log_start, entry.end)))
            if entry.end > self.next:
                head, log_id = decode_batch_head(entry.body), self.log.head.log
                self._deliver(Batch(head, entry.body, entry.born, now, entry.nice, log_id, entry.start), now)
        if self.skipped_to > skipped_to:
            self._on_skipped()
        if not entries:
            self._skip_to(asked_to)
        if self._subscription.starts_from_a_time and not self.is_durable:
            self.end = self.log.end
        if self.next >= self.end:
            self._subscription.release_topic(self.log.topic, now, deliver=True)
        self._schedule()

    def _schedule(self) -> None:
        if self.next < self.end and not self.is_reading:
            self._scheduler.behind[self] = None
            self._scheduler.wake()

    def _deliver(self, batch: Batch, now: float) -> None:
        subscription, skipped = self._subscription, self.next - batch.offset
        self.next = batch.offset + batch.head.messages
        if batch.head.handling.recipient not in (None, subscription.addressee):
            return
        opened = OpenedBatch(batch)
        if batch.offset < self._since_until and batch.born < self.since:
            skipped = max(skipped, _older_than(batch, self.since))
        if batch.offset < self._since_until and self._sent_to == self.start:
            self.skipped_to = batch.offset + skipped
        positions = opened.positions_matching(subscription.where)
        positions = positions[bisect_left(positions, skipped) :]
        for part in opened.parts(positions, bool(subscription.where)):
            subscription.put(self.log.topic, part, now)
            self._sent_to = part.offset + part.head.messages

    def _skip_to(self, offset: int) -> None:
        """Report what is missing up to the offset. Within the log, only damage leaves a hole."""
        self._report_gap(min(offset, self.log.head.start), GapReason.RETENTION)
        self._report_gap(offset, GapReason.STORE_DAMAGED)

    def _report_gap(self, offset: int, reason: GapReason) -> None:
        if offset > self.next:
            subscription = self._subscription
            # Only a durable subscription's client knows offsets, and can subtract what it has had already.
            is_countable = self.is_durable and not subscription.where and self.log.addressed_end <= self.next
            missed = offset - self.next if is_countable else 0
            gap = GapNotice(reason, missed=missed, log=self.log.head.log, offset=offset)
            subscription.report_gap(self.log.topic, gap)
            self.next = self._sent_to = offset


def _older_than(batch: Batch, time: float) -> int:
    """Return how many of the batch's messages were published before that time."""
    age_us = (time - batch.born) * 1e6
    if batch.head.last_delay_us < age_us:
        return batch.head.messages
    return bisect_left(decode_batch_lazily(batch.body)[3], age_us)


class CatchUpScheduler:
    """Lets one subscription's readers take turns, and enters itself in `ready` when one of them can read."""

    def __init__(
        self, subscription: Subscription, storage: StorageQueue, ready: dict["CatchUpScheduler", None]
    ) -> None:
        self.subscription = subscription
        self.readers: dict[str, CatchUpReader] = {}  # by topic
        self.behind: dict[CatchUpReader, None] = {}
        self._storage = storage
        self._ready = ready
        self._reads = 0
        subscription.on_room = self.wake

    @property
    def has_room(self) -> bool:
        subscription = self.subscription
        is_paced = subscription.is_durable or subscription.starts_from_a_time
        return not is_paced or subscription.queued_bytes < DURABLE_WINDOW

    @property
    def can_read(self) -> bool:
        return bool(self.behind) and self._reads < READS_AT_ONCE and self.has_room

    def wake(self) -> None:
        if self.can_read:
            self._ready[self] = None

    def start_reads(self) -> None:
        while self.can_read:
            reader = next(iter(self.behind))
            del self.behind[reader]
            reader.is_reading = True
            self._reads += 1
            read = Read(reader.log.topic, reader.next, reader.end, READ_SIZE)
            then = partial(self._on_read, reader, reader.log.head.start, reader.end)
            self._storage.read(read, then, reader.is_open)

    def _on_read(
        self, reader: CatchUpReader, log_start: int, asked_to: int, entries: list[Entry], now: float
    ) -> None:
        self._reads -= 1
        reader.is_reading = False
        if reader.is_open():
            reader.take(entries, 0 if self._storage.problem else log_start, asked_to, now)
        self.wake()
