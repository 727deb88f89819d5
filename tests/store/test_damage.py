"""Damage costs what it has hit, with a gap, a line in the log and a count. The rest goes on."""

import shutil
import sqlite3
from contextlib import closing
from random import Random

import pytest

from pubsub_udp.broker.log.disk_space import PAGE_SIZE
from pubsub_udp.broker.log.storage import Changes
from pubsub_udp.errors import StoreError
from pubsub_udp.store import sqlite
from pubsub_udp.store.database import NoRoom
from pubsub_udp.store.rebuild import DAMAGED, REBUILT, write_copy
from pubsub_udp.store.schema import DATABASE, WAL_INDEX, WRITE_AHEAD_LOG
from pubsub_udp.wire.control import DELETE_DURABLE, Code
from tests.broker.storing import told

DAMAGE = "store damaged"


def payloads(topic, count=10, size=100):
    return [f"<{topic} {number}>".encode().ljust(size, b".") for number in range(count)]


def filled(make_world, count=10, size=100, **options):
    """Two topics, each with a backlog for a durable subscription of its own name."""
    world = make_world(**options)
    for topic in ("ta", "tb"):
        world.make_durable(topic, durable=f"of {topic}")
    publisher = world.client("p", "b")
    for topic in ("ta", "tb"):
        world.send_each(publisher, topic, payloads(topic, count, size))
    publisher.close()
    return world


def resume(world, topic):
    return world.resume(topic, durable=f"of {topic}")


def alter(world, script):
    with closing(sqlite3.connect(world.disk.folder / DATABASE)) as database:
        database.executescript(script)


def root_of(world, name):
    with closing(sqlite3.connect(world.disk.folder / DATABASE)) as database:
        (page,) = database.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (name,)).fetchone()
    return (page - 1) * PAGE_SIZE


def assert_works(world):
    reader = world.client("live", "b").subscribe("ta", "new")
    publisher = world.client("again", "b")
    world.send(publisher, "ta", [b"a"])
    world.send(publisher, "new", [b"b"])
    world.run_for(1)
    assert reader.payloads == [b"a", b"b"] and world.status("b")["store"]["problem"] is None


@pytest.mark.parametrize("lost", [0, 4, 9])
@pytest.mark.parametrize("offset", [50, -5, -20], ids=["payload", "the batch's head", "its stream"])
def test_a_flipped_bit_in_a_batch_costs_that_batch(make_world, lost, offset):
    world = filled(make_world)
    world.stop_broker("b")
    world.flip(f"<ta {lost}>".encode(), offset)
    assert world.check().lost == {"ta": 1}
    world.start_broker("b")
    reader, wanted = resume(world, "ta"), payloads("ta")
    del wanted[lost]
    assert (reader.payloads, told(reader), reader.missed) == (wanted, [(DAMAGE, 1)], 1)
    assert resume(world, "tb").payloads == payloads("tb")
    assert world.status("b")["store"]["damaged"] == 1 and len(world.warnings("'ta' failed")) == 1
    assert_works(world)


@pytest.mark.parametrize(
    "change",
    ["start = 3", "next = 50", "born = 1.0", "born = 'x'", "nice = 7", "own = 0", "batch = 5", "batch = x''"],
)
def test_the_columns_of_a_batch_are_checked_too(make_world, change):
    world = filled(make_world)
    world.stop_broker("b")
    alter(world, f"UPDATE entries SET {change} WHERE topic = 'ta' AND start = 4")
    world.start_broker("b")
    reader = resume(world, "ta")
    assert (len(reader.payloads), told(reader)) == (9, [(DAMAGE, 1)])


def test_a_batch_whose_topic_is_damaged_never_turns_up_in_another(make_world):
    world = filled(make_world)
    world.stop_broker("b")
    content = (world.disk.folder / DATABASE).read_bytes()
    name = content.rfind(b"ta", 0, content.find(b"<ta 4>"))
    for bit in (0, 1):  # "a" becomes "b"
        world.disk.flip_bit(DATABASE, name + 1, bit)
    world.start_broker("b")
    assert told(resume(world, "ta")) == [(DAMAGE, 1)]
    assert resume(world, "tb").payloads == payloads("tb")


