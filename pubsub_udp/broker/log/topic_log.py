"""Describes one replica of a topic's log: everything but the batches themselves, which are in storage.

A log that is not in use is packed into bytes. A `TopicLog` is several objects, and a full garbage collection
stops the broker to visit them, whereas the collector does not track bytes.
"""

from collections.abc import Iterator
from math import inf
from typing import Final

from msgspec import Struct, field, msgpack, structs

from pubsub_udp.broker.log.storage import ENTRY_OVERHEAD, Segment, Summary
from pubsub_udp.wire.control import Cursor
from pubsub_udp.wire.copies import CommittedOffset, EpochEntry, LogHead, ReplicaPosition, State

REMEMBERED_EPOCHS: Final = 32
EVICTED_HISTORY: Final = 0  # In the head of a topic that is gone, it means evicted and not dropped.
SEGMENT_SHARE: Final = 8  # No segment grows beyond this part of its log, so a small log can be trimmed too.
MOST_PACKED_ROWS: Final = 32  # A log with more segments, offsets and cursors would be slow to unpack.


def cursor_key(stream: int, is_own: bool) -> int:
    """Keep forwarded streams apart, because this broker has not passed their batches on as their origin."""
    return stream if is_own else stream ^ ((1 << 64) - 1)


class Segments(Struct, array_like=True):
    """Records the size and age of runs of batches, so that memory does not grow with a log on disk."""

    items: list[Segment] = field(default_factory=list)
    bytes: int = 0
    last_began_at: float = 0.0
    newest_dropped: float = -inf  # the time of the newest message that was trimmed since the broker started

    def add(self, segment: Segment, max_bytes: int, max_span: float) -> None:
        """Merge the segment into the last one if that stays within these limits, or else append it."""
        end, size, born = segment
        self.bytes += size + ENTRY_OVERHEAD
        last = self.items[-1] if self.items else None
        max_bytes = min(max_bytes, self.bytes // SEGMENT_SHARE)
        if last and last.size + size <= max_bytes and born - self.last_began_at < max_span:
            self.items[-1] = Segment(end, last.size + size + ENTRY_OVERHEAD, max(born, last.born))
        else:
            self.items.append(Segment(end, size + ENTRY_OVERHEAD, born))
            self.last_began_at = born

    def drop_up_to(self, offset: int) -> None:
        while self.items and self.items[0].end <= offset:
            dropped = self.items.pop(0)
            self.bytes -= dropped.size
            self.newest_dropped = max(self.newest_dropped, dropped.born)

    def drop_after(self, offset: int) -> None:
        while self.items and self.items[-1].end > offset:
            self.bytes -= self.items.pop().size

    def start_within(self, size: float, born_after: float) -> int:
        """Return the oldest offset within the size and age limits. The newest segment may be larger."""
        start, left = 0, self.bytes
        for segment in self.items:
            if (left <= size or left == segment.size) and segment.born > born_after:
                break
            start, left = segment.end, left - segment.size
        return start


class TopicLog(Struct, array_like=True, eq=False):
    topic: str
    head: LogHead  # the log's id, its first offset, and the topic's settings
    version: int = 0  # the version of its last change
    end: int = 0  # the offset of the next message
    addressed_end: int = 0  # where the last batch for a single recipient ends
    epochs: tuple[EpochEntry, ...] = ()  # the offset at which each of a ring's recent epochs began
    segments: Segments = field(default_factory=Segments)
    committed: dict[int, int] = field(default_factory=dict)  # offsets, by subscription key
    cursors: dict[int, int] = field(default_factory=dict)  # each stream's last index, least recent first

    @property
    def epoch(self) -> int:
        return self.epochs[-1].epoch if self.epochs else 0

    @property
    def summary(self) -> Summary:
        return Summary(self.head, self.version, self.end, self.addressed_end, self.epochs)

    @property
    def position(self) -> ReplicaPosition:
        return ReplicaPosition(self.topic, self.epoch, self.version, self.head.log, self.head.start, self.end)

    def stamp(self, epoch: int, version: int) -> None:
        if epoch != self.epoch:
            self.epochs = (*self.epochs[1 - REMEMBERED_EPOCHS :], EpochEntry(epoch, self.end))
        self.version = version

    def state_for(self, other: ReplicaPosition, epoch: int) -> State:
        """Describe this log to another replica. Two that shared an epoch agree until either left it."""
        ends = [*(each.start for each in self.epochs[1:]), self.end]
        shared = [end for each, end in zip(self.epochs, ends, strict=False) if each.epoch == other.epoch]
        is_related = shared and other.log == self.head.log and other.start <= self.head.start
        common = min(shared[0], other.end) if is_related else 0
        offsets = list(map(CommittedOffset._make, self.committed.items()))
        cursors = list(map(Cursor._make, self.cursors.items()))
        return State(epoch, self.topic, *self.summary, offsets, cursors, common)


_encode: Final = msgpack.Encoder().encode
_decode: Final = msgpack.Decoder(TopicLog).decode


class LogTable:
    """`table[topic]` and `get` unpack a log until the next `pack`. Other ways of reading leave it packed."""

    def __init__(self) -> None:
        self.newly_unpacked: list[str] = []  # Retention takes these topics, and packs them again.
        self._unpacked: dict[str, TopicLog] = {}
        # Every topic is listed here, and one that is unpacked has no bytes. If this dict ever held a
        # `TopicLog`, the collector would go through all of it.
        self._packed: dict[str, bytes] = {}

    def __len__(self) -> int:
        return len(self._packed)

    def __contains__(self, topic: str) -> bool:
        return topic in self._packed

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed)

    def __getitem__(self, topic: str) -> TopicLog:
        return self._unpacked.get(topic) or self.add(self.peek(topic))

    def get(self, topic: str) -> TopicLog | None:
        return self[topic] if topic in self._packed else None

    def peek(self, topic: str) -> TopicLog:
        """Return the log for reading only, since it may be a copy."""
        return self._unpacked.get(topic) or structs.replace(_decode(self._packed[topic]), topic=topic)

    def values(self) -> Iterator[TopicLog]:
        """Yield each log for reading only."""
        return map(self.peek, self._packed)

    def add(self, log: TopicLog) -> TopicLog:
        self._unpacked[log.topic], self._packed[log.topic] = log, b""
        self.newly_unpacked.append(log.topic)
        return log

    def pop(self, topic: str) -> TopicLog | None:
        log = self.peek(topic) if topic in self._packed else None
        self._unpacked.pop(topic, None)
        self._packed.pop(topic, None)
        return log

    def pack(self, topic: str) -> None:
        """Pack the log if it is small, without its name. Nobody may hold on to the `TopicLog` after this."""
        log = self._unpacked.get(topic)
        if log and len(log.segments.items) + len(log.committed) + len(log.cursors) <= MOST_PACKED_ROWS:
            del self._unpacked[topic]
            self._packed[topic] = _encode(structs.replace(log, topic=""))
