"""Defines a spool's tables, and reads and checks their rows.

`messages` is one B-tree without an index, so that a commit mostly writes one small page. A message's
checksum covers its stream's identity too. Its count of dropped messages is added to the checksum, so one
statement can raise both.
"""

import errno
import shutil
import sqlite3
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Final
from zlib import crc32

from msgspec import DecodeError, json

from pubsub_udp.client.spool.boots import Boot
from pubsub_udp.client.spool.storage import (
    INDEX_BITS,
    LAST_INDEX,
    ROW_OVERHEAD,
    Row,
    SpoolContents,
    StoredStream,
)
from pubsub_udp.errors import SpoolError, SpoolFull
from pubsub_udp.store.errors import Damaged, is_damage, is_full, reason_of
from pubsub_udp.store.schema import connect, pragma

VERSION: Final = 1  # A change that an older release would misread needs the next number.
APPLICATION_ID: Final = int.from_bytes(b"PSUS")
DATABASE: Final = "spool.db"
FILE_ENDINGS: Final = ("", "-wal", "-shm")
PAGE_SIZE: Final = 1024
INDEX_ROOM: Final = 64 << 10  # SQLite needs this much free space for the index of its write-ahead log.

_TABLES: Final = """
CREATE TABLE messages (
    key INTEGER PRIMARY KEY, time REAL NOT NULL, ttl_us INTEGER, retain INTEGER NOT NULL,
    recipient BLOB NOT NULL, attributes BLOB NOT NULL, payload BLOB NOT NULL, dropped INTEGER NOT NULL,
    checksum INTEGER NOT NULL
);
CREATE TABLE streams (
    key INTEGER PRIMARY KEY, topic TEXT NOT NULL, publisher TEXT NOT NULL, salt INTEGER NOT NULL,
    boot INTEGER NOT NULL, has_holes INTEGER NOT NULL, sent INTEGER NOT NULL, new_name TEXT NOT NULL
);
CREATE TABLE set_aside (
    key INTEGER PRIMARY KEY, topic TEXT NOT NULL, reason TEXT NOT NULL, recipient BLOB NOT NULL,
    attributes BLOB NOT NULL, payload BLOB NOT NULL
);
CREATE TABLE boots (key INTEGER PRIMARY KEY, record BLOB NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE untold (key INTEGER PRIMARY KEY, record BLOB NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE client (key INTEGER PRIMARY KEY, name TEXT NOT NULL, checksum INTEGER NOT NULL);
"""


def _as(kind: str, *columns: str) -> list[str]:
    """Damage can change a value's type, and it should then fail its checksum and not the query."""
    return [f"CAST(coalesce({column}, '') AS {kind})" for column in columns]


_CONTENTS: Final = _as("BLOB", "recipient", "attributes", "payload")
CONTENT_COLUMNS: Final = ", ".join(_CONTENTS)
WEIGHT: Final = " + ".join([*(f"length({each})" for each in _CONTENTS), str(ROW_OVERHEAD)])
_TIME: Final = _as("REAL", "time")[0]
MESSAGE_COLUMNS: Final = ", ".join(
    [
        "key",
        _TIME,
        "CAST(ttl_us AS INTEGER)",
        *_as("INTEGER", "retain"),
        *_CONTENTS,
        *_as("INTEGER", "dropped"),
        WEIGHT,
        "checksum",
    ]
)
STREAM_COLUMNS: Final = ", ".join(
    [
        "key",
        *_as("TEXT", "topic", "publisher"),
        *_as("INTEGER", "salt", "boot", "has_holes", "sent"),
        *_as("TEXT", "new_name"),
    ]
)
SET_ASIDE_COLUMNS: Final = ", ".join(["key", *_as("TEXT", "topic", "reason"), *_CONTENTS])
RECORD_COLUMNS: Final = {
    table: f"key, {_as('BLOB', column)[0]}, checksum"
    for table, column in (("boots", "record"), ("untold", "record"), ("client", "name"))
}
ADD_MESSAGE: Final = "INSERT INTO messages VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
_NUMBERS: Final = struct.Struct(">qdqqII")


def create_tables(database: sqlite3.Connection) -> None:
    database.executescript(
        f"PRAGMA page_size = {PAGE_SIZE}; PRAGMA journal_mode = WAL; BEGIN; {_TABLES}"
        f" PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION}; COMMIT"
    )


def delete_database(database: Path) -> None:
    for ending in FILE_ENDINGS:
        Path(f"{database}{ending}").unlink(missing_ok=True)


def check_not_emptied(folder: Path) -> None:
    """Call this before opening the database, since SQLite deletes the write-ahead log of an empty file."""
    if not (folder / DATABASE).stat().st_size:
        raise Damaged("its database is an empty file")


def check_identity(database: sqlite3.Connection, folder: Path) -> None:
    """Refuse what this release must not touch. A spool gets its name only once it has its tables."""
    version, application = pragma(database, "user_version"), pragma(database, "application_id")
    if not version and not application and not database.execute("SELECT * FROM sqlite_master").fetchone():
        raise Damaged("its database is empty")
    if application != APPLICATION_ID:
        raise SpoolError(f"{folder / DATABASE} is another program's database; choose another folder")
    if version != VERSION:
        raise SpoolError(
            f"the spool {folder} has version {version}, and this release reads version {VERSION};"
            " it was left as it is. Upgrade pubsub-udp"
        )