@pytest.mark.parametrize(("is_first_link", "is_large"), [(False, False), (True, False), (True, True)])
def test_a_batch_whose_pages_are_torn_can_be_skipped_and_deleted(
    make_world, monkeypatch, is_first_link, is_large
):
    monkeypatch.setattr(sqlite, "QUICK_REBUILD", 0 if is_large else sqlite.QUICK_REBUILD)
    world = filled(make_world, 3, 60_000)
    world.stop_broker("b")
    content = (world.disk.folder / DATABASE).read_bytes()
    pages = range(0, len(content), PAGE_SIZE)
    link = next(
        at for at in pages if set(content[at + 4 : at + PAGE_SIZE]) == {46} and any(content[at : at + 4])
    )
    if is_first_link:  # the one in the batch's row, which names the page that was found
        link = content.index(b"." + (link // PAGE_SIZE + 1).to_bytes(4)) + 1
    world.disk.flip_bit(DATABASE, link + 1, 0)
    world.start_broker("b")
    readers = [resume(world, topic) for topic in ("ta", "tb")]
    assert sum(len(each.payloads) for each in readers) == 5
    assert [gap for each in readers for gap in told(each)] == [(DAMAGE, 1)]
    assert_works(world)
    assert world.status("b")["store"]["bytes"] < 1000
    assert not is_first_link or world.warnings("is left where it is" if is_large else "has been rebuilt")


def test_history_that_is_damaged_gives_a_gap(make_world):
    world = make_world(history=3)
    world.send_each(world.client("p", "b"), "ta", payloads("ta", 3))
    world.stop_broker("b")
    world.flip(b"<ta 1>", 50)
    world.start_broker("b")
    latest, everything = (world.client(f"s{count}", "b").subscribe("ta", history=count) for count in (1, 3))
    world.run_for(1)
    assert (latest.payloads, latest.gaps) == (payloads("ta", 3)[2:], [])
    assert (everything.payloads, told(everything)[0]) == (payloads("ta", 3)[::2], (DAMAGE, None))


@pytest.mark.parametrize(
    "script",
    [
        "UPDATE logs SET start = 8 WHERE topic = 'ta'",
        "UPDATE logs SET next = 2 WHERE topic = 'ta'",
        "UPDATE logs SET topic = 'tc' WHERE topic = 'ta'",
        "UPDATE logs SET log = 'x' WHERE topic = 'ta'",
        "DELETE FROM logs WHERE topic = 'ta'",
        "UPDATE places SET next = 8 WHERE topic = 'ta'",
        "INSERT INTO places VALUES ('nowhere', 1, 1, x'00')",
        "UPDATE subscriptions SET patterns = '[' WHERE durable = 'of ta'",
        "UPDATE facts SET value = x'00'",
    ],
)
def test_a_damaged_row_of_a_small_table_costs_no_message(make_world, script):
    world = filled(make_world)
    world.stop_broker("b")
    alter(world, script)
    assert world.check().problems or script.startswith("DELETE")
    world.start_broker("b")
    world.run_for(15)
    for topic in ("ta", "tb"):
        reader = resume(world, topic)
        assert (reader.payloads, told(reader)) == (payloads(topic), [(DAMAGE, None)])
    assert world.warnings("has been rebuilt") and (world.disk.folder / DAMAGED).exists()
    assert_works(world)


def test_a_damaged_index_costs_nothing(make_world):
    world = filled(make_world)
    world.stop_broker("b")
    world.disk.flip_bit(DATABASE, root_of(world, "entries_in_order"), 6)
    world.start_broker("b")
    reader = resume(world, "ta")
    assert (reader.payloads, reader.gaps) == (payloads("ta"), [])


@pytest.mark.parametrize("needle", [b"CREATE TABLE places", b"addressed_end", b"tableentriesentries"])
@pytest.mark.parametrize("offset", [2, 19])
def test_a_damaged_list_of_tables_is_restored(make_world, needle, offset):
    world = filled(make_world)
    world.stop_broker("b")
    world.flip(needle, offset, bit=7 if offset == 2 else 1)
    world.start_broker("b")
    reader = resume(world, "ta")
    assert (reader.payloads, reader.gaps) == (payloads("ta"), []) and world.warnings("restored")


def test_a_store_that_its_operator_has_vacuumed_opens_as_it_is(make_world):
    world = filled(make_world)
    world.stop_broker("b")
    alter(world, "ANALYZE; VACUUM")
    world.start_broker("b")
    assert resume(world, "ta").payloads == payloads("ta") and not world.warnings("damaged")


def test_a_database_that_is_cut_short_keeps_what_is_left(make_world):
    world = filled(make_world, size=10_000)
    world.stop_broker("b")
    path = world.disk.folder / DATABASE
    path.write_bytes(path.read_bytes()[: -2 * PAGE_SIZE])
    world.start_broker("b")
    assert resume(world, "ta").payloads == payloads("ta", size=10_000)
    reader = resume(world, "tb")
    assert (reader.payloads, told(reader)) == (payloads("tb", 8, 10_000), [(DAMAGE, 2)])


def test_a_store_that_went_back_in_time_says_so_and_tells_every_subscriber(make_world):
    world = make_world(size=1 << 30)
    world.make_durable("ta", durable="away")
    running = world.client("running", "b").subscribe("ta", durable="running")
    plain, publisher = world.client("plain", "b").subscribe("ta"), world.client("p", "b")
    world.send_each(publisher, "ta", payloads("ta"))
    world.kill_broker("b")
    world.flip(b"<ta 5>", 50, WRITE_AHEAD_LOG)
    assert "gone back in time" in world.check().problems[0]
    world.start_broker("b")
    world.run_for(1)
    world.crash()  # the news of the loss must outlive this
    world.send_each(publisher, "ta", [b"after"] * 3)
    world.run_for(5)
    away = world.resume("ta", durable="away")
    assert away.payloads == [*payloads("ta", 5), *[b"after"] * 3] and (DAMAGE, None) in told(away)
    assert running.payloads == plain.payloads == [*payloads("ta"), *[b"after"] * 3]
    assert (DAMAGE, None) in told(running) and len(world.warnings("gone back in time")) == 1
    assert world.resume("ta", durable="new").gaps == []


@pytest.mark.parametrize("position", [0, 10, 20, 30])
def test_a_write_ahead_log_with_a_damaged_header_counts_as_lost_commits(make_world, position):
    world = make_world(size=1 << 30)
    world.make_durable("ta")
    world.kill_broker("b")
    world.disk.flip_bit(WRITE_AHEAD_LOG, position, 3)
    (world.disk.folder / WAL_INDEX).write_bytes(bytes(32768))
    assert "gone back in time" in world.check().problems[0]
    world.start_broker("b")
    assert told(world.resume("ta")) == [(DAMAGE, None)]


@pytest.mark.parametrize("how", ["emptied", "deleted", "put back"])
def test_a_database_that_vanished_says_so_and_its_subscribers_get_a_gap(make_world, tmp_path, how):
    world = make_world()
    path = world.disk.folder / DATABASE
    world.stop_broker("b")
    shutil.copy(path, tmp_path)
    world.start_broker("b")
    world.make_durable("ta")
    world.send(world.client("p", "b"), "ta", [b"lost"])
    world.stop_broker("b")
    path.unlink()
    if how != "deleted":
        path.write_bytes(b"" if how == "emptied" else (tmp_path / DATABASE).read_bytes())
    assert world.check().problems
    world.start_broker("b")
    assert told(world.resume("ta")) == [(DAMAGE, None)]
    assert world.warnings("gone back" if how == "put back" else "vanished")
    assert_works(world)


def test_a_crash_between_a_rebuild_and_the_exchange_of_files_loses_nothing(make_world):
    world = filled(make_world)
    world.kill_broker("b")
    write_copy(world.disk.folder, "a test", 1 << 30)
    (world.disk.folder / DATABASE).unlink()
    assert (world.disk.folder / REBUILT).exists()
    world.start_broker("b")
    reader = resume(world, "ta")
    assert (reader.payloads, reader.gaps) == (payloads("ta"), [])


@pytest.mark.parametrize("script", ["UPDATE facts SET value = x'00'", "UPDATE logs SET start = 8"])
def test_without_room_for_a_rebuild_it_is_refused_with_the_cure_and_loses_nothing(make_world, script):
    world = filled(make_world, size=50_000)
    world.stop_broker("b")
    alter(world, f"UPDATE cursors SET reached = 99; {script}")
    world.disk.leave_free(0)
    with pytest.raises(StoreError, match="make room"):
        world.start_broker("b")
    world.disk.on_broker_gone(has_crashed=False)
    world.disk.taken = 0
    world.start_broker("b")
    assert resume(world, "ta").payloads == payloads("ta", size=50_000)


def test_a_broker_that_started_on_a_full_disk_rebuilds_its_store_once_there_is_room(make_world):
    world = filled(make_world, size=3000)
    world.stop_broker("b")
    page = root_of(world, "entries")
    world.disk.leave_free(0)
    world.start_broker("b")
    world.disk.storage._database.connection.execute("PRAGMA cache_size = 0")
    world.disk.storage._database.connection.execute("PRAGMA shrink_memory")
    world.disk.flip_bit(DATABASE, page, 6)
    world.disk.taken = 0
    resume(world, "ta")
    world.run_for(sqlite.REBUILD_INTERVAL)
    assert world.warnings("has been rebuilt") and not world.warnings("locked")
    assert_works(world)


def test_after_a_rebuild_for_which_there_is_no_room_the_store_opens_again_in_the_room_it_has(make_world):
    world = filled(make_world, size=50_000)
    world.stop_broker("b")
    world.disk.leave_free(0)
    world.start_broker("b")
    with pytest.raises(NoRoom):
        world.disk.storage._rebuild(sqlite3.DatabaseError("damage elsewhere"))
    world.disk.storage._database.write(Changes(facts={"new": b"1"}))
    assert world.disk.free >= 0
    assert resume(world, "ta").payloads == payloads("ta", size=50_000)


def test_a_lost_subscription_that_waits_long_for_room_still_gets_its_gap(make_world):
    world = make_world()
    reader = world.client("reader", "b").subscribe("ta", durable="d")
    world.stop_broker("b")
    alter(world, "UPDATE subscriptions SET used_at = 1")
    world.partition("reader", "b")
    world.start_broker("b")
    world.disk.leave_free(0)
    world.run_for(3)
    world.partition("reader", "b", cut=False)
    world.run_for(60)
    assert not reader.is_answered
    world.disk.taken = 0
    world.run_for(3)
    assert reader.is_answered and len(reader.gaps) == 1


@pytest.mark.parametrize("seed", range(40))
def test_any_flipped_bit_is_survived_or_refused_and_never_silent(make_world, seed):
    random, world = Random(seed), filled(make_world, 6, Random(seed).choice([20, 3000, 40_000]))
    world.stop_broker("b")
    content = (world.disk.folder / DATABASE).read_bytes()
    used = [at for at, byte in enumerate(content) if byte not in b"\0." or at % PAGE_SIZE < 12]
    world.disk.flip_bit(DATABASE, position := random.choice(used), random.randrange(8))
    try:
        world.start_broker("b")
    except StoreError:
        assert position < 100  # the file's header
        return
    for topic in ("ta", "tb"):
        reader, wanted = resume(world, topic), payloads(topic, 6, Random(seed).choice([20, 3000, 40_000]))
        assert reader.payloads == [each for each in wanted if each in reader.payloads]
        assert len(reader.payloads) + reader.missed == 6 or (DAMAGE, None) in told(reader)
        assert world.command(world.client(topic, "b"), DELETE_DURABLE, f"of {topic}").code == Code.OK
    assert_works(world)
