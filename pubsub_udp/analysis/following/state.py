"""Holds the SQLite database in which a live analysis keeps its tables between micro-batches and restarts."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, Final

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.collector import Written
from pubsub_udp.analysis.groups import Group, Key, KeyedSlice, slices_of
from pubsub_udp.analysis.keys import fingerprint, mix, run_starts
from pubsub_udp.analysis.pipeline import EXTRACTED, STAGES
from pubsub_udp.analysis.tables import Grouping, Table
from pubsub_udp.analysis.timeline import Timeline
from pubsub_udp.errors import CaptureError

Cells = dict[tuple[Table, Key], bytes]  # a table's rows under one key, as Arrow record batches

EXTRACTION: Final = ""  # This is the writer of the cells that come straight from packets.
_TABLES: Final = {
    (table.grouping.name, table.name): table for table in (*EXTRACTED, *(t for s in STAGES for t in s.writes))
}
_OF_ONE: Final = "FROM cells WHERE writer = ? AND grouping = ? AND key = ? AND name = ?"
_SCHEMA: Final = """
    CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT);
    CREATE TABLE IF NOT EXISTS cells (
        grouping TEXT, key TEXT, name TEXT, writer TEXT, time_ns INTEGER, digest BLOB, data BLOB
    );
    CREATE INDEX IF NOT EXISTS by_reader ON cells (grouping, key, name);
    CREATE INDEX IF NOT EXISTS by_writer ON cells (writer, grouping, key, name, digest);
    CREATE TABLE IF NOT EXISTS stale (grouping TEXT, key TEXT, has_news INTEGER, PRIMARY KEY (grouping, key));
    CREATE TABLE IF NOT EXISTS files (
        path TEXT PRIMARY KEY, id INTEGER, frames INTEGER, datagrams INTEGER,
        first_ns INTEGER, last_ns INTEGER
    );
    CREATE INDEX IF NOT EXISTS by_id ON files (id);
    CREATE TABLE IF NOT EXISTS verdicts (start_ns INTEGER, end_ns INTEGER, status TEXT, verdict TEXT);
    CREATE INDEX IF NOT EXISTS by_end ON verdicts (end_ns);
