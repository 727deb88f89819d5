"""One copy of one topic: all that is known of it but the batches themselves, which are in storage."""

from collections import deque
from collections.abc import Iterable
from math import inf
from typing import Any, Final

from pubsub_udp.broker.log.storage import Extent, Summary
from pubsub_udp.wire.control import Cursor
from pubsub_udp.wire.copies import CommittedOffset, EpochEntry, ReplicaPosition, State

ENTRY_OVERHEAD: Final = 128  # counted against the limits in bytes
REMEMBERED_ERAS: Final = 32
EVICTED_HISTORY: Final = 0  # in the head of a topic that is gone, it says that it was evicted and not dropped
STEP_SHARE: Final = 8  # no step grows beyond this part of its log, so that a small log can be cut too


def cursor_key(stream: int, is_own: bool) -> int:
    """Kept apart, because what came from another broker has not been passed on by this one as its origin."""
    return stream if is_own else stream ^ ((1 << 64) - 1)


class Extents:
    """Sizes and ages in coarse steps, so that memory does not grow with a log on disk."""

    __slots__ = ("_span", "_step", "_step_began", "bytes", "steps")

    def __init__(self, step: int, span: float) -> None:
        self.bytes = 0
        self.steps: deque[Extent] = deque()
        self._step = step
        self._span = span
        self._step_began = 0.0

    @property
    def state(self) -> tuple[int, float, list[Extent]]:
        return self.bytes, self._step_began, list(self.steps)

    def restore(self, size: int, step_began: float, steps: Iterable[Iterable[Any]]) -> None:
        """Take over what `state` has returned."""
        self.bytes, self._step_began = size, step_began
        self.steps.extend(map(Extent._make, steps))

    def add(self, extent: Extent) -> None:
        end, size, born = extent
        self.bytes += size + ENTRY_OVERHEAD
        last = self.steps[-1] if self.steps else None
        room = min(self._step, self.bytes // STEP_SHARE)
        if last and last.size + size <= room and born - self._step_began < self._span:
            self.steps[-1] = Extent(end, last.size + size + ENTRY_OVERHEAD, max(born, last.born))
        else:
            self.steps.append(Extent(end, size + ENTRY_OVERHEAD, born))
            self._step_began = born

    def drop_up_to(self, offset: int) -> None:
        while self.steps and self.steps[0].end <= offset:
            self.bytes -= self.steps.popleft().size

    def drop_after(self, offset: int) -> None:
        while self.steps and self.steps[-1].end > offset:
            self.bytes -= self.steps.pop().size

    @property
    def first_born(self) -> float:
        """Return the time from which the age of the oldest step counts."""
        return self.steps[0].born if self.steps else inf

    def start_within(self, size: int, born_after: float) -> int:
        """The offset from which on the log is no larger and no older. The newest step may be larger."""
        start, left = 0, self.bytes
        for step in self.steps:
            if (left <= size or left == step.size) and step.born > born_after:
                break
            start, left = step.end, left - step.size
        return start


class TopicLog:
    __slots__ = ("addressed_end", "cursors", "end", "eras", "extents", "head", "places", "topic", "version")

    def __init__(self, topic: str, summary: Summary, extents: Extents) -> None:
        self.topic = topic
        self.head, self.version, self.end, self.addressed_end, self.eras = summary
        self.extents = extents
        self.places: dict[int, int] = {}  # by subscription
        self.cursors: dict[int, int] = {}  # by stream; the least recently used first

    @property
    def epoch(self) -> int:
        return self.eras[-1].epoch if self.eras else 0

    @property
    def summary(self) -> Summary:
        return Summary(self.head, self.version, self.end, self.addressed_end, self.eras)

    @property
    def holding(self) -> ReplicaPosition:
        return ReplicaPosition(self.topic, self.epoch, self.version, self.head.log, self.head.start, self.end)

    def stamp(self, epoch: int, version: int) -> None:
        if epoch != self.epoch:
            self.eras = (*self.eras[1 - REMEMBERED_ERAS :], EpochEntry(epoch, self.end))
        self.version = version

    def state_for(self, other: ReplicaPosition, epoch: int) -> State:
        """Two copies that have been through one epoch agree up to where either of them left it."""
        ends = [*(era.start for era in self.eras[1:]), self.end]
        shared = [end for era, end in zip(self.eras, ends, strict=False) if era.epoch == other.epoch]
        places, cursors = (
            list(map(CommittedOffset._make, self.places.items())),
            list(map(Cursor._make, self.cursors.items())),
        )
        common = (
            min(shared[0], other.end)
            if shared and other.log == self.head.log and other.start <= self.head.start
            else 0
        )
        return State(epoch, self.topic, *self.summary, places, cursors, common)
