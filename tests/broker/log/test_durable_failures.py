"""Tests crashes at any moment, a disk that fails, and a store in a routed network."""

from random import Random

import pytest

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.disk_space import Space
from pubsub_udp.broker.log.storage import READ_TRIES
from pubsub_udp.sim.faults import Faults
from pubsub_udp.wire import control
from pubsub_udp.wire.batch import Contents
from pubsub_udp.wire.control import Code
from tests.broker.storing import Storing, numbered, told

FULL = "database or disk is full"


def trial(seed, **settings):
    """Two publishers go on through crashes, clean stops, a failing disk and partitions."""
    random = Random(seed)
    faults = Faults(delay=0.002, loss=random.choice([0, 0.1]), jitter=0.002)
    world = Storing(seed=seed, faults=faults, history=random.choice([0, 3]), **settings)
    world.make_durable("t/#", durable="away")
    readers = {
        "durable": world.client("durable", "b").subscribe("t/+", durable="d"),
        "filtered": world.client("filtered", "b").subscribe("t/0", "t/1", durable="f", where="odd = 1"),
        "plain": world.client("plain", "b").subscribe("t/0", "t/1"),
        "wild": world.client("wild", "b").subscribe("#"),
    }
    publishers = [world.client(name, "b") for name in "pq"]
    sent = {(name, topic): [] for name in "pq" for topic in ("t/0", "t/1")}
    for _ in range(40):
        for (name, topic), payloads in sent.items():
            for payload in numbered(len(payloads), len(payloads) + random.randrange(6)):
                publishers[name == "q"].publish(topic, [payload], attributes={"odd": int(payload) % 2})
                payloads.append(payload)
        world.run_for(random.choice([0.001, 0.004, 0.02, 0.7]))
        readers["durable"].appetite = random.choice([0, 3, 1000])
        match random.randrange(10):
            case 0 | 1:
                world.crash(pause=random.choice([0, 0.5]))
            case 2:
                world.disk.problem = FULL
            case 3:
                world.link(*random.sample(["b", random.choice([*readers, "p"])], 2)).cut = True
            case 4 | 5 | 6:
                heal(world, [*readers, "p"])
    heal(world, [*readers, "p"])
    readers["durable"].appetite = float("inf")
    world.run_until(lambda: all(each.is_flushed for each in publishers))
    readers["away"] = world.client("away", "b").subscribe("t/#", durable="away")
    world.run_for(15)
    assert world.unread() == {"away": 0, "d": 0, "f": 0}
    for name, reader in readers.items():
        got = {key: [] for key in sent}
        for message in reader.messages:
            got[message.publisher, message.topic].append(message.payload)
        yield (
            name,
            reader,
            got,
            {key: each[1::2] if name == "filtered" else each for key, each in sent.items()},
        )


def heal(world, clients):
    world.disk.problem = None
    for name in clients:
        world.partition("b", name, cut=False)


@pytest.mark.parametrize("seed", range(8))
def test_every_subscriber_gets_everything_once_and_in_order(seed):
    for name, reader, got, wanted in trial(seed):
        assert (name, got, reader.gaps) == (name, wanted, [])


@pytest.mark.parametrize("seed", [*range(6), 19, 24, 41])
def test_under_tight_retention_no_gap_is_silent_false_or_counted_twice(seed):
    for name, reader, got, wanted in trial(seed, retention_messages=7):
        assert all(each == sorted(set(each), key=int) for each in got.values()), name
        lost = sum(map(len, wanted.values())) - len(reader.messages)
        if any(gap.count is None for gap in reader.gaps):
            assert name not in ("durable", "away") and reader.missed <= lost, name
        else:
            assert reader.missed == lost, name


def test_a_clean_stop_leaves_plain_subscribers_without_a_gap():
    world = Storing()
    reader, publisher = world.client("s", "b").subscribe("t"), world.client("p", "b")
    publisher.publish("t", numbered(0, 100))
    world.run_for(0.002)
    world.stop_broker("b")
    world.start_broker("b")
    world.send(publisher, "t", numbered(100, 200))
    world.run_for(5)
    assert (reader.payloads, reader.gaps) == (numbered(0, 200), [])


def test_a_failing_disk_confirms_nothing_says_why_and_recovers():
    world = Storing()
    world.make_durable("t")
    publisher = world.client("p", "b")
    world.run_for(1)
    world.disk.problem = FULL
    for payload in numbered(0, 20):
        publisher.publish("t", [payload])
        world.run_for(0.5)
    assert publisher.node.publisher.confirmations == 0
    assert FULL in publisher.node.unavailability.reason(world.now)
    assert world.status("b")["store"]["problem"] == FULL
    assert world.journal.logs.by_topic["t"].end == 1  # the rest waits at its publisher
    world.disk.problem = None
    world.run_until(lambda: publisher.is_flushed)
    assert world.resume("t").payloads == numbered(0, 20)


@pytest.mark.parametrize("is_first_to_fail", [True, False])
def test_a_request_is_told_of_a_failing_disk(is_first_to_fail):
    world = Storing()
    world.run_for(1)
    world.disk.problem = FULL
    if not is_first_to_fail:
        world.client("p", "b").publish("t", [b"x"])
        world.run_for(1)
    client = world.client("s", "b")
    reader = client.subscribe("#", durable="d", wait=False)
    world.run_for(2)
    assert not reader.is_answered and FULL in (client.node.unavailability.reason(world.now) or "")
    assert world.command(client, control.STATUS).code == Code.OK
    world.disk.problem = None
    world.run_until(lambda: reader.is_answered)


