"""Copies all that can be read of a damaged spool into a new database, and keeps the old one beside it.

A message whose checksum or stream is lost is set aside, so that a person can still look at it. Where a stream
lacks indices, the next message gets their count, and subscribers get a gap. Where the loss is at an end of
a stream, nobody knows its size, and each topic that it may have hit gets a gap without a count.
"""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import Any, Final, NamedTuple

from pubsub_udp.client.spool.storage import Row, StoredStream
from pubsub_udp.spool import schema
from pubsub_udp.spool.schema import DATABASE, PAGE_SIZE, checksum, seed_of, stream_number
from pubsub_udp.spool.sqlite import locked
from pubsub_udp.store.errors import is_unreadable
from pubsub_udp.store.schema import connect, transaction
from pubsub_udp.wire.batch import UNKNOWN_COUNT

LARGEST_KEY: Final = (1 << 63) - 1
PAGE_ROWS: Final = 16
_SET_ASIDE: Final = "INSERT INTO set_aside VALUES (NULL, ?, 'damaged on the disk', ?, ?, ?)"
_SIZE_IN_HEADER: Final = slice(28, 32)  # See section 1.3.7 of SQLite's "Database File Format".


class Salvaged(NamedTuple):
    kept: int
    set_aside: int
    lost: int | None  # So many could not be read at all. None means that the number is unknown.
    old_database: Path


def salvage(folder: Path) -> Salvaged:
    schema.require_spool(folder)
    new, patched = folder / f"{DATABASE}.new", folder / f"{DATABASE}.patched"
    names = (folder / f"{DATABASE}.damaged-{number}" for number in count(1))
    old = next(name for name in names if not name.exists())
    with schema.explaining(folder), locked(folder):
        schema.delete_database(new)
        with closing(connect(new)) as target:
            schema.create_tables(target)
            is_sound = _has_sound_schema(folder, target)
            if not is_sound:
                target.execute("PRAGMA wal_checkpoint")
                _copy_with_schema(folder / DATABASE, patched, target, new.read_bytes())
            with closing(connect(folder / DATABASE if is_sound else patched)) as source, transaction(target):
                source.execute("PRAGMA writable_schema = ON")  # SQLite then reads a file that is cut short.
                source.execute("PRAGMA cell_size_check = ON")
                kept, set_aside, lost = _copy(source, target)
        schema.delete_database(patched)
        for ending in schema.FILE_ENDINGS:
            with suppress(FileNotFoundError):
                (folder / f"{DATABASE}{ending}").rename(f"{old}{ending}")
        new.rename(folder / DATABASE)
    return Salvaged(kept, set_aside, lost, old)


def _has_sound_schema(folder: Path, empty: sqlite3.Connection) -> bool:
    query = "SELECT name, rootpage, sql FROM sqlite_master"
    with (
        suppress(sqlite3.DatabaseError, UnicodeDecodeError),
        closing(schema.connect_read_only(folder)) as database,
    ):
        schema.check_identity(database, folder)
        return database.execute(query).fetchall() == empty.execute(query).fetchall()
    return False


def _copy_with_schema(damaged: Path, copy: Path, empty: sqlite3.Connection, its_bytes: bytes) -> None:
    """Copy the database, with the header and the list of tables of an empty spool, which has the same."""
    schema.delete_database(copy)
    shutil.copyfile(damaged, copy)
    with suppress(FileNotFoundError):
        shutil.copyfile(f"{damaged}-wal", f"{copy}-wal")
    roots = {page for (page,) in empty.execute("SELECT rootpage FROM sqlite_master")}
    pages = bytearray(its_bytes)
    pages[_SIZE_IN_HEADER] = bytes(4)  # SQLite then goes by the size of the file.
    with copy.open("r+b") as file:
        for start in range(0, len(pages), PAGE_SIZE):
            if start // PAGE_SIZE + 1 not in roots:
                file.seek(start)
                file.write(pages[start : start + PAGE_SIZE])


