import json
from dataclasses import replace

import pytest

from pubsub_udp.broker.keys import Keyring
from pubsub_udp.errors import NotPermitted, Replaced, Unconfirmed, WrongKey
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.world import World
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Code
from tests.inspection import clients_of, topics_of
from tests.keys import MASTER, key
from tests.traffic import numbered

SENSOR = key("sensor", publish=("sensors/+",), serve=("sensor.*",))
VIEWER = key("viewer", subscribe=("sensors/#",), call=("sensor.read",), names=("view-*",))
KEYS = Keyring([MASTER, SENSOR, VIEWER])


def connected(world, name, holder, *brokers):
    client = world.client(name, *brokers, secret=holder.secret)
    world.run_until(lambda: client.node.is_connected or client.node.failure)
    return client


@pytest.mark.parametrize(
    ("holder", "request_", "is_allowed"),
    [
        (SENSOR, control.Creation("sensors/a"), True),
        (SENSOR, control.Creation("sensors/a", history=0), False),
        (SENSOR, control.Creation("sensors/a/b"), False),
        (SENSOR, control.Advertise(0, "sensors/a", [""]), True),
        (VIEWER, control.Advertise(0, "sensors/a", [""], True, 99), False),
        (SENSOR, control.Will(0, "alarms", b""), False),
        (SENSOR, control.Service(0, "sensor.read"), True),
        (SENSOR, control.Service(0, "sensors"), False),
        (SENSOR, control.Command(0, "sensor.read"), False),
        (VIEWER, control.Command(0, "sensor.read"), True),
        (VIEWER, control.Command(0, "sensor.reset"), False),
        (VIEWER, control.Subscribe(0, 1, ["sensors/+/x", "sensors/#"]), True),
        *(
            (VIEWER, control.Subscribe(0, 1, ["sensors/a", each]), False)
            for each in ("#", "+/a", "$trace", "$clients/#")
        ),
        (MASTER, control.Subscribe(0, 1, ["$trace", "$clients/#"]), True),
        *(
            (each, control.Command(0, name, b"x"), each is MASTER)
            for each in (VIEWER, MASTER)
            for name in ("$status", "$evict", "$drop")
        ),
    ],
)
def test_a_request_needs_the_right_to_it(holder, request_, is_allowed):
    world = World(keys=KEYS)
    client = connected(world, "view-1" if holder is VIEWER else "c", holder)
    outcome = client.outcome(
        client.node.requests.submit(lambda number, _: request_._replace(request=number), ["t"], world.now)
    )
    assert (outcome.code != Code.DENIED) == is_allowed
    assert is_allowed or (f"the key {holder.name!r} may not" in outcome.text and not topics_of(world.broker))


def test_publishing_outside_the_rights_fails_loudly_and_hidden_topics_are_not_listed():
    world = World(keys=KEYS)
    master, sensor = connected(world, "m", MASTER), connected(world, "s", SENSOR)
    reader = master.subscribe("#", "secret")
    sensor.publish("alarms", [b"no"]), sensor.publish("sensors/a", [b"yes"])
    world.run_for(1)
    assert reader.payloads == [b"yes"]
    with pytest.raises(Unconfirmed, match="may not publish on 'alarms'"):
        sensor.node.publisher.reached(sensor.node.publisher.mark())
    assert json.loads(sensor.outcome(sensor.node.command("$topics", b"", world.now)).body) == ["sensors/a"]


def test_a_name_cannot_be_taken_from_another_key():
    world = World(keys=KEYS)
    first = connected(world, "view-1", VIEWER)
    for port, (name, holder) in enumerate([("view-1", MASTER), ("sensor", MASTER), ("other", VIEWER)]):
        assert isinstance(connected(world, name, holder, ("thief", port)).node.failure, NotPermitted)
    second = connected(world, "unlisted", SENSOR)
    assert isinstance(connected(world, "unlisted", MASTER, ("thief", 9)).node.failure, NotPermitted)
    assert first.node.failure is None and second.node.failure is None
    connected(world, "view-1", VIEWER, ("again", 1))
    world.run_for(1)
    assert isinstance(first.node.failure, Replaced)


def test_a_publisher_cannot_silence_anothers_stream():
    world = World(keys=KEYS)
    reader = connected(world, "view-1", VIEWER).subscribe("sensors/a")
    victim, other = connected(world, "m", MASTER), connected(world, "s", SENSOR)
    victim.publish("sensors/a", [b"0"])
    world.run_for(0.1)
    other.node.publisher._open("sensors/b", world.now).id = victim.node.publisher._streams["sensors/a"].id
    other.publish("sensors/b", numbered(50))
    world.run_for(0.1)
    victim.publish("sensors/a", [b"1"])
    world.run_for(0.1)
    assert reader.payloads == [b"0", b"1"]


def test_new_keys_end_what_they_no_longer_allow_and_nothing_else():
    world = World(keys=KEYS)
    master, sensor, viewer = (
        connected(world, "m", MASTER),
        connected(world, "s", SENSOR),
        connected(world, "view-1", VIEWER),
    )
    kept, lost = viewer.subscribe("sensors/a"), viewer.subscribe("sensors/b")
    untouched = master.node.pool.first.connection
    world.broker.set_keys(Keyring([MASTER, replace(VIEWER, subscribe=("sensors/a",))]), world.now)
    master.publish("sensors/a", [b"a"]), master.publish("sensors/b", [b"b"])
    world.run_for(1)
    assert isinstance(sensor.node.failure, WrongKey) and "s" not in clients_of(world.broker)
    assert (kept.payloads, kept.gaps, lost.payloads) == ([b"a"], [], [])
    assert (
        isinstance(lost.subscribed.failure, NotPermitted) and master.node.pool.first.connection is untouched
    )


