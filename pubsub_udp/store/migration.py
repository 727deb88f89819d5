"""Upgrade a store of version 1, which has no checksums, in place.

The first transaction converts the small tables and sets the version. Further ones convert the batches, a few
at a time, so the upgrade needs no room for a second copy. Each records how far it has come, and a start after
a crash goes on from there.
"""

import sqlite3
from math import inf
from typing import Final

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.store.facts import MIGRATION, delete_fact, read_fact, write_fact
from pubsub_udp.store.rows import Row, seal, seal_entry
from pubsub_udp.store.schema import CHECKSUM_COLUMNS, SMALL_TABLES, VERSION, transaction, version_of
from pubsub_udp.store.space import DiskSpace
from pubsub_udp.wire.batch import decode_batch_head

FIRST_BOOT: Final = 0  # This stands for all the time before the upgrade.
LARGEST_STEP: Final = 8 << 20
# These are the types of each table's columns in version 1. SQLite lets any value into any column.
_TYPES: Final[dict[str, tuple[type, ...]]] = {
    "logs": (str, *[int] * 8, str),
    "entries": (str, int, int, float, int, int, bytes),
    "cursors": (str, int, int),
    "places": (str, int, int),
    "subscriptions": (int, str, str, str, str, int, int, float, str),
    "facts": (str, bytes),
}


def upgraded_row(table: str, row: Row) -> Row | None:
    """Return a row of version 1 as version 2 has it, or None if it is visibly damaged."""
    if tuple(map(type, row)) != _TYPES[table]:
        return None
    if table == "entries":
        return (
            seal_entry(row[0], row[1:-1], row[-1], FIRST_BOOT) if _holds(row[-1], row[2] - row[1]) else None
        )
    if table in CHECKSUM_COLUMNS:
        return seal(row)
    return seal(row[:-1], row[-1].encode() if table == "logs" else row[-1])


def upgraded_up_to(database: sqlite3.Connection) -> float:
    """Return the last rowid of the batches that have their checksums."""
    if version_of(database) < VERSION:
        return -inf
    progress = read_fact(database, MIGRATION)
    return inf if progress is None else int(progress)


def migrate(database: sqlite3.Connection, space: DiskSpace) -> None:
    if version_of(database) < VERSION:
        with transaction(database):
            _upgrade_small_tables(database)
            write_fact(database, MIGRATION, b"0")
            database.execute(f"PRAGMA user_version = {VERSION}")
    while (done := upgraded_up_to(database)) < inf:
        space.checkpoint(database)
        with transaction(database):
            _upgrade_batches(database, int(done), min(LARGEST_STEP, space.transaction_budget // 4))


def _upgrade_small_tables(database: sqlite3.Connection) -> None:
    """Add the checksums.

    A damaged row gets none, so that loading the store finds it like any other damage.
    """
    for table, key in SMALL_TABLES.items():
        columns = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
        target = "checksum" if table in CHECKSUM_COLUMNS else columns[-1]
        if table in CHECKSUM_COLUMNS:
            database.execute(CHECKSUM_COLUMNS[table])
        rows = database.execute(f"SELECT {', '.join(columns)} FROM {table}").fetchall()
        database.executemany(
            f"UPDATE {table} SET {target} = ? WHERE {' AND '.join(f'{column} = ?' for column in key)}",
            ((new[-1], *row[: len(key)]) for row in rows if (new := upgraded_row(table, row))),
        )


def _upgrade_batches(database: sqlite3.Connection, done: int, budget: int) -> None:
    updates, size = [], 0
    cursor = database.execute("SELECT rowid, * FROM entries WHERE rowid > ? ORDER BY rowid", (done,))
    for rowid, *row in cursor:
        if new := upgraded_row("entries", tuple(row)):
            updates.append((new[-1], rowid))
            size += len(new[-1])
        if size >= budget:
            break
    cursor.close()
    database.executemany("UPDATE entries SET batch = ? WHERE rowid = ?", updates)
    if size >= budget:
        write_fact(database, MIGRATION, b"%d" % updates[-1][1])
    else:
        delete_fact(database, MIGRATION)


def _holds(body: bytes, messages: int) -> bool:
    try:
        return decode_batch_head(body).messages == messages
    except MalformedPacket:
        return False
