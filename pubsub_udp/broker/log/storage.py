"""Queues writes and reads for a storage backend, so that the broker never waits for a disk.

One job runs at a time, with all that gathered during the last. A failed write stays queued and is retried.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Final, NamedTuple, Protocol

from pubsub_udp.broker.log.disk_space import UNLIMITED, Space, SpaceReservations, footprint
from pubsub_udp.broker.receipt import Then
from pubsub_udp.wire.copies import EpochEntry, LogHead, SubscriptionRecord

RETRY_INTERVAL: Final = 0.5  # also how often an idle store measures its disk, which others may fill
READ_TRIES: Final = 4
ENTRY_OVERHEAD: Final = 128  # bytes that each batch counts for beyond its size, against the limits
LAST_OFFSET: Final = (1 << 63) - 1
LARGEST_PRELOADED: Final = 16 << 10  # bytes; larger batches of history do not delay the start
DURABLE_BIT: Final = 1  # In a subscription's key, it shows that the offsets outlive the client.
IN_REACH: Final = DURABLE_BIT  # This key stands for all of a routed network's peers that are in reach.
RETAINED_PREFIX: Final = "$retained/"  # The entry of a topic's retained message has this before its name.

# The store reports a loss by these *facts*, or named values. Each holds until the broker empties it.
LOST_WRITES: Final = "lost writes"
LOST_FACTS: Final = "lost facts"
HAS_HAD_PEERS: Final = "has had peers"  # The broker sets this fact once it is in a routed network.
MAY_MISS: Final = b""  # With this value of it, the next start gives durable subscriptions a gap.
MISSES_NOTHING: Final = b"1"


class Entry(NamedTuple):
    """Holds one batch of a log: the messages from offset `start` up to `end`."""

    start: int
    end: int
    body: bytes
    born: float
    nice: int
    is_own: bool  # Its publisher is a client of this broker or its ring, not of a routed network.
    downtime: float = 0.0  # the part of its age that only the wall clock vouches for; retention leaves it out


class Segment(NamedTuple):
    """Gives the size and age of one batch, or of a run of batches, that ends at offset `end`."""

    end: int
    size: int
    # This is the time of its newest message, without the downtime of its entry. A store that is loaded reads
    # no batch, so it gives the time of a batch's first message, which is earlier by up to `LONGEST_BATCH`.
    born: float


class Erase(NamedTuple):
    """Deletes the entries whose end is above `after` and at most `up_to`."""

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
    downtime: float = 0.0  # It may have been idle for so much longer, which does not count towards expiry.


class Read(NamedTuple):
    """Asks for the entries that end above `start` and at most at `end`, until `size` bytes are reached."""

    topic: str
    start: int
    end: int
    size: int
    is_last_try: bool = False  # If so, entries that the disk cannot deliver count as damaged.


@dataclass
class Changes:
    """Lists the writes of one transaction. A value of None deletes its key.

    These fields, `Summary.eras` and `StoredSubscription.terms` keep the names of the store's released tables.
    """

    entries: list[tuple[str, Entry | Erase]] = field(default_factory=list)
    logs: dict[str, Summary | None] = field(default_factory=dict)
    cursors: dict[tuple[str, int], int | None] = field(default_factory=dict)
    places: dict[tuple[str, int], int | None] = field(default_factory=dict)  # committed offsets
    enrolments: dict[int, StoredSubscription | None] = field(default_factory=dict)  # subscription records
    facts: dict[str, bytes] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def add(self, later: "Changes") -> None:
        self.entries += later.entries
        for name, table in vars(later).items():
            if isinstance(table, dict):
                getattr(self, name).update(table)


class Damage(NamedTuple):
    """Describes something that the store has found lost or altered."""

    text: str
    items: int = 1


class Contents(NamedTuple):
    """Holds what a broker finds in its store when it starts."""

    tables: Changes  # without the entries
    segments: Iterable[tuple[str, Segment]]  # of the entries, by topic and offset
    space: Space = UNLIMITED
    damage: Sequence[Damage] = ()
    subscriptions_lost_at: float = -inf  # when damage last cost the records of subscriptions
    history: Iterable[tuple[str, Entry]] = ()  # by topic and offset; what is left out is read later


class Job(NamedTuple):
    changes: Changes
    reads: list[Read]  # They see the changes.


class Result(NamedTuple):
    found: list[list[Entry] | None]  # None where a read failed
    problem: str | None = None  # why the changes were not kept
    space: Space = UNLIMITED
    damage: Sequence[Damage] = ()


class StorageBackend(Protocol):
    def load(self) -> Contents: ...

    def run(self, job: Job) -> Result: ...


OnRead = Callable[[list[Entry], float], None]


class _PendingRead(NamedTuple):
    read: Read
    then: OnRead
    is_wanted: Callable[[], bool]
    failures: int = 0


class StorageQueue:
    def __init__(self, space: Space, damage: Iterable[Damage]) -> None:
        self.changes = Changes()
        self.problem: str | None = None  # why the last write failed
        self.damage = list(damage)  # It is listed here until it has been logged.
        self.reservations = SpaceReservations(space)
        self._reads: list[_PendingRead] = []
        self._failed_reads: list[_PendingRead] = []
        self._callbacks: list[Then] = []
        self._running: tuple[Job, list[_PendingRead], list[Then], int] | None = None
        self._reread_at = 0.0
        self._finished_at = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self._running or self.changes or self._callbacks or self._reads)

    @property
    def is_writing(self) -> bool:
        return bool(self.changes or (self._running and self._running[0].changes))

    def add_entry(self, topic: str, entry: Entry) -> None:
        """Queue a batch, and reserve the space that it will take."""
        self.reservations.reserved += footprint(topic, len(entry.body))
        self.changes.entries.append((topic, entry))

    def when_written(self, then: Then) -> None:
        """Call `then` once all changes so far are written. The calls come in order."""
        self._callbacks.append(then)

    def read(self, read: Read, then: OnRead, is_wanted: Callable[[], bool] = lambda: True) -> None:
        """Queue a read. One that fails is tried a few more times, and then skips what cannot be read."""
        self._reads.append(_PendingRead(read, then, is_wanted))

    def has_job(self, now: float) -> bool:
        if self._running:
            return False
        if now < self._finished_at + RETRY_INTERVAL:
            return not self.problem and not self.is_idle
        needs_probe = self.problem or self._failed_reads or self.reservations.space.available < inf
        return bool(needs_probe) or not self.is_idle

    def take_job(self, now: float) -> Job:
        """Return all that has gathered while the last job ran, which is what makes a group commit."""
        if self._failed_reads and now >= self._reread_at:
            self._reads, self._failed_reads = self._failed_reads + self._reads, []
        job = Job(self.changes, [each.read for each in self._reads])
        assert self.reservations.reserved == _footprint_of(job.changes), (
            "a batch was queued without its space"
        )
        self._running = job, self._reads, self._callbacks, self.reservations.reserved
        self.changes, self._reads, self._callbacks = Changes(), [], []
        return job

    def finish_job(self, result: Result, now: float) -> None:
        assert self._running
        (job, readings, callbacks, reserved), self._running = self._running, None
        self.problem, self._finished_at = result.problem, now
        self.damage += result.damage
        self.reservations.on_measured(result.space, 0 if result.problem else reserved, now)
        if result.problem:
            job.changes.add(self.changes)
            self.changes, self._callbacks, callbacks = job.changes, callbacks + self._callbacks, []
        for reading, found in zip(readings, result.found, strict=True):
            self._finish_read(reading, found, now)
        for written in callbacks:
            written(now)

    def _finish_read(self, reading: _PendingRead, found: list[Entry] | None, now: float) -> None:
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
