"""Holds every log at this broker, whether it writes the log or has a replica of it for a ring.

Each change is made here in memory and queued for storage in the same step, so a job of the store always
writes a consistent state. A replica that is behind gets a *transfer*: its missing batches are staged, and
count only when the writer's state is installed.

In a ring, each replica derives its topic's retained message from the batches that it appends. A log may have
been trimmed of that message, so a transfer carries it apart.
"""

from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.retained import RetainedMessages
from pubsub_udp.broker.log.storage import ENTRY_OVERHEAD, LAST_OFFSET, Entry, Erase, Segment, StorageQueue
from pubsub_udp.broker.log.topic_log import LogTable, Segments, TopicLog, cursor_key
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.wire.batch import BatchHead
from pubsub_udp.wire.copies import Amendment, State

MAX_STREAMS: Final = 100_000  # for each topic
SEGMENTS: Final = 1024  # A log at a limit of retention has about so many, which sets the limit's precision.


def _segment_of(entry: Entry, head: BatchHead) -> Segment:
    return Segment(entry.end, len(entry.body), entry.born + head.last_delay_us / 1e6)


class LocalLogs:
    def __init__(self, settings: BrokerSettings, storage: StorageQueue, retained: RetainedMessages) -> None:
        self.by_topic = LogTable()
        self.bytes = 0
        self.storage = storage
        self.topics_by_key: dict[int, dict[str, None]] = {}  # where each subscription has committed offsets
        self.segment_bytes = min(settings.retention_bytes, settings.total_retention_bytes) // SEGMENTS
        self.segment_span = settings.retention_age / SEGMENTS
        self._transfers: dict[str, tuple[list[Entry], Segments]] = {}
        self._retained = retained
        self._is_ring = settings.routing == "ring"
        self._staged_retained: dict[str, Batch] = {}

    def topics_with_offset(self, key: int) -> list[str]:
        return list(self.topics_by_key.get(key, ()))

    def born_for_replica(self, entry: Entry) -> float:
        """Return when a batch was born, as another member should take it.

        That member counts the whole age towards retention. So it gets no more of the downtime than the span
        of one segment, in case the wall clock was wrong.
        """
        return entry.born + max(0.0, entry.downtime - self.segment_span)

    def append(self, log: TopicLog, epoch: int, version: int, entry: Entry, head: BatchHead) -> None:
        changes, size = self.storage.changes, len(entry.body)
        log.stamp(epoch, version)
        log.end = entry.end
        log.segments.add(_segment_of(entry, head), self.segment_bytes, self.segment_span)
        self.bytes += size + ENTRY_OVERHEAD
        if head.handling.recipient is not None:
            log.addressed_end = entry.end
        stream = cursor_key(head.stream, entry.is_own)
        log.cursors.pop(stream, None)
        log.cursors[stream] = changes.cursors[log.topic, stream] = head.last
        if len(log.cursors) > MAX_STREAMS:
            self._forget_stream(log, next(iter(log.cursors)))
        self.storage.add_entry(log.topic, entry)
        if self._is_ring and head.handling.retain and head.handling.recipient is None:
            self._retained.put(log.topic, Batch(head, entry.body, entry.born, entry.born, entry.nice))
        changes.logs[log.topic] = log.summary

    def apply(self, update: Amendment) -> None:
        """Make any change other than an append. It creates a log that is new, and a log id of 0 deletes."""
        topic, head, changes = update.topic, update.head, self.storage.changes
        if not head.log:
            self.delete(topic)
            return
        log = self.by_topic.get(topic) or self.by_topic.add(TopicLog(topic, head))
        log.stamp(update.epoch, update.version)
        if head.start > log.head.start:
            changes.entries.append((topic, Erase(0, head.start)))
            self.bytes -= log.segments.bytes
            log.segments.drop_up_to(head.start)
            self.bytes += log.segments.bytes
        log.head = head
        if self._is_ring and not head.exists:
            self._retained.remove(topic)
        for key, offset in update.places:
            self.set_offset(log, key, offset)
            changes.places[topic, key] = offset
        for key in update.departed:
            self._remove_offset(log, key)
        for stream in update.ended:
            self._forget_stream(log, stream)
        changes.logs[topic] = log.summary

    def delete(self, topic: str) -> None:
        self._remove(topic)
        if self._is_ring:
            self._retained.remove(topic)
        self.storage.changes.entries.append((topic, Erase(0, LAST_OFFSET)))

    def stage(self, topic: str, entry: Entry, head: BatchHead) -> None:
        """Take a batch of a transfer. The old replica stays whole for now, since a later view may need it."""
        overlapping, segments = self._transfers.setdefault(topic, ([], Segments()))
        segments.add(_segment_of(entry, head), self.segment_bytes, self.segment_span)
        if entry.end <= self._end_of(topic):
            overlapping.append(entry)
        else:
            self.storage.add_entry(topic, entry)

    def stage_retained(self, topic: str, copy: Batch) -> None:
        self._staged_retained[topic] = copy

    def install(self, state: State) -> None:
        """End a transfer: replace all that follows `state.common` with the staged batches."""
        topic, changes = state.topic, self.storage.changes
        overlapping, staged = self._transfers.pop(topic, ([], Segments()))
        changes.entries.append((topic, Erase(state.common, self._end_of(topic))))
        for entry in overlapping:
            self.storage.add_entry(topic, entry)
        changes.entries.append((topic, Erase(0, state.head.start)))
        log = TopicLog(topic, state.head, state.version, state.end, state.addressed_end, tuple(state.eras))
        if before := self._remove(topic):
            log.segments = before.segments
            log.segments.drop_after(state.common)
        for segment in staged.items:
            log.segments.add(segment, self.segment_bytes, self.segment_span)
        log.segments.drop_up_to(state.head.start)
        self.bytes += log.segments.bytes
        for key, offset in state.places:
            self.set_offset(log, key, offset)
            changes.places[topic, key] = offset
        for stream, reached in state.cursors:
            log.cursors[stream] = changes.cursors[topic, stream] = reached
        changes.logs[topic] = self.by_topic.add(log).summary
        if copy := self._staged_retained.pop(topic, None):
            self._retained.put(topic, copy)
        else:
            self._retained.remove(topic)

    def abandon_transfers(self) -> None:
        for topic in self._transfers:
            self.storage.changes.entries.append((topic, Erase(self._end_of(topic), LAST_OFFSET)))
        self._transfers.clear()
        self._staged_retained.clear()

    def set_offset(self, log: TopicLog, key: int, offset: int) -> None:
        """Set a committed offset in memory only."""
        log.committed[key] = offset
        self.topics_by_key.setdefault(key, {})[log.topic] = None

    def _end_of(self, topic: str) -> int:
        return self.by_topic.peek(topic).end if topic in self.by_topic else 0

    def _remove(self, topic: str) -> TopicLog | None:
        """Remove the log except for its batches, and return it."""
        if log := self.by_topic.pop(topic):
            self.bytes -= log.segments.bytes
            self.storage.changes.logs[topic] = None
            for key in list(log.committed):
                self._remove_offset(log, key)
            self.storage.changes.cursors |= dict.fromkeys((topic, stream) for stream in log.cursors)
        return log

    def _remove_offset(self, log: TopicLog, key: int) -> None:
        if log.committed.pop(key, None) is not None:
            self.storage.changes.places[log.topic, key] = None
            del self.topics_by_key[key][log.topic]
            if not self.topics_by_key[key]:
                del self.topics_by_key[key]

    def _forget_stream(self, log: TopicLog, stream: int) -> None:
        log.cursors.pop(stream, None)
        self.storage.changes.cursors[log.topic, stream] = None
