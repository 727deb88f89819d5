"""A stored topic that nobody uses costs no object and no visit, and still keeps all its limits."""

import gc

import pytest

from pubsub_udp.broker.log import retention
from pubsub_udp.broker.log.retention import Retention
from pubsub_udp.sim.volume import Volume
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Code
from tests.broker.storing import Storing, numbered, told
from tests.inspection import topics_of

TOPICS = 300


def retain(world, count=TOPICS, payloads=(b"last",)):
    client = world.client("p", "b")
    for number in range(count):
        client.publish(f"dev/{number}", payloads)
    world.run_until(lambda: client.is_flushed)
    client.close()
    world.run_for(3)


def record_visits(monkeypatch):
    visits, visit = [], Retention._visit
    monkeypatch.setattr(
        Retention, "_visit", lambda self, each, now: (visits.append(each.log.topic), visit(self, each, now))
    )
    return visits


@pytest.mark.parametrize("routing", ["advertise", "ring"])
def test_retained_topics_are_not_visited_while_nothing_changes(routing, monkeypatch):
    world = Storing(history=1, routing=routing)
    retain(world)
    visits = record_visits(monkeypatch)
    world.run_for(60)
    assert not visits and not world.journal.open_logs.active
    retain(world, 1)
    assert set(visits) == {"dev/0"}


def test_the_garbage_collector_has_nothing_to_visit_for_a_retained_topic():
    def tracked():
        gc.collect()
        gc.collect()  # a tuple of tuples takes two rounds to be untracked
        return len(gc.get_objects())

    world = Storing(stores=Volume, history=1, replay_time=1, max_streams=10)
    retain(world, 10)
    before = tracked()
    retain(world, 1000)
    world.crash(history=1)
    world.run_for(40)
    grown = tracked() - before
    world.disk.close()
    assert len(topics_of(world.brokers["b"])) == 1000 and grown < 500


def test_a_restart_writes_and_reads_nothing_for_each_topic():
    world = Storing(history=1)
    retain(world)
    jobs, run = [], world.disk.storage.run
    world.disk.storage.run = lambda job: (jobs.append(job), run(job))[1]
    world.crash()
    world.run_for(30)
    assert not any(job.reads or job.changes.logs for job in jobs)
    reader = world.client("s", "b").subscribe("dev/#", history=1)
    world.run_for(2)
    assert reader.payloads == [b"last"] * TOPICS


def test_large_history_is_read_after_the_start():
    world = Storing(history=3)
    client = world.client("p", "b")
    for payload in (b"a", bytes(20_000), b"c"):
        world.send(client, "t", [payload])
    world.crash()
    reader = world.client("s", "b").subscribe("t", history=3)
    world.run_for(2)
    assert reader.payloads == [b"a", bytes(20_000), b"c"] and not reader.gaps


@pytest.mark.parametrize("restarts", [False, True])
def test_age_still_empties_an_inactive_topic(restarts):
    world = Storing(history=1, retention_age=100)
    world.make_durable("dev/#")
    retain(world)
    if restarts:
        world.crash()
    world.run_for(80)
    assert world.unread() == {"d": TOPICS} and not world.journal.open_logs.active
    world.run_for(40)
    assert not world.stored_bytes and not world.journal.logs.bytes
    assert told(world.resume("dev/#")) == [("retention", 1)] * TOPICS


@pytest.mark.parametrize(
    "lower", [{"retention_messages": 5}, {"retention_bytes": 6000}, {"total_retention_bytes": 60_000}]
)
def test_a_lower_limit_after_a_restart_cuts_inactive_topics(lower):
    world = Storing()
    world.make_durable("dev/#")
    client = world.client("p", "b")
    for payload in numbered(0, 20, 1000):
        for number in range(10):
            client.publish(f"dev/{number}", [payload])
        world.run_until(lambda: client.is_flushed)
    world.run_for(3)
    world.crash(**lower)
    world.run_for(3)
    assert 40 <= world.unread()["d"] <= 50


def test_a_topic_that_grows_cuts_larger_ones_that_are_inactive():
    world = Storing(total_retention_bytes=100_000)
    world.make_durable("#")
    client = world.client("p", "b")
    for topic in ("old", "new"):
        for payload in numbered(0, 80, 1000):
            world.send(client, topic, [payload])
        world.run_for(3)
    sizes = [log.segments.bytes for log in world.journal.logs.by_topic.values()]
    assert all(40_000 < size <= 51_000 for size in sizes) and sum(sizes) == world.journal.logs.bytes


def test_deleting_a_durable_subscription_frees_inactive_topics():
    world = Storing()
    world.make_durable("dev/#")
    retain(world)
    assert world.stored_bytes and not world.journal.open_logs.active
    assert world.command(world.client("c", "b"), control.DELETE_DURABLE, "d").code == Code.OK
    world.run_for(3)
    assert not world.stored_bytes


@pytest.mark.parametrize("durable", [{}, {"durable": "d"}])
def test_a_wildcard_subscriber_keeps_few_topics_active_and_misses_nothing(durable, monkeypatch):
    monkeypatch.setattr(retention, "MANY_ACTIVE", 20)
    world = Storing()
    client = world.client("s", "b")
    reader = client.subscribe("dev/#", **durable)
    retain(world, payloads=[b"1"])
    assert len(world.journal.open_logs.active) <= 20
    client.host.suspended = True
    retain(world, payloads=[b"2"])
    world.crash()
    client.host.suspended = False
    world.wake_all()
    world.run_for(10)
    assert reader.payloads == [b"1"] * TOPICS + [b"2"] * TOPICS and not reader.gaps


@pytest.mark.plain_only
def test_a_deletion_goes_in_slices_and_leaves_a_namesake_nothing():
    world = Storing()
    world.make_durable("dev/#")
    retain(world)
    client = world.client("c", "b")
    world.run_for(1)
    assert world.brokers["b"].core.log.offsets.delete("d")[0] == Code.OK
    assert len(world.journal.open_logs.active) < TOPICS / 2
    world.brokers["b"].core.context.jobs.advance = lambda now: None
    world.brokers["b"].deadline = lambda: world.now + 0.01
    reader = client.subscribe("dev/#", durable="d")
    world.run_for(2)
    assert reader.subscribed.failure is None and not reader.messages and world.unread() == {"d": 0}


def test_a_log_with_many_offsets_is_not_decoded_for_each_of_them(monkeypatch):
    world = Storing()
    for number in range(40):
        world.make_durable("dev/#", durable=f"d{number}")
    retain(world, 5)
    monkeypatch.setattr("pubsub_udp.broker.log.topic_log._decode", None)
    assert set(world.unread().values()) == {5}
