import shutil
import sqlite3
from contextlib import closing
from random import Random

import pytest

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.memory_storage import MemoryStorage
from pubsub_udp.broker.log.storage import Changes, Entry, Erase, Job, Read, StoredSubscription, Summary
from pubsub_udp.clock import monotonic
from pubsub_udp.errors import StoreError
from pubsub_udp.store.schema import DATABASE, LOCK, VERSION
from pubsub_udp.store.sqlite import SqliteStorage
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.batch import Contents
from pubsub_udp.wire.copies import EpochEntry, LogHead, SubscriptionRecord

LARGEST = (1 << 64) - 1
EVERYTHING = Read("t", 0, 1 << 40, 1 << 30)


def entry(offset, size=10):
    return Entry(
        offset, offset + 1, Batch.of_one(1, offset + 1, "p", Contents([bytes(size)]), 0).body, 0, 0, True
    )


def adding(offsets, size=10):
    return Job(Changes([("t", entry(each, size)) for each in offsets]), [])


def offsets_in(storage):
    return [each.start for each in storage.run(Job(Changes(), [EVERYTHING])).found[0]]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def alter(folder, script):
    with closing(sqlite3.connect(folder / DATABASE)) as database:
        database.executescript(script)


@pytest.fixture
def storage(tmp_path):
    with closing(SqliteStorage(tmp_path)) as opened:
        yield opened


def test_all_tables_come_back_with_numbers_of_64_bits_and_any_name(tmp_path):
    topic, terms = "é '\"%", SubscriptionRecord(LARGEST, "d", "c", ["é/#"], 'a = "b"', 5, gap=3)
    changes = Changes(
        logs={topic: Summary(LogHead(LARGEST, True, 3, 1, 2), 7, 9, 4, (EpochEntry(1, 0),))},
        cursors={(topic, LARGEST): LARGEST},
        places={(topic, LARGEST): 5},
        enrolments={LARGEST: StoredSubscription(terms, NEVER)},
        facts={"fact": b"\0"},
    )
    folder = tmp_path / "a ?#% folder" / "below"
    with closing(SqliteStorage(folder)) as storage:
        assert storage.run(Job(changes, [])).problem is None
    with closing(SqliteStorage(folder)) as storage:
        tables = storage.load().tables
    used_at = tables.enrolments[LARGEST].used_at
    changes.enrolments[LARGEST] = StoredSubscription(terms, used_at)
    assert tables == changes and used_at <= monotonic()


def test_it_reads_what_the_memory_storage_reads(storage):
    random, memory, end = Random(1), MemoryStorage(), 0
    for _ in range(50):
        job = adding(range(end, end := end + random.randrange(5)), random.randrange(500))
        job.changes.entries.append(("t", Erase(start := random.randrange(end + 1), start + 2)))
        job.reads.append(Read("t", random.randrange(end + 1), end, random.randrange(1, 3000)))
        ours, theirs = ([each[:3] for each in one.run(job).found[0]] for one in (storage, memory))
        assert ours == theirs


def test_a_second_user_of_the_folder_is_refused_until_the_first_has_closed(tmp_path):
    with closing(SqliteStorage(tmp_path)) as first:
        for _ in range(2):  # a refusal must not drop the lock
            with pytest.raises(StoreError, match="another broker"):
                SqliteStorage(tmp_path)
        assert first.run(adding([0])).problem is None
    SqliteStorage(tmp_path).close()


@pytest.mark.parametrize("version", [VERSION + 1, 0, -1])
@pytest.mark.parametrize("state", ["clean", "crashed", "without a lock file"])
def test_a_newer_or_unknown_version_is_refused_untouched(tmp_path, version, state):
    folder, crashed = tmp_path / "clean", tmp_path / "crashed"
    SqliteStorage(folder).close()
    with closing(sqlite3.connect(folder / DATABASE)) as database:
        database.execute(f"PRAGMA user_version = {version}")
        shutil.copytree(folder, crashed)
    folder = crashed if state == "crashed" else folder
    if state == "without a lock file":
        (folder / LOCK).unlink()
    before = files_in(folder)
    with pytest.raises(StoreError, match=f"has version {version}, and this release reads version {VERSION}"):
        SqliteStorage(folder)
    assert files_in(folder) == before


@pytest.mark.parametrize("script", ["CREATE TABLE t (x)", "PRAGMA user_version=1", "PRAGMA application_id=7"])
def test_another_programs_database_is_refused_untouched(tmp_path, script):
    alter(tmp_path, script)
    before = files_in(tmp_path)
    with pytest.raises(StoreError, match="another program's"):
        SqliteStorage(tmp_path)
    assert files_in(tmp_path) == before


def test_a_database_whose_first_start_was_cut_short_is_taken_for_new(tmp_path):
    alter(tmp_path, "PRAGMA journal_mode = WAL")
    with closing(SqliteStorage(tmp_path)) as storage:
        assert storage.run(adding([0])).problem is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / DATABASE).write_bytes(b"not a database" * 100),
        lambda folder: alter(folder, "DROP TABLE entries"),
        lambda folder: (shutil.rmtree(folder), folder.touch()),
    ],
    ids=["garbage", "no table", "a file"],
)
def test_a_folder_that_is_past_reading_is_refused_with_a_reason(tmp_path, damage):
    folder = tmp_path / "store"
    SqliteStorage(folder).close()
    damage(folder)
    with pytest.raises(StoreError, match="cannot open the store"), closing(SqliteStorage(folder)) as storage:
        list(storage.load().segments)


def test_a_damaged_batch_is_left_out(tmp_path, storage):
    storage.run(adding(range(3)))
    alter(tmp_path, "UPDATE entries SET batch = x'00' WHERE start = 1")
    assert offsets_in(storage) == [0, 2]


def test_a_job_that_does_not_fit_leaves_nothing_and_can_be_run_again(storage):
    storage.run(adding([0]))
    storage._database.connection.execute("PRAGMA max_page_count = 20")
    job = adding(range(1, 20), 50_000)
    assert "full" in storage.run(job).problem
    assert offsets_in(storage) == [0]
    storage._database.connection.execute("PRAGMA max_page_count = 1000")
    assert storage.run(job).problem is None
    assert offsets_in(storage) == list(range(20))