def test_a_deletion_that_had_to_wait_for_the_disk_succeeds():
    world = Storing()
    world.make_durable("t")
    world.disk.problem = FULL
    client = world.client("p", "b")
    client.publish("t", [b"x"])
    world.run_for(1)
    world.at(world.now + 2, lambda: setattr(world.disk, "problem", None))
    assert world.command(client, control.DELETE_DURABLE, "d").code == Code.OK


def test_a_disk_that_is_nearly_full_takes_no_messages_but_can_be_emptied():
    world = Storing()
    world.make_durable("t")
    publisher = world.client("p", "b")
    world.run_for(1)
    world.send(publisher, "t", [b"last"])
    run, available = world.disk.storage.run, 0
    world.disk.storage.run = lambda job: run(job)._replace(space=Space(available, 1 << 20, 0))
    world.send(publisher, "other", [b"measures the disk"])
    publisher.publish("t", [b"refused"])
    assert world.resume("t").payloads == [b"last"]
    assert "nearly full" in publisher.node.unavailability.reason(world.now)
    assert world.stored_bytes == 0
    world.run_for(30)
    available = 1 << 20
    world.run_until(lambda: publisher.is_flushed, within=3)


@pytest.mark.parametrize(("failures", "got", "gaps"), [(2, [b"x"], []), (1000, [], [("store damaged", 1)])])
def test_a_read_that_fails_is_tried_a_few_times_and_stops_nobody(failures, got, gaps):
    def run(job):
        reads.extend(job.reads)
        result = run_soundly(job)
        return result._replace(found=[None] * len(job.reads)) if len(reads) <= failures else result

    world, reads = Storing(), []
    world.make_durable("t")
    publisher, run_soundly = world.client("p", "b"), world.disk.storage.run
    world.send(publisher, "t", [b"x"])
    world.disk.storage.run = run
    reader = world.client("s", "b").subscribe("t", durable="d")
    publisher.publish("other", [b"y"])
    world.run_for(0.1)
    assert publisher.is_flushed and world.status("b")["store"]["problem"] is None
    world.run_for(10)
    assert (reader.payloads, told(reader), len(reads)) == (got, gaps, min(failures + 1, READ_TRIES))


def test_a_backlog_can_be_read_while_nothing_can_be_written():
    world = Storing()
    world.make_durable("t")
    publisher = world.client("p", "b")
    world.send(publisher, "t", numbered(0, 5))
    world.disk.problem = FULL
    publisher.publish("other", [b"x"])
    world.run_for(1)
    assert world.resume("t").payloads == numbered(0, 5)
    world.disk.problem = None
    world.run_for(1)
    world.crash()
    assert world.resume("t").payloads == []


def linked(**options):
    world = Storing([("a", "b")], **options)
    world.settle()
    return world


def test_a_restart_in_a_network_repeats_nothing_to_the_next_client():
    world = linked()
    world.make_durable("t")
    publisher = world.client("p", "a")
    world.send(publisher, "t", numbered(0, 5))
    assert world.resume("t").payloads == numbered(0, 5)
    world.link("b", "a").cut = True
    publisher.publish("t", numbered(5, 10))
    assert world.resume("t").payloads == numbered(5, 10)
    world.crash()
    world.link("b", "a").cut = False
    world.send(publisher, "t", numbered(10, 15))
    world.run_for(5)
    assert world.resume("t").payloads == numbered(10, 15)


def test_what_was_written_but_not_forwarded_before_a_crash_reaches_the_other_brokers():
    world = linked(history=5)
    world.make_durable("t")
    reader, publisher = world.client("s", "a").subscribe("t"), world.client("p", "b")
    world.link("b", "a").cut = True
    publisher.publish("t", [b"x"])
    world.run_until(lambda: world.stored_bytes)
    world.crash()
    world.link("b", "a").cut = False
    world.run_for(10)
    assert publisher.is_flushed and reader.payloads == [b"x"]
    assert world.unread() == {"d": 1}
    assert len(world.brokers["b"].core.log.history.batches("t")) == 1


def test_a_message_is_kept_though_this_broker_does_not_list_its_topic():
    world = Storing([("a", "b")])
    world.crash(max_topics=0)
    world.settle()
    world.make_durable("#")
    world.send(world.client("p", "a"), "t", [b"x"])
    assert world.resume("#").payloads == [b"x"]


def test_an_outage_longer_than_the_cursors_lifetime_repeats_nothing(monkeypatch):
    monkeypatch.setattr("pubsub_udp.transport.cursors.CURSOR_LIFETIME", 40)
    world = Storing()
    reader = world.client("s", "b").subscribe("#", durable="d")
    reader.appetite = 0
    world.send(world.client("p", "b"), "old", [b"once"])
    world.run_for(1)
    world.kill_broker("b")
    world.run_for(100)
    reader.subscribed.inbox.put_batch(
        "new",
        Batch.of_one(7, 1, "q", Contents([b"new"]), 0).body + bytes(16),
        world.now,
        lambda *_: None,
        world.now,
    )
    world.start_broker("b")
    world.run_for(20)
    reader.appetite = float("inf")
    world.run_for(1)
    assert reader.payloads == [b"once", b"new"]
