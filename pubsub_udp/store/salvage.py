"""Read all that is sound in a database that may be damaged, and count what is not."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from math import inf
from typing import Final

from pubsub_udp.store.errors import Damaged, is_damage, is_unreadable
from pubsub_udp.store.facts import MIGRATION
from pubsub_udp.store.migration import upgraded_row, upgraded_up_to
from pubsub_udp.store.rows import Row, is_sound
from pubsub_udp.store.schema import SMALL_TABLES, VERSION, version_of

_INDEXED: Final = "FROM entries AS listed INDEXED BY entries_in_order"


def check_table(database: sqlite3.Connection, table: str) -> None:
    """Raise an error if the pages of a table are damaged. A checksum cannot show that a row is missing."""
    (verdict,) = database.execute(f"PRAGMA integrity_check({table})").fetchone()
    if verdict != "ok":
        raise Damaged(f"the pages of its table {table!r} are damaged")


def check_index(database: sqlite3.Connection) -> None:
    """Raise an error unless the index and the table of batches agree. This reads no batch's body."""
    listed, matching = database.execute(
        "SELECT count(*), total(row.topic = listed.topic AND row.next = listed.next"
        " AND typeof(row.born) = 'real' AND typeof(row.batch) = 'blob')"
        f" {_INDEXED} LEFT JOIN entries AS row ON row.rowid = listed.rowid"
    ).fetchone()
    (rows,) = database.execute("SELECT count(*) FROM entries NOT INDEXED").fetchone()
    if not listed == matching == rows:
        raise Damaged("its batches and their index disagree")


def check_structure(database: sqlite3.Connection) -> None:
    # Checking the first of these covers the list of free pages too.
    for table in ("sqlite_master", *SMALL_TABLES):
        check_table(database, table)
    check_index(database)


class Salvage:
    """This yields each row in the present version's form, even if the store's upgrade has not finished."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.damaged: Counter[str] = Counter()  # by table: rows that were found, and cannot be trusted
        self.broken: set[str] = set()  # tables from which rows may be missing unseen
        self._database = database
        self._has_checksums = version_of(database) == VERSION
        try:
            self._upgraded_up_to = upgraded_up_to(database)
        except sqlite3.Error as error:
            _raise_unless_file_error(error)
            self._upgraded_up_to = inf

    def has_lost(self, table: str) -> bool:
        return table in self.broken or self.damaged[table] > 0

    def rows(self, table: str) -> Iterator[Row]:
        """Yield a small table's sound rows. A key that comes twice is dropped, as either may be stale."""
        key = SMALL_TABLES[table]
        try:
            check_table(self._database, table)
        except sqlite3.Error as error:
            _raise_unless_file_error(error)
            self.broken.add(table)
        found, is_complete = self._scan(f"SELECT * FROM {table}", key)
        if not is_complete:
            self.broken.add(table)
        sound = list(
            filter(None, (self._checked(table, row, self._has_checksums) for row in dict.fromkeys(found)))
        )
        repeats = Counter(row[: len(key)] for row in sound)
        for row in sound:
            if repeats[row[: len(key)]] > 1:
                self.damaged[table] += 1
            elif table != "facts" or row[0] != MIGRATION:
                yield row

    def entries(self) -> Iterator[Row]:
        """Yield the sound batches. Each is sought by itself, so that a damaged one does not hide the next."""
        listed, is_index_whole = self._scan(f"SELECT rowid, topic {_INDEXED}", ("topic", "next"))
        topics: dict[int, set[str]] = {}
        for rowid, topic in listed:
            topics.setdefault(rowid, set()).add(topic)
        stored, is_table_whole = self._scan("SELECT rowid FROM entries NOT INDEXED", ("rowid",))
        if not (is_index_whole or is_table_whole):
            self.broken.add("entries")
        for rowid in sorted({each for (each,) in stored} | {each for each in topics if type(each) is int}):
            try:
                row = self._database.execute("SELECT * FROM entries WHERE rowid = ?", (rowid,)).fetchone()
            except sqlite3.Error as error:
                _raise_unless_file_error(error)
                row = None
            # Where the index gives another topic, nothing tells which of the two is right.
            if row is None or row[0] not in topics.get(rowid, {row[0]}):
                self.damaged["entries"] += 1
            elif sound := self._checked("entries", row, rowid <= self._upgraded_up_to):
                yield sound

    def _checked(self, table: str, row: Row, has_checksum: bool) -> Row | None:
        sound = (row if is_sound(table, row) else None) if has_checksum else upgraded_row(table, row)
        self.damaged[table] += sound is None
        return sound

    def _scan(self, query: str, key: tuple[str, ...]) -> tuple[list[Row], bool]:
        """Return the query's rows, and whether those are all. At damage it goes on from the other end."""
        found: list[Row] = []
        for direction in ("ASC", "DESC"):
            try:
                for row in self._database.execute(
                    f"{query} ORDER BY {f' {direction}, '.join(key)} {direction}"
                ):
                    found.append(row)
            except sqlite3.Error as error:
                _raise_unless_file_error(error)
            else:
                return found, direction == "ASC"
        return found, False


def _raise_unless_file_error(error: sqlite3.Error) -> None:
    """Raise an error that is not the file's fault, such as a lack of memory, so that no row is lost to it."""
    if not (is_damage(error) or is_unreadable(error)):
        raise error
