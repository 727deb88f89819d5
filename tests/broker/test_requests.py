import json

import pytest

from pubsub_udp.errors import NoSuchTopic, Unconfirmed
from pubsub_udp.sim.world import World
from pubsub_udp.wire.control import Code, Command, Creation, Subscribe, Unsubscribe
from tests.inspection import peer_of
from tests.traffic import numbered, pair


def ask(world, client, make):
    return client.outcome(client.node.requests.submit(lambda request, _: make(request), ["t"], world.now))


def test_each_request_has_its_outcome():
    world = World()
    client = world.client("c")
    steps = [
        (lambda request: Creation("a b", request), Code.OK),
        (lambda request: Creation("a b", request), Code.ALREADY_EXISTS),
        (lambda request: Creation("a/#", request), Code.INVALID),
        (lambda request: Subscribe(request, 9, ["a b"]), Code.OK),
        (lambda request: Subscribe(request, 8, ["a#"]), Code.INVALID),
        (lambda request: Unsubscribe(request, 9), Code.OK),
        (lambda request: Unsubscribe(request, 9), Code.NOT_SUBSCRIBED),
        (lambda request: Command(request, "$drop", b"a b"), Code.OK),
        (lambda request: Command(request, "$drop", b"a b"), Code.NO_SUCH_TOPIC),
        (lambda request: Command(request, "$later"), Code.UNSUPPORTED),
    ]
    assert [ask(world, client, make).code for make, _ in steps] == [code for _, code in steps]


def test_topics_are_created_on_first_use_and_listed():
    world, publisher, _ = pair(topic="subscribed")
    publisher.publish("published", [b""])
    world.run_until(lambda: publisher.is_flushed)
    assert json.loads(ask(world, publisher, lambda request: Command(request, "$topics")).text) == [
        "published",
        "subscribed",
    ]


def test_strict_topics_refuse_until_the_topic_is_created():
    world = World(strict_topics=True)
    client = world.client("c")
    assert isinstance(client.subscribe("t").subscribed.failure, NoSuchTopic)
    client.publish("t", numbered(3))
    world.run_until(lambda: client.is_flushed)
    with pytest.raises(
        Unconfirmed, match="3 messages were not confirmed: the topic 't' does not exist"
    ) as failure:
        client.node.publisher.reached(client.node.publisher.mark())
    assert [message.payload for message in failure.value.messages] == numbered(3)
    client.outcome(client.node.create_topic("t", world.now))
    reader = client.subscribe("t")
    client.publish("t", [b"now"])
    world.run_for(1)
    assert reader.payloads == [b"now"]


def test_a_subscription_gets_only_later_messages_and_none_after_unsubscribing():
    world = World()
    publisher, subscriber = world.client("p"), world.client("s")
    publisher.publish("t", [b"early"])
    world.run_for(1)
    reader = subscriber.subscribe("t")
    publisher.publish("t", [b"in time"])
    world.run_for(1)
    subscriber.outcome(subscriber.node.subscriber.unsubscribe(reader.subscribed, world.now))
    publisher.publish("t", [b"late"])
    world.run_for(1)
    assert ([(m.payload, m.index, m.missed) for m in reader.messages], reader.gaps) == (
        [(b"in time", 2, 0)],
        [],
    )
    assert list(peer_of(world.broker, "s").connection.outbound._channels) == [0]


def test_each_subscription_gets_a_message_once_however_many_patterns_match():
    world = World()
    client = world.client("c")
    readers = [client.subscribe("a/+", "a/#", "a/b"), client.subscribe("a/b")]
    client.publish("a/b", [b"x"])
    world.run_for(1)
    assert [reader.payloads for reader in readers] == [[b"x"], [b"x"]]


def test_dropping_a_topic_tells_its_subscribers_and_loses_nothing():
    world, publisher, reader = pair()
    publisher.publish("t", [b"before"])
    world.run_until(lambda: publisher.is_flushed)
    ask(world, publisher, lambda request: Command(request, "$drop", b"t"))
    world.run_for(1)
    publisher.publish("t", [b"after"])
    world.run_for(1)
    assert (reader.payloads, reader.gaps) == ([b"before", b"after"], [("t", None, "topic dropped", 0)])


def test_limits_on_topics_and_subscriptions_refuse_with_a_reason():
    world = World(max_topics=1, max_subscriptions=2)
    client = world.client("c")
    failures = [client.subscribe(pattern).subscribed.failure for pattern in ("a", "b", "#", "+")]
    assert ["limit" in str(failure) for failure in failures] == [False, True, False, True]


def test_hundreds_of_clients_and_topics():
    world = World()
    everything = world.client("all").subscribe("#")
    for number in range(300):
        client = world.client(f"c{number}")
        for topic in range(5):
            client.publish(f"{number}/{topic}", [b"x"])
    world.run_for(0.9)
    assert len({message.topic for message in everything.messages}) == len(everything.messages) == 1500
