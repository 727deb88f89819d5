"""Makes each change to a log that this broker writes, and waits until the change is kept.

Every change gets the next version. It is applied here at once, queued for storage, and in a ring sent to the
replicas. It is *kept* when storage has reached its version, or in a ring when the replicator says so. Only
then is its publisher's receipt released and its batch given to durable subscriptions, so that a crash cannot
undo what a client has seen. The changes of one topic are kept in order.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.local_logs import LocalLogs
from pubsub_udp.broker.log.open_logs import OpenLogs
from pubsub_udp.broker.log.storage import Entry
from pubsub_udp.broker.log.topic_log import TopicLog
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.copies import Amendment, CommittedOffset, LogHead

OnAnswer = Callable[[int, float], None]  # It gets a Code.


class Replicator(Protocol):
    """Sends changes to the other members of a ring that hold the topic."""

    @property
    def epoch(self) -> int: ...

    def send_entry(self, topic: str, version: int, entry: Entry) -> None: ...

    def send_amendment(self, amendment: Amendment) -> None: ...

    def kept_version(self, topic: str, written: int) -> int:
        """Return up to which version the topic is kept, given that storage here has reached `written`."""

    def are_all_current(self, log: TopicLog) -> bool:
        """Return whether every replica has all of the log's changes."""

    def shortage(self, topic: str, needed: int | None) -> str | None:
        """Return why another holder of the topic cannot take so many bytes, or with None a new topic."""


class _Wait(NamedTuple):
    version: int
    end: int
    receipt: Receipt | None
    batch: Batch | None = None
    may_fail: bool = True  # It may not if it came from another broker, which would not send it again.


class CommitTracker:
    def __init__(self, logs: LocalLogs, open_logs: OpenLogs, stored_version: int) -> None:
        self.replicator: Replicator | None = None
        self.has_progress = False  # Storage or a replica has come further since the last `advance`.
        self.version = self._queued = self._written = stored_version
        self._logs = logs
        self._open_logs = open_logs
        self._waits: dict[str, deque[_Wait]] = {}
        self._barriers: deque[tuple[int, OnAnswer]] = deque()  # Each waits for all changes up to a version.

    @property
    def has_work(self) -> bool:
        return self.has_progress or self._queued < self.version

    @property
    def is_idle(self) -> bool:
        return not self._waits and not self._barriers

    def append(self, log: TopicLog, batch: Batch, is_own: bool, receipt: Receipt | None) -> None:
        batch = batch.in_log(log.head.log, log.end)
        entry = Entry(log.end, log.end + batch.head.messages, batch.body, batch.born, batch.nice, is_own)
        self.version += 1
        epoch = self.replicator.epoch if self.replicator else 0
        self._logs.append(log, epoch, self.version, entry, batch.head)
        if self.replicator:
            self.replicator.send_entry(log.topic, self.version, entry)
        self._wait(log.topic, _Wait(self.version, log.end, receipt, batch, is_own))

    def update(
        self,
        topic: str,
        head: LogHead,
        offsets: Sequence[CommittedOffset] = (),
        dropped: Sequence[int] = (),
        ended: Sequence[int] = (),
    ) -> None:
        """Set the log's head and these offsets, and remove the `dropped` offsets and the `ended` streams."""
        self.version += 1
        epoch = self.replicator.epoch if self.replicator else 0
        change = Amendment(epoch, self.version, topic, head, offsets, dropped, ended)
        self._logs.apply(change)
        if self.replicator:
            self.replicator.send_amendment(change)
        if head.log:
            self._wait(topic, _Wait(self.version, self._logs.by_topic[topic].end, None))

    def is_kept(self, topic: str) -> bool:
        return topic not in self._waits

    def hold_until_kept(self, receipt: Receipt, topic: str, may_fail: bool = True) -> None:
        """Hold the receipt until all of the topic's changes so far are kept."""
        if waits := self._waits.get(topic):
            self._wait(topic, _Wait(waits[-1].version, waits[-1].end, receipt, None, may_fail))

    def when_all_kept(self, then: OnAnswer, now: float) -> None:
        """Call `then` with OK once all changes so far are kept, or with UNAVAILABLE."""
        if self._logs.storage.problem:
            then(Code.UNAVAILABLE, now)
        elif self.is_idle and not self._logs.storage.is_writing:
            then(Code.OK, now)
        else:
            self.version += 1  # This covers changes outside the logs, such as subscription records.
            self._barriers.append((self.version, then))

    def fail_receipts(self, now: float) -> None:
        """Answer UNAVAILABLE to all who wait, so that they send again. The changes stay queued."""
        for topic, waits in list(self._waits.items()):
            without_receipts = (wait._replace(receipt=None) if wait.may_fail else wait for wait in waits)
            self._waits[topic] = deque(without_receipts)
            for wait in waits:
                if wait.receipt and wait.may_fail:
                    wait.receipt.release(now, Code.UNAVAILABLE)
        barriers, self._barriers = self._barriers, deque()
        for _, then in barriers:
            then(Code.UNAVAILABLE, now)

    def abandon(self, now: float) -> None:
        """Stop waiting, because nothing that is under way will be kept in this epoch."""
        self.fail_receipts(now)
        self._waits.clear()

    def advance(self, now: float) -> None:
        if self.has_progress:
            self.has_progress = False
            for topic in list(self._waits):
                self._end_waits(topic, now)
            if self._barriers:
                kept = min([self._written, *(waits[0].version - 1 for waits in self._waits.values())])
                while self._barriers and self._barriers[0][0] <= kept:
                    self._barriers.popleft()[1](Code.OK, now)
        if self._queued < self.version:
            self._queued = self.version
            self._logs.storage.when_written(partial(self._on_written, self.version))

    def _on_written(self, version: int, now: float) -> None:
        self._written, self.has_progress = version, True

    def _wait(self, topic: str, wait: _Wait) -> None:
        if wait.receipt:
            wait.receipt.hold()
        (self._waits.get(topic) or self._waits.setdefault(topic, deque())).append(wait)

    def _end_waits(self, topic: str, now: float) -> None:
        waits = self._waits[topic]
        kept = self.replicator.kept_version(topic, self._written) if self.replicator else self._written
        while waits and waits[0].version <= kept:
            wait = waits.popleft()
            if (open_log := self._open_logs.active.get(topic)) and wait.end != open_log.kept_end:
                open_log.kept_end = wait.end
                for reader in open_log.readers.values():
                    if reader.is_durable:
                        reader.on_kept(wait.end, wait.batch, now)
            if wait.receipt:
                wait.receipt.release(now)
        if not waits:
            del self._waits[topic]
