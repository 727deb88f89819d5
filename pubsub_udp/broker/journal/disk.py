"""The queue between the broker and its storage. The broker never waits: it is told when a job is done."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Final, NamedTuple, Protocol

from pubsub_udp.routing.convergence import Then
from pubsub_udp.wire.copies import Enrolment, Era, LogHead

RETRY_INTERVAL: Final = 0.5


class Entry(NamedTuple):
    """A batch in a log. It holds the messages from offset `start` up to `end`."""

    start: int
    end: int
    body: bytes
    born: float
    nice: int
    is_own: bool  # its publisher is a client of this broker or its ring, not of a routed network


class Extent(NamedTuple):
    end: int
    size: int
    born: float


class Erase(NamedTuple):
    """The entries whose end is above `after` and at most `up_to`."""

    after: int
    up_to: int


class Summary(NamedTuple):
    head: LogHead
    version: int
    end: int
    addressed_end: int
    eras: tuple[Era, ...]


class Enrolled(NamedTuple):
    terms: Enrolment
    used_at: float


class Read(NamedTuple):
    """Entries that end above `start` and at most at `end`, until `size` bytes are reached."""

    topic: str
    start: int
    end: int
    size: int


@dataclass
class Changes:
    """All of it is kept, or none. A value of None deletes its key."""

    entries: list[tuple[str, Entry | Erase]] = field(default_factory=list)
    logs: dict[str, Summary | None] = field(default_factory=dict)
    cursors: dict[tuple[str, int], int | None] = field(default_factory=dict)
    places: dict[tuple[str, int], int | None] = field(default_factory=dict)
    enrolments: dict[int, Enrolled | None] = field(default_factory=dict)
    facts: dict[str, bytes] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def add(self, later: "Changes") -> None:
        self.entries += later.entries
        for name, table in vars(later).items():
            if isinstance(table, dict):
                getattr(self, name).update(table)


class Contents(NamedTuple):
    """What a broker finds when it starts."""

    tables: Changes  # without the entries
    extents: Iterable[tuple[str, Extent]]  # of the entries, in each topic's order


class Job(NamedTuple):
    changes: Changes
    reads: list[Read]  # they see the changes


class Result(NamedTuple):
    found: list[list[Entry] | None]  # None where a read failed
    problem: str | None = None  # why the changes were not kept
    is_short: bool = False  # of room: what is left is needed for removing messages


class Shelf(Protocol):
    def load(self) -> Contents: ...

    def run(self, job: Job) -> Result: ...


class _Reading(NamedTuple):
    read: Read
    then: Callable[[list[Entry], float], None]
    is_wanted: Callable[[], bool]


class Disk:
    def __init__(self) -> None:
        self.changes = Changes()
        self.problem: str | None = None
        self.is_short = False
        self._reads: list[_Reading] = []
        self._thens: list[Then] = []
        self._running: tuple[Job, list[_Reading], list[Then]] | None = None
        self._retry_at = 0.0
        self._finished_at = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self._running or self.changes or self._thens or self._reads)

    @property
    def is_failing(self) -> bool:
        return self.problem is not None or self.is_short

    @property
    def is_writing(self) -> bool:
        return bool(self.changes or (self._running and self._running[0].changes))

    def when_written(self, then: Then) -> None:
        """Calls come in order."""
        self._thens.append(then)

    def read(
        self,
        read: Read,
        then: Callable[[list[Entry], float], None],
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        """One that fails is tried again for as long as it is wanted, and then finds nothing."""
        self._reads.append(_Reading(read, then, is_wanted))

    def has_job(self, now: float) -> bool:
        is_probe_due = self.is_failing and now >= self._finished_at + RETRY_INTERVAL
        return not self._running and now >= self._retry_at and (is_probe_due or not self.is_idle)

    def take_job(self) -> Job:
        """All that has gathered while the last job ran, which is what makes a group commit."""
        job = Job(self.changes, [each.read for each in self._reads])
        self._running = job, self._reads, self._thens
        self.changes, self._reads, self._thens = Changes(), [], []
        return job

    def finish_job(self, result: Result, now: float) -> None:
        assert self._running
        (job, readings, thens), self._running = self._running, None
        self.problem, self.is_short, self._finished_at = result.problem, result.is_short, now
        if result.problem:
            job.changes.add(self.changes)
            self.changes, self._thens, thens = job.changes, thens + self._thens, []
        for reading, found in zip(readings, result.found, strict=True):
            # While writes fail, finding nothing does not mean that it is gone.
            if (found is None or (result.problem and not found)) and reading.is_wanted():
                self._reads.append(reading)
            else:
                reading.then(found or [], now)
        if result.problem:
            self._retry_at = now + RETRY_INTERVAL
        for written in thens:
            written(now)
