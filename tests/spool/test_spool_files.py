import sqlite3
from contextlib import closing

import pytest

from pubsub_udp.client.groups.options import GroupOptions
from pubsub_udp.client.spool.storage import Row, StoredStream
from pubsub_udp.errors import SpoolError, SpoolFull, Unconfirmed
from pubsub_udp.sim.workers import Worker
from pubsub_udp.spool.reserve import RESERVE
from pubsub_udp.spool.salvage import salvage
from pubsub_udp.spool.schema import DATABASE, PAGE_SIZE
from pubsub_udp.spool.sqlite import SqliteSpool
from pubsub_udp.spool.summary import set_aside_messages, summarize
from pubsub_udp.store.machine import Machine
from tests.broker.storing import numbered, told
from tests.client.spool.sensing import Field, numbers, publish


def closed_spool(tmp_path, count):
    field = Field()
    reader = field.client("reader", "b").subscribe("t")
    sensor = field.offline_sensor(tmp_path)
    publish(sensor, "t", [b"%d" % number + b" " * 90 for number in range(count)])
    sensor.stop()
    return field, reader, sensor, sensor.folder / DATABASE


def test_a_second_client_is_refused_and_the_first_goes_on(tmp_path):
    field = Field()
    sensor = field.offline_sensor(tmp_path)
    publish(sensor, "t", [b"0"])
    for intrude in (lambda: field.sensor(tmp_path), lambda: salvage(sensor.folder)):
        with pytest.raises(SpoolError, match="another client is using the spool"):
            intrude()
    publish(sensor, "t", [b"1"])
    assert summarize(sensor.folder).waiting == 2


@pytest.mark.parametrize(
    ("change", "complaint"),
    [("user_version = 2", "has version 2.*Upgrade"), ("application_id = 7", "another program's database")],
)
def test_a_later_version_or_another_database_is_left_as_it_is(tmp_path, change, complaint):
    _, _, sensor, path = closed_spool(tmp_path, 1)
    with closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA {change}")
    before = path.read_bytes()
    for use in (sensor.start, lambda: summarize(sensor.folder), lambda: salvage(sensor.folder)):
        with pytest.raises(SpoolError, match=complaint):
            use()
    assert path.read_bytes() == before


def test_a_damaged_message_is_set_aside_and_counted_and_costs_no_other(tmp_path):
    field, reader, sensor, path = closed_spool(tmp_path, 100)
    path.write_bytes(path.read_bytes().replace(b"50    ", b"50  x "))
    sensor.start()
    field.drain(sensor)
    with pytest.raises(Unconfirmed, match="1 message was not confirmed: damaged on the disk"):
        field.flush(sensor)
    assert numbers(reader.messages) == [*range(50), *range(51, 100)]
    assert told(reader) == [("dropped from spool", 1)]
    assert [each.payload[:5] for each in set_aside_messages(sensor.folder)] == [b"50  x"]


def test_a_damaged_page_is_refused_and_salvage_keeps_the_other_pages(tmp_path):
    field, reader, sensor, path = closed_spool(tmp_path, 500)
    content = bytearray(path.read_bytes())
    start = content.index(b"250   ") // PAGE_SIZE * PAGE_SIZE
    content[start : start + PAGE_SIZE] = b"\xff" * PAGE_SIZE
    path.write_bytes(content)
    with pytest.raises(SpoolError, match=r"is damaged.*--salvage"):
        sensor.start()
    kept, set_aside, lost, old = salvage(sensor.folder)
    assert kept + set_aside + lost == 500
    assert old.read_bytes() == content and 490 <= kept < 500
    sensor.start()
    field.drain(sensor)
    assert len(reader.messages) == kept and told(reader) == [("dropped from spool", 500 - kept)]


