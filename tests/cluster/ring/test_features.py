import json

import pytest

from pubsub_udp.sim.faults import Faults
from pubsub_udp.wire.control import DROP_TOPIC, EVICT, LIST_TOPICS, Code
from tests.cluster.ring.rings import Ring, numbers


def kill(ring, key):
    ring.kill_broker(ring.owner(key))


def stop(ring, key):
    ring.stop_broker(ring.owner(key))


def restart_all(ring, key):
    names = list(ring.brokers)
    for name in names:
        ring.kill_broker(name)
    for name in names:
        ring.start_broker(name)


def join(ring, key):
    ring.join("b4", "b0")


def join_with_slow_disk(ring, key):
    join(ring, key)
    ring.disks["b4"].latency = 0.6


def lose_two_for_a_while(ring, key):
    ring.join("b4", "b0")
    ring.settle()
    names = ring.replicas(key)[:2]
    for name in names:
        ring.kill_broker(name)
    ring.run_for(6)
    ring.join(names[1], *ring.brokers)


KEY = Ring(5).key_of("b4")  # so that a join moves it
changes = pytest.mark.parametrize(
    "change", [kill, stop, restart_all, join, join_with_slow_disk, lose_two_for_a_while]
)


@pytest.fixture
def ring():
    return Ring(4, stores=True)


def slow_down(ring, client):
    for number in range(5):
        ring.link(client, f"b{number}").faults = Faults(delay=0.1)


def command(ring, client, name, argument=""):
    pending = client.node.command(name, argument.encode(), ring.now)
    client.outcome(pending)
    return pending


def listed(ring, client):
    answers = command(ring, client, LIST_TOPICS).answers.values()
    return sorted(topic for answer in answers for topic in json.loads(answer.body))


@changes
def test_history_filters_and_the_list_of_topics_outlive_a_change(ring, change):
    client = ring.client("c", "b0")
    for topic in (KEY, "other", "dropped"):
        client.outcome(client.node.create_topic(topic, ring.now, history=4))
    for number in range(6):
        ring.send(client, KEY, [b"%d" % number], attributes={"odd": number % 2})
    assert command(ring, client, DROP_TOPIC, "dropped").outcome.code == Code.OK
    change(ring, KEY)
    ring.expect(client.subscribe("t/+", history=3), numbers(3, 3))
    ring.expect(client.subscribe(KEY, history=9, where="odd = 1"), [b"3", b"5"])
    assert listed(ring, client) == ["other", KEY]


@changes
def test_a_weaker_publisher_never_gets_through_during_a_change(ring, change):
    reader = ring.client("s", "b0").subscribe(KEY)
    slow_down(ring, "strong")
    for name, strength in (("strong", 9), ("weak", 1)):
        client = ring.client(name, "b0")
        client.outcome(client.node.advertiser.advertise(KEY, None, strength, ring.now))
        ring.stream(client, KEY, 50, 0.2)
    ring.run_for(0.5)
    change(ring, KEY)
    ring.expect(reader, numbers(50))
    assert {message.publisher for message in reader.messages} == {"strong"}


@changes
def test_addressed_messages_reach_only_their_recipient_during_a_change(ring, change):
    slow_down(ring, "s0")
    readers = [ring.client(f"s{number}", "b0").subscribe(KEY) for number in range(3)]
    for number in range(2):
        ring.stream(ring.client(f"p{number}", "b0"), KEY, 50, 0.2, to=f"s{number}")
    ring.run_for(0.5)
    change(ring, KEY)
    for reader, payloads in zip(readers, [numbers(50), numbers(50), []], strict=True):
        ring.expect(reader, payloads)


