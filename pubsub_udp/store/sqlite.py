"""Carries out the broker's jobs, each as one transaction. It blocks, so the runtime calls it in a thread."""

import json
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from itertools import groupby
from pathlib import Path
from typing import Any, Final

from pubsub_udp.broker.journal.disk import (
    Changes,
    Contents,
    Enrolled,
    Entry,
    Erase,
    Extent,
    Job,
    Read,
    Result,
    Summary,
)
from pubsub_udp.broker.journal.log import ENTRY_OVERHEAD
from pubsub_udp.clock import monotonic
from pubsub_udp.errors import MalformedPacket, StoreError
from pubsub_udp.store.schema import PAGE_SIZE, lock_folder, open_database
from pubsub_udp.wire.batch import decode_batch_head
from pubsub_udp.wire.copies import Enrolment, Era, LogHead

SPARE_PAGES: Final = 8192  # 128 MiB; freed pages are reused, and only those beyond this go back to the system
RESERVE: Final = 64 << 20  # of the disk, or a quarter of a small one: even deleting needs room
CHECKPOINT: Final = "PRAGMA wal_checkpoint(TRUNCATE)"
_SIGN: Final = 1 << 63


def _signed(value: int) -> int:
    """SQLite's integers have 64 bits and a sign."""
    return value - 2 * _SIGN if value >= _SIGN else value


def _unsigned(value: int) -> int:
    return value % (2 * _SIGN)