@pytest.mark.parametrize(
    ("damage", "fewest"),
    [(lambda content: content[: len(content) // 2], 200), (lambda content: b"x" * 100 + content[100:], 500)],
    ids=["cut short", "without its header"],
)
def test_salvage_always_leaves_a_spool_that_works(tmp_path, damage, fewest):
    field, reader, sensor, path = closed_spool(tmp_path, 500)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SpoolError, match="is damaged"):
        sensor.start()
    kept = salvage(sensor.folder).kept
    sensor.start()
    publish(sensor, "t", [b"500"])
    field.drain(sensor)
    assert kept >= fewest and numbers(reader.messages) == [*range(kept), 500]


def test_a_full_disk_refuses_the_message_keeps_the_rest_and_takes_more_after_draining(tmp_path):
    field = Field()
    reader = field.client("reader", "b").subscribe("t")
    sensor = field.offline_sensor(tmp_path)
    sensor.storage._database.execute("PRAGMA max_page_count = 40")  # SQLite then reports a full disk.
    with pytest.raises(SpoolFull, match=r"the disk of the spool .* is full"):
        publish(sensor, "t", numbered(0, 1000, 100))
    kept = sensor.publisher.spooled
    field.drain(sensor)
    publish(sensor, "t", numbered(kept, kept + 50, 100))
    field.drain(sensor)
    assert kept > 100 and numbers(reader.messages) == list(range(kept + 50)) and not reader.gaps


def test_the_reserve_is_given_up_to_open_on_a_full_disk_and_taken_again_when_there_is_room(tmp_path):
    def open_with(free):
        return closing(SqliteSpool(tmp_path, Machine(None, "", lambda _: (1 << 20, 0, free), False)))

    stream = StoredStream(1, "t", "probe", 0, 1)
    first, second = (Row(stream.key(index), 0.0, None, 0, b"", b"", b"x", 0, 65) for index in (1, 2))
    with open_with(1 << 20) as storage:
        storage.save_stream(stream)
        storage.add(stream, first)
    size = (tmp_path / RESERVE).stat().st_size
    with open_with(0) as storage:
        assert size and not (tmp_path / RESERVE).exists() and not (tmp_path / f"{DATABASE}-shm").exists()
        with pytest.raises(SpoolFull, match="the disk"):
            storage.add(stream, second)
        assert storage.read(stream, 0, 10, 1000) == [first]
    with open_with(1 << 20) as storage:
        storage.add(stream, second)
        assert (tmp_path / RESERVE).stat().st_size == size


@pytest.mark.parametrize(("syncs", "level"), [(False, 1), (True, 2)])
def test_the_power_safe_setting_syncs_each_message(tmp_path, syncs, level):
    def note_level(statement):
        if statement.startswith("PRAGMA synchronous = "):
            levels.append({"NORMAL": 1, "FULL": 2}[statement.split()[-1]])
        elif statement.startswith("INSERT INTO messages"):
            at_inserts.append(levels[-1])

    machine = Machine(None, "", lambda _: (1 << 20, 0, 1 << 20))
    with closing(SqliteSpool(tmp_path, machine, syncs)) as storage:
        levels, at_inserts = [*storage._database.execute("PRAGMA synchronous").fetchone()], []
        storage._database.set_trace_callback(note_level)
        stream = StoredStream(1, "t", "probe", 0, 1)
        for index in (1, 2):
            storage.save_stream(stream)
            storage.add(stream, Row(stream.key(index), 0.0, None, 0, b"", b"", b"x", 0, 65))
    assert at_inserts == [level, level]


def damage_rows(sensor, condition):
    with closing(sqlite3.connect(sensor.folder / DATABASE)) as database, database:
        assert database.execute(f"UPDATE messages SET payload = x'21' WHERE {condition}").rowcount


@pytest.mark.parametrize(("is_salvaged", "count"), [(False, 1), (True, None)])
def test_a_damaged_last_message_is_reported_once_by_a_later_opening(tmp_path, is_salvaged, count):
    field, reader, sensor, _ = closed_spool(tmp_path, 3)
    damage_rows(sensor, "key = (SELECT max(key) FROM messages)")
    if is_salvaged:
        salvage(sensor.folder)
    for payloads in ([], [b"3"], [b"4"]):
        sensor.start()
        publish(sensor, "t", payloads)
        field.drain(sensor)
        sensor.kill()
    assert numbers(reader.messages) == [0, 1, 3, 4] and told(reader) == [("dropped from spool", count)]


@pytest.mark.parametrize("is_salvaged", [False, True])
@pytest.mark.parametrize("condition", ["dropped > 0", "length(recipient) > 0"])
def test_a_damaged_count_or_recipient_gives_a_gap_without_a_count(tmp_path, condition, is_salvaged):
    field = Field()
    reader = field.client("reader", "b").subscribe("t")
    worker = Worker(field, field.client("w", "b"), "t", GroupOptions("g", "manual"))
    sensor = field.offline_sensor(tmp_path, size=2000)
    publish(sensor, "t", numbered(0, 100 if "dropped" in condition else 1))
    sensor.publish("t", b"100", to=None if "dropped" in condition else "other")
    publish(sensor, "t", [b"101"])
    sensor.kill()
    damage_rows(sensor, condition)
    if is_salvaged:
        salvage(sensor.folder)
    sensor.start()
    field.drain(sensor)
    assert told(reader) == told(worker) == [("dropped from spool", None)]
    assert numbers(reader.messages)[-1] == 101


@pytest.mark.parametrize("size", [0, 40_000])
def test_a_database_that_is_cut_short_is_refused_and_salvage_admits_an_unknown_loss(tmp_path, size):
    field, reader, sensor, path = closed_spool(tmp_path, 500)
    path.write_bytes(path.read_bytes()[:size])
    for use in (sensor.start, lambda: summarize(sensor.folder)):
        with pytest.raises(SpoolError, match=r"is damaged.*--salvage"):
            use()
    salvaged = salvage(sensor.folder)
    sensor.start()
    publish(sensor, "t", [b"500"])
    field.drain(sensor)
    assert salvaged.lost is None and len(reader.messages) == salvaged.kept + 1
    assert told(reader)[-1:] == ([("dropped from spool", None)] if size else [])