def _copy(source: sqlite3.Connection, target: sqlite3.Connection) -> tuple[int, int, int | None]:
    tables = {
        **schema.RECORD_COLUMNS,
        "streams": schema.STREAM_COLUMNS,
        "set_aside": schema.SET_ASIDE_COLUMNS,
    }
    for table, columns in tables.items():
        for values in filter(None, _readable_rows(source, table, columns)):
            target.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(values))})", values)
    copier = _MessageCopier(target)
    for found in _readable_rows(source, "messages", schema.MESSAGE_COLUMNS):
        if found:
            copier.copy(Row(*found[:-1]), found[-1])
        else:
            copier.has_skipped = True
    copier.finish()
    return copier.kept, copier.set_aside, copier.lost


class _MessageCopier:
    """Takes the readable messages in the order of their keys, and accounts for what lies between them."""

    def __init__(self, target: sqlite3.Connection) -> None:
        self.kept = self.set_aside = 0
        self.lost: int | None = 0
        self.has_skipped = False  # Some rows could not be read since the last sound one.
        self._target = target
        self._streams = {row[0]: StoredStream(*row) for row in target.execute("SELECT * FROM streams")}
        self._previous = 0  # the key of the last sound row
        self._set_aside_since = 0
        self._in_doubt: set[str] = set()  # These topics' next messages report a gap without a count.

    def copy(self, row: Row, expected_checksum: int) -> None:
        stream = self._streams.get(stream_number(row.key))
        if stream is None or checksum(seed_of(stream), row) != expected_checksum:
            contents = stream.topic if stream else "", row.recipient, row.attributes, row.payload
            self._target.execute(_SET_ASIDE, contents)
            self.set_aside += 1
            self._set_aside_since += 1
            if stream:
                self._in_doubt.add(stream.topic)
        elif row.key > self._previous:
            self._count_missing_before(stream, row)
            self._target.execute(schema.ADD_MESSAGE, schema.values_of(stream, row))
            self.kept += 1
            self._previous, self._set_aside_since, self.has_skipped = row.key, 0, False

    def finish(self) -> None:
        self._doubt_skipped_streams(stream_number(LARGEST_KEY))
        untold = schema.read_untold(self._target) | dict.fromkeys(self._in_doubt, UNKNOWN_COUNT)
        schema.write_untold(self._target, untold)

    def _count_missing_before(self, stream: StoredStream, row: Row) -> None:
        if stream_number(self._previous) == stream.number and not stream.has_holes:
            missing = max(0, row.key - self._previous - 1 - row.dropped)
            row.dropped += missing
            self._in_doubt.discard(stream.topic)
            if self.lost is not None:
                self.lost += max(0, missing - self._set_aside_since)
            return
        self._doubt_skipped_streams(stream.number)
        if stream.topic in self._in_doubt and not row.recipient:
            self._in_doubt.remove(stream.topic)
            row.dropped = UNKNOWN_COUNT

    def _doubt_skipped_streams(self, last: int) -> None:
        if self.has_skipped:
            first, self.lost = stream_number(self._previous), None
            self._in_doubt |= {each.topic for each in self._streams.values() if first <= each.number <= last}


def _readable_rows(source: sqlite3.Connection, table: str, columns: str) -> Iterator[tuple[Any, ...] | None]:
    """Yield the rows in order. At damage, yield None, and search for the next key that can be read."""

    def rows_after(key: int, most: int) -> list[tuple[Any, ...]] | None:
        try:
            rows = source.execute(
                f"SELECT {columns} FROM {table} WHERE key > ? LIMIT ?", (key, most)
            ).fetchall()
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if not (schema.is_spool_damage(error) or is_unreadable(error)):
                raise
            return None
        return None if rows and rows[-1][0] <= key else rows  # A damaged key may be out of order.

    after = 0
    while after < LARGEST_KEY:
        rows = rows_after(after, PAGE_ROWS) or rows_after(after, 1)
        if rows == []:
            return
        if rows:
            yield from rows
            after = rows[-1][0]
            continue
        yield None
        step = 1
        while rows_after(good := min(after + step, LARGEST_KEY), 1) is None and good < LARGEST_KEY:
            after, step = good, 2 * step
        while good - after > 1:
            middle = (after + good) // 2
            after, good = (middle, good) if rows_after(middle, 1) is None else (after, middle)
        after = good
