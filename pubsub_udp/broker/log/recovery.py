"""Opens logs for writing: all of the store's at the start, or in a ring each one that this broker takes over.

Opening a log restores its topic and reads its history into memory. The topic is unavailable until then, and
afterwards the subscriptions that are here read on from their committed offsets. No loss may be silent: if
the store has lost writes, every subscription gets a gap, even when the broker restarts again meanwhile.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Final, Generic, TypeVar

from pubsub_udp.broker.batch import BOOKKEEPING
from pubsub_udp.broker.cluster import SubscriptionEvent
from pubsub_udp.broker.log.batch_queue import QueuedBatch
from pubsub_udp.broker.log.offsets import SubscriptionOffsets
from pubsub_udp.broker.log.open_logs import OpenLog
from pubsub_udp.broker.log.retention import Retention
from pubsub_udp.broker.log.state import LogState
from pubsub_udp.broker.log.storage import (
    HAS_HAD_PEERS,
    LAST_OFFSET,
    LOST_WRITES,
    MAY_MISS,
    RETAINED_PREFIX,
    Contents,
    Entry,
    Erase,
    Read,
    Segment,
)
from pubsub_udp.broker.log.topic_log import TopicLog
from pubsub_udp.matching.filters import EVERYTHING
from pubsub_udp.matching.names import ALL_LEVELS
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.batch import decode_batch_head
from pubsub_udp.wire.control import DEFAULT_HISTORY, GapReason
from pubsub_udp.wire.copies import Amendment
from pubsub_udp.wire.topic_state import origin_of

KEEPER: Final = "$keep"  # Routing tables show this as the client of the subscription that `keep` makes.
HISTORY_READ: Final = 1 << 20  # bytes
RECENT_LOSS: Final = "recent loss"  # This fact is set for the grace period after a loss.
LAST_LOSS: Final = "last loss"  # This fact gets a new random value at every loss.

Row = TypeVar("Row")


class LogRecovery:
    def __init__(
        self, state: LogState, offsets: SubscriptionOffsets, retention: Retention, store: Contents
    ) -> None:
        self.reading = 0  # topics whose history is being read
        self._state = state
        self._offsets = offsets
        self._retention = retention
        self._store = store
        self._is_ring = state.settings.routing == "ring"
        # What was saved under another value than this may have gone back to an earlier state. A ring's
        # members must all have the same value, since a client may move between them.
        self.last_loss = b"" if self._is_ring else store.tables.facts.get(LAST_LOSS, b"")
        self._loss_is_old_at = NEVER
        for log in self._load() if self._is_ring else ():  # A ring has to see its replicas before the start.
            state.logs.by_topic.pack(log.topic)

    def start(self, epoch: int, now: float) -> None:
        """Restore what the store holds, once the cluster is there to hear of it. `epoch` is the ring's."""
        state, facts = self._state, self._store.tables.facts
        state.loaded_at = now
        state.registry.restore(self._store.tables.enrolments.values(), now)
        if state.settings.keep:  # In a routed network this brings it the messages of all brokers.
            state.context.events.notify(SubscriptionEvent(KEEPER, ALL_LEVELS, EVERYTHING, True))
        if facts.get(HAS_HAD_PEERS) == MAY_MISS and not self._is_ring:
            self._offsets.report_gap_to_absent(None, GapReason.CUT_OFF)
        if facts.get(LOST_WRITES) or facts.get(RECENT_LOSS):
            self._offsets.note_loss(lambda _: True, GapReason.STORE_DAMAGED, now)
            state.storage.changes.facts[RECENT_LOSS] = b"1"
            self._loss_is_old_at = now + state.settings.grace
        logs: Iterable[TopicLog] = state.logs.by_topic.values() if self._is_ring else self._load()
        if facts.get(LOST_WRITES):
            self._offsets.suspect_loss(lambda _: True, GapReason.STORE_DAMAGED, now)
            state.storage.changes.facts[LOST_WRITES] = b""
            if not self._is_ring:
                self.last_loss = state.storage.changes.facts[LAST_LOSS] = state.context.random.randbytes(8)
            for log in (logs := list(logs)):
                # Offsets will be used again, so the log gets a new id, and commits from before do not count.
                # A ring settles that by comparing replicas, where one whose row had to be rebuilt loses.
                if not self._is_ring or not log.epochs:
                    head = log.head._replace(log=state.context.random.getrandbits(64) or 1)
                    state.logs.apply(Amendment(epoch, log.version, log.topic, head))
        if not self._is_ring:
            self._open_all(logs, now)

    def review(self, now: float) -> None:
        if now >= self._loss_is_old_at:
            self._state.storage.changes.facts[RECENT_LOSS] = b""
            self._loss_is_old_at = NEVER

    def open(self, topic: str, now: float) -> None:
        """Make this member of a ring the writer of a log that it holds."""
        log, open_log = self._state.logs.by_topic[topic], self._state.open_logs.get(topic)
        self._state.commits.update(topic, log.head)
        self._state.open_logs.touched[topic] = None
        if open_log:
            open_log.is_writable, open_log.opened_end = True, log.end
            self._offsets.table.on_opened(open_log)
        else:
            self._state.open_logs.opened_at = now
            self._open_from(self._restore_topic(log), topic, now)

    def _load(self) -> Iterator[TopicLog]:
        """Yield the store's logs in the order of their topics, and erase the batches that belong to none."""
        logs, tables = self._state.logs, self._store.tables
        offsets, cursors = _ByTopic(_drained(tables.places)), _ByTopic(_drained(tables.cursors))
        segments = _ByTopic(self._without_retained(self._store.segments))
        for topic in sorted(tables.logs):
            if summary := tables.logs.pop(topic):
                log = logs.by_topic.add(TopicLog(topic, *summary, cursors=dict(cursors.take(topic))))
                for key, offset in offsets.take(topic):
                    logs.set_offset(log, key, offset)
                leftovers = set[Erase]()
                for segment in segments.take(topic):
                    if segment.end > log.end:  # A transfer was cut short.
                        leftovers.add(Erase(log.end, LAST_OFFSET))
                    elif segment.end <= log.head.start:  # The erasing after a commit was cut short.
                        leftovers.add(Erase(0, log.head.start))
                    else:
                        log.segments.add(segment, logs.segment_bytes, logs.segment_span)
                logs.bytes += log.segments.bytes
                logs.storage.changes.entries += [(topic, erase) for erase in sorted(leftovers)]
                yield log
        tables.logs.clear()
        segments.skip_the_rest()
        logs.storage.changes.entries += [(topic, Erase(0, LAST_OFFSET)) for topic in segments.skipped]

    def _without_retained(self, segments: Iterable[tuple[str, Segment]]) -> Iterator[tuple[str, Segment]]:
        """Yield the segments of logs, and start to read each retained message that is among them."""
        for name, segment in segments:
            if name.startswith(RETAINED_PREFIX):
                self._state.retained.load(name.removeprefix(RETAINED_PREFIX))
            else:
                yield name, segment

    def _open_all(self, logs: Iterable[TopicLog], now: float) -> None:
        """Open the logs of the store. One whose history came with the store's contents stays inactive."""
        self._state.open_logs.opened_at = now
        history = _ByTopic(self._store.history)
        for log in logs:
            topic, start = log.topic, self._restore_topic(log)
            for entry in history.take(topic):
                if entry.start <= start < entry.end <= log.end:
                    self._add_history(log, entry, now)
                    start = entry.end
            if start < log.end or not self._retention.add_inactive(log):
                self._open_from(start, topic, now).kept_end = log.end
            elif topic not in self._state.history.topics:
                self._state.topics.idle.consider(topic)
        history.skip_the_rest()

    def _restore_topic(self, log: TopicLog) -> int:
        """Enter the log's topic in the core's table, and return the offset at which its history begins."""
        if log.head.exists:
            depth = None if log.head.history == DEFAULT_HISTORY else log.head.history
            self._state.topics.restore(log.topic, depth, origin_of(log.head.exists))
        return log.head.history_start if self._state.topics.get(log.topic).history else log.end

    def _open_from(self, history_start: int, topic: str, now: float) -> OpenLog:
        open_log = self._state.open_logs.add(topic, now, has_history=False)
        self.reading += 1
        self._read_history(open_log, history_start)
        return open_log

    def _read_history(self, open_log: OpenLog, start: int) -> None:
        if start < open_log.log.end:
            read = Read(open_log.log.topic, start, open_log.log.end, HISTORY_READ)
            self._state.storage.read(read, partial(self._on_history, open_log, start))
        else:
            self.reading -= 1
            open_log.has_history = True
            self._offsets.table.on_opened(open_log)

    def _on_history(self, open_log: OpenLog, start: int, entries: list[Entry], now: float) -> None:
        log = open_log.log
        if self._state.open_logs.active.get(log.topic) is not open_log:  # It was closed meanwhile.
            self.reading -= 1
            return
        if not entries:
            start = self._state.history.damaged[log.topic] = log.end
        for entry in entries:
            if entry.start > start:
                self._state.history.damaged[log.topic] = entry.start
            start = entry.end
            self._add_history(log, entry, now)
        self._read_history(open_log, start)

    def _add_history(self, log: TopicLog, entry: Entry, now: float) -> None:
        """Decode only a batch that may have a recipient, since decoding would slow the start."""
        start, end, body, born, nice, is_own, _ = entry
        if is_own and (start >= log.addressed_end or decode_batch_head(body).handling.recipient is None):
            weight = len(body) + BOOKKEEPING
            batch = QueuedBatch(body, born, now, nice, log.head.log, start, end - start, weight, False)
            self._state.history.add(log.topic, batch, self._state.topics.get(log.topic).history)


class _ByTopic(Generic[Row]):
    """Yields rows topic by topic. The rows and the calls of `take` both come sorted by topic."""

    def __init__(self, rows: Iterable[tuple[str, Row]]) -> None:
        self.skipped: dict[str, None] = {}  # topics that have rows, but were never asked for
        self._rows = iter(rows)
        self._next = next(self._rows, None)

    def take(self, topic: str | None) -> Iterator[Row]:
        while self._next and (topic is None or self._next[0] <= topic):
            (name, row), self._next = self._next, next(self._rows, None)
            if name == topic:
                yield row
            else:
                self.skipped[name] = None

    def skip_the_rest(self) -> None:
        """Read the rows to their end, so that a query of the store does not stay open."""
        list(self.take(None))


def _drained(table: dict[tuple[str, int], int | None]) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield a table's rows in order, and empty it meanwhile, so that memory does not peak."""
    keys = sorted(table, reverse=True)
    while keys:
        key = keys.pop()
        yield key[0], (key[1], table.pop(key) or 0)
    table.clear()  # A dict keeps its size until then.
