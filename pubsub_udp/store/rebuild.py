"""Copy all that is sound from a damaged database into a new one, which then takes its place.

The copy gets its final name only when it is complete and synced. A start that finds a file with that name
finishes the exchange, so a crash at any moment leaves either the old database or the new one.
"""

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Final

from pubsub_udp.broker.log.disk_space import PAGE_SIZE
from pubsub_udp.broker.log.storage import DURABLE_BIT, RETAINED_PREFIX, Damage, Summary
from pubsub_udp.matching.patterns import PatternIndex
from pubsub_udp.store.facts import record_loss
from pubsub_udp.store.rows import log_row, seal, signed, subscription_of
from pubsub_udp.store.salvage import Salvage
from pubsub_udp.store.schema import (
    DATABASE,
    SMALL_TABLES,
    WAL_INDEX,
    WRITE_AHEAD_LOG,
    connect,
    connect_read_only,
    create_tables,
    transaction,
)
from pubsub_udp.wire.control import DEFAULT_HISTORY, GapReason
from pubsub_udp.wire.copies import LogHead

UNFINISHED: Final = f"{DATABASE}.new"
REBUILT: Final = f"{DATABASE}.rebuilt"
DAMAGED: Final = f"{DATABASE}.damaged"
MAX_PAGES: Final = (1 << 31) - 1
_CONTENTS: Final = {
    "entries": "batches",
    "logs": "topics' records",
    "cursors": "publishers' cursors",
    "places": "subscriptions' places",
    "subscriptions": "subscriptions",
    "facts": "records about the broker",
}


def write_copy(folder: Path, cause: str, room: int) -> Damage:
    """Write the sound rows to a new file of at most `room` bytes, and return what was lost."""
    unfinished = folder / UNFINISHED
    unfinished.unlink(missing_ok=True)
    try:
        with closing(connect_read_only(folder)) as source, closing(connect(unfinished)) as target:
            salvage = Salvage(source)
            target.execute("PRAGMA journal_mode = OFF")
            target.execute(f"PRAGMA page_size = {PAGE_SIZE}")
            target.execute(f"PRAGMA max_page_count = {max(1, min(room // PAGE_SIZE, MAX_PAGES))}")
            create_tables(target)
            with transaction(target):
                _copy(salvage, target)
        unfinished.replace(folder / REBUILT)
    finally:
        unfinished.unlink(missing_ok=True)
    _sync(folder)
    lost = describe_losses(salvage)
    outcome = f"these are lost: {', '.join(lost)}" if lost else "no row was found lost"
    return Damage(
        f"the database was damaged ({cause}) and has been rebuilt; {outcome}", max(1, salvage.damaged.total())
    )


def install_copy(folder: Path) -> None:
    """Put a finished copy in the database's place, if there is one. The damaged file is kept beside it."""
    (folder / UNFINISHED).unlink(missing_ok=True)
    if (folder / REBUILT).exists():
        for name in (WRITE_AHEAD_LOG, WAL_INDEX):  # SQLite would apply these to the new database.
            (folder / name).unlink(missing_ok=True)
        if (folder / DATABASE).exists():
            (folder / DATABASE).replace(folder / DAMAGED)
        _sync(folder)
        (folder / REBUILT).replace(folder / DATABASE)
        _sync(folder)


def describe_losses(salvage: Salvage) -> list[str]:
    return [
        f"{'some' if table in salvage.broken else format(salvage.damaged[table], ',')} of its {contents}"
        for table, contents in _CONTENTS.items()
        if salvage.has_lost(table)
    ]


def _copy(salvage: Salvage, target: sqlite3.Connection) -> None:
    for table in (*SMALL_TABLES, "entries"):
        marks = ", ".join("?" for _ in target.execute(f"PRAGMA table_info({table})"))
        rows = salvage.entries() if table == "entries" else salvage.rows(table)
        target.executemany(f"INSERT OR IGNORE INTO {table} VALUES ({marks})", rows)
    has_lost_logs = _restore_logs(target, from_batches=salvage.has_lost("logs")) or salvage.has_lost("logs")
    if salvage.has_lost("places"):
        _restore_offsets(target)
    # A lost batch leaves a hole in its log, which its readers notice. Other losses have to be announced.
    if has_lost_logs or any(map(salvage.has_lost, ("places", "subscriptions", "facts"))):
        record_loss(target, salvage.has_lost("subscriptions"), salvage.has_lost("facts"))


def _restore_logs(target: sqlite3.Connection, from_batches: bool) -> bool:
    """Make a new record for each topic that other rows name. Return whether there were any.

    Batches alone name a topic only if `from_batches`, since a deletion that was cut short leaves such too.
    """
    missing = target.execute(
        "SELECT topic, ifnull(min(start), 0), ifnull(max(next), 0) FROM ("
        " SELECT topic, next AS start, next, TRUE AS is_evidence FROM places"
        " UNION ALL SELECT topic, NULL, NULL, TRUE FROM cursors"
        " UNION ALL SELECT topic, start, next, ? FROM entries WHERE topic NOT GLOB ?"
        ") WHERE topic NOT IN (SELECT topic FROM logs) GROUP BY topic HAVING max(is_evidence)",
        (from_batches, f"{RETAINED_PREFIX}*"),
    ).fetchall()
    # The broker gives every log a new id once it hears of the loss.
    rows = (
        log_row(topic, Summary(LogHead(1, True, DEFAULT_HISTORY, start, start), 0, end, end, ()))
        for topic, start, end in missing
    )
    target.executemany(f"INSERT INTO logs VALUES ({', '.join('?' * 10)})", rows)
    return bool(missing)


def _restore_offsets(target: sqlite3.Connection) -> None:
    """Start a durable subscription at the beginning of each log where it has no offset, to lose nothing."""
    index: PatternIndex[int] = PatternIndex()
    for terms, _ in map(subscription_of, target.execute("SELECT * FROM subscriptions")):
        if terms.key & DURABLE_BIT and terms.gap != GapReason.SUBSCRIPTION_EXPIRED:
            for pattern in terms.patterns:
                index.add(pattern, signed(terms.key))
    logs = target.execute("SELECT topic, start FROM logs WHERE start < next").fetchall()
    offsets = (seal((topic, key, start)) for topic, start in logs for key in index.matching(topic))
    target.executemany("INSERT OR IGNORE INTO places VALUES (?, ?, ?, ?)", offsets)


def _sync(folder: Path) -> None:
    if os.name == "posix":  # Elsewhere a folder cannot be opened.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
