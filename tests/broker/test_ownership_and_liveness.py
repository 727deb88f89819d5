import json
from itertools import groupby

import pytest

from pubsub_udp.errors import Evicted, NotAdvertised, Unconfirmed
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from pubsub_udp.wire.control import Code
from tests.inspection import topics_of
from tests.traffic import numbered, pair, publish_steadily


def advertise(world, client, strength=None, where=None):
    assert client.outcome(client.node.advertiser.advertise("t", where, strength, world.now)).code == Code.OK


def rivals(world, **strengths):
    clients = {name: world.client(name) for name in strengths}
    for name, client in clients.items():
        advertise(world, client, strengths[name])
    for client in clients.values():
        publish_steadily(world, client, "t", numbered(200), 0.1)
    return clients


def reigns(reader):
    return [name for name, _ in groupby(message.publisher for message in reader.messages)]


def test_only_the_strongest_reaches_subscribers_and_history_and_a_tie_goes_to_the_smaller_name():
    world = World(history=1000)
    reader = world.client("s").subscribe("t")
    clients = rivals(world, weak=-1, b=9, a=9, undeclared=None)
    world.run_for(21)
    late = world.client("late").subscribe("t", history=1000)
    world.run_for(1)
    for each in (reader, late):
        assert sorted(message.publisher for message in each.messages) == ["a"] * 200 + ["undeclared"] * 200
        assert not each.gaps
    assert all(client.is_flushed for client in clients.values())
    (topic,) = world.broker.status(world.now)["topics"]
    assert [row for row in topic["publishers"] if row["owner"]] == [
        {"name": "a", "strength": 9, "owner": True}
    ]


@pytest.mark.parametrize(("how", "pause"), [("withdraws", 0), ("exits", 0), ("falls silent", 3)])
def test_the_next_takes_over_and_the_stronger_takes_the_topic_back(how, pause):
    world = World()
    reader = world.client("s").subscribe("t")
    rivals(world, second=5, third=1)
    strong = world.client("strong")
    advertise(world, strong, 9)
    publish_steadily(world, strong, "t", numbered(20), 0.1)
    world.run_for(1.95)
    left_at, seen = world.now, len(reader.messages)
    if how == "withdraws":
        strong.outcome(strong.node.advertiser.unadvertise("t", world.now))
    elif how == "exits":
        strong.close()
    else:
        strong.host.suspended = True
    world.run_for(6)
    assert reader.arrival_times[seen] - left_at == pytest.approx(pause, abs=0.11)
    strong.host.suspended = False
    if how != "falls silent":
        strong = strong if how == "withdraws" else world.client("strong")
        advertise(world, strong, 9)
    publish_steadily(world, strong, "t", numbered(200), 0.1)
    world.run_for(5)
    assert (reigns(reader)[-3:], reader.gaps) == (["strong", "second", "strong"], [])
    assert "third" not in reigns(reader)


@pytest.mark.parametrize("seed", range(5))
def test_a_weak_publishers_data_never_overtakes_its_strength_after_a_restart(seed):
    world = World(seed, Faults(delay=0.002, loss=0.2))
    reader = world.client("s").subscribe("t")
    rivals(world, strong=9, weak=1)
    world.run_for(2)
    world.partition("weak", "broker")
    world.start_broker()
    world.run_for(6)
    world.partition("weak", "broker", cut=False)
    world.run_for(14)
    assert (reigns(reader), reader.missed) == (["strong"], 0)


def test_publishing_outside_an_explicit_advertisement_is_an_error():
    world, publisher, _ = pair()

    def publish(**attributes):
        return publisher.node.publisher.publish("t", b"", attributes, world.now)

    assert publish()
    advertise(world, publisher, where='s = "AAPL" and p = *')
    advertise(world, publisher, where="[s,=,IBM]")
    assert publish(s="AAPL", p=1) and publish(s="IBM")
    with pytest.raises(NotAdvertised, match='s = "IBM"'):
        publish(s="AAPL")
    assert [row["filter"] for row in world.broker.status(world.now)["advertisements"]] == [
        's = "AAPL" and p = *',
        's = "IBM"',
    ]
    publisher.outcome(publisher.node.advertiser.unadvertise("t", world.now))
    assert publish()


def events(reader):
    return [(each["event"], each["reason"]) for each in map(json.loads, reader.payloads)]


def watched(**settings):
    world = World()
    watcher = world.client("watcher")
    presence, wills = watcher.subscribe("$clients/#"), watcher.subscribe("#")
    client = world.client("c", **settings)
    client.outcome(client.node.leave_will("wills/c", b"farewell", 0))
    return world, watcher, client, presence, wills


@pytest.mark.parametrize("keepalive", [1, 120])
def test_a_silent_client_is_away_after_three_keepalives_and_gone_after_the_grace_period(keepalive):
    world, _, client, presence, wills = watched(keepalive=keepalive)
    client.subscribe("t")
    world.run_for(0.01)
    world.kill(client.host)
    world.run_for(3 * keepalive + 125)
    assert events(presence) == [("arrived", "connected"), ("departed", "away"), ("departed", "gone")]
    assert presence.arrival_times[1:] == pytest.approx(
        [3 * keepalive + 0.25, 3 * keepalive + 120.25], abs=0.3
    )
    assert {(message.topic, message.attributes["client"]) for message in presence.messages} == {
        ("$clients/c", "c")
    }
    assert [(m.topic, m.payload, m.publisher) for m in wills.messages] == [("wills/c", b"farewell", "c")]
    status = world.broker.status(world.now)
    assert {row["via"] for row in status["subscriptions"] + status["routes"]} == {"watcher"}


