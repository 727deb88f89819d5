"""A store of version 1 is upgraded in place, and a crash at any point of that loses nothing."""

import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from pubsub_udp.broker.log.disk_space import PAGE_SIZE
from pubsub_udp.broker.log.storage import Changes, Job, Read
from pubsub_udp.clock import monotonic
from pubsub_udp.store.check import check_store
from pubsub_udp.store.schema import DATABASE, VERSION, create_tables
from pubsub_udp.store.sqlite import SqliteStorage
from tests.store.test_sqlite import entry

COUNT = 120
# The child dies by SIGKILL just before the nth statement that is like the given one.
DYING_UPGRADE = """
import os, signal, sys
from pubsub_udp.store import migration, schema
from pubsub_udp.store.sqlite import SqliteStorage

def trace(statement, left=[int(sys.argv[3])]):
    left[0] -= statement.startswith(sys.argv[2])
    if not left[0]:
        os.kill(os.getpid(), signal.SIGKILL)

def connect(*arguments, connect=schema.connect, **options):
    database = connect(*arguments, **options)
    database.set_trace_callback(trace if ":memory:" not in arguments else None)
    return database

schema.connect, migration.LARGEST_STEP = connect, 100_000
SqliteStorage(sys.argv[1])
"""


def bodies():
    return [entry(offset, 3000 + 500 * (offset % 40)).body for offset in range(COUNT)]


def write_version_1(folder, age=0.0):
    folder.mkdir()
    with closing(sqlite3.connect(folder / DATABASE, isolation_level=None)) as database:
        create_tables(database, 1)
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("BEGIN")
        database.execute("INSERT INTO logs VALUES ('t', 5, 1, 0, 0, ?, 9, ?, 0, '[]')", (COUNT, COUNT))
        database.execute("INSERT INTO places VALUES ('t', 1, 0)")
        database.execute("INSERT INTO cursors VALUES ('t', 1, ?)", (COUNT,))
        database.executemany(
            "INSERT INTO entries VALUES ('t', ?, ?, ?, 0, 1, ?)",
            [(at, at + 1, time.time() - age * (at < 60), body) for at, body in enumerate(bodies())],
        )
        database.execute("COMMIT")
    return folder


def read_all(storage):
    return storage.run(Job(Changes(), [Read("t", 0, COUNT, 1 << 30)])).found[0]


def assert_whole(folder):
    with closing(SqliteStorage(folder)) as storage:
        contents = storage.load()
        assert [each.body for each in read_all(storage)] == bodies()
    assert (contents.tables.places, contents.tables.cursors) == ({("t", 1): 0}, {("t", 1): COUNT})
    report = check_store(folder)
    assert (contents.damage, report.version, report.messages, report.problems) == ([], VERSION, COUNT, [])


@pytest.mark.parametrize(
    ("statement", "number"),
    [
        ("ALTER", 2),
        ("COMMIT", 1),
        ("BEGIN", 2),
        ("UPDATE entries", 50),
        ("COMMIT", 6),
        ("DELETE FROM facts", 1),
    ],
)
def test_an_upgrade_that_is_killed_goes_on_at_the_next_start(tmp_path, statement, number):
    folder = write_version_1(tmp_path / "store")
    child = subprocess.run([sys.executable, "-c", DYING_UPGRADE, folder, statement, str(number)], timeout=60)
    assert child.returncode == -signal.SIGKILL
    report = check_store(folder)
    assert (report.messages, report.problems) == (COUNT, [])
    assert_whole(folder)


def test_an_upgrade_needs_no_room_for_a_second_copy(make_world, tmp_path):
    world, old = make_world(), write_version_1(tmp_path / "store")
    world.stop_broker("b")
    disk, lowest = world.disk, []
    shutil.rmtree(disk.folder)
    shutil.copytree(old, disk.folder)
    disk.leave_free((old / DATABASE).stat().st_size // 2)
    measure, disk._disk_usage = (
        disk._disk_usage,
        lambda folder: (lowest.append(disk.free), measure(folder))[1],
    )
    world.start_broker("b")
    assert len(read_all(disk.storage)) == COUNT and min(lowest) >= 0


def test_retention_counts_from_the_upgrade_since_the_old_times_may_be_wrong(tmp_path):
    with closing(SqliteStorage(write_version_1(tmp_path / "store", age=40 * 86400))) as storage:
        assert all(monotonic() - segment.born < 600 for _, segment in storage.load().segments)
        assert round((monotonic() - read_all(storage)[0].born) / 86400) == 40


def test_a_damaged_store_of_version_1_is_upgraded_with_all_that_is_sound(tmp_path):
    folder = write_version_1(tmp_path / "store")
    content = bytearray((folder / DATABASE).read_bytes())
    content[-PAGE_SIZE:] = b"\xff" * PAGE_SIZE
    (folder / DATABASE).write_bytes(content)
    with closing(SqliteStorage(folder)) as storage:
        assert "rebuilt" in storage.load().damage[0].text
        kept = [each.body for each in read_all(storage)]
    assert len(kept) >= COUNT - 2 and kept == bodies()[: len(kept)]
