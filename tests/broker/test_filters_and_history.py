from itertools import pairwise

import pytest

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.session import Session
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from pubsub_udp.wire.batch import Contents
from tests.inspection import topics_of
from tests.traffic import Wiretap, numbered, pair, publish_steadily

LOSSY = Faults(delay=0.002, loss=0.1, duplicate=0.05, reorder=0.05)


def publish_counted(client, topic, numbers, size=0):
    for number in numbers:
        client.publish(topic, numbered(1, size, number), attributes={"n": number, "third": number % 3 == 0})


def values(reader):
    return [int(payload.rstrip(b".")) for payload in reader.payloads]


def with_history(depth, *arguments, **settings):
    world = World(*arguments, **settings)
    publisher = world.client("p")
    publisher.outcome(publisher.node.create_topic("t", 0, depth))
    return world, publisher


@pytest.mark.parametrize("seed", range(3))
def test_each_filter_gets_its_messages_and_the_holes_are_no_gaps(seed):
    world = World(seed, LOSSY)
    subscriber = world.client("s")
    wishes = {
        None: range(600),
        "third = true": range(0, 600, 3),
        "[n,>=,100][n,<,400]": range(100, 400),
        "n = 7": [7],
        'n = "7"': [],
    }
    readers = {where: subscriber.subscribe("#", "later/+", where=where) for where in wishes}
    publish_counted(world.client("p"), "later/topic", range(600))
    world.run_for(20)
    for where, reader in readers.items():
        assert (values(reader), reader.gaps) == (list(wishes[where]), [])
        assert [message.index - 1 for message in reader.messages] == values(reader)


def test_what_a_filter_rejects_never_leaves_the_broker():
    world = World()
    world.client("s").subscribe("t", where="n = 1")
    tap, publisher = Wiretap(world), world.client("p")
    publisher.publish("t", [b"wanted"], attributes={"n": 1})
    publisher.publish("t", [b"unwelcome"], attributes={"n": 2})
    world.run_for(1)
    traffic = b"".join(sent.data for sent in tap if sent.destination[0] == "s")
    assert (b"wanted" in traffic, b"unwelcome" in traffic) == (True, False)


def test_an_overflow_behind_a_filter_counts_only_what_matched():
    world = World(queue_bytes=50_000)
    reader = world.client("s").subscribe("t", where="third = true", overflow="drop")
    reader.appetite = 0
    publish_counted(world.client("p"), "t", range(3000), 500)
    world.run_for(2)
    reader.appetite = float("inf")
    world.run_for(2)
    assert 0 < reader.missed == 1000 - len(reader.messages)


@pytest.mark.parametrize(
    ("depth", "asked", "expected"), [(5, 3, 3), (5, 9, 5), (1, 1, 1), (0, 5, 0), (5, 0, 0), (99, 99, 20)]
)
@pytest.mark.parametrize("interval", [0, 0.01])
def test_a_late_subscriber_gets_the_last_messages(depth, asked, expected, interval):
    world, publisher = with_history(depth)
    publish_steadily(world, publisher, "t", numbered(20), interval)
    world.run_for(1)
    reader = world.client("s").subscribe("t", history=asked)
    world.run_for(1)
    assert (values(reader), reader.gaps) == (list(range(20 - expected, 20)), [])


@pytest.mark.parametrize("seed", range(10))
def test_history_passes_into_live_messages_with_no_gap_and_no_repeat(seed):
    world, publisher = with_history(50, seed, LOSSY)
    publish_steadily(world, publisher, "t", numbered(1500), 0.002)
    world.run_for(world.random.uniform(0.5, 1.5))
    before = topics_of(world.broker)["t"]["published"]
    reader = world.client("s").subscribe("t", history=30)
    after = topics_of(world.broker)["t"]["published"]
    world.run_for(10)
    assert before - 30 <= values(reader)[0] <= after - 30
    assert (values(reader), reader.gaps) == (list(range(values(reader)[0], 1500)), [])


def test_history_is_for_each_topic_and_counts_only_what_matches_the_filter():
    world = World(history=10)
    publisher = world.client("p")
    for topic in ("a/1", "a/2", "b"):
        publish_counted(publisher, topic, range(20))
    world.run_for(1)
    readers = [
        world.client(f"s{count}").subscribe("a/+", where="third = true", history=count) for count in (2, 9)
    ]
    world.run_for(1)
    for reader, expected in zip(readers, ([15, 18], [12, 15, 18]), strict=True):
        by_topic = sorted(reader.messages, key=lambda message: message.topic)
        assert [(m.topic, int(m.payload)) for m in by_topic] == [
            (t, n) for t in ("a/1", "a/2") for n in expected
        ]


