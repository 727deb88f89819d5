"""`SqliteStorage` runs the broker's storage jobs, and repairs damage. It blocks, so it is called in a thread.

A batch that fails its checksum is skipped, and its readers get a gap. Damage to the pages that lead to rows,
or to a row of the small tables, makes the store rebuild its database from all that is sound. Neither is a
failed write, so the broker goes on confirming.
"""

import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from math import inf
from pathlib import Path
from typing import Final, TypeVar

from pubsub_udp import clock as time
from pubsub_udp.broker.log.disk_space import Space
from pubsub_udp.broker.log.storage import (
    READ_TRIES,
    Changes,
    Contents,
    Damage,
    Entry,
    Erase,
    Job,
    Read,
    Result,
    Segment,
)
from pubsub_udp.errors import StoreError
from pubsub_udp.store.batches import ReadResult
from pubsub_udp.store.database import Database, NoRoom
from pubsub_udp.store.errors import is_damage, is_full, is_unreadable, reason_of
from pubsub_udp.store.machine import Machine, read_boot_id
from pubsub_udp.store.rebuild import DAMAGED, install_copy, write_copy
from pubsub_udp.store.salvage import check_index
from pubsub_udp.store.schema import check_identity, lock_folder
from pubsub_udp.store.space import BALLAST_SIZE, DiskSpace
from pubsub_udp.store.table_list import find_restoration, restore
from pubsub_udp.store.tables import load_tables

# A larger database leaves a damaged batch in place, since all topics would wait for the rebuild.
QUICK_REBUILD: Final = 64 << 20
REBUILD_INTERVAL: Final = 60.0  # after one that failed
INDEX_CHECK_INTERVAL: Final = 3600.0
REMEMBERED_DAMAGE: Final = 100_000

T = TypeVar("T")


