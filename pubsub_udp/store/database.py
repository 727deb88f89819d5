"""`Database` opens and upgrades the database, notices lost commits, and writes within the disk's free space.

Each job is one transaction. Erasing also needs space in the write-ahead log, so on a nearly full disk a job's
erasures are split off, and done afterwards in transactions that are small enough to fit.
"""

import sqlite3
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from math import inf
from pathlib import Path
from typing import Final

from pubsub_udp.broker.log.disk_space import PAGE_SIZE, stored_size
from pubsub_udp.broker.log.storage import LOST_FACTS, Changes, Damage, Entry, Erase
from pubsub_udp.store import facts
from pubsub_udp.store.batches import Batches, Change, split_off_erasures
from pubsub_udp.store.clock import Reading, StoreClock
from pubsub_udp.store.commits import Commits, CommitsFile, describe_lost_commits, read_commits
from pubsub_udp.store.errors import is_full
from pubsub_udp.store.machine import Machine
from pubsub_udp.store.migration import FIRST_BOOT, migrate
from pubsub_udp.store.salvage import check_structure
from pubsub_udp.store.schema import DATABASE, open_database, transaction
from pubsub_udp.store.space import DiskSpace
from pubsub_udp.store.tables import change_tables

PAGES_PER_ERASURE: Final = 4  # Erasing one batch may rewrite its own page, its neighbours' and the index's.
LATEST_PLAUSIBLE_TIME: Final = 1e11


class NoRoom(sqlite3.OperationalError):
    """A write was not tried, because it would not fit."""


