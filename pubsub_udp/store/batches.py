"""Read, write and erase the rows of the batches. Every row that is read is checked."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Final

from pubsub_udp.broker.log.storage import ENTRY_OVERHEAD, LARGEST_PRELOADED, Entry, Erase, Read, Segment
from pubsub_udp.store.clock import StoreClock
from pubsub_udp.store.errors import is_damage, is_unreadable
from pubsub_udp.store.rows import BATCH_TRAILER, Row, seal_entry, unseal_entry

Change = tuple[str, Entry | Erase]

MAX_UNERASABLE: Final = 1000
_IN_RANGE: Final = "listed.topic = ? AND listed.next > ? AND listed.next <= ?"
_LISTED: Final = f"SELECT rowid, next FROM entries AS listed WHERE {_IN_RANGE} ORDER BY next"


@dataclass
class ReadResult:
    entries: list[Entry] = field(default_factory=list)
    damaged: list[int] = field(default_factory=list)  # the ends of the batches that were skipped
    is_index_suspect: bool = False  # The index has disagreed with a row.


class Batches:
    def __init__(self, database: sqlite3.Connection, clock: StoreClock) -> None:
        self._database = database
        self._clock = clock
        self._unerasable: set[int] = set()  # rowids of batches whose pages are too damaged to be erased

    def segments(self) -> Iterator[tuple[str, Segment]]:
        query = "SELECT topic, next, length(batch), born FROM entries ORDER BY topic, next"
        for topic, end, size, born in self._database.execute(query):
            yield topic, Segment(end, max(0, size - BATCH_TRAILER), self._clock.to_monotonic(born))

    def history(self) -> Iterator[tuple[str, Entry]]:
        """Yield the small batches of all topics' history in one query.

        What is damaged or unreadable is only left out. The broker then asks `read` for it, which reports it.
        """
        query = (
            "SELECT entries.* FROM logs CROSS JOIN entries"
            " ON entries.topic = logs.topic AND entries.next > logs.history_start"
            " WHERE length(batch) <= ? ORDER BY logs.topic, entries.next"
        )
        with suppress(sqlite3.Error):
            for row in self._database.execute(query, (LARGEST_PRELOADED + BATCH_TRAILER,)):
                if entry := self._entry(row):
                    yield row[0], entry

    def apply(self, changes: Iterable[Change]) -> None:
        for is_erasing, group in groupby(changes, lambda each: isinstance(each[1], Erase)):
            if is_erasing:
                query = f"DELETE FROM entries AS listed WHERE {_IN_RANGE}{self._unless_unerasable}"
                self._database.executemany(query, ((topic, *each) for topic, each in group))
            else:
                # Made one at a time, each row reuses the memory of the last, which is still in the cache.
                rows = (self._row(topic, each) for topic, each in group if isinstance(each, Entry))
                self._database.executemany(
                    "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)", rows
                )

    def erase_some(self, topic: str, erase: Erase, most: int) -> int:
        """Erase at most so many batches of the range, and return how many that was."""
        chosen = f"SELECT rowid FROM entries AS listed WHERE {_IN_RANGE}{self._unless_unerasable} LIMIT ?"
        return self._database.execute(
            f"DELETE FROM entries WHERE rowid IN ({chosen})", (topic, *erase, most)
        ).rowcount

    def skip_unerasable(self, changes: Iterable[Change]) -> bool:
        """Find the batches that these changes cannot erase, and skip them from now on.

        Return whether any are new.
        """
        known = len(self._unerasable)
        for topic, each in changes:
            listed = (
                self._database.execute(_LISTED, (topic, *each)).fetchall() if isinstance(each, Erase) else ()
            )
            self._unerasable.update(rowid for rowid, _ in listed if self._fetch(rowid, True) is None)
        return known < len(self._unerasable) <= MAX_UNERASABLE

    def read(self, read: Read) -> ReadResult:
        # The row is joined to its index entry, so that damage to either shows as a difference.
        query = (
            "SELECT listed.next, row.* FROM entries AS listed LEFT JOIN entries AS row"
            f" ON row.rowid = listed.rowid WHERE {_IN_RANGE} ORDER BY listed.next"
        )
        try:
            with closing(self._database.execute(query, read[:3])) as rows:
                return self._gather(read, ((row[0], row[1:]) for row in rows))
        except sqlite3.Error as error:
            if not (is_damage(error) or (read.is_last_try and is_unreadable(error))):
                raise
        with closing(self._database.execute(_LISTED, read[:3])) as listed:
            return self._gather(read, ((end, self._fetch(rowid, read.is_last_try)) for rowid, end in listed))

    def has_hole(self, read: Read, found: ReadResult) -> bool:
        """Return whether batches that the log should have are missing, or were found in the wrong place."""
        starts = [*(entry.start for entry in found.entries), *([] if found.entries else [read.end])]
        ends = [read.start, *(entry.end for entry in found.entries)]
        holes = [(end, start) for end, start in zip(ends, starts, strict=False) if start > end]
        if not holes:
            return False
        log = self._database.execute("SELECT start, next FROM logs WHERE topic = ?", (read.topic,)).fetchone()
        is_explained = not found.is_index_suspect and bool(found.damaged)
        return (
            log is not None
            and not is_explained
            and any(start > log[0] and end < log[1] for end, start in holes)
        )

    def _gather(self, read: Read, rows: Iterable[tuple[int, Row | None]]) -> ReadResult:
        found, size = ReadResult(), 0
        for end, row in rows:
            is_in_place = (
                row is not None and (row[0], row[2]) == (read.topic, end) and read.start < end <= read.end
            )
            found.is_index_suspect |= row is not None and not is_in_place
            if row is None or not is_in_place or (entry := self._entry(row)) is None:
                found.damaged.append(end)
                continue
            found.entries.append(entry)
            size += len(entry.body) + ENTRY_OVERHEAD
            if size >= read.size:
                break
        return found

    def _entry(self, row: Row) -> Entry | None:
        """Return the row's batch, or None if it fails its checksum."""
        if (content := unseal_entry(row)) is None:
            return None
        (_, start, end, stored, nice, is_own, _), (body, boot) = row, content
        downtime = self._clock.downtime(stored, boot)
        return Entry(
            start, end, body, self._clock.to_monotonic(stored) - downtime, nice, bool(is_own), downtime
        )

    def _fetch(self, rowid: int, skips_unreadable: bool) -> Row | None:
        try:
            row: Row | None = self._database.execute(
                "SELECT * FROM entries WHERE rowid = ?", (rowid,)
            ).fetchone()
        except sqlite3.Error as error:
            if is_damage(error) or (skips_unreadable and is_unreadable(error)):
                return None
            raise
        return row

    def _row(self, topic: str, entry: Entry) -> Row:
        columns = entry.start, entry.end, self._clock.to_stored(entry.born), entry.nice, int(entry.is_own)
        return seal_entry(topic, columns, entry.body, self._clock.boot)

    @property
    def _unless_unerasable(self) -> str:
        return (
            f" AND listed.rowid NOT IN ({', '.join(map(str, self._unerasable))})" if self._unerasable else ""
        )


def split_off_erasures(changes: Sequence[Change]) -> tuple[list[Change], list[tuple[str, Erase]]]:
    """Return the changes that need one transaction, and the erasures that may be done apart from it.

    An erasure needs the transaction only if a later batch of the job takes the place of what it erases. A
    batch that a later erasure covers is not written at all.
    """
    together: list[Change] = []
    apart: list[tuple[str, Erase]] = []
    later_ends: dict[str, tuple[int, int]] = {}  # by topic: the lowest and the highest
    later_erasures: dict[str, list[Erase]] = {}
    for topic, change in reversed(changes):
        lowest, highest = later_ends.get(topic, (None, None))
        if isinstance(change, Entry):
            if not any(each.after < change.end <= each.up_to for each in later_erasures.get(topic, ())):
                later_ends[topic] = min(change.end, lowest or change.end), max(change.end, highest or 0)
                together.append((topic, change))
        elif not any(
            each.after <= change.after and change.up_to <= each.up_to
            for each in later_erasures.get(topic, ())
        ):
            later_erasures.setdefault(topic, []).append(change)
            if lowest and highest and change.after < highest and lowest <= change.up_to:
                together.append((topic, change))
            else:
                apart.append((topic, change))
    return together[::-1], apart[::-1]
