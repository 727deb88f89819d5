"""Measure the disk, and keep enough of it for reading and deleting to work when it is full.

The broker takes no messages once the free room is down to a reserve. But another program may take every
byte. So the database file is grown ahead of each checkpoint, and the write-ahead log never shrinks below a
minimum size: a small commit then needs no new room. And a ballast file is deleted at that point, to take the
batches that were already accepted.
"""

import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Final

from pubsub_udp.broker.log.disk_space import PAGE_SIZE, Space, footprint
from pubsub_udp.store.machine import Machine
from pubsub_udp.store.schema import DATABASE, WRITE_AHEAD_LOG, pragma, transaction
from pubsub_udp.wire.header import MAX_RECORD

RESERVE: Final = 64 << 20  # of the disk, or a quarter of a small one
BALLAST: Final = "ballast"
BALLAST_SIZE: Final = 1 << 20  # also the minimum of the write-ahead log; at most a quarter of the reserve
SPARE_PAGES: Final = 8192  # 128 MiB; freed pages are reused, and only those beyond this go back to the system
# With less room than this, the store keeps nothing that it does not use.
TIGHT_ROOM: Final = 2 * footprint("", MAX_RECORD)
PAGES_PER_MOVE: Final = 4  # Vacuuming writes at most this many pages for each one that it moves.