def test_history_keeps_each_messages_time_and_outlives_its_publisher_but_not_its_topic():
    world, publisher = with_history(5)
    publisher.publish("t", [b"old"])
    published_at = world.now
    world.run_for(1)
    publisher.close()
    world.run_for(5000)
    subscriber = world.client("s")
    reader = subscriber.subscribe("t", history=5)
    subscriber.outcome(subscriber.node.command("$drop", b"t", world.now))
    assert [message.time for message in reader.messages] == [pytest.approx(published_at, abs=0.001)]
    assert world.broker.counters().history_bytes == 0


def test_history_is_bounded_in_bytes_and_can_be_changed():
    world, publisher = with_history(1000, history_bytes=100_000)
    publish_steadily(world, publisher, "t", numbered(500, 1000), 0.01)
    world.run_for(6)
    assert 90_000 < world.broker.counters().history_bytes <= 100_000
    publisher.outcome(publisher.node.create_topic("t", world.now, 2))
    reader = world.client("s").subscribe("t", history=1000)
    world.run_for(1)
    assert values(reader) == [498, 499]


def test_an_expired_message_in_history_is_a_gap():
    world, publisher = with_history(5)
    publisher.publish("t", [b"stale"], ttl=1)
    publisher.publish("t", [b"fresh"], ttl=100)
    world.run_for(2)
    reader = world.client("s").subscribe("t", history=5)
    world.run_for(1)
    assert [(message.payload, message.missed) for message in reader.messages] == [(b"fresh", 1)]
    assert reader.gaps == [("t", "p", "ttl expired", 1)]


@pytest.mark.parametrize("place", ["publisher", "broker", "inbox"])
def test_a_message_past_its_ttl_is_a_gap_wherever_it_waited(place):
    world, publisher, reader = pair()
    if place == "inbox":
        reader.appetite = 0
    else:
        world.partition("p" if place == "publisher" else "s", "broker")
    started = world.now
    publish_steadily(world, publisher, "t", numbered(100), 0.1, ttl=3)
    world.run_for(8.05)
    reader.appetite = float("inf")
    for name in "ps":
        world.partition(name, "broker", cut=False)
    world.run_for(5)
    first_taken_at = reader.arrival_times[0]
    expired = sum(started + 0.1 * number + 3 <= first_taken_at for number in range(100))
    assert values(reader) == list(range(expired, 100))
    assert (reader.missed, reader.messages[0].missed) == (expired, expired)
    assert {gap.reason for gap in reader.gaps} == {"ttl expired"}


def test_expired_messages_do_not_use_the_subscribers_link():
    world, publisher, reader = pair()
    world.partition("s", "broker")
    world.run_for(4)
    publisher.publish("t", numbered(1000, 1000), ttl=1)
    world.run_for(2)
    tap = Wiretap(world)
    world.partition("s", "broker", cut=False)
    world.run_for(3)
    assert reader.missed == 1000
    assert sum(len(sent.data) for sent in tap if sent.destination[0] == "s") < 5000


@pytest.mark.parametrize("seed", range(8))
def test_overflow_and_expiry_together_account_for_every_message(seed):
    world, publisher, reader = pair(seed, LOSSY, queue_bytes=30_000, overflow="drop")
    for number in range(1000):
        ttl = world.random.choice([None, 0.05, 1])
        world.at(
            world.now + number / 200,
            lambda n=number, ttl=ttl: publisher.publish("t", numbered(1, 900, n), ttl=ttl),
        )
    for _ in range(20):
        reader.appetite = world.random.choice([0, 0, 5, 300])
        world.run_for(0.3)
    reader.appetite = float("inf")
    world.run_for(10)
    publisher.publish("t", numbered(1, start=1000))
    world.run_for(10)
    assert len(reader.messages) + reader.missed == 1001
    indices = [0, *(message.index for message in reader.messages)]
    assert [message.missed for message in reader.messages] == [b - a - 1 for a, b in pairwise(indices)]


def test_a_long_history_is_searched_in_slices_and_live_messages_wait_behind_it():
    world, publisher = with_history(20_000)
    publish_counted(publisher, "t", range(20_000))
    world.run_for(1)
    core, slices = world.broker.core, []

    def between_slices():
        if core.context.jobs.running:
            slices.append(world.now)
            contents = Contents([b"99999"], [b'{"n":0}'])
            batch = Batch.of_one(7, len(slices), "live", contents, 1)
            core.publishing.publish(Session("live", 1), "t", batch, None, world.now)

    world.broker_host.before_poll = between_slices
    reader = world.client("s").subscribe("t", where="n < 3", history=2)
    world.run_for(1)
    assert len(slices) > 10
    assert values(reader) == [1, 2, *[99999] * len(slices)]
