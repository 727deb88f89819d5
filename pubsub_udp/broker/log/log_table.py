"""The logs by topic. One that is not in use is packed into bytes.

A `TopicLog` is six objects and about 2 kB, and a full garbage collection stops the broker to visit them.
A packed log is one small object that the collector does not track.
"""

from collections.abc import Callable, Iterator
from typing import Final

from msgspec import msgpack

from pubsub_udp.broker.log.storage import Summary
from pubsub_udp.broker.log.topic_log import Extents, TopicLog
from pubsub_udp.wire.copies import EpochEntry, LogHead

MOST_PACKED_ROWS: Final = 32  # steps, places and cursors; a larger log would be slow to unpack at each use

_encode: Final = msgpack.Encoder().encode
_decode: Final = msgpack.Decoder().decode


class LogTable:
    """`table[topic]` and `get` unpack a log until the next `pack`. Other ways of reading leave it packed."""

    def __init__(self, new_extents: Callable[[], Extents]) -> None:
        self._newly_unpacked: list[str] = []
        self._new_extents = new_extents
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
        if log := self._unpacked.get(topic):
            return log
        head, version, end, addressed_end, eras, extents, places, cursors = _decode(self._packed[topic])
        summary = Summary(LogHead(*head), version, end, addressed_end, tuple(map(EpochEntry._make, eras)))
        log = TopicLog(topic, summary, self._new_extents())
        log.extents.restore(*extents)
        log.places, log.cursors = places, cursors
        return log

    def values(self) -> Iterator[TopicLog]:
        """Yield each log for reading only."""
        return map(self.peek, self._packed)

    def add(self, log: TopicLog) -> TopicLog:
        self._unpacked[log.topic], self._packed[log.topic] = log, b""
        self._newly_unpacked.append(log.topic)
        return log

    def pop(self, topic: str) -> TopicLog | None:
        if topic not in self._packed:
            return None
        log = self.peek(topic)
        self._unpacked.pop(topic, None)
        del self._packed[topic]
        return log

    def take_newly_unpacked(self) -> list[str]:
        """Return the topics that were unpacked since the last call. The caller sees to their packing."""
        topics, self._newly_unpacked = self._newly_unpacked, []
        return topics

    def pack(self, topic: str) -> None:
        """Pack the log if it is small. Nobody may hold on to the `TopicLog` after this."""
        log = self._unpacked.get(topic)
        if log and len(log.extents.steps) + len(log.places) + len(log.cursors) <= MOST_PACKED_ROWS:
            del self._unpacked[topic]
            fields = log.head, log.version, log.end, log.addressed_end, log.eras
            self._packed[topic] = _encode((*fields, log.extents.state, log.places, log.cursors))
