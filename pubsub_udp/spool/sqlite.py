"""`SqliteSpool` is a spool's storage. Each message is one commit, which is in the kernel when `add` returns.

A lock keeps a second client out, while `pubsub-udp spool` may read at any time. Bookkeeping, such as the
removal of confirmed messages, is never synced: if a power cut undoes it, the messages are sent again, and the
broker drops them as repeats. On a full disk it waits in memory, so that the spool can still drain.
"""

import os
import sqlite3
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Final
from zlib import crc32

from msgspec import json

from pubsub_udp.client.spool.boots import Boot
from pubsub_udp.client.spool.storage import LAST_INDEX, LostCounts, Row, SpoolContents, StoredStream
from pubsub_udp.errors import SpoolError, StoreError
from pubsub_udp.spool import schema
from pubsub_udp.spool.reserve import Reserve
from pubsub_udp.spool.schema import ADD_MESSAGE, DATABASE, PAGE_SIZE, checksum, explained, explaining, seed_of
from pubsub_udp.store.errors import Damaged, is_full
from pubsub_udp.store.machine import Machine
from pubsub_udp.store.schema import DATABASE as STORE_DATABASE
from pubsub_udp.store.schema import connect, lock_folder, pragma, transaction

Statement = tuple[str, Sequence[object]]

LOG_SHARE: Final = 0.875  # The write-ahead log is emptied when it has grown to this share of the reserve.
SPARE_PAGES: Final = 8  # Adding a row may split a page at each level of the tree.
_READ: Final = f"SELECT {schema.MESSAGE_COLUMNS} FROM messages WHERE key > ? AND key <= ? LIMIT ?"
_DELETE: Final = "DELETE FROM messages WHERE key BETWEEN ? AND ?"
_ADD_DROPPED: Final = "UPDATE messages SET dropped = dropped + ?2, checksum = checksum + ?2 WHERE key = ?1"
_DELETE_SOME: Final = (
    "DELETE FROM messages WHERE key IN (SELECT key FROM messages WHERE key BETWEEN ? AND ? LIMIT 32)"
)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        lock = lock_folder(folder)
    except StoreError:
        raise SpoolError(
            f"another client is using the spool {folder}; give each a folder of its own"
        ) from None
    with closing(lock):
        yield


