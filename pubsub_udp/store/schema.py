"""This module defines the store's tables, and opens its folder.

The table `places` holds each subscription's committed offset in each topic. Times are seconds on the store's
own clock.
"""

import sqlite3
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Final

from pubsub_udp.broker.log.disk_space import PAGE_SIZE
from pubsub_udp.errors import StoreError

VERSION: Final = 2  # A change that an older broker would misread needs the next number.
APPLICATION_ID: Final = int.from_bytes(b"PSUD")
DATABASE: Final = "store.db"
WRITE_AHEAD_LOG: Final = f"{DATABASE}-wal"
WAL_INDEX: Final = f"{DATABASE}-shm"
LOCK: Final = "lock"

# These are all the tables except that of the batches, each with the columns of its key.
SMALL_TABLES: Final = {
    "logs": ("topic",),
    "cursors": ("topic", "stream"),
    "places": ("topic", "subscription"),
    "subscriptions": ("subscription",),
    "facts": ("name",),
}
# Version 2 ends each row with a checksum. These tables had no column that could take it.
CHECKSUM_COLUMNS: Final = {
    table: f"ALTER TABLE {table} ADD COLUMN checksum BLOB" for table in ("cursors", "places", "subscriptions")
}
_TABLES_OF_VERSION_1: Final = """
CREATE TABLE logs (
    topic TEXT PRIMARY KEY, log INTEGER NOT NULL, present INTEGER NOT NULL, history INTEGER NOT NULL,
    start INTEGER NOT NULL, history_start INTEGER NOT NULL, version INTEGER NOT NULL, next INTEGER NOT NULL,
    addressed_end INTEGER NOT NULL, eras TEXT NOT NULL
) WITHOUT ROWID;
CREATE TABLE entries (
    topic TEXT NOT NULL, start INTEGER NOT NULL, next INTEGER NOT NULL, born REAL NOT NULL,
    nice INTEGER NOT NULL, own INTEGER NOT NULL, batch BLOB NOT NULL
);
CREATE UNIQUE INDEX entries_in_order ON entries (topic, next);
CREATE TABLE cursors (
    topic TEXT NOT NULL, stream INTEGER NOT NULL, reached INTEGER NOT NULL, PRIMARY KEY (topic, stream)
) WITHOUT ROWID;
CREATE TABLE places (
    topic TEXT NOT NULL, subscription INTEGER NOT NULL, next INTEGER NOT NULL,
    PRIMARY KEY (topic, subscription)
) WITHOUT ROWID;
CREATE TABLE subscriptions (
    subscription INTEGER PRIMARY KEY, durable TEXT NOT NULL, client TEXT NOT NULL, patterns TEXT NOT NULL,
    filter TEXT NOT NULL, expiry_s INTEGER NOT NULL, gap INTEGER NOT NULL, used_at REAL NOT NULL,
    owner TEXT NOT NULL
);
CREATE TABLE facts (name TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
"""