class Database:
    def __init__(
        self, folder: Path, space: DiskSpace, machine: Machine, unerased: Sequence[tuple[str, Erase]] = ()
    ) -> None:
        self.damage: list[Damage] = []
        # A full disk has no room for SQLite's shared index, and without that only one connection can read.
        self.is_exclusive = space.is_exhausted
        self._space = space
        self._commits = Commits()
        self._unerased = deque(unerased)
        with ExitStack() as stack:
            # This is closed last, since closing any descriptor of a file drops SQLite's locks on it.
            self._file = stack.enter_context((folder / DATABASE).open("ab"))
            self.connection = stack.enter_context(
                closing(open_database(folder, machine.can_lose_power, self.is_exclusive))
            )
            check_structure(self.connection)
            migrate(self.connection, space)
            self._commits_file = stack.enter_context(closing(CommitsFile(folder)))
            self._resume(read_commits(folder), machine)
            self.batches = Batches(self.connection, self.clock)
            space.checkpoint(self.connection)
            self.close = stack.pop_all().close

    def write(self, changes: Changes) -> None:
        """Commit the changes. On a tight disk the erasures follow in steps, since they too need room."""
        self.finish_erasing()
        space, entries = self._space.measure(self.connection), changes.entries
        is_roomy = space.available > space.used + 2 * _size_of(entries)
        erasures: list[tuple[str, Erase]] = []
        if space.available < 0:  # The disk may have filled since the last commit.
            self._space.checkpoint(self.connection)
        if not is_roomy:
            entries, erasures = split_off_erasures(entries)
            self._make_room(_size_of(entries), erasures)
        with self._commit(bool(changes.enrolments)):
            self.batches.apply(entries)
            change_tables(self.connection, changes, self.clock)
            if is_roomy and any(isinstance(each, Erase) for _, each in entries):
                self._space.trim_spare_pages(self.connection)
        self._unerased += erasures

    @property
    def unerased(self) -> Sequence[tuple[str, Erase]]:
        """Return the erasures whose job is committed, and which are still to be done."""
        return self._unerased

    def finish_erasing(self) -> None:
        """Erase in transactions that fit the disk. Each is sized by how much the last one wrote."""
        if not self._unerased:
            return
        space, connection = self._space, self.connection
        space.checkpoint(connection)
        most = max(1, space.transaction_budget // PAGE_SIZE // PAGES_PER_ERASURE)
        while self._unerased:
            try:
                with transaction(connection):
                    finished = self._erase_some(most)
            except sqlite3.Error as error:
                if most == 1 or not is_full(error):
                    raise
                most = max(1, most // 4)
                space.checkpoint(connection)
                continue
            for _ in range(finished):
                self._unerased.popleft()
            written = max(PAGE_SIZE, space.checkpoint(connection))
            most = max(1, min(2 * most, most * space.transaction_budget // written // 2))
            if space.free < space.reserve // 2:
                space.compact(connection)

    def _erase_some(self, most: int) -> int:
        """Erase at most so many batches, and return how many of the waiting erasures that has finished."""
        for finished, (topic, erase) in enumerate(self._unerased):
            most -= self.batches.erase_some(topic, erase, most)
            if not most:
                return finished
        return len(self._unerased)

    def _make_room(self, size: int, erasures: list[tuple[str, Erase]]) -> None:
        """Free enough space for batches of `size` bytes, or raise `NoRoom`.

        Another program may have filled the disk.
        """
        space, connection = self._space, self.connection
        if not size or space.measure(connection).available + space.reserve >= 2 * size:
            return
        space.drop_ballast()
        space.compact(connection)
        if not space.has_space_for(connection, size):
            # What is erased here ahead of its commit was due to go. After a crash its readers get a gap.
            self._unerased += erasures
            self.finish_erasing()
            space.compact(connection)
        if not space.has_space_for(connection, size):
            raise NoRoom("the disk is full")

    @contextmanager
    def _commit(self, changes_subscriptions: bool) -> Iterator[None]:
        latest = self._commits.latest + 1
        commits = Commits(latest, latest if changes_subscriptions else self._commits.of_subscriptions)
        with transaction(self.connection):
            yield
            facts.write_fact(
                self.connection, facts.STATE, facts.State(commits, reading := self.clock.reading())
            )
        self._commits = commits
        self.clock.on_saved(reading)
        self._commits_file.write(commits)
        self._space.grow_ahead(self.connection, self._file)

    def _resume(self, expected: Commits, machine: Machine) -> None:
        """Go on with the count of commits and the clock where the last run left them."""
        connection = self.connection
        state, past = facts.read_state(connection), facts.read_past(connection)
        is_count_known = state is not None or facts.read_fact(connection, LOST_FACTS) is None
        if state is None or past is None:
            # The store is new, or its times are from version 1's wall clock, or its clock's record is lost.
            latest = self._latest_time()
            start = machine.clock.time() if latest is None else latest
            state = facts.State(
                state.commits if state else Commits(), Reading(FIRST_BOOT, "", start, 0.0, start)
            )
            past = facts.Past([], -inf if latest is None else latest)
        self.clock = StoreClock(machine, state.clock, past.wall_offsets, past.clock_floor)
        self._commits = max(state.commits, expected)
        with self._commit(False):
            if is_count_known and (text := describe_lost_commits(state.commits, expected)):
                self.damage.append(Damage(text))
                facts.record_loss(connection, state.commits.latest < expected.of_subscriptions)
            if facts.read_fact(connection, facts.LOST_SUBSCRIPTIONS):
                facts.delete_fact(connection, facts.LOST_SUBSCRIPTIONS)
                past = past._replace(subscriptions_lost_at=self.clock.reading().stored)
            facts.write_fact(connection, facts.PAST, past._replace(wall_offsets=self.clock.wall_offsets))
        lost_at = past.subscriptions_lost_at
        self.subscriptions_lost_at = lost_at if lost_at == -inf else self.clock.to_monotonic(lost_at)

    def _latest_time(self) -> float | None:
        times = "SELECT born AS time FROM entries UNION ALL SELECT used_at FROM subscriptions"
        query = f"SELECT max(time) FROM ({times}) WHERE time < {LATEST_PLAUSIBLE_TIME}"
        latest: float | None = self.connection.execute(query).fetchone()[0]
        return latest


def _size_of(changes: Sequence[Change]) -> int:
    return sum(stored_size(topic, len(each.body)) for topic, each in changes if isinstance(each, Entry))