class SqliteSpool:
    def __init__(self, folder: Path, machine: Machine, syncs: bool = False) -> None:
        """With `syncs`, a message is on the disk itself when `add` returns."""
        self.title = f"the spool {folder}"
        self._folder = folder
        self._process = os.getpid()
        self._syncs = syncs and machine.can_lose_power
        self._pending: dict[Hashable, Statement] = {}  # A later change of the same thing replaces an earlier.
        with ExitStack() as stack, explaining(self._folder):
            _make_folder(folder)
            stack.enter_context(locked(folder))
            if not (folder / DATABASE).exists():
                _create(folder, machine)
            schema.check_not_emptied(folder)
            self._path = os.path.abspath(folder / DATABASE)
            self._file = os.stat(self._path)
            self._reserve = stack.enter_context(closing(Reserve(folder, machine)))
            database = self._database = stack.enter_context(closing(connect(folder / DATABASE)))
            if self._reserve.free < schema.INDEX_ROOM:  # This keeps the write-ahead log's index in memory.
                database.execute("PRAGMA locking_mode = EXCLUSIVE")
            level = "FULL" if self._syncs else "NORMAL" if machine.can_lose_power else "OFF"
            database.executescript(
                f"PRAGMA synchronous = {level}; PRAGMA fullfsync = ON; PRAGMA cell_size_check = ON;"
                f" PRAGMA wal_autocheckpoint = {max(1, int(self._reserve.size * LOG_SHARE) // PAGE_SIZE)};"
                f" PRAGMA journal_size_limit = {self._reserve.size}"
            )
            schema.check_identity(database, folder)
            self.last_name = schema.read_name(database)
            self._close = stack.pop_all().close

    def close(self) -> None:
        if os.getpid() != self._process:  # A forked child leaves the database to its parent.
            return
        with suppress(SpoolError):
            self._write_pending()
        self._close()

    def damage(self, finding: str) -> SpoolError:
        return explained(Damaged(finding), self._folder)

    def check_present(self) -> None:
        try:
            if os.path.samestat(os.stat(self._path), self._file):
                return
        except PermissionError:  # The program has given up its rights, but the open file still serves.
            return
        except OSError:
            pass
        raise SpoolError(
            f"{self.title} was deleted or moved while in use, so it takes no more messages, and those"
            " that wait are lost unless this client sends them; connect again to begin a new one"
        )

    def load(self) -> SpoolContents:
        with explaining(self._folder):
            return schema.read_contents(self._database)

    def add(self, stream: StoredStream, row: Row, untold: Mapping[str, int] | None = None) -> None:
        self.check_present()
        values = schema.values_of(stream, row)
        if untold is None and not (self._pending or self._reserve.is_released):
            try:
                self._database.execute(ADD_MESSAGE, values)
                return
            except sqlite3.Error as error:
                self._recover_from(error)
        with explaining(self._folder):
            self._require_room(row.weight)
        self._write(lambda: self._insert(values, untold))

    def _insert(self, values: Sequence[object], untold: Mapping[str, int] | None) -> None:
        self._database.execute(ADD_MESSAGE, values)
        if untold is not None:
            schema.write_untold(self._database, untold)

    def read(self, stream: StoredStream, after: int, count: int, size: float) -> list[Row]:
        rows: list[Row] = []
        seed, bounds = seed_of(stream), (max(after, stream.key(0)), stream.key(LAST_INDEX), count)
        with explaining(self._folder), closing(self._database.execute(_READ, bounds)) as found:
            for *fields, expected in found:
                row = Row(*fields)
                size -= row.weight
                if rows and size < 0:
                    break
                row.is_damaged = checksum(seed, row) != expected
                rows.append(row)
        return rows

    def save_name(self, name: str) -> None:
        if name != self.last_name:
            self._note("name", "REPLACE INTO client VALUES (1, ?, ?)", name, crc32(name.encode()))

    def save_boot(self, boot: Boot) -> None:
        record = json.encode(boot)
        self._note(
            ("boot", boot.number), "REPLACE INTO boots VALUES (?, ?, ?)", boot.number, record, crc32(record)
        )

    def forget_boot(self, number: int) -> None:
        self._note(("boot", number), "DELETE FROM boots WHERE key = ?", number)

    def save_stream(self, stream: StoredStream) -> None:
        values = stream.topic, stream.publisher, stream.salt, stream.boot, stream.has_holes, stream.sent
        self._note(
            ("stream", stream.number),
            "REPLACE INTO streams VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            stream.number,
            *values,
            stream.new_name,
        )

    def remove_stream(self, stream: StoredStream) -> None:
        self._note(("stream", stream.number), "DELETE FROM streams WHERE key = ?", stream.number)

    def remove_rows(self, stream: StoredStream, up_to: int) -> None:
        self._note(("rows", stream.number), _DELETE, stream.key(0), up_to)

    def drop(self, keys: Sequence[int], counts: Mapping[int, int]) -> None:
        def change() -> None:
            self._database.executemany("DELETE FROM messages WHERE key = ?", [(key,) for key in keys])
            self._database.executemany(_ADD_DROPPED, counts.items())

        self._write(change)

    def set_aside(
        self, stream: StoredStream, first: int, last: int, reason: str, lost: LostCounts | None
    ) -> None:
        def change() -> None:
            self._database.execute(
                f"INSERT INTO set_aside SELECT NULL, ?, ?, {schema.CONTENT_COLUMNS} FROM messages"
                " WHERE key BETWEEN ? AND ?",
                (stream.topic, reason, first, last),
            )
            self._database.execute(_DELETE, (first, last))
            if lost:
                self._database.executemany(_ADD_DROPPED, lost.by_key.items())
                schema.write_untold(self._database, lost.untold)

        self._write(change)

    def discard_set_aside(self, weight: float) -> tuple[int, int]:
        count = freed = last = 0
        query = f"SELECT key, {schema.WEIGHT} FROM set_aside"
        with explaining(self._folder), closing(self._database.execute(query)) as rows:
            while freed < weight and (row := rows.fetchone()):
                count, freed, last = count + 1, freed + row[1], row[0]
        self._write(lambda: self._database.execute("DELETE FROM set_aside WHERE key <= ?", (last,)))
        return count, freed

    def _note(self, subject: Hashable, statement: str, *values: object) -> None:
        self._pending[subject] = statement, values
        self._write_pending()

    def _write_pending(self) -> None:
        """Write the bookkeeping, unsynced. Unless the spool is damaged, a failure leaves it for later."""
        if not self._pending:
            return
        with explaining(self._folder):
            if self._syncs:
                self._database.execute("PRAGMA synchronous = NORMAL")
            try:
                self._commit_with_retry(lambda: None)
            except sqlite3.Error as error:
                if schema.is_spool_damage(error):
                    raise
            finally:
                if self._syncs:
                    self._database.execute("PRAGMA synchronous = FULL")

    def _write(self, change: Callable[[], object]) -> None:
        with explaining(self._folder):
            self._commit_with_retry(change)

    def _commit_with_retry(self, change: Callable[[], object]) -> None:
        try:
            self._commit(change)
        except sqlite3.Error as error:
            self._recover_from(error)
            if is_full(error):
                self._remove_in_steps()
            self._commit(change)

    def _remove_in_steps(self) -> None:
        """Delete the confirmed rows a few at a time, since each commit has to fit the write-ahead log."""
        for statement, bounds in self._pending.values():
            while statement == _DELETE and self._database.execute(_DELETE_SOME, bounds).rowcount:
                self._database.execute("PRAGMA wal_checkpoint(RESTART)")

    def _commit(self, change: Callable[[], object]) -> None:
        with transaction(self._database):
            for statement in self._pending.values():
                self._database.execute(*statement)
            change()
        self._pending.clear()

    def _recover_from(self, error: sqlite3.Error) -> None:
        """Make room after a failed write, by the reserve and by emptying the write-ahead log."""
        if schema.is_spool_damage(error):
            raise explained(error, self._folder) from None
        if is_full(error):
            self._reserve.release()
        with suppress(sqlite3.Error):
            self._database.execute("PRAGMA wal_checkpoint(RESTART)")

    def _require_room(self, size: int) -> None:
        """Raise unless the message fits without the room that the reserve has left."""
        is_tight = self._reserve.is_released and not self._reserve.restore()
        if is_tight and pragma(self._database, "freelist_count") < size // PAGE_SIZE + SPARE_PAGES:
            raise schema.disk_full(self._folder)


def _create(folder: Path, machine: Machine) -> None:
    """Make the database under another name, so that one without tables can only be a damaged one."""
    new = folder / f"{DATABASE}.new"
    schema.delete_database(new)
    schema.delete_database(folder / DATABASE)  # An earlier database may have left its write-ahead log.
    with closing(connect(new)) as database:
        level = "FULL" if machine.can_lose_power else "OFF"
        database.executescript(f"PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = {level}")
        schema.create_tables(database)
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # Closing would not report its failure.
    new.rename(folder / DATABASE)


def _make_folder(folder: Path) -> None:
    """Make the folder, and sync its name. SQLite syncs what is in it."""
    if (folder / STORE_DATABASE).exists():
        raise SpoolError(f"{folder} is a broker's store; give the spool a folder of its own")
    if folder.is_dir():
        return
    if file := next((each for each in (folder, *folder.parents) if each.is_file()), None):
        raise SpoolError(f"{file} is not a folder; give --spool (spool=) a folder, or a name for a new one")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.name == "posix":
        descriptor = os.open(folder.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