def lock_folder(folder: Path) -> sqlite3.Connection:
    """Lock the folder with SQLite's own locks.

    They work on every system, between processes and within one, and a crash releases them.
    """
    if not (folder / LOCK).exists():
        check_identity(folder)  # A folder that is refused does not even gain a lock file.
    lock = sqlite3.connect(folder / LOCK, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.Error as error:
        lock.close()
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise StoreError(
                f"another broker is using the store {folder}; give each a folder of its own"
            ) from None
        raise
    return lock


def connect(path: Path | str, is_uri: bool = False) -> sqlite3.Connection:
    database = sqlite3.connect(path, isolation_level=None, check_same_thread=False, uri=is_uri)
    # Damaged text is let through, so that it fails its row's checksum and does not end the query.
    database.text_factory = lambda text: text.decode(errors="replace")
    # Some builds zero deleted pages, which doubles the writing.
    database.execute("PRAGMA secure_delete = OFF")
    return database


def connect_read_only(folder: Path) -> sqlite3.Connection:
    """Open the database without changing it, not even by a checkpoint, and even if it is cut short."""
    has_log = _has_write_ahead_log(folder)
    if has_log and not (folder / WAL_INDEX).exists():
        # Given an empty file, SQLite keeps the index in memory. A full disk has no room for a real one.
        (folder / WAL_INDEX).touch()
    options = "mode=ro&readonly_shm=1" if has_log else "immutable=1"
    database = connect(f"{(folder / DATABASE).resolve().as_uri()}?{options}", is_uri=True)
    database.execute("PRAGMA writable_schema = ON")  # This makes SQLite read on where the file is too short.
    return database


def _has_write_ahead_log(folder: Path) -> bool:
    """Return whether there is one with a sound header. On another, a read-only SQLite retries and then fails.

    The checksum is that of section 4.2 of SQLite's "Database File Format".
    """
    with suppress(FileNotFoundError, struct.error), (folder / WRITE_AHEAD_LOG).open("rb") as log:
        header = log.read(32)
        magic, *_, first, second = struct.unpack(">8I", header)
        sums = 0, 0
        for even, odd in struct.iter_unpack(">2I" if magic & 1 else "<2I", header[:24]):
            low = (sums[0] + even + sums[1]) % (1 << 32)
            sums = low, (sums[1] + odd + low) % (1 << 32)
        return bool(magic) and sums == (first, second)
    return False


def open_database(folder: Path, syncs: bool, is_exclusive: bool = False) -> sqlite3.Connection:
    """Open or create the database.

    An exclusive connection keeps the write-ahead log's index in memory, and so needs no room for that file.
    """
    database = connect(folder / DATABASE)
    try:
        if is_exclusive:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
        # Large pages suit batches.
        database.executescript(
            f"PRAGMA page_size = {PAGE_SIZE}; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;"
            f" PRAGMA synchronous = {'FULL' if syncs else 'OFF'}; PRAGMA fullfsync = ON;"
            " PRAGMA journal_size_limit = 67108864; PRAGMA cell_size_check = ON"
        )
        if not version_of(database):
            create_tables(database)
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    except sqlite3.Error:
        database.close()
        raise
    return database


def create_tables(database: sqlite3.Connection, version: int = VERSION) -> None:
    additions = CHECKSUM_COLUMNS.values() if version > 1 else ()
    database.executescript(
        f"PRAGMA page_size = {PAGE_SIZE}; PRAGMA auto_vacuum = INCREMENTAL; BEGIN; {_TABLES_OF_VERSION_1}"
        f" {'; '.join(additions)}; PRAGMA application_id = {APPLICATION_ID};"
        f" PRAGMA user_version = {version}; COMMIT"
    )


def version_of(database: sqlite3.Connection) -> int:
    return pragma(database, "user_version")


def pragma(database: sqlite3.Connection, name: str) -> int:
    value: int = database.execute(f"PRAGMA {name}").fetchone()[0]
    return value


@contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    database.execute("BEGIN IMMEDIATE")
    try:
        yield
        database.execute("COMMIT")
    except BaseException:
        with suppress(sqlite3.Error):  # SQLite may have rolled back by itself.
            database.execute("ROLLBACK")
        raise


def check_identity(folder: Path) -> int:
    """Return the store's version, or 0 if there is no store yet. Refuse what this release must not touch."""
    path = folder / DATABASE
    if not path.exists() or not path.stat().st_size:
        return 0
    with closing(connect_read_only(folder)) as database:
        version, application = version_of(database), pragma(database, "application_id")
        if not version and not application and not database.execute("SELECT * FROM sqlite_master").fetchone():
            return 0  # A first start was cut short.
    if application != APPLICATION_ID:
        raise StoreError(f"{path} is another program's database; choose another folder")
    if not 1 <= version <= VERSION:
        cure = "Upgrade pubsub-udp" if version > VERSION else "No release has written that version"
        raise StoreError(
            f"the store {folder} has version {version}, and this release reads version {VERSION};"
            f" it was left as it is. {cure}"
        )
    return version