"""


class State:
    """Stores each cell under the group that reads it.

    It notes the group that wrote it, which may replace it."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        """Open or create the database.

        `settings` must be those that the database was made with. Only one process can have it open."""
        self.db = sqlite3.connect(path, timeout=0, check_same_thread=False)
        try:
            self.db.executescript(f"PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; {_SCHEMA}")
            layout = fingerprint(
                repr(sorted((name, str(table.arrow_type)) for name, table in _TABLES.items()))
            )
            with self.db:
                for name, value in ({"release of pubsub-udp": layout} | settings).items():
                    if self.get(name, value) != value:
                        raise CaptureError(
                            f"the checkpoint {path.parent} was made with another {name}; use a new one"
                        )
                    self.set(name, value)
        except BaseException:
            self.db.close()
            raise

    def get(self, name: str, default: Any) -> Any:
        row = self.db.execute("SELECT value FROM settings WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else default

    def set(self, name: str, value: Any) -> None:
        self.db.execute("REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))

    def group(
        self,
        grouping: Grouping,
        key: Key,
        timeline: Timeline,
        tables: Iterable[Table] = (),
        writer: str | None = None,
    ) -> Group:
        """Return the whole group, or only some of its tables, or only what one writer has put in them."""
        names = [table.name for table in tables]
        chosen = f" AND name IN ({', '.join('?' * len(names))})" if names else ""
        rows = self.db.execute(
            "SELECT name, data FROM cells WHERE grouping = ? AND key = ? AND +writer ="
            f" coalesce(?, writer){chosen}",
            (grouping.name, json.dumps(key), writer, *names),
        )
        slices: list[KeyedSlice] = []
        for name, data in rows:
            table = _TABLES[grouping.name, name]
            slices += slices_of(pa.ipc.read_record_batch(data, _schema_of(table)), (), {name: table})
        return Group(key, slices, timeline)

    def add(self, writer: str, table: Table, key: Key, data: bytes, time_ns: int) -> None:
        row = table.grouping.name, json.dumps(key), table.name, writer, time_ns, _digest(data), data
        self.db.execute("INSERT INTO cells VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def count(self, writer: str, table: Table, key: Key) -> int:
        return int(self.db.execute(f"SELECT count(*) {_OF_ONE}", _one(writer, table, key)).fetchone()[0])

    def remove(self, writer: str, table: Table, key: Key) -> None:
        self.db.execute(f"DELETE {_OF_ONE}", _one(writer, table, key))

    def replace(self, writer: str, cells: Cells, time_ns: int) -> list[tuple[Table, Key]]:
        """Replace all of the writer's cells with these, and return the tables and keys that have changed."""
        rows = self.db.execute("SELECT grouping, name, key, digest FROM cells WHERE writer = ?", (writer,))
        known = {
            (_TABLES[grouping, name], tuple(json.loads(key))): digest for grouping, name, key, digest in rows
        }
        changed = [each for each in known if each not in cells]
        changed += [each for each, data in cells.items() if known.get(each) != _digest(data)]
        for table, key in changed:
            self.remove(writer, table, key)
            if (table, key) in cells:
                self.add(writer, table, key, cells[table, key], time_ns)
        return changed

    def forget(self, table: Table, key: Key, before_ns: int) -> None:
        """Delete the table's cells under this key that have not changed since that time."""
        self.db.execute(
            "DELETE FROM cells WHERE grouping = ? AND key = ? AND name = ? AND time_ns < ?",
            (table.grouping.name, json.dumps(key), table.name, before_ns),
        )

    def keys(self, table: Table) -> list[Key]:
        rows = self.db.execute(
            "SELECT DISTINCT key FROM cells WHERE grouping = ? AND name = ?",
            (table.grouping.name, table.name),
        )
        return [tuple(json.loads(key)) for (key,) in rows]

    def mark_stale(self, grouping: Grouping, key: Key, has_news: bool) -> None:
        self.db.execute(
            "INSERT INTO stale VALUES (?, ?, ?) ON CONFLICT (grouping,"
            " key) DO UPDATE SET has_news = has_news OR excluded.has_news",
            (grouping.name, json.dumps(key), has_news),
        )

    def take_stale(self, grouping: Grouping, most_without_news: int | None) -> list[Key]:
        """Take all stale groups that have new data, and those of the others that have waited longest."""
        keys = []
        for has_news, limit in ((True, None), (False, most_without_news)):
            keys += self.db.execute(
                "SELECT key FROM stale WHERE grouping = ? AND has_news = ? ORDER BY rowid LIMIT ?",
                (grouping.name, has_news, -1 if limit is None else limit),
            ).fetchall()
        self.db.executemany(
            "DELETE FROM stale WHERE grouping = ? AND key = ?", [(grouping.name, key) for (key,) in keys]
        )
        return [tuple(json.loads(key)) for (key,) in keys]


def cells_of(written: Iterable[Written]) -> Cells:
    parts: dict[tuple[Table, Key], list[pa.Array]] = {}
    for table, batch in written:
        for key, column in _by_key(table, batch):
            parts.setdefault((table, key), []).append(column)
    return {
        (table, key): pa.record_batch([pa.concat_arrays(columns)], _schema_of(table)).serialize().to_pybytes()
        for (table, key), columns in parts.items()
    }


def _by_key(table: Table, batch: pa.RecordBatch) -> Iterator[tuple[Key, pa.Array]]:
    keys = [batch[name].to_numpy() for name in table.grouping.key]
    starts = np.flatnonzero(run_starts(mix(np.zeros(len(batch), np.int64), *keys))).tolist()
    for start, end in zip(starts, [*starts[1:], len(batch)], strict=True):
        yield (
            tuple(int(column[start]) for column in keys),
            batch[table.name][start:end].cast(table.arrow_type),
        )


@cache
def _schema_of(table: Table) -> pa.Schema:
    return pa.schema([(table.name, table.arrow_type)])


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _one(writer: str, table: Table, key: Key) -> tuple[str, str, str, str]:
    return writer, table.grouping.name, json.dumps(key), table.name