def require_spool(folder: Path) -> None:
    if not (folder / DATABASE).is_file():
        raise SpoolError(f"{folder} holds no spool; give the folder that --spool (spool=) was given")


def connect_read_only(folder: Path) -> sqlite3.Connection:
    """Open a spool for reading, also while a client uses it."""
    require_spool(folder)
    check_not_emptied(folder)
    is_at_rest = not (folder / f"{DATABASE}-wal").exists()
    option = "immutable=1" if is_at_rest and shutil.disk_usage(folder).free < INDEX_ROOM else "mode=ro"
    return connect(f"{(folder / DATABASE).resolve().as_uri()}?{option}", is_uri=True)


@lru_cache(maxsize=256)
def seed_of(stream: StoredStream) -> int:
    return crc32(f"{stream.salt} {stream.boot} {stream.publisher}\0{stream.topic}".encode())


def checksum(seed: int, row: Row) -> int:
    ttl_us = -1 if row.ttl_us is None else row.ttl_us
    numbers = _NUMBERS.pack(row.key, row.time, ttl_us, row.retain, len(row.recipient), len(row.attributes))
    return crc32(row.payload, crc32(numbers + row.recipient + row.attributes, seed)) + row.dropped


def values_of(stream: StoredStream, row: Row) -> tuple[object, ...]:
    """Return the values for `ADD_MESSAGE`."""
    contents = row.recipient, row.attributes, row.payload
    return row.key, row.time, row.ttl_us, row.retain, *contents, row.dropped, checksum(seed_of(stream), row)


def read_contents(database: sqlite3.Connection) -> SpoolContents:
    """Check the database's structure, and count what it holds. Messages are checked as they are sent."""
    if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
        raise Damaged("its pages do not fit together")
    streams = [StoredStream(*row) for row in database.execute(f"SELECT {STREAM_COLUMNS} FROM streams")]
    totals = f"count(*), sum({WEIGHT}), max(key) & {LAST_INDEX}, min({_TIME}), max({_TIME})"
    for stream in streams:
        bounds = stream.key(0), stream.key(LAST_INDEX)
        row = database.execute(f"SELECT {totals} FROM messages WHERE key BETWEEN ? AND ?", bounds).fetchone()
        if row[0]:
            stream.count, stream.weight, stream.last, stream.first_time, stream.last_time = row
    if (sum(each.count for each in streams),) != database.execute("SELECT count(*) FROM messages").fetchone():
        raise Damaged("some messages have lost their topic")
    (set_aside_weight,) = database.execute(f"SELECT total({WEIGHT}) FROM set_aside").fetchone()
    boots = []
    for record in _sound_records(database, "boots"):
        with suppress(DecodeError):
            boots.append(json.decode(record, type=Boot))
    return SpoolContents(read_name(database), boots, streams, int(set_aside_weight), read_untold(database))


def read_untold(database: sqlite3.Connection) -> dict[str, int]:
    records = _sound_records(database, "untold")
    return json.decode(records[0], type=dict[str, int]) if records and records[0] else {}


def write_untold(database: sqlite3.Connection, untold: Mapping[str, int]) -> None:
    record = json.encode(untold)
    database.execute("REPLACE INTO untold VALUES (1, ?, ?)", (record, crc32(record)))


def read_name(database: sqlite3.Connection) -> str | None:
    return next((record.decode() for record in _sound_records(database, "client")), None)


def _sound_records(database: sqlite3.Connection, table: str) -> list[bytes]:
    rows = database.execute(f"SELECT {RECORD_COLUMNS[table]} FROM {table}")
    return [record for _, record, expected in rows if crc32(record) == expected]


def stream_number(key: int) -> int:
    return key >> INDEX_BITS


def is_spool_damage(error: BaseException) -> bool:
    """A query can only fail to fit the tables, or a file be no database, if bytes have changed."""
    code = getattr(error, "sqlite_errorcode", 0)
    return (
        is_damage(error)
        or isinstance(error, UnicodeDecodeError)
        or code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
    )


def disk_full(folder: Path) -> SpoolFull:
    return SpoolFull(f"the disk of the spool {folder} is full; free some space, or send what waits")


@contextmanager
def explaining(folder: Path) -> Iterator[None]:
    """Turn the errors of SQLite and the system into `SpoolError`."""
    try:
        yield
    except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
        raise explained(error, folder) from None


def explained(error: BaseException, folder: Path) -> SpoolError:
    if is_spool_damage(error):
        return SpoolError(
            f"the spool {folder} is damaged ({error}), and was left as it is;"
            f" `pubsub-udp spool {folder} --salvage` keeps all that is sound"
        )
    if is_full(error) or getattr(error, "errno", 0) == errno.ENOSPC:
        return disk_full(folder)
    return SpoolError(f"cannot use the spool {folder}: {reason_of(error)}; check the folder and its disk")