class DiskSpace:
    def __init__(self, folder: Path, machine: Machine) -> None:
        self._folder = folder
        self._disk_usage = machine.disk_usage
        self.reserve = min(RESERVE, machine.disk_usage(folder)[0] // 4)
        self._ballast_size = min(BALLAST_SIZE, self.reserve // 4)
        self._has_ballast = self._size_of(BALLAST) == self._ballast_size
        # A crash has left it linked to the write-ahead log.
        if self._has_ballast and (folder / BALLAST).stat().st_nlink > 1:
            self.drop_ballast()

    @property
    def free(self) -> int:
        return self._disk_usage(self._folder)[2]

    @property
    def transaction_budget(self) -> int:
        """Return how many bytes one transaction may write, leaving room for what else it has to touch."""
        return max(self._ballast_size, min(self.free, RESERVE)) // 2

    def measure(self, database: sqlite3.Connection) -> Space:
        pages, free_pages = _page_counts(database)
        # Where the database file cannot be grown ahead, a checkpoint will still take this much.
        owed = max(0, pages * PAGE_SIZE - self._size_of(DATABASE))
        return Space(self.free - owed - self.reserve, self.reserve, (pages - free_pages) * PAGE_SIZE)

    def has_space_for(self, database: sqlite3.Connection, size: int) -> bool:
        """Return whether rows of `size` bytes fit in an empty write-ahead log, and then in the database."""
        log_growth = max(0, size - self._size_of(WRITE_AHEAD_LOG))
        growth = max(0, size - pragma(database, "freelist_count") * PAGE_SIZE)
        return log_growth + growth <= self.free

    def reclaim(self, database: sqlite3.Connection) -> Space:
        """Give back what the store does not use, if the disk is tight, and return the new measurement."""
        space = self.measure(database)
        if space.available < TIGHT_ROOM:
            if space.available < self._ballast_size - self.reserve:
                self.drop_ballast()
            self.compact(database)
            space = self.measure(database)
        if not self._has_ballast and space.available > self._ballast_size - self.reserve // 2:
            self.create_ballast()
            self._extend_wal()
            space = self.measure(database)
        return space

    def compact(self, database: sqlite3.Connection) -> None:
        """Empty the write-ahead log, and return free pages to the system in steps that fit the disk."""
        self.checkpoint(database)
        while self.free < self.reserve + TIGHT_ROOM and (free_pages := pragma(database, "freelist_count")):
            with transaction(database):
                _vacuum(
                    database, min(free_pages, max(1, self.transaction_budget // PAGE_SIZE // PAGES_PER_MOVE))
                )
            self.checkpoint(database)
            if pragma(database, "freelist_count") >= free_pages:
                return

    def checkpoint(self, database: sqlite3.Connection) -> int:
        """Empty the write-ahead log, down to its minimum size. Return how many bytes it held."""
        held: int = database.execute("PRAGMA wal_checkpoint(RESTART)").fetchone()[1] * PAGE_SIZE
        if self._size_of(WRITE_AHEAD_LOG) > self._ballast_size:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._extend_wal()
        return held

    def grow_ahead(self, database: sqlite3.Connection, file: BinaryIO) -> None:
        """Allocate the room in the database file that the next checkpoint will fill."""
        needed, size = pragma(database, "page_count") * PAGE_SIZE, self._size_of(DATABASE)
        if needed > size and sys.platform == "linux":
            with suppress(OSError):  # The commit is safe in the write-ahead log.
                os.posix_fallocate(file.fileno(), size, needed - size)

    def trim_spare_pages(self, database: sqlite3.Connection) -> None:
        """Within a transaction, return some of the free pages that are beyond those kept for reuse."""
        if (free_pages := pragma(database, "freelist_count")) > 2 * SPARE_PAGES:
            _vacuum(database, min(free_pages - SPARE_PAGES, SPARE_PAGES))

    def create_ballast(self) -> None:
        if not self._has_ballast and self.free >= self._ballast_size:
            with suppress(OSError):  # The store works without it.
                (self._folder / BALLAST).write_bytes(bytes(self._ballast_size))
                self._has_ballast = True

    @property
    def is_exhausted(self) -> bool:
        """Return whether the disk may lack even the room for a write-ahead log."""
        return self.free < self._ballast_size

    def make_room_for_wal(self) -> None:
        """On a full disk, rename the ballast to the write-ahead log, so no other program gets its room."""
        if self.is_exhausted and self._has_ballast and not self._size_of(WRITE_AHEAD_LOG):
            with (self._folder / BALLAST).open("r+b") as ballast:
                ballast.write(bytes(PAGE_SIZE))  # It may have been a write-ahead log before.
                os.fsync(ballast.fileno())
            (self._folder / BALLAST).replace(self._folder / WRITE_AHEAD_LOG)
            self._has_ballast = False

    @contextmanager
    def keeping_wal_space(self) -> Iterator[None]:
        """Keep the write-ahead log's space as ballast for the next start.

        SQLite deletes that log as it closes.
        """
        with suppress(OSError):  # Not every file system has hard links.
            if not self._has_ballast and self._size_of(WRITE_AHEAD_LOG) == self._ballast_size:
                (self._folder / BALLAST).hardlink_to(self._folder / WRITE_AHEAD_LOG)
                self._has_ballast = True
        yield
        # The write-ahead log is still needed.
        if self._has_ballast and (self._folder / BALLAST).stat().st_nlink > 1:
            self.drop_ballast()
        self.create_ballast()

    def drop_ballast(self) -> None:
        (self._folder / BALLAST).unlink(missing_ok=True)
        self._has_ballast = False

    def _extend_wal(self) -> None:
        """Pad the write-ahead log with zeros. SQLite overwrites them, and takes them for the log's end."""
        if (missing := min(self._ballast_size - self._size_of(WRITE_AHEAD_LOG), self.free)) > 0:
            with suppress(OSError), (self._folder / WRITE_AHEAD_LOG).open("ab") as log:
                log.write(bytes(missing))

    def _size_of(self, name: str) -> int:
        try:
            return (self._folder / name).stat().st_size
        except FileNotFoundError:
            return 0


def _page_counts(database: sqlite3.Connection) -> tuple[int, int]:
    counts: tuple[int, int] = database.execute(
        "SELECT * FROM pragma_page_count, pragma_freelist_count"
    ).fetchone()
    return counts


def _vacuum(database: sqlite3.Connection, pages: int) -> None:
    for _ in range(pages):  # Python steps such a pragma only once
        database.execute("PRAGMA incremental_vacuum(1)")
