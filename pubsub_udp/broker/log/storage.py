"""The queue between the broker and its storage. The broker never waits: it is told when a job is done."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Final, NamedTuple, Protocol

from pubsub_udp.broker.log.disk_space import UNLIMITED, Space, SpaceReservations, footprint
from pubsub_udp.broker.receipt import Then
from pubsub_udp.wire.copies import EpochEntry, LogHead, SubscriptionRecord

RETRY_INTERVAL: Final = 0.5  # also how often an idle store measures its disk, which others may fill
READ_TRIES: Final = 4
LARGEST_PRELOADED: Final = 16 << 10  # bytes; larger batches of history do not delay the start

# Facts by which the store reports a loss. Each holds until the broker empties it.
LOST_WRITES: Final = "lost writes"
LOST_FACTS: Final = "lost facts"


class Entry(NamedTuple):
    """A batch in a log. It holds the messages from offset `start` up to `end`."""

    start: int
    end: int
    body: bytes
    born: float
    nice: int
    is_own: bool  # its publisher is a client of this broker or its ring, not of a routed network
    downtime: float = 0.0  # the part of its age that only the wall clock vouches for; retention leaves it out


class Extent(NamedTuple):
    end: int
    size: int
    born: float  # without the downtime of its entry


class Erase(NamedTuple):
    """The entries whose end is above `after` and at most `up_to`."""

    after: int
    up_to: int


class Summary(NamedTuple):
    head: LogHead
    version: int
    end: int
    addressed_end: int
    eras: tuple[EpochEntry, ...]


class StoredSubscription(NamedTuple):
    terms: SubscriptionRecord
    used_at: float
    downtime: float = 0.0  # it may have been idle for so much longer, which does not count towards its expiry


class Read(NamedTuple):
    """Entries that end above `start` and at most at `end`, until `size` bytes are reached."""

    topic: str
    start: int
    end: int
    size: int
    is_last_try: bool = False  # then entries that the disk cannot deliver count as damaged


@dataclass
class Changes:
    """All of it is kept, or none. A value of None deletes its key."""

    entries: list[tuple[str, Entry | Erase]] = field(default_factory=list)
    logs: dict[str, Summary | None] = field(default_factory=dict)
    cursors: dict[tuple[str, int], int | None] = field(default_factory=dict)
    places: dict[tuple[str, int], int | None] = field(default_factory=dict)
    enrolments: dict[int, StoredSubscription | None] = field(default_factory=dict)
    facts: dict[str, bytes] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def add(self, later: "Changes") -> None:
        self.entries += later.entries
        for name, table in vars(later).items():
            if isinstance(table, dict):
                getattr(self, name).update(table)


class Damage(NamedTuple):
    """Something that the store has found lost or altered."""

    text: str
    items: int = 1


class Contents(NamedTuple):
    """What a broker finds when it starts."""

    tables: Changes  # without the entries
    extents: Iterable[tuple[str, Extent]]  # of the entries, by topic and offset
    space: Space = UNLIMITED
    damage: Sequence[Damage] = ()
    subscriptions_lost_at: float = -inf  # when damage last cost the records of subscriptions
    history: Iterable[tuple[str, Entry]] = ()  # by topic and offset; what is left out is read later


class Job(NamedTuple):
    changes: Changes
    reads: list[Read]  # they see the changes


class Result(NamedTuple):
    found: list[list[Entry] | None]  # None where a read failed
    problem: str | None = None  # why the changes were not kept
    space: Space = UNLIMITED
    damage: Sequence[Damage] = ()


class StorageBackend(Protocol):
    def load(self) -> Contents: ...

    def run(self, job: Job) -> Result: ...


class _Reading(NamedTuple):
    read: Read
    then: Callable[[list[Entry], float], None]
    is_wanted: Callable[[], bool]
    failures: int = 0


class _Running(NamedTuple):
    job: Job
    readings: list[_Reading]
    thens: list[Then]
    reserved: int


class StorageQueue:
    def __init__(self, space: Space = UNLIMITED) -> None:
        self.changes = Changes()
        self.problem: str | None = None  # why the last write failed
        self.damage: list[Damage] = []  # that has not been logged yet
        self.room = SpaceReservations(space)
        self._reads: list[_Reading] = []
        self._failed_reads: list[_Reading] = []
        self._thens: list[Then] = []
        self._running: _Running | None = None
        self._retry_at = 0.0
        self._reread_at = 0.0
        self._finished_at = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self._running or self.changes or self._thens or self._reads)

    @property
    def is_writing(self) -> bool:
        return bool(self.changes or (self._running and self._running.job.changes))

    def add_entry(self, topic: str, entry: Entry) -> None:
        """Queue a batch, and reserve the room that it will take."""
        self.room.reserved += footprint(topic, len(entry.body))
        self.changes.entries.append((topic, entry))

    def when_written(self, then: Then) -> None:
        """Calls come in order."""
        self._thens.append(then)

    def read(
        self,
        read: Read,
        then: Callable[[list[Entry], float], None],
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        """Queue a read. One that fails is tried a few more times, and then skips what cannot be read."""
        self._reads.append(_Reading(read, then, is_wanted))

    def has_job(self, now: float) -> bool:
        if self._running or now < self._retry_at:
            return False
        needs_probe = self.problem or self._failed_reads or self.room.space.room < inf
        return not self.is_idle or (bool(needs_probe) and now >= self._finished_at + RETRY_INTERVAL)

    def take_job(self, now: float) -> Job:
        """Return all that has gathered while the last job ran, which is what makes a group commit."""
        if self._failed_reads and now >= self._reread_at:
            self._reads, self._failed_reads = self._failed_reads + self._reads, []
        job = Job(self.changes, [each.read for each in self._reads])
        assert self.room.reserved == _footprint_of(job.changes), "a batch was queued without its disk room"
        self._running = _Running(job, self._reads, self._thens, self.room.reserved)
        self.changes, self._reads, self._thens = Changes(), [], []
        return job

    def finish_job(self, result: Result, now: float) -> None:
        assert self._running
        (job, readings, thens, reserved), self._running = self._running, None
        self.problem, self._finished_at = result.problem, now
        self.damage += result.damage
        self.room.on_measured(result.space, 0 if result.problem else reserved, now)
        if result.problem:
            job.changes.add(self.changes)
            self.changes, self._thens, thens = job.changes, thens + self._thens, []
            self._retry_at = now + RETRY_INTERVAL
        for reading, found in zip(readings, result.found, strict=True):
            self._finish_read(reading, found, now)
        for written in thens:
            written(now)

    def _finish_read(self, reading: _Reading, found: list[Entry] | None, now: float) -> None:
        if found or not reading.is_wanted():
            reading.then(found or [], now)
        elif self.problem:
            # While writes fail, the entries may still be in the queue, or the whole disk may be away.
            self._reads.append(reading)
        elif found is None and not reading.read.is_last_try:
            failures = reading.failures + 1
            read = reading.read._replace(is_last_try=failures == READ_TRIES - 1)
            if not self._failed_reads:
                self._reread_at = now + RETRY_INTERVAL
            self._failed_reads.append(reading._replace(read=read, failures=failures))
        else:
            reading.then([], now)


def _footprint_of(changes: Changes) -> int:
    return sum(footprint(topic, len(each.body)) for topic, each in changes.entries if isinstance(each, Entry))
