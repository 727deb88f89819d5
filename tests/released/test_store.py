"""Folders that version 1 of the store wrote keep opening, whole. Change the code, never these folders."""

import shutil
import sqlite3
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import pytest

from pubsub_udp.broker.journal.enrolments import DURABLE_BIT
from pubsub_udp.broker.ring.memory import recall_saved
from pubsub_udp.store.schema import DATABASE, VERSION
from pubsub_udp.store.sqlite import SqliteShelf
from tests.broker.storing import told
from tests.released.stores import SHAPES, WRITTEN_AT, brokers_on

RELEASED = Path(__file__).parent / "store_v1"
DIGESTS = {
    "lone": "276f91c953e58568d31adfd8027a8b2eb9d87a173ce29e33fd16839255250ca5",
    "routed": "987474b683fc0d4efd50a06f302fe6e7b867ada43c219a175d725b1b57e84af3",
    "ring": "ff5d71978dc03660eeb407b8ad767279c8e749eda809ac08dbf8ee3a4fa9695c",
}
CUT_OFF = ("broker cut off", None)


@pytest.fixture(params=SHAPES)
def shape(request):
    return request.param


@pytest.fixture
def folder(shape, tmp_path):
    return shutil.copytree(RELEASED / shape, tmp_path / "a")


@pytest.fixture
def world(shape, folder, tmp_path):
    """An hour later. The ring had two members, and the other comes back empty."""
    folders = {"a": folder} | ({"b": tmp_path / "b"} if shape == "ring" else {})
    with brokers_on(folders, shape, WRITTEN_AT + 3600, seed=2) as brokers:
        yield brokers


def take(world, *patterns, **options):
    client = world.client("reader")
    reader = client.subscribe(*patterns, **options)
    world.run_for(0.5)
    client.close()
    assert reader.subscribed.failure is None
    return reader


def rows(world, table):
    return [row for name in world.brokers for row in world.status(name)[table]]


def test_the_files_are_those_that_were_released(shape):
    assert sorted(path.name for path in (RELEASED / shape).iterdir()) == ["lock", DATABASE]
    assert sha256((RELEASED / shape / DATABASE).read_bytes()).hexdigest() == DIGESTS[shape]


def test_topics_and_their_history_are_there(world):
    depths = {row["name"]: row["history"] for row in rows(world, "topics")}
    assert depths == {"weather": 3, "größe": 1, "empty": 0, "orders/new": 0, "orders/paid": 0}
    messages = take(world, "weather", history=9).messages
    assert [(each.publisher, each.index, each.payload, each.attributes) for each in messages] == [
        ("sensor", degrees + 1, b"%d" % degrees, {"degrees": degrees, "dry": True}) for degrees in (2, 3, 4)
    ]
    assert all(3590 < world.now - each.time < 3610 for each in messages)
    assert take(world, "größe", history=1).payloads == [bytes(range(256)) * 8]


def test_durable_subscriptions_keep_their_terms(world):
    terms = {
        row["name"]: (row["patterns"], row["filter"], row["expiry_s"], row["key"], round(row["idle_s"], -2))
        for row in rows(world, "durable")
    }
    assert terms == {
        "archive": (["orders/#"], None, None, "master", 3600),
        "large": (["orders/new", "orders/paid"], 'size = "large"', 86400, "master", 3600),
        "dropped": (["old"], None, None, "master", 3600),
    }


def test_durable_subscriptions_go_on_from_their_places(world, shape):
    def gaps(reader):
        assert (CUT_OFF in told(reader)) == (shape == "routed")
        return [each for each in told(reader) if each != CUT_OFF]

    archive = take(world, "orders/#", durable="archive")
    assert sorted((each.topic, each.index, each.payload) for each in archive.messages) == [
        ("orders/new", 2, b"left"),
        ("orders/new", 3, b"addressed"),
        ("orders/paid", 1, b"fresh"),
    ]
    assert gaps(archive) == [("ttl expired", 1)]
    large = take(world, "orders/new", "orders/paid", durable="large", where='size = "large"')
    assert (large.payloads, gaps(large)) == ([b"fresh"], [])
    dropped = take(world, "old", durable="dropped")
    assert (dropped.payloads, gaps(dropped)) == ([], [("retention", 2)])
    assert set(told(take(world, "weather", durable="expired"))) == {("subscription expired", None)}


def test_it_takes_new_messages_behind_the_old(world):
    world.send(world.client("sensor", nice=5), "weather", b"5")  # with another nice it could overtake them
    assert take(world, "weather", history=9).payloads == [b"3", b"4", b"5"]


def test_what_only_running_clients_and_other_members_need_is_there(shape, folder):
    with closing(SqliteShelf(folder)) as shelf:
        tables = shelf.load().tables
    cursors = {topic: reached for (topic, _), reached in tables.cursors.items()}
    assert cursors == {"weather": 5, "größe": 1, "old": 2, "orders/new": 4, "orders/paid": 1}
    plain = [each.terms[2:4] for each in tables.enrolments.values() if not each.terms.durable]
    places = {topic: offset for (topic, key), offset in tables.places.items() if not key & DURABLE_BIT}
    assert plain == [("watcher", ["news/#"])] and places == {"weather": 5}
    log = tables.logs["orders/new"]
    assert (log.end, log.addressed_end, log.eras) == (4, 3, ((2, 0),) if shape == "ring" else ())
    if shape == "ring":
        view, vote, complete, knows_subscriptions = recall_saved(tables.facts)
        assert [(each.name, each.host, each.port) for each in view.members] == [
            ("a", "a", 50003),
            ("b", "b", 50003),
        ]
        assert (view.epoch, view.copies, vote.epoch, complete, knows_subscriptions) == (2, 3, 2, 2, True)


def test_a_new_store_has_the_released_tables_for_as_long_as_it_has_their_version(folder, tmp_path):
    def layout(path):
        with closing(sqlite3.connect(path / DATABASE)) as database:
            queries = "PRAGMA application_id", "PRAGMA user_version", "SELECT sql FROM sqlite_master"
            return [database.execute(query).fetchall() for query in queries]

    SqliteShelf(tmp_path / "new").close()
    assert (layout(tmp_path / "new") == layout(folder)) == (VERSION == 1)
