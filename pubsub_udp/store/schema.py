"""The store's tables, and how a folder is opened. Times are seconds since the Unix epoch."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Final

from pubsub_udp.errors import StoreError

VERSION: Final = 1  # released: what an older broker would misread needs the next number
APPLICATION_ID: Final = int.from_bytes(b"PSUD")
DATABASE: Final = "store.db"
LOCK: Final = "lock"
PAGE_SIZE: Final = 16384

_TABLES: Final = """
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
    """SQLite's own locks work on every system, between processes and within one, and end with a crash."""
    if not (folder / LOCK).exists():
        _check_untouched(folder / DATABASE)  # a folder that is refused does not even gain a lock file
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


def open_database(folder: Path) -> sqlite3.Connection:
    path = folder / DATABASE
    _check_untouched(path)
    database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        # Large pages suit batches. Some builds zero deleted pages, which would double the writing.
        database.executescript(
            f"PRAGMA page_size = {PAGE_SIZE}; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;"
            " PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = OFF;"
            " PRAGMA journal_size_limit = 67108864"
        )
        if not database.execute("PRAGMA user_version").fetchone()[0]:
            database.executescript(
                f"BEGIN; {_TABLES} PRAGMA application_id = {APPLICATION_ID};"
                f" PRAGMA user_version = {VERSION}; COMMIT; PRAGMA wal_checkpoint(TRUNCATE)"
            )
    except sqlite3.Error:
        database.close()
        raise
    return database


def _check_untouched(path: Path) -> None:
    """Read-only, so that a file that is refused is not even checkpointed."""
    if not path.exists():
        return
    has_log, has_index = (path.with_name(f"{DATABASE}-{each}").exists() for each in ("wal", "shm"))
    options = f"mode=ro&readonly_shm={has_index:d}" if has_log else "immutable=1"
    uri = f"{path.resolve().as_uri()}?{options}"
    with closing(sqlite3.connect(uri, uri=True)) as database:
        version = database.execute("PRAGMA user_version").fetchone()[0]
        application = database.execute("PRAGMA application_id").fetchone()[0]
        is_empty = not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]
    if is_empty and not version and not application:
        return  # a first start was cut short
    if application != APPLICATION_ID:
        raise StoreError(f"{path} is another program's database; choose another folder")
    if version != VERSION:
        cure = "Upgrade pubsub-udp" if version > VERSION else "No release has written that version"
        raise StoreError(
            f"the store {path.parent} has version {version}, and this release reads version {VERSION};"
            f" it was left as it is. {cure}"
        )