@pytest.mark.parametrize("routing", ["advertise", "ring"])
def test_links_between_brokers_are_sealed_and_need_the_right_to_peer(routing):
    overlay, seen = Overlay([("b", "a"), ("c", "a")], keys=KEYS, routing=routing), []
    overlay.intercept = lambda sent: seen.append(sent.data)
    overlay.settle()
    reader = connected(overlay, "view-1", VIEWER, "b").subscribe("sensors/#")
    connected(overlay, "s", SENSOR, "c").publish("sensors/a", [b"the-payload"])
    overlay.run_until(lambda: reader.messages)
    assert not any(b"sensors" in data or b"the-payload" in data for data in seen)
    thief = connected(overlay, "view-1", MASTER, "a")
    overlay.run_for(1)
    assert isinstance(thief.node.failure, NotPermitted)
    if routing != "ring":  # there, only a listed name is kept at every member
        assert isinstance(connected(overlay, "s", MASTER, "a").node.failure, NotPermitted)
    overlay.links.append(("x", "a"))
    overlay.start_broker("x").set_keys(Keyring([replace(SENSOR, peer=True)]), overlay.now)
    overlay.run_for(3)
    assert [peer["problem"] for peer in overlay.status("x")["peers"]] == [
        "our key may not be used to link brokers"
    ]
    overlay.brokers["c"].set_keys(Keyring([SENSOR]), overlay.now)
    overlay.run_for(3)
    assert not overlay.brokers["c"].links.up


@pytest.mark.parametrize("links", [[], [("b", "a"), ("c", "a")]])
def test_a_durable_subscription_is_its_keys_also_after_a_restart(links):
    other = key("other", subscribe=("#",))
    overlay = Overlay(
        links, stores=True, keys=Keyring([MASTER, VIEWER, other]), routing="ring" if links else "flood"
    )
    if not links:
        overlay.start_broker("a")
    overlay.settle()
    owner = connected(overlay, "view-1", VIEWER, "a")
    owner.subscribe("sensors/a", durable="d")
    owner.close()
    overlay.kill_broker("a"), overlay.start_broker("a"), overlay.settle()
    thief, admin = connected(overlay, "thief", other, "a"), connected(overlay, "admin", MASTER, "a")

    def ask(client, name, argument=b""):
        return client.outcome(client.node.command(name, argument, overlay.now))

    for client in (thief, admin):
        assert isinstance(client.subscribe("sensors/a", durable="d").subscribed.failure, NotPermitted)
    consume = thief.node.requests.submit(
        lambda number, _: control.Consumed(number, 0, "d", []), ["t"], overlay.now
    )
    assert [thief.outcome(consume).code, ask(thief, "$delete", b"d").code] == [Code.DENIED] * 2
    assert [len(json.loads(ask(each, "$durables").body)) for each in (thief, admin)] == [0, 1]
    assert (
        connected(overlay, "view-2", VIEWER, "a").subscribe("sensors/a", durable="d").subscribed.failure
        is None
    )


def test_a_name_that_a_key_lists_is_kept_for_it_while_nobody_has_it():
    world = World(keys=KEYS)
    assert isinstance(connected(world, "view-1", SENSOR).node.failure, NotPermitted)
    assert connected(world, "view", SENSOR).node.failure is None


@pytest.mark.parametrize("routing", ["advertise", "flood", "rendezvous"])
@pytest.mark.parametrize("at", ["a", "c"])
@pytest.mark.parametrize("handling", [{}, {"to": "view-1"}])
def test_a_publisher_at_another_broker_cannot_silence_a_stream(routing, at, handling):
    overlay = Overlay([("b", "a"), ("c", "a")], keys=KEYS, routing=routing)
    overlay.settle()
    reader = connected(overlay, "view-1", VIEWER, "a").subscribe("sensors/#")
    victim, other = connected(overlay, "m", MASTER, "b"), connected(overlay, "s", SENSOR, at)
    victim.publish("sensors/a", [b"0"])
    overlay.run_for(0.2)
    other.node.publisher._open("sensors/b", overlay.now).id = victim.node.publisher._streams["sensors/a"].id
    other.publish("sensors/b", numbered(50), **handling)
    overlay.run_for(0.2)
    victim.publish("sensors/a", [b"1"])
    overlay.run_for(0.2)
    assert reader.payloads == [b"0", b"1"]
    assert not reader.gaps


def test_a_publisher_at_another_member_of_a_ring_cannot_silence_a_stream():
    overlay = Overlay([("b", "a"), ("c", "a")], keys=KEYS, routing="ring")
    overlay.settle()
    reader = connected(overlay, "view-1", VIEWER, "a").subscribe("sensors/#")
    victim, other = connected(overlay, "m", MASTER, "b"), connected(overlay, "s", SENSOR, "c")
    victim.publish("sensors/a", [b"0"])
    overlay.run_until(lambda: reader.messages)
    broker_for = other.node.pool.broker_for
    topic = next(each for n in range(99) if broker_for(each := f"sensors/{n}") is not broker_for("sensors/a"))
    other.node.publisher._open(topic, overlay.now).id = victim.node.publisher._streams["sensors/a"].id
    other.publish(topic, numbered(50))
    overlay.run_for(0.2)
    victim.publish("sensors/a", [b"1"])
    overlay.run_for(0.2)
    assert [each.payload for each in reader.messages if each.publisher == "m"] == [b"0", b"1"]