class SqliteStorage:
    def __init__(self, folder: str | os.PathLike[str], machine: Machine | None = None) -> None:
        self._folder = Path(folder)
        self._machine = machine or Machine(time, read_boot_id(), shutil.disk_usage)
        self._clock = self._machine.clock
        self._damage: list[Damage] = []
        self._known_damaged: set[tuple[str, int]] = set()
        self._unreadable_writes = 0
        self._index_checked_at = -inf
        self._failed_rebuild: tuple[float, int, sqlite3.Error] | None = None  # time, free bytes and error
        self._open_database: Database | None = None
        self._unerased: Sequence[tuple[str, Erase]] = ()  # The last database has left these to the next.
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with ExitStack() as stack:
                stack.enter_context(closing(lock_folder(self._folder)))
                self._disk = DiskSpace(self._folder, self._machine)
                stack.callback(self._close_database)
                install_copy(self._folder)
                self._disk.make_room_for_wal()
                if self._disk.free < self._disk.reserve // 2:
                    self._disk.drop_ballast()
                if (version := check_identity(self._folder)) and (
                    page := find_restoration(self._folder, version)
                ):
                    restore(self._folder, page)
                    self._damage.append(Damage("its list of tables was altered, and has been restored"))
                self._space: Space = self._run_with_repair(
                    lambda: self._disk.reclaim(self._database.connection)
                )
                self.close = stack.pop_all().close
        except (OSError, sqlite3.Error) as error:
            raise self._cannot_open(error) from None

    def load(self) -> Contents:
        try:
            tables = self._run_with_repair(
                lambda: load_tables(self._database.connection, self._database.clock)
            )
        except (OSError, sqlite3.Error, ValueError) as error:
            raise self._cannot_open(error) from None
        lost_at = self._database.subscriptions_lost_at
        history = self._database.batches.history()
        return Contents(tables, self._segments(), self._space, self._take_damage(), lost_at, history)

    def run(self, job: Job) -> Result:
        problem = None
        try:
            # Before a read is given up, a write shows whether only a spot of the disk fails, or all of it.
            if (
                job.changes
                or self._database.clock.needs_saving
                or any(each.is_last_try for each in job.reads)
            ):
                self._run_with_repair(lambda: self._database.write(job.changes), job.changes)
            self._unreadable_writes = 0
        except (OSError, sqlite3.Error) as error:
            problem = reason_of(error)
        # The job is committed by now. If tidying fails, the next write shows what is wrong.
        try:
            self._run_with_repair(self._reclaim)
        except (OSError, sqlite3.Error):
            with suppress(OSError, sqlite3.Error):
                self._space = self._disk.measure(self._database.connection)
        found = [self._read(read._replace(is_last_try=False) if problem else read) for read in job.reads]
        return Result(found, problem, self._space, self._take_damage())

    @property
    def _database(self) -> Database:
        if self._open_database is None:
            install_copy(self._folder)
            self._disk.make_room_for_wal()
            self._open_database = Database(self._folder, self._disk, self._machine, self._unerased)
            self._damage += self._open_database.damage
        return self._open_database

    def _close_database(self) -> None:
        database, self._open_database = self._open_database, None
        if database:
            self._unerased = database.unerased
            with self._disk.keeping_wal_space():
                database.close()

    def _reclaim(self) -> None:
        self._database.finish_erasing()
        self._space = self._disk.reclaim(self._database.connection)
        if self._space.available < 0:
            (self._folder / DAMAGED).unlink(missing_ok=True)

    def _run_with_repair(self, action: Callable[[], T], changes: Changes | None = None) -> T:
        """Run the action.

        If it meets damage, skip the damaged batch or rebuild the database, and run it again.
        """
        try:
            return action()
        except sqlite3.Error as error:
            self._unreadable_writes += is_unreadable(error) and changes is not None
            if not is_damage(error) and not (is_unreadable(error) and self._unreadable_writes >= READ_TRIES):
                raise
            cause = error
        database = self._open_database
        if database:
            with suppress(sqlite3.Error):
                is_quick = self._disk.measure(database.connection).used <= min(
                    QUICK_REBUILD, self._disk.free // 2
                )
                erasures = [*database.unerased, *(changes.entries if changes else ())]
                if not is_quick and database.batches.skip_unerasable(erasures):
                    self._damage.append(Damage("a damaged batch cannot be erased, and is left where it is"))
                    return action()
        self._rebuild(cause)
        return action()

    def _rebuild(self, cause: sqlite3.Error) -> None:
        now = self._clock.monotonic()
        if self._failed_rebuild:
            failed_at, free, error = self._failed_rebuild
            if now < failed_at + REBUILD_INTERVAL and self._disk.free <= 2 * free:
                raise error
        (self._folder / DAMAGED).unlink(missing_ok=True)
        if self._open_database and self._open_database.is_exclusive:
            self._close_database()  # The copy is read through a second connection.
        try:
            self._damage.append(write_copy(self._folder, str(cause), self._disk.free))
        except sqlite3.Error as failure:
            cure = "make room for a copy of it" if is_full(failure) else str(failure)
            error = NoRoom(f"its database is damaged ({cause}) and cannot be rebuilt: {cure}")
            self._failed_rebuild = now, self._disk.free, error
            raise error from None
        self._failed_rebuild, self._unreadable_writes, self._index_checked_at = None, 0, -inf
        self._close_database()
        self._database.write(Changes())  # This opens the copy, and finishes the erasures that were left.

    def _read(self, read: Read) -> list[Entry] | None:
        """Return the sound entries, or None after an error that may pass."""
        try:
            found = self._run_with_repair(lambda: self._read_checked(read))
        except (OSError, sqlite3.Error) as error:
            if read.is_last_try:
                self._damage.append(Damage(f"batches of {read.topic!r} cannot be read ({reason_of(error)})"))
            return None
        if new := [end for end in found.damaged if (read.topic, end) not in self._known_damaged]:
            if len(self._known_damaged) < REMEMBERED_DAMAGE:
                self._known_damaged.update((read.topic, end) for end in new)
            which = "a batch" if len(new) == 1 else f"{len(new):,} batches"
            self._damage.append(
                Damage(f"{which} of {read.topic!r} failed the check, from offset {new[0]}", len(new))
            )
        return found.entries

    def _read_checked(self, read: Read) -> ReadResult:
        """Read, and check the index if batches are missing without a trace, since it may be hiding them."""
        found = self._database.batches.read(read)
        now = self._clock.monotonic()
        if now >= self._index_checked_at + INDEX_CHECK_INTERVAL and self._database.batches.has_hole(
            read, found
        ):
            self._index_checked_at = now
            check_index(self._database.connection)
        return found

    def _segments(self) -> Iterator[tuple[str, Segment]]:
        try:
            yield from self._database.batches.segments()
        except sqlite3.Error as error:
            raise self._cannot_open(error) from None

    def _take_damage(self) -> list[Damage]:
        damage, self._damage = self._damage, []
        return damage

    def _cannot_open(self, error: Exception) -> StoreError:
        reason = "it is a file, not a folder" if isinstance(error, FileExistsError) else reason_of(error)
        with suppress(OSError):  # SQLite calls some of what a full disk causes an I/O error
            is_lack_of_room = isinstance(error, sqlite3.OperationalError) and not isinstance(error, NoRoom)
            if is_lack_of_room and self._machine.disk_usage(self._folder)[2] < BALLAST_SIZE:
                reason = f"its disk is full ({reason}); free 2 MiB there, and start again"
        return StoreError(f"cannot open the store {self._folder}: {reason}")
