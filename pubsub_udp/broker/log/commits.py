"""The logs that this broker writes as their owner, and the wait until each change is kept."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.local_logs import LocalLogs
from pubsub_udp.broker.log.storage import Entry
from pubsub_udp.broker.log.topic_log import TopicLog
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.wire.batch import decode_batch_head
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.copies import Amendment, CommittedOffset, LogHead

Answer = Callable[[int, float], None]  # gets a Code


class Copies(Protocol):
    """Where changes go, besides this broker's own storage."""

    @property
    def epoch(self) -> int: ...

    def send_entry(self, topic: str, version: int, entry: Entry) -> None: ...

    def send_amendment(self, amendment: Amendment) -> None: ...

    def kept_version(self, topic: str, written: int) -> int:
        """Up to which version changes may be confirmed. `written` is how far our own storage has come."""

    def are_all_current(self, log: TopicLog) -> bool: ...

    def shortage(self, topic: str, needed: int | None) -> str | None:
        """Return why another holder of the topic cannot take so many bytes, or with None a new topic."""


class NoCopies:
    epoch = 0

    def send_entry(self, topic: str, version: int, entry: Entry) -> None:
        pass

    def send_amendment(self, amendment: Amendment) -> None:
        pass

    def kept_version(self, topic: str, written: int) -> int:
        return written

    def are_all_current(self, log: TopicLog) -> bool:
        return True

    def shortage(self, topic: str, needed: int | None) -> str | None:
        return None


class _Wait(NamedTuple):
    version: int
    end: int
    receipt: Receipt | None
    batch: Batch | None = None
    may_fail: bool = True  # a routed network's origin would not send it again


def batch_of(entry: Entry, log: TopicLog, now: float) -> Batch:
    return Batch(
        decode_batch_head(entry.body), entry.body, entry.born, now, entry.nice, log.head.log, entry.start
    )


class CommitTracker:
    def __init__(self, logs: LocalLogs, on_kept: Callable[[str, int, Batch | None, float], None]) -> None:
        """`on_kept` hears up to which offset a topic is kept, and of the batch that has brought it there."""
        self.copies: Copies = NoCopies()
        self.has_progress = False
        self.version = logs.stored_version  # counts all changes
        self._logs = logs
        self._on_kept = on_kept
        self._waits: dict[str, deque[_Wait]] = {}
        self._barriers: deque[tuple[int, Answer]] = deque()  # each waits for all changes up to a version
        self._queued = self._written = self.version

    @property
    def has_work(self) -> bool:
        return self.has_progress or self._queued < self.version

    @property
    def is_idle(self) -> bool:
        return not self._waits and not self._barriers

    def append(self, log: TopicLog, batch: Batch, is_own: bool, receipt: Receipt | None) -> None:
        batch = batch._replace(log=log.head.log, offset=log.end)
        entry = Entry(log.end, log.end + batch.head.messages, batch.body, batch.born, batch.nice, is_own)
        self.version += 1
        self._logs.append(log, self.copies.epoch, self.version, entry, batch.head)
        self.copies.send_entry(log.topic, self.version, entry)
        self._wait(log.topic, _Wait(self.version, log.end, receipt, batch, is_own))

    def amend(
        self,
        topic: str,
        head: LogHead,
        places: Sequence[CommittedOffset] = (),
        departed: Sequence[int] = (),
        ended: Sequence[int] = (),
    ) -> None:
        self.version += 1
        amendment = Amendment(self.copies.epoch, self.version, topic, head, places, departed, ended)
        self._logs.amend(amendment)
        self.copies.send_amendment(amendment)
        if head.log:
            self._wait(topic, _Wait(self.version, self._logs.by_topic[topic].end, None))

    def is_kept(self, topic: str) -> bool:
        return topic not in self._waits

    def hold_until_kept(self, receipt: Receipt, topic: str, may_fail: bool = True) -> None:
        """For all of the topic's changes so far."""
        if waits := self._waits.get(topic):
            self._wait(topic, _Wait(waits[-1].version, waits[-1].end, receipt, None, may_fail))

    def when_all_kept(self, then: Answer, now: float) -> None:
        disk = self._logs.disk
        if disk.problem:
            then(Code.UNAVAILABLE, now)
        elif self.is_idle and not disk.is_writing:
            then(Code.OK, now)
        else:
            self.version += 1  # for changes outside the logs, such as enrolments
            self._barriers.append((self.version, then))

    def fail_receipts(self, now: float) -> None:
        """Their publishers send again, and are told why they have to. The changes stay on their way."""
        for topic, waits in list(self._waits.items()):
            self._waits[topic] = deque(
                wait._replace(receipt=None) if wait.may_fail else wait for wait in waits
            )
            for wait in waits:
                if wait.receipt and wait.may_fail:
                    wait.receipt.release(now, Code.UNAVAILABLE)
        barriers, self._barriers = self._barriers, deque()
        for _, then in barriers:
            then(Code.UNAVAILABLE, now)

    def abandon(self, now: float) -> None:
        """Nothing that is under way will be kept in this epoch."""
        self.fail_receipts(now)
        self._waits.clear()

    def advance(self, now: float) -> None:
        if self.has_progress:
            self.has_progress = False
            for topic in list(self._waits):
                self._end_waits(topic, now)
            self._lift_barriers(now)
        if self._queued < self.version:
            self._queued = self.version
            self._logs.disk.when_written(partial(self._on_written, self.version))

    def _on_written(self, version: int, now: float) -> None:
        self._written, self.has_progress = version, True

    def _wait(self, topic: str, wait: _Wait) -> None:
        if wait.receipt:
            wait.receipt.hold()
        (self._waits.get(topic) or self._waits.setdefault(topic, deque())).append(wait)

    def _lift_barriers(self, now: float) -> None:
        if self._barriers:
            kept = min([self._written, *(waits[0].version - 1 for waits in self._waits.values())])
            while self._barriers and self._barriers[0][0] <= kept:
                self._barriers.popleft()[1](Code.OK, now)

    def _end_waits(self, topic: str, now: float) -> None:
        waits, kept = self._waits[topic], self.copies.kept_version(topic, self._written)
        while waits and waits[0].version <= kept:
            wait = waits.popleft()
            self._on_kept(topic, wait.end, wait.batch, now)
            if wait.receipt:
                wait.receipt.release(now)
        if not waits:
            del self._waits[topic]
