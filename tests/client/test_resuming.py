import pytest

from pubsub_udp.client import publisher as publisher_module
from pubsub_udp.client.inbox import Inbox
from pubsub_udp.errors import Unconfirmed
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from pubsub_udp.transport.backoff import LONGEST_WAIT
from pubsub_udp.wire.batch import Contents, encode_batch
from pubsub_udp.wire.control import GapNotice, GapReason
from tests.inspection import clients_of, topics_of
from tests.traffic import numbered, pair, publish_steadily


@pytest.mark.parametrize("who", ["p", "s"])
@pytest.mark.parametrize("one_way", [True, False])
def test_an_outage_within_the_grace_period_loses_and_repeats_nothing(who, one_way):
    world, publisher, reader = pair(0, Faults(delay=0.01, loss=0.05))
    publish_steadily(world, publisher, "t", numbered(1000), 0.1)
    world.run_for(5)
    world.partition(who, "broker")
    if one_way:  # the data gets through, and its ACKs do not
        world.link(*(("p", "broker") if who == "p" else ("broker", "s"))).cut = False
    world.run_for(90)
    world.partition(who, "broker", cut=False)
    world.run_for(20)
    assert (reader.payloads, reader.gaps) == (numbered(1000), [])
    assert [message.time for message in reader.messages] == pytest.approx(
        [reader.messages[0].time + 0.1 * number for number in range(1000)], abs=0.01
    )


def test_after_the_grace_period_the_tables_are_empty_and_the_client_is_told_what_it_missed():
    world, publisher, reader = pair()
    publish_steadily(world, publisher, "t", numbered(200), 1)
    world.run_for(5)
    world.partition("s", "broker")
    world.run_for(125)
    assert clients_of(world.broker) == ["p"]
    assert world.broker.counters().queued_bytes == 0
    world.partition("s", "broker", cut=False)
    world.run_for(75)
    assert sorted((gap.reason, gap.count is None) for gap in reader.gaps) == [
        ("lost upstream", False),
        ("session expired", True),
    ]
    assert len(reader.messages) + reader.missed == 200


def test_a_publisher_that_came_and_went_before_the_subscriber_was_back_is_replayed():
    world = World()
    reader = world.client("s", keepalive=5).subscribe("#")
    world.run_for(1)
    world.start_broker()
    publisher = world.client("p")
    publisher.publish("t", [b"meanwhile"])
    world.run_until(lambda: publisher.is_flushed)
    publisher.close()
    assert not reader.messages
    world.run_for(10)
    assert reader.payloads == [b"meanwhile"]


def test_a_subscription_is_replayed_nothing_from_before_it_was_made():
    world = World(grace=1)
    world.client("p").publish("t", [b"before"])
    world.run_for(1)
    reader = world.client("s").subscribe("t")
    world.partition("s", "broker")
    world.run_for(6)
    world.partition("s", "broker", cut=False)
    world.run_for(3)
    assert (reader.payloads, [gap.reason for gap in reader.gaps]) == ([], ["session expired"])


def test_requests_made_during_an_outage_are_carried_out_after_it():
    world = World()
    client = world.client("c")
    reader = client.subscribe("t")
    world.partition("c", "broker")
    world.run_for(5)
    client.node.subscriber.unsubscribe(reader.subscribed, world.now)
    client.node.create_topic("new", world.now)
    world.partition("c", "broker", cut=False)
    world.run_for(2)
    assert "new" in topics_of(world.broker)
    assert not world.broker.counters().patterns


def test_nothing_is_resent_past_the_horizon_and_the_publisher_fails_loudly():
    world = World()
    publisher = world.client("p")
    world.run_for(1)
    world.partition("p", "broker")
    publisher.publish("t", [b"in doubt"])
    world.run_for(3700)
    world.partition("p", "broker", cut=False)
    world.run_for(LONGEST_WAIT + 5)
    assert "t" not in topics_of(world.broker)
    with pytest.raises(Unconfirmed, match="over an hour") as failure:
        publisher.node.publisher.publish("t", b"next", None, world.now)
    assert failure.value.messages == [("t", b"in doubt", {})]


@pytest.mark.plain_only
def test_idle_streams_are_retired_at_the_limit(monkeypatch):
    monkeypatch.setattr(publisher_module, "MAX_STREAMS", 8)
    world, publisher, reader = pair(topic="#")
    for number in range(100):
        publisher.publish(str(number), [b"x"])
    world.run_for(0.9)
    assert len(reader.messages) == 100
    assert world.broker.counters().streams <= 8


def test_a_batch_that_overlaps_the_one_before_repeats_no_message():
    inbox, taken = Inbox(set()), []
    for first in (1, 3, 2):
        body = encode_batch(7, first, first - 1, b"p", Contents(numbered(3, start=first)))
        inbox.put_batch("t", body, 0, lambda credit, now: None, 0)
    while inbox.advance(0, 0):
        taken.append(next(inbox.ready).payload)
    assert taken == numbered(5, start=1)


@pytest.mark.parametrize(
    ("first", "missed", "count"), [(4, 7, 7), (4, 4, 4), (2, 9, 7), (2, 5, None), (3, 4, None)]
)
def test_a_gap_that_overlaps_what_has_arrived_gives_no_wrong_count(first, missed, count):
    inbox = Inbox(set())
    inbox.put_batch("t", encode_batch(7, 1, 0, b"p", Contents(numbered(3))), 0, lambda credit, now: None, 0)
    inbox.put_gap("t", GapNotice(GapReason.OVERFLOW, 7, first, 10, missed, "p"), 0)
    assert [gap.count for gap in inbox.gaps] == [count]