class SqliteShelf:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)
        # The broker counts on the monotonic clock, which starts anew with the machine.
        self._clock_offset = time.time() - monotonic()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with ExitStack() as stack:
                stack.enter_context(closing(lock_folder(self._folder)))
                self._database = stack.enter_context(closing(open_database(self._folder)))
                self.close = stack.pop_all().close
        except (OSError, sqlite3.Error) as error:
            raise self._unreadable(error) from None

    def load(self) -> Contents:
        tables, query = Changes(), self._database.execute
        try:
            for topic, log, present, history, start, history_start, *counts, eras in query(
                "SELECT * FROM logs"
            ):
                head = LogHead(_unsigned(log), bool(present), history, start, history_start)
                tables.logs[topic] = Summary(
                    head, counts[0], counts[1], counts[2], tuple(map(Era._make, json.loads(eras)))
                )
            for topic, stream, reached in query("SELECT * FROM cursors"):
                tables.cursors[topic, _unsigned(stream)] = _unsigned(reached)
            for topic, key, offset in query("SELECT * FROM places"):
                tables.places[topic, _unsigned(key)] = offset
            for key, durable, client, patterns, where, expiry, gap, used_at, owner in query(
                "SELECT * FROM subscriptions"
            ):
                terms = Enrolment(
                    _unsigned(key), durable, client, json.loads(patterns), where, expiry, gap=gap, owner=owner
                )
                tables.enrolments[terms.key] = Enrolled(terms, self._own_time(used_at))
            tables.facts = dict(query("SELECT * FROM facts"))
            if not {topic for topic, _ in (*tables.cursors, *tables.places)} <= tables.logs.keys():
                raise ValueError("its tables contradict each other")
        except (sqlite3.Error, ValueError, TypeError) as error:
            raise self._unreadable(error) from None
        return Contents(tables, self._extents())

    def run(self, job: Job) -> Result:
        problem = None
        try:
            if job.changes:
                self._write(job.changes)
        except sqlite3.Error as error:
            problem = str(error)
            with suppress(sqlite3.Error):  # it may have rolled back by itself
                self._database.execute("ROLLBACK")
            with suppress(sqlite3.Error):  # lets the next try start at the beginning of the log
                self._database.execute(CHECKPOINT)
        found: list[list[Entry] | None] = []
        for read in job.reads:
            try:
                found.append(self._read(read))
            except sqlite3.Error as error:
                found.append(None)
                problem = problem or str(error)
        return Result(found, problem, not problem and self._is_short_of_room())

    def _is_short_of_room(self) -> bool:
        """Even after giving back what the store does not use."""
        is_short = False
        with suppress(OSError, sqlite3.Error):  # the next write will show what is wrong
            total, _, free = shutil.disk_usage(self._folder)
            reserve = min(RESERVE, total // 4)
            if is_short := free < reserve:
                # Each page that moves passes through the write-ahead log, which needs room itself.
                pages = max(1, free // PAGE_SIZE // 4)
                self._database.executescript(
                    f"{CHECKPOINT}; PRAGMA incremental_vacuum({pages}); {CHECKPOINT}"
                )
                is_short = shutil.disk_usage(self._folder).free < reserve
        return is_short

    def _write(self, changes: Changes) -> None:
        database, offset = self._database, self._clock_offset
        database.execute("BEGIN IMMEDIATE")
        has_erased = False
        for is_erasing, group in groupby(changes.entries, lambda each: isinstance(each[1], Erase)):
            has_erased |= is_erasing
            database.executemany(
                "DELETE FROM entries WHERE topic = ? AND next > ? AND next <= ?"
                if is_erasing
                else "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)",
                (
                    (topic, *each)
                    if isinstance(each, Erase)
                    else (topic, each.start, each.end, each.born + offset, each.nice, each.is_own, each.body)
                    for topic, each in group
                ),
            )
        self._put(
            "logs", "topic = ?", {(topic,): each and _log_row(each) for topic, each in changes.logs.items()}
        )
        for table, column, values in (
            ("cursors", "stream", changes.cursors),
            ("places", "subscription", changes.places),
        ):
            rows = {
                (topic, _signed(key)): None if value is None else (_signed(value),)
                for (topic, key), value in values.items()
            }
            self._put(table, f"topic = ? AND {column} = ?", rows)
        enrolments = {
            (_signed(key),): each and self._enrolment_row(each) for key, each in changes.enrolments.items()
        }
        self._put("subscriptions", "subscription = ?", enrolments)
        self._put("facts", "name = ?", {(name,): (value,) for name, value in changes.facts.items()})
        if has_erased and (free := database.execute("PRAGMA freelist_count").fetchone()[0]) > 2 * SPARE_PAGES:
            for _ in range(min(free - SPARE_PAGES, SPARE_PAGES)):  # Python steps such a pragma only once
                database.execute("PRAGMA incremental_vacuum(1)")
        database.execute("COMMIT")

    def _put(self, table: str, by_key: str, rows: Mapping[Any, tuple[object, ...] | None]) -> None:
        if deleted := [key for key, values in rows.items() if values is None]:
            self._database.executemany(f"DELETE FROM {table} WHERE {by_key}", deleted)
        if kept := [(*key, *values) for key, values in rows.items() if values is not None]:
            self._database.executemany(
                f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * len(kept[0]))})", kept
            )

    def _enrolment_row(self, enrolled: Enrolled) -> tuple[object, ...]:
        terms, used_at = enrolled
        patterns = json.dumps(list(terms.patterns), ensure_ascii=False)
        return (
            terms.durable,
            terms.client,
            patterns,
            terms.where,
            terms.expiry_s,
            int(terms.gap),
            used_at + self._clock_offset,
            terms.owner,
        )

    def _read(self, read: Read) -> list[Entry]:
        query = (
            "SELECT start, next, batch, born, nice, own FROM entries"
            " WHERE topic = ? AND next > ? AND next <= ? ORDER BY next"
        )
        found, size = [], 0
        with closing(self._database.execute(query, read[:3])) as rows:
            for start, end, body, born, nice, is_own in rows:
                if not _is_sound(body, end - start):
                    continue  # its readers are told of a gap
                found.append(Entry(start, end, body, self._own_time(born), nice, bool(is_own)))
                size += len(body) + ENTRY_OVERHEAD
                if size >= read.size:
                    break
        return found

    def _extents(self) -> Iterator[tuple[str, Extent]]:
        query = "SELECT topic, next, length(batch), born FROM entries ORDER BY topic, next"
        try:
            for topic, end, size, born in self._database.execute(query):
                yield topic, Extent(end, size, self._own_time(born))
        except sqlite3.Error as error:
            raise self._unreadable(error) from None

    def _own_time(self, stored: float) -> float:
        return min(stored - self._clock_offset, monotonic())

    def _unreadable(self, error: Exception) -> StoreError:
        reason = (
            "it is a file, not a folder"
            if isinstance(error, FileExistsError)
            else getattr(error, "strerror", None) or error
        )
        return StoreError(f"cannot open the store {self._folder}: {reason}")


def _is_sound(body: object, messages: int) -> bool:
    try:
        return isinstance(body, bytes) and decode_batch_head(body).messages == messages
    except MalformedPacket:
        return False


def _log_row(summary: Summary) -> tuple[object, ...]:
    head = summary.head
    return _signed(head.log), *head[1:], *summary[1:4], json.dumps(summary.eras)