@changes
def test_a_command_and_a_will_follow_their_names(ring, change):
    server, caller = ring.client("server", "b0"), ring.client("caller", "b1")
    server.outcome(server.node.server.offer(KEY, ring.now))
    server.outcome(server.node.leave_will(KEY, b"gone", ring.now))
    reader = caller.subscribe(KEY)
    change(ring, KEY)
    ring.settle() if change is not lose_two_for_a_while else ring.run_for(4)
    ring.run_for(2)
    pending = caller.node.command(KEY, b"ping", ring.now)
    calls = server.node.server.offers[KEY].calls
    ring.run_until(lambda: calls, 3)
    calls.popleft().reply(Code.OK, b"pong", ring.now)
    assert caller.outcome(pending).body == b"pong"
    assert reader.payloads == []
    ring.kill(server.host)
    ring.run_for(8)
    ring.expect(reader, [b"gone"])


def test_arrivals_and_departures_are_announced_once(ring):
    reader = ring.client("watcher", "b0").subscribe("$clients/c")
    client = ring.client("c", "b1")
    client.subscribe("#")
    kill(ring, "c")
    ring.settle()
    client.close()
    ring.run_for(5)
    assert [message.attributes["event"] for message in reader.messages] == ["arrived", "departed"]


@pytest.mark.parametrize("broker", ["b0", "b1", "b2", "b3"])
def test_a_name_is_taken_over_and_evicted_through_any_member(ring, broker):
    first = ring.client("c", "b0")
    first.subscribe("t")
    second = ring.client("c", broker)
    reader = second.subscribe("#")
    admin = ring.client("admin", broker)
    ring.send(admin, "t", [b"x"])
    ring.expect(reader, [b"x"])
    assert first.node.failure
    assert not second.node.failure
    assert command(ring, admin, EVICT, "c").outcome.code == Code.OK
    ring.run_until(lambda: second.node.failure, 1)
    assert command(ring, admin, EVICT, "nobody").outcome.code == Code.NO_SUCH_CLIENT


def test_a_member_that_was_out_does_not_keep_a_durable_subscription_for_a_client_that_has_left(ring):
    first = ring.client("first", "b0")
    first.subscribe("#", durable="d")
    ring.isolate("b3")
    ring.run_for(3)
    first.close()
    reader = ring.client("second", "b0").subscribe("#", durable="d")
    ring.isolate("b3", cut=False)
    ring.settle()
    ring.send(ring.client("p", "b0"), ring.key_of("b3"), [b"x"])
    ring.expect(reader, [b"x"], 3)
    assert reader.subscribed.failure is None


def test_a_member_that_was_out_does_not_publish_the_will_of_a_client_that_has_left(ring):
    topic, client = ring.key_of("b3"), ring.client("c", "b0", keepalive=3)
    client.outcome(client.node.leave_will(topic, b"gone", ring.now))
    reader = ring.client("s", "b0").subscribe(topic)
    ring.isolate("b3")
    ring.run_for(3)
    client.close()
    ring.isolate("b3", cut=False)
    ring.run_for(12)
    ring.expect(reader, [])


def test_unsubscribing_also_reaches_a_member_that_is_out_of_touch_at_that_moment(ring):
    client = ring.client("c", "b0")
    reader = client.subscribe("#", durable="d")
    ring.partition("c", "b2")
    ring.run_for(5)
    client.unsubscribe(reader)
    ring.run_for(1)
    ring.partition("c", "b2", cut=False)
    ring.run_for(3)
    assert not any(broker.counters().patterns for broker in ring.brokers.values())


def test_a_subscription_that_one_member_refuses_stands_at_no_other():
    ring = Ring(3, strict_topics=True)
    client, known = ring.client("c", "b0"), ring.key_of("b0")
    client.outcome(client.node.create_topic(known, ring.now))
    assert client.subscribe(known, ring.key_of("b1")).subscribed.failure
    ring.run_for(1)
    assert not any(broker.counters().patterns for broker in ring.brokers.values())


def test_a_client_outlives_every_member_that_it_first_knew():
    ring = Ring(3)
    client = ring.client("c", "b0")
    reader = client.subscribe("t")
    for number in range(3):
        ring.join(f"b{number + 3}", f"b{number + 2}")
        ring.settle()
        ring.kill_broker(f"b{number}")
        ring.settle()
    ring.send(client, "t", [b"x"])
    ring.expect(reader, [b"x"])
