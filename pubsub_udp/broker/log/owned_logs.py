"""The topics whose logs this broker writes. Only those that are in use have an `OwnedLog` object.

A topic is *inactive* when all its changes are kept and no subscription is reading it. All that is left of it
then is its packed log, and the time at which its oldest messages get too old. Asking for it activates it.
"""

from collections.abc import Callable, Iterator

from pubsub_udp.broker.background import select
from pubsub_udp.broker.log.log_table import LogTable
from pubsub_udp.broker.log.owned_log import OwnedLog
from pubsub_udp.transport.node import NEVER


class OwnedLogs:
    def __init__(self, logs: LogTable, on_activated: Callable[[str], None]) -> None:
        self.active: dict[str, OwnedLog] = {}
        self.opened_at = -NEVER  # when a log last came from the store or from another member
        self._logs = logs
        self._on_activated = on_activated
        self._deadlines: dict[str, float] = {}  # of every topic; only those of inactive ones count
        self._earliest = NEVER  # no deadline is before this, except those that `overdue` has still to reach
        self._suspended: set[str] = set()  # inactive topics that are not writable

    def __contains__(self, topic: str | None) -> bool:
        return topic in self._deadlines

    def __iter__(self) -> Iterator[str]:
        return iter(self._deadlines)

    def __getitem__(self, topic: str) -> OwnedLog:
        if topic not in self._deadlines:
            raise KeyError(topic)
        return self.active.get(topic) or self._activate(topic)

    def get(self, topic: str) -> OwnedLog | None:
        return self.active.get(topic) or (self._activate(topic) if topic in self._deadlines else None)

    def peek(self, topic: str) -> OwnedLog:
        """Return the topic for reading only, and leave it inactive if it is."""
        if owned := self.active.get(topic):
            return owned
        owned = OwnedLog(self._logs.peek(topic), self.opened_at)
        owned.has_history, owned.is_writable = True, topic not in self._suspended
        owned.kept_end, owned.counted_bytes = owned.log.end, owned.log.extents.bytes
        return owned

    def add(self, topic: str, now: float) -> OwnedLog:
        self._deadlines[topic] = NEVER
        owned = self.active[topic] = OwnedLog(self._logs[topic], now)
        return owned

    def remove(self, topic: str) -> None:
        del self._deadlines[topic]
        self.active.pop(topic, None)
        self._suspended.discard(topic)

    def deactivate(self, topic: str, deadline: float) -> None:
        """Pack the topic, or add one that is packed. Nobody may hold on to its `OwnedLog` or its `Log`."""
        self.active.pop(topic, None)
        self._logs.pack(topic)
        self._deadlines[topic] = deadline
        self._earliest = min(self._earliest, deadline)

    def suspend(self) -> None:
        """Make all topics unwritable."""
        self._suspended = self._deadlines.keys() - self.active.keys()
        for owned in self.active.values():
            owned.is_writable = False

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

    def _activate(self, topic: str) -> OwnedLog:
        self._logs.get(topic)
        self._deadlines[topic] = NEVER
        owned = self.active[topic] = self.peek(topic)
        self._suspended.discard(topic)
        self._on_activated(topic)
        return owned
