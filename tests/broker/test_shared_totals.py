"""Idle topics and absent subscribers cannot keep a shared total for themselves."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.batch_queue import LONGEST_TUPLE, QueuedBatch
from pubsub_udp.broker.log.history import History
from pubsub_udp.broker.log.replay import ReplayBuffer
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.world import World
from pubsub_udp.wire.batch import Contents
from tests.broker.storing import Storing, numbered

SIZE = 1000
ROOM_FOR_TEN = 16_000  # batches of one such message
OLD = [f"old/{number}" for number in range(9, -1, -1)]  # their age is not in the order of their names


def batch_at(time, size=SIZE):
    return QueuedBatch.of(Batch.of_one(1, 1, "p", Contents([bytes(size)]), time))


def publish_singly(world, client, topics):
    for topic, payload in zip(topics, numbered(0, len(topics), SIZE), strict=True):
        client.publish(topic, [payload])
        world.run_until(lambda: client.is_flushed)
        world.run_for(0.1)


def topics_in_history(world, *broker):
    client = world.client("late", *broker)
    reader = client.subscribe("#", history=5)
    world.run_for(1)
    client.close()
    return sorted(message.topic for message in reader.messages)


def test_the_oldest_history_of_all_topics_goes_first_and_is_counted():
    world = World(history=5, total_history_bytes=ROOM_FOR_TEN)
    publish_singly(world, world.client("p"), OLD + ["new"] * 5)
    assert topics_in_history(world) == sorted(OLD[5:] + ["new"] * 5)
    limits = world.broker.status(world.now)["limits"]
    assert (limits["total_history_bytes"]["met"], limits["history_bytes"]["met"]) == (5, 0)


@pytest.mark.parametrize("routing", ["advertise", "ring"])
def test_the_log_follows_the_history_and_a_restart_keeps_its_order(routing):
    world = Storing(history=5, total_history_bytes=ROOM_FOR_TEN, routing=routing)
    publisher = world.client("p", "b")
    publish_singly(world, publisher, OLD + ["new"] * 2)
    publisher.close()
    world.run_for(11)
    assert 10 * SIZE < world.stored_bytes < 11 * SIZE
    world.crash()
    publish_singly(world, world.client("q", "b"), ["newer"] * 3)
    assert topics_in_history(world, "b") == sorted(OLD[5:] + ["new"] * 2 + ["newer"] * 3)


def test_a_restart_with_a_lower_total_keeps_the_newest():
    world = Storing(history=5)
    publish_singly(world, world.client("p", "b"), OLD)
    world.crash(total_history_bytes=ROOM_FOR_TEN // 2)
    world.run_for(11)
    assert topics_in_history(world, "b") == sorted(OLD[5:])
    assert 5 * SIZE < world.stored_bytes < 6 * SIZE


def test_history_that_moves_in_a_ring_takes_its_place_by_age():
    ring = Overlay([("b", "a"), ("c", "a")], routing="ring", history=5, total_history_bytes=ROOM_FOR_TEN)
    ring.settle()
    publish_singly(ring, ring.client("p", "a"), OLD + ["new"] * 4)
    for leaving in "bc":
        ring.stop_broker(leaving)
        ring.settle()
    assert topics_in_history(ring, "a") == sorted(OLD[4:] + ["new"] * 4)


def test_a_message_larger_than_the_total_costs_other_topics_nothing():
    history = History(10 * ROOM_FOR_TEN, ROOM_FOR_TEN)
    history.add("small", batch_at(0), 1)
    history.add("large", batch_at(1, ROOM_FOR_TEN), 1)
    assert list(history.topics) == ["small"] and history.evicted["total_history_bytes"] == 1


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(1, 3)), max_size=30), st.integers(1, 200))
def test_history_keeps_what_one_list_in_order_of_age_would(runs, room):
    depths, weight = {"a": 1, "b": 3, "c": 2 * LONGEST_TUPLE, "d": 1000}, batch_at(0, 1).weight
    history, expected = History(1 << 30, room * weight), []
    topics = [topic for topic, length in runs for _ in range(length**4)]
    for time, topic in enumerate(topics):
        history.add(topic, batch_at(time, 1), depths[topic])
        expected.append((time, topic))
        if len(own := [each for each in expected if each[1] == topic]) > depths[topic]:
            expected.remove(own[0])
        expected = expected[-room:]
    assert (
        sorted((batch.born, topic) for topic in history.topics for batch in history.batches(topic))
        == expected
    )
    assert history.bytes == len(expected) * weight


def test_a_retained_value_needs_little_bookkeeping():
    history, batch, names = History(1 << 30, 1 << 30), batch_at(0, 10), list(map(str, range(5000)))
    tracemalloc.start()
    for name in names:
        history.add(name, batch, 1)
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used / len(names) < 300


def test_the_replay_buffer_drops_the_oldest_of_all_topics():
    buffer = ReplayBuffer(ROOM_FOR_TEN, 30)
    for topic in OLD + ["new"] * 5:
        buffer.add(topic, batch_at(0))
    assert list(buffer.topics) == [*OLD[5:], "new"] and len(list(buffer.since("new", 0))) == 5


def test_queues_of_absent_subscribers_leave_a_newcomer_its_share():
    world = World(total_queue_bytes=200_000)
    publisher = world.client("p")
    for name, count in (("old", 300), ("new", 50)):
        subscriber = world.client(name)
        reader = subscriber.subscribe(name, overflow="drop")
        subscriber.host.suspended = True
        world.run_for(4)
        publish_singly(world, publisher, [name] * count)
    subscriber.host.suspended = False
    world.run_for(10)
    assert (len(reader.messages), reader.missed) == (50, 0)
