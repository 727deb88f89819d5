"""Copies all that can be read of a damaged spool into a new database, and keeps the old one beside it.

A message whose checksum or stream is lost is set aside, so that a person can still look at it. Where a stream
lacks indices, the next message gets their count, and subscribers get a gap.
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
_SIZE_IN_HEADER: Final = slice(28, 32)  # See section 1.3.7 of SQLite's "Database File Format".
_FILE_ENDINGS: Final = ("", "-wal", "-shm")


class Salvaged(NamedTuple):
    kept: int
    set_aside: int
    old_database: Path


def salvage(folder: Path) -> Salvaged:
    schema.require_spool(folder)
    new, patched = folder / f"{DATABASE}.new", folder / f"{DATABASE}.patched"
    names = (folder / f"{DATABASE}.damaged-{number}" for number in count(1))
    old = next(name for name in names if not name.exists())
    with schema.explaining(folder), locked(folder):
        _delete(new)
        with closing(connect(new)) as target:
            schema.create_tables(target)
            is_sound = _has_sound_schema(folder, target)
            if not is_sound:
                target.execute("PRAGMA wal_checkpoint")
                _copy_with_schema(folder / DATABASE, patched, target, new.read_bytes())
            with closing(connect(folder / DATABASE if is_sound else patched)) as source, transaction(target):
                source.execute("PRAGMA writable_schema = ON")  # SQLite then reads a file that is cut short.
                source.execute("PRAGMA cell_size_check = ON")
                kept, set_aside = _copy(source, target)
        _delete(patched)
        for ending in _FILE_ENDINGS:
            with suppress(FileNotFoundError):
                (folder / f"{DATABASE}{ending}").rename(f"{old}{ending}")
        new.rename(folder / DATABASE)
    return Salvaged(kept, set_aside, old)


def _delete(database: Path) -> None:
    for ending in _FILE_ENDINGS:
        Path(f"{database}{ending}").unlink(missing_ok=True)


def _has_sound_schema(folder: Path, empty: sqlite3.Connection) -> bool:
    query = "SELECT name, rootpage, sql FROM sqlite_master"
    with (
        closing(schema.connect_read_only(folder)) as database,
        suppress(sqlite3.DatabaseError, UnicodeDecodeError),
    ):
        schema.has_tables(database, folder)
        return database.execute(query).fetchall() == empty.execute(query).fetchall()
    return False


def _copy_with_schema(damaged: Path, copy: Path, empty: sqlite3.Connection, its_bytes: bytes) -> None:
    """Copy the database, with the header and the list of tables of an empty spool, which has the same."""
    _delete(copy)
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


def _copy(source: sqlite3.Connection, target: sqlite3.Connection) -> tuple[int, int]:
    tables = {
        **schema.RECORD_COLUMNS,
        "streams": schema.STREAM_COLUMNS,
        "set_aside": schema.SET_ASIDE_COLUMNS,
    }
    for table, columns in tables.items():
        for values in _readable_rows(source, table, columns):
            target.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(values))})", values)
    streams = {row[0]: StoredStream(*row) for row in target.execute("SELECT * FROM streams")}
    kept = set_aside = previous = 0
    untold = schema.read_untold(target)
    damaged: set[str] = set()  # the topics whose last row so far was damaged
    for *fields, expected in _readable_rows(source, "messages", schema.MESSAGE_COLUMNS):
        row = Row(*fields)
        stream = streams.get(stream_number(row.key))
        if stream is None or checksum(seed_of(stream), row) != expected:
            contents = stream.topic if stream else "", row.recipient, row.attributes, row.payload
            target.execute("INSERT INTO set_aside VALUES (NULL, ?, 'damaged on the disk', ?, ?, ?)", contents)
            set_aside += 1
            damaged.update([stream.topic] if stream else [])
        elif row.key > previous:
            if stream_number(previous) == stream.number and not stream.has_holes:
                row.dropped = max(row.dropped, row.key - previous - 1)
                damaged.discard(stream.topic)
            elif stream.topic in damaged and not row.recipient:
                row.dropped = UNKNOWN_COUNT
                damaged.remove(stream.topic)
            target.execute(schema.ADD_MESSAGE, schema.values_of(stream, row))
            kept, previous = kept + 1, row.key
    schema.write_untold(target, untold | dict.fromkeys(damaged, UNKNOWN_COUNT))
    return kept, set_aside


def _readable_rows(source: sqlite3.Connection, table: str, columns: str) -> Iterator[tuple[Any, ...]]:
    """Yield the rows in order. At damage, search for the next key at which reading works again."""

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
        step = 1
        while rows_after(good := min(after + step, LARGEST_KEY), 1) is None and good < LARGEST_KEY:
            after, step = good, 2 * step
        while good - after > 1:
            middle = (after + good) // 2
            after, good = (middle, good) if rows_after(middle, 1) is None else (after, middle)
        after = good
