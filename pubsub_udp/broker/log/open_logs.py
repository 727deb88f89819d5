"""Tracks the logs that this broker writes. In a ring those are the topics that it owns; otherwise, all.

Only a log that is in use has an `OpenLog` object. A topic is *inactive* when all its changes are kept and no
subscription is reading it. All that is left of it then is its packed log, and the time at which its oldest
messages get too old. Asking for it activates it.
"""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

from pubsub_udp.broker.background import select
from pubsub_udp.broker.log.readers import CatchUpReader
from pubsub_udp.broker.log.registry import RegisteredSubscription
from pubsub_udp.broker.log.storage import IN_REACH
from pubsub_udp.broker.log.topic_log import LogTable, TopicLog
from pubsub_udp.matching.index import FilterGroup
from pubsub_udp.transport.node import NEVER


@dataclass(slots=True, eq=False)
class OpenLog:
    """Holds what only a log's writer needs. None of it is stored or replicated."""

    log: TopicLog
    kept_end: int  # Durable subscriptions may read up to here.
    opened_end: int  # What is before this can be trimmed even while its replicas still wait for space.
    offsets_saved_at: float
    has_history: bool  # It is False while the topic's history is read from storage.
    is_writable: bool = True  # It is False from a change of the ring until the replicas have been compared.
    counted_bytes: int = 0  # the log's size as `Sizes` knows it
    readers: dict[int, CatchUpReader] = field(default_factory=dict)  # by subscription key
    ended_streams: dict[int, None] = field(default_factory=dict)  # The next visit drops their cursors.
    registry_version: int = -1  # At this version, every unfiltered subscription had an offset here.
    filter_groups: tuple[FilterGroup[RegisteredSubscription], ...] = ()  # the filtered ones at that version

    @property
    def is_ready(self) -> bool:
        return self.has_history and self.is_writable

    def is_needed(self, registered: Container[int]) -> bool:
        """Return whether a subscription has still to get a message, or may come back to its offset."""
        return not self.is_ready or any(
            key not in registered
            or (self.readers[key].reached(offset) if key in self.readers else offset) < self.log.end
            for key, offset in self.log.committed.items()
            if key != IN_REACH  # The peers in reach have the messages, unless they are about to be cut off.
        )

    def close_readers(self, keys: Iterable[int], now: float) -> None:
        for key in keys:
            if reader := self.readers.pop(key, None):
                reader.close(now)


class OpenLogs:
    def __init__(self, logs: LogTable) -> None:
        self.active: dict[str, OpenLog] = {}
        self.touched: dict[str, None] = {}  # Retention visits these topics after the next review.
        self.grown: dict[str, None] = {}  # Retention checks these against its limits at once.
        self.opened_at = -NEVER  # when a log last came from the store or from another member
        self._logs = logs
        self._deadlines: dict[str, float] = {}  # Every topic has one, but only those of inactive ones count.
        self._earliest = NEVER  # No deadline is before this, except those that `overdue` has still to reach.
        self._suspended: set[str] = set()  # inactive topics that are not writable

    def __contains__(self, topic: str | None) -> bool:
        return topic in self._deadlines

    def __iter__(self) -> Iterator[str]:
        return iter(self._deadlines)

    def get(self, topic: str) -> OpenLog | None:
        if topic not in self.active and topic in self._deadlines:
            self._logs.get(topic)  # This unpacks it, so that `peek` does not make a copy.
            self.active[topic] = self.peek(topic)
            self._deadlines[topic], self.touched[topic] = NEVER, None
            self._suspended.discard(topic)
        return self.active.get(topic)

    def peek(self, topic: str) -> OpenLog:
        """Return the log for reading only, and leave it inactive if it is."""
        if open_log := self.active.get(topic):
            return open_log
        log, is_writable = self._logs.peek(topic), topic not in self._suspended
        return OpenLog(log, log.end, log.end, self.opened_at, True, is_writable, log.segments.bytes)

    def add(self, topic: str, now: float, has_history: bool) -> OpenLog:
        log = self._logs[topic]
        self._deadlines[topic], self.touched[topic] = NEVER, None
        open_log = self.active[topic] = OpenLog(log, log.head.start, log.end, now, has_history)
        return open_log

    def remove(self, topic: str) -> None:
        for table in (self._deadlines, self.active, self.touched, self.grown):
            table.pop(topic, None)
        self._suspended.discard(topic)

    def deactivate(self, topic: str, deadline: float) -> None:
        """Pack the topic, or add it packed. Nobody may hold on to its `OpenLog` or its `TopicLog`."""
        self.active.pop(topic, None)
        self._logs.pack(topic)
        self._deadlines[topic] = deadline
        self._earliest = min(self._earliest, deadline)

    def suspend(self) -> None:
        """Make all logs unwritable."""
        self._suspended = self._deadlines.keys() - self.active.keys()
        for open_log in self.active.values():
            open_log.is_writable = False

    def overdue(self, now: float) -> Iterator[str | None]:
        """Yield the topics whose deadline has passed, and None as a pause. The caller activates each."""

        def is_overdue(topic: str) -> bool:
            deadline = self._deadlines.get(topic, NEVER)
            if now < deadline < self._earliest:
                self._earliest = deadline
            return deadline <= now

        if now >= self._earliest:
            self._earliest = NEVER
            yield from select(list(self._deadlines), is_overdue)