def test_a_client_that_returns_is_announced_and_a_mere_reconnection_is_not():
    world, _, client, presence, _ = watched()
    client.node.pool.first.dialer.drop(world.now)
    world.run_for(5)
    world.partition("c", "broker")
    world.run_for(10)
    world.partition("c", "broker", cut=False)
    world.run_for(3)
    assert events(presence) == [("arrived", "connected"), ("departed", "away"), ("arrived", "back")]


@pytest.mark.parametrize("reason", ["closed", "failed", "replaced", "evicted"])
def test_a_departure_has_its_reason_and_only_a_clean_one_has_no_will(reason):
    world, watcher, client, presence, wills = watched()
    if reason in ("closed", "failed"):
        client.node.close(world.now, failed=reason == "failed")
    elif reason == "replaced":
        world.client("c", address=("elsewhere", 1))
    else:
        watcher.node.command("$evict", b"c", world.now)
    world.run_for(10)
    assert events(presence)[1] == ("departed", reason)
    assert wills.payloads == [b"farewell"] * (reason != "closed")


def test_an_evicted_client_stays_out_even_if_it_missed_the_news():
    world, watcher, client, _, _ = watched()
    world.partition("c", "broker")
    assert watcher.outcome(watcher.node.command("$evict", b"c", world.now)).code == Code.OK
    world.run_for(5)
    world.partition("c", "broker", cut=False)
    world.run_for(5)
    assert isinstance(client.node.failure, Evicted)
    assert watcher.outcome(watcher.node.command("$evict", b"c", world.now)).code == Code.NO_SUCH_CLIENT


def test_watching_many_short_lived_clients_leaves_nothing_behind():
    world = World()
    presence = world.client("watcher").subscribe("$clients/#")
    for number in range(100):
        client = world.client(f"c{number}")
        world.run_for(0.01)
        client.close()
    world.run_for(61)
    assert len(presence.messages) == 200
    (subscription,) = world.broker.core.subscriptions
    assert not subscription._queues and not topics_of(world.broker)


def test_a_message_to_one_client_reaches_it_alone_in_order_and_is_no_gap_for_others():
    world, publisher, reader = pair(0, Faults(delay=0.002, loss=0.1), history=9)
    other = world.client("other").subscribe("#")
    for number, payload in enumerate(numbered(6)):
        publisher.publish("t", [payload], to="s" if number % 2 else None)
    world.run_for(5)
    late = world.client("late").subscribe("t", history=9)
    world.run_for(5)
    assert reader.payloads == numbered(6)
    assert (other.payloads, other.gaps) == (late.payloads, late.gaps) == (numbered(6)[::2], [])


@pytest.mark.parametrize("seed", range(5))
def test_a_message_to_nobody_fails_alone(seed):
    world, publisher, reader = pair(seed, Faults(delay=0.002, loss=0.2, duplicate=0.1))
    for payload, to in ((b"1", None), (b"lost", "nobody"), (b"2", "s"), (b"lost too", "p"), (b"3", None)):
        publisher.publish("t", [payload], to=to)
    world.run_for(10)
    assert (reader.payloads, reader.gaps) == ([b"1", b"2", b"3"], [])
    publisher.publish("t", [b"4"])
    world.run_for(10)
    streams = publisher.node.publisher
    with pytest.raises(Unconfirmed, match="'nobody' is subscribed to 't'") as again:
        streams.publish("t", b"would be lost", None, world.now, to="nobody")
    with pytest.raises(Unconfirmed, match="'p' is subscribed to 't'") as flushing:
        streams.reached(streams.mark())
    assert [message.payload for message in again.value.messages + flushing.value.messages] == [
        b"lost",
        b"lost too",
    ]
    assert streams.is_settled
    assert (reader.payloads[-1], reader.messages[-1].index) == (b"4", 6)


def test_every_flush_that_waits_for_a_refused_message_raises_and_no_other_does():
    world, publisher, _ = pair()
    streams = publisher.node.publisher
    streams.publish("t", b"fine", None, world.now)
    earlier = streams.mark()
    streams.publish("t", b"lost", None, world.now, to="nobody")
    marks = [streams.mark(), streams.mark()]
    world.run_for(1)
    assert streams.reached(earlier)
    for mark in marks:
        with pytest.raises(Unconfirmed):
            streams.reached(mark)
    assert streams.reached(streams.mark())


def test_a_message_to_nobody_fails_also_just_after_a_restart():
    world, publisher, _ = pair()
    world.start_broker()
    publisher.publish("t", [b"lost"], to="nobody")
    world.run_for(1)
    with pytest.raises(Unconfirmed):
        publisher.node.publisher.reached(publisher.node.publisher.mark())


def test_a_recipient_with_many_subscriptions_is_found():
    world = World()
    subscriber, publisher = world.client("s"), world.client("p")
    readers = [subscriber.subscribe(f"{number}/#") for number in range(20)]
    for topic in ("7/x", "99/x"):
        publisher.publish(topic, [b"x"], to="s")
    world.run_for(1)
    assert [len(reader.messages) for reader in readers] == [number == 7 for number in range(20)]
    with pytest.raises(Unconfirmed, match="99/x"):
        publisher.node.publisher.reached(publisher.node.publisher.mark())


def test_advertisements_are_bounded_and_implicit_ones_go_with_their_topic():
    world, publisher, _ = pair(max_advertisements=1)
    publisher.publish("implicit", [b""])
    world.run_for(1)
    publisher.outcome(publisher.node.command("$drop", b"implicit", world.now))
    advertise(world, publisher)
    assert (
        publisher.outcome(publisher.node.advertiser.advertise("more", None, None, world.now)).code
        == Code.LIMIT
    )
