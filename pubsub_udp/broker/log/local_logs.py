"""All the copies that this broker holds. Each change is made here, and queued for storage."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Final, Generic, TypeVar

from pubsub_udp.broker.log.log_table import LogTable
from pubsub_udp.broker.log.storage import Contents, Entry, Erase, Extent, StorageQueue, Summary
from pubsub_udp.broker.log.topic_log import ENTRY_OVERHEAD, Extents, TopicLog, cursor_key
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.wire.batch import BatchHead
from pubsub_udp.wire.copies import Amendment, State

LAST_OFFSET: Final = (1 << 63) - 1
MAX_STREAMS: Final = 100_000  # for each topic
STEPS: Final = 1024  # in which the limits of bytes and age are kept

Row = TypeVar("Row")


class LocalLogs:
    def __init__(self, settings: BrokerSettings, disk: StorageQueue, contents: Contents) -> None:
        self.by_topic = LogTable(self._new_extents)
        self.bytes = 0
        self.stored_version = max((each.version for each in contents.tables.logs.values() if each), default=0)
        self.disk = disk
        self._topics_by_key: dict[int, dict[str, None]] = {}  # where each subscription has places
        self._step_bytes = min(settings.retention_bytes, settings.total_retention_bytes) // STEPS
        self._step_span = settings.retention_age / STEPS
        self._arriving: dict[str, tuple[list[Entry], Extents]] = {}
        self._contents = contents

    def load(self) -> Iterator[TopicLog]:
        """Take over the logs of the store, and yield each in the order of the topics. The caller packs it."""
        tables, extents = self._contents.tables, ByTopic(self._extents_of_logs())
        places, cursors = ByTopic(_drained(tables.places)), ByTopic(_drained(tables.cursors))
        for topic in sorted(tables.logs):
            if summary := tables.logs.pop(topic):
                log = self._add(topic, summary)
                for key, offset in places.take(topic):
                    self._put_place(log, key, offset)
                log.cursors.update(cursors.take(topic))
                self._load_extents(log, extents.take(topic))
                yield log
        tables.logs.clear()
        extents.skip_the_rest()

    def topics_with_place(self, key: int) -> list[str]:
        return list(self._topics_by_key.get(key, ()))

    def keys_with_places(self) -> list[int]:
        return list(self._topics_by_key)

    def born_for_a_copy(self, entry: Entry) -> float:
        """Return when a batch was born, as another member should take it.

        That member counts the whole age towards retention. So it gets no more of the downtime than one step
        of retention's precision, in case the wall clock was wrong.
        """
        return entry.born + max(0.0, entry.downtime - self._step_span)

    def append(self, log: TopicLog, epoch: int, version: int, entry: Entry, head: BatchHead) -> None:
        changes = self.disk.changes
        log.stamp(epoch, version)
        log.end = entry.end
        log.extents.add(Extent(entry.end, len(entry.body), entry.born))
        self.bytes += len(entry.body) + ENTRY_OVERHEAD
        if head.handling.recipient is not None:
            log.addressed_end = entry.end
        stream = cursor_key(head.stream, entry.is_own)
        log.cursors.pop(stream, None)
        log.cursors[stream] = changes.cursors[log.topic, stream] = head.last
        if len(log.cursors) > MAX_STREAMS:
            self._forget_stream(log, next(iter(log.cursors)))
        self.disk.add_entry(log.topic, entry)
        changes.logs[log.topic] = log.summary

    def amend(self, amendment: Amendment) -> None:
        topic, head, changes = amendment.topic, amendment.head, self.disk.changes
        if not head.log:
            self.delete(topic)
            return
        log = self.by_topic.get(topic) or self._add(topic, Summary(head, 0, 0, 0, ()))
        log.stamp(amendment.epoch, amendment.version)
        if head.start > log.head.start:
            changes.entries.append((topic, Erase(0, head.start)))
            self.bytes -= log.extents.bytes
            log.extents.drop_up_to(head.start)
            self.bytes += log.extents.bytes
        log.head = head
        for key, offset in amendment.places:
            self._put_place(log, key, offset)
            changes.places[topic, key] = offset
        for key in amendment.departed:
            self._remove_place(log, key)
        for stream in amendment.ended:
            self._forget_stream(log, stream)
        changes.logs[topic] = log.summary

    def delete(self, topic: str) -> None:
        self._unlist(topic)
        self.disk.changes.entries.append((topic, Erase(0, LAST_OFFSET)))

    def stage(self, topic: str, entry: Entry) -> None:
        """The old copy stays whole until the transfer ends, since a later view may need it."""
        if topic not in self._arriving:
            self._arriving[topic] = [], self._new_extents()
        overlapping, extents = self._arriving[topic]
        extents.add(Extent(entry.end, len(entry.body), entry.born))
        if entry.end <= self._end_of(topic):
            overlapping.append(entry)
        else:
            self.disk.add_entry(topic, entry)

    def install(self, state: State) -> None:
        topic, changes = state.topic, self.disk.changes
        overlapping, arrived = self._arriving.pop(topic, ([], self._new_extents()))
        changes.entries.append((topic, Erase(state.common, self._end_of(topic))))
        for entry in overlapping:
            self.disk.add_entry(topic, entry)
        changes.entries.append((topic, Erase(0, state.head.start)))
        before = self._unlist(topic)
        summary = Summary(state.head, state.version, state.end, state.addressed_end, tuple(state.eras))
        log = self._add(topic, summary)
        if before:
            log.extents = before.extents
            log.extents.drop_after(state.common)
        for step in arrived.steps:
            log.extents.add(step)
        log.extents.drop_up_to(state.head.start)
        self.bytes += log.extents.bytes
        log.cursors = dict(state.cursors)
        for key, offset in state.places:
            self._put_place(log, key, offset)
        changes.places |= {(topic, key): offset for key, offset in state.places}
        changes.cursors |= {(topic, stream): reached for stream, reached in state.cursors}
        changes.logs[topic] = summary

    def abandon_transfers(self) -> None:
        self.disk.changes.entries += [
            (topic, Erase(self._end_of(topic), LAST_OFFSET)) for topic in self._arriving
        ]
        self._arriving.clear()

    def _end_of(self, topic: str) -> int:
        return self.by_topic.peek(topic).end if topic in self.by_topic else 0

    def _new_extents(self) -> Extents:
        return Extents(self._step_bytes, self._step_span)

    def _add(self, topic: str, summary: Summary) -> TopicLog:
        return self.by_topic.add(TopicLog(topic, summary, self._new_extents()))

    def _unlist(self, topic: str) -> TopicLog | None:
        log, changes = self.by_topic.pop(topic), self.disk.changes
        if log:
            self.bytes -= log.extents.bytes
            changes.logs[topic] = None
            for key in list(log.places):
                self._remove_place(log, key)
            changes.cursors |= dict.fromkeys((topic, stream) for stream in log.cursors)
        return log

    def _put_place(self, log: TopicLog, key: int, offset: int) -> None:
        log.places[key] = offset
        self._topics_by_key.setdefault(key, {})[log.topic] = None

    def _remove_place(self, log: TopicLog, key: int) -> None:
        if log.places.pop(key, None) is not None:
            self.disk.changes.places[log.topic, key] = None
            del self._topics_by_key[key][log.topic]
            if not self._topics_by_key[key]:
                del self._topics_by_key[key]

    def _forget_stream(self, log: TopicLog, stream: int) -> None:
        log.cursors.pop(stream, None)
        self.disk.changes.cursors[log.topic, stream] = None

    def _extents_of_logs(self) -> Iterator[tuple[str, Extent]]:
        """Yield the stored extents, and erase those without a log: a transfer or a deletion was cut short."""
        orphans = dict[str, None]()
        for topic, extent in self._contents.extents:
            if topic in self._contents.tables.logs or topic in self.by_topic:
                yield topic, extent
            else:
                orphans[topic] = None
        self.disk.changes.entries += [(topic, Erase(0, LAST_OFFSET)) for topic in orphans]

    def _load_extents(self, log: TopicLog, extents: Iterator[Extent]) -> None:
        leftovers = dict[Erase, None]()
        for extent in extents:
            if extent.end > log.end:  # a transfer was cut short
                leftovers[Erase(log.end, LAST_OFFSET)] = None
            elif extent.end <= log.head.start:  # so was the erasing that follows a commit on a tight disk
                leftovers[Erase(0, log.head.start)] = None
            else:
                log.extents.add(extent)
        self.bytes += log.extents.bytes
        self.disk.changes.entries += [(log.topic, erase) for erase in leftovers]


class ByTopic(Generic[Row]):
    """Hands out rows topic by topic. The rows and the calls of `take` both come sorted by topic."""

    def __init__(self, rows: Iterable[tuple[str, Row]]) -> None:
        self._rows = iter(rows)
        self._next = next(self._rows, None)

    def take(self, topic: str) -> Iterator[Row]:
        while self._next and self._next[0] <= topic:
            (name, row), self._next = self._next, next(self._rows, None)
            if name == topic:
                yield row

    def skip_the_rest(self) -> None:
        """Read the rows to their end, so that a query of the store does not stay open."""
        deque(self._rows, maxlen=0)


def _drained(table: dict[tuple[str, int], int | None]) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield a table's rows in order, and empty it meanwhile, so that memory does not peak."""
    keys = sorted(table, reverse=True)
    while keys:
        key = keys.pop()
        yield key[0], (key[1], table.pop(key) or 0)
    table.clear()  # a dict keeps its size until then
