import pytest

from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from tests.traffic import numbered, pair, publish_steadily

QUEUE = 1 << 20
FLOOD = numbered(30_000, 1000)


def nibble(world, reader, count, seconds):
    for _ in range(seconds):
        reader.appetite = count
        world.run_for(1)


def test_a_slow_subscriber_slows_the_publisher_loses_nothing_and_is_named():
    world, publisher, reader = pair(queue_bytes=QUEUE)
    publisher.publish("t", FLOOD)
    nibble(world, reader, 1, 30)
    assert publisher.unpublished
    assert world.broker.counters().queued_bytes < QUEUE + (5 << 20)
    assert "subscriber 's' is slow, and holds back the publishers of 't'" in world.log.lines
    reader.appetite = float("inf")
    world.run_until(lambda: len(reader.messages) == len(FLOOD))
    assert (reader.payloads, reader.gaps) == (FLOOD, [])


def test_a_publisher_that_is_held_back_sees_progress():
    world, publisher, reader = pair(queue_bytes=QUEUE)
    publisher.publish("t", FLOOD)
    nibble(world, reader, 1, 2)
    before = publisher.node.publisher.progress()
    nibble(world, reader, 1, 2)
    assert publisher.node.publisher.progress() != before


def test_a_slow_topic_slows_no_other_on_the_same_connections():
    world = World(queue_bytes=QUEUE)
    subscriber, publisher = world.client("s"), world.client("p")
    slow, quick = subscriber.subscribe("slow"), subscriber.subscribe("quick")
    publisher.publish("slow", FLOOD)
    nibble(world, slow, 1, 2)
    assert publisher.node.publisher.publish("quick", b"x", None, world.now)
    world.run_for(0.0011)
    assert quick.payloads == [b"x"]


@pytest.mark.parametrize(("asked", "forced"), [("drop", "wait"), ("wait", "drop")])
def test_with_drop_it_loses_its_oldest_and_is_told_how_many(asked, forced):
    world = World(queue_bytes=QUEUE, overflow=forced)
    reader = world.client("s").subscribe("t", overflow=asked)
    publisher = world.client("p")
    publisher.publish("t", FLOOD)
    nibble(world, reader, 1, 1)
    assert publisher.is_flushed
    assert world.broker.counters().queued_bytes <= QUEUE
    reader.appetite = float("inf")
    world.run_for(1)
    assert reader.payloads[-900:] == FLOOD[-900:]
    assert len(reader.messages) + reader.missed == len(FLOOD)
    assert {(gap.topic, gap.publisher, gap.reason) for gap in reader.gaps} == {("t", "p", "overflow")}


def test_one_that_takes_nothing_for_five_seconds_holds_nobody_back():
    world, publisher, reader = pair(queue_bytes=QUEUE)
    reader.appetite = 0
    publisher.publish("t", FLOOD)
    world.run_for(4.9)
    assert not publisher.is_flushed
    world.run_for(1.6)
    assert publisher.is_flushed


def test_one_on_a_slow_link_is_waited_for():
    world, publisher, reader = pair(queue_bytes=100_000)
    world.link("broker", "s").faults = Faults(delay=0.01, bandwidth=1e6)
    publisher.publish("t", [bytes(1_000_000)] * 3)
    world.run_until(lambda: len(reader.messages) + reader.missed == 3)
    assert not reader.gaps


def test_a_closed_port_releases_the_publisher_without_waiting_for_heartbeats():
    world = World(queue_bytes=QUEUE)
    subscriber, publisher = world.client("s"), world.client("p")
    subscriber.subscribe("t")
    world.kill(subscriber.host)
    world.intercept = lambda sent: (
        sent.destination[0] == "s" and world.broker.unreachable(sent.data, world.now)
    )
    publisher.publish("t", FLOOD)
    world.run_until(lambda: publisher.is_flushed, 0.4)


def test_the_oldest_go_first_across_topics():
    world = World(queue_bytes=100_000)
    subscriber, publisher = world.client("s"), world.client("p")
    reader = subscriber.subscribe("#")
    world.partition("s", "broker")
    world.run_for(4)
    for topic in ("old", "new"):
        publish_steadily(world, publisher, topic, numbered(50, 1000), 0.01)
        world.run_for(1)
    world.partition("s", "broker", cut=False)
    world.run_for(3)
    assert {gap.topic for gap in reader.gaps} == {"old"}
    assert len(reader.messages) + reader.missed == 100


def test_all_queues_together_stay_under_their_cap():
    world = World(queue_bytes=8 * QUEUE, total_queue_bytes=4 * QUEUE)
    for number in range(8):
        world.client(f"s{number}").subscribe("t", overflow="drop").appetite = 0
    world.client("p").publish("t", FLOOD[:6000])
    world.run_for(1)
    assert 3 * QUEUE < world.broker.counters().queued_bytes <= 4 * QUEUE + 70_000


def test_acks_of_a_quiet_topic_do_not_hide_that_the_application_is_stuck():
    world, publisher, reader = pair(queue_bytes=QUEUE, topic="#")
    reader.appetite = 0
    beat = world.client("beat")
    for second in range(20):
        world.at(second, lambda second=second: beat.publish(f"beat/{second // 2}", [b"x"]))
    publisher.publish("t", FLOOD)
    world.run_until(lambda: publisher.is_flushed, 6.5)


def test_working_through_a_quiet_topics_messages_counts_as_taking_data():
    world, publisher, reader = pair(queue_bytes=QUEUE, topic="#")
    reader.appetite = 0
    publisher.publish("quiet", numbered(100))
    world.run_for(0.1)
    publisher.publish("t", FLOOD)
    nibble(world, reader, 5, 15)
    assert (world.broker.counters().missed, len(reader.messages)) == (0, 75)


def test_short_lived_publishers_are_slowed_too():
    world, _, reader = pair(queue_bytes=QUEUE)
    for second in range(100):
        world.at(second, lambda: setattr(reader, "appetite", 1))
    reader.appetite = 0
    for number in range(20):
        publisher = world.client(f"p{number}")
        publisher.publish("t", [bytes(500_000)])
        world.run_until(lambda: publisher.is_flushed)  # noqa: B023
        publisher.close()
        assert world.broker.counters().queued_bytes <= QUEUE
    assert not reader.gaps


def test_far_past_the_cap_nobody_is_waited_for():
    world, _, reader = pair(total_queue_bytes=QUEUE)
    for number in range(30):
        world.client(f"p{number}").publish("t", [bytes(300_000)])
    nibble(world, reader, 1, 2)
    assert world.broker.counters().queued_bytes <= 2 * QUEUE


def test_ever_more_topics_running_out_of_credit_are_no_progress():
    world, publisher, reader = pair(queue_bytes=QUEUE, topic="#")
    reader.appetite = 0
    other = world.client("other")
    for second in range(20):
        world.at(second, lambda second=second: other.publish(f"new/{second}", [bytes(70_000)]))
    publisher.publish("t", FLOOD)
    world.run_until(lambda: publisher.is_flushed, 6.5)


def test_a_slow_reader_is_waited_for_also_after_its_credit_window_has_shrunk():
    world, publisher, reader = pair(queue_bytes=QUEUE)
    publisher.publish("t", FLOOD[:20_000])
    world.run_for(1)
    publish_steadily(world, publisher, "t", [bytes(20_000)] * 54, 0.1)
    world.run_for(6)
    reader.appetite = 0
    publisher.publish("t", FLOOD)
    nibble(world, reader, 10, 15)
    assert world.broker.counters().missed == 0
