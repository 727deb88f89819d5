"""Each limit has a setting, a counter and a refusal that names it."""

import json

import pytest

from pubsub_udp.broker import admin as own_commands
from pubsub_udp.broker.limits import LIMITS
from pubsub_udp.broker.session import Session
from pubsub_udp.errors import Unconfirmed
from pubsub_udp.node.broker_node import REVIEW_INTERVAL
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.world import BROKER_ADDRESS, World
from pubsub_udp.wire import control, peering
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.datagram import Packet
from pubsub_udp.wire.header import MAX_MESSAGE, Kind
from pubsub_udp.wire.runs import encode_run
from tests.inspection import create_topics
from tests.traffic import numbered

REQUESTS = {
    "max_topics": lambda n: control.Creation(f"t{n}"),
    "max_client_topics": lambda n: control.Creation(f"t{n}"),
    "max_subscriptions": lambda n: control.Subscribe(0, n, [f"t{n}/#"]),
    "max_advertisements": lambda n: control.Advertise(0, f"t{n}", [""]),
    "max_commands": lambda n: control.Service(0, f"c{n}"),
    "max_filter_length": lambda n: control.Subscribe(0, n, ["t"], where="a=1" + "1" * (n // 4)),
    "max_durable": lambda n: control.Subscribe(0, n, ["t"], durable=f"d{n}"),
}


def met(broker, now):
    return {name: row["met"] for name, row in broker.status(now)["limits"].items() if row["met"]}


def test_every_limit_is_tried_here():
    others = {
        "max_clients",
        "max_peers",
        "max_streams",
        "handshake_rate",
        "total_reassembly_bytes",
        "queue_bytes",
        "total_queue_bytes",
        "total_retained_bytes",  # in log/test_retained.py
    }
    assert set(LIMITS) == set(REQUESTS) | others


@pytest.mark.parametrize("setting", REQUESTS)
def test_a_request_over_a_limit_is_refused_with_the_settings_name(setting):
    overlay = Overlay([], stores=True, **{setting: 3})
    broker, client = overlay.start_broker("b"), overlay.client("c", "b")

    def ask(n):
        request = REQUESTS[setting](n)
        return client.outcome(
            client.node.requests.submit(
                lambda number, _: request._replace(request=number), ["t"], overlay.now
            )
        )

    *accepted, refused = map(ask, range(1, 5))
    assert [each.code for each in accepted] == [Code.OK] * 3
    assert refused.code == Code.LIMIT and setting in refused.text and met(broker, overlay.now) == {setting: 1}


def test_a_clients_topics_count_when_it_publishes_and_until_they_are_dropped():
    world = World(max_client_topics=2)
    client = world.client("c")
    for topic in "abc":
        client.publish(topic, [b""])
    world.run_for(1)
    with pytest.raises(Unconfirmed, match="max_client_topics"):
        client.node.publisher.reached(client.node.publisher.mark())
    client.outcome(client.node.command("$drop", b"a", world.now))
    assert client.outcome(client.node.create_topic("d", world.now)).code == Code.OK


def test_a_refusal_that_waits_behind_earlier_batches_names_its_own_limit():
    overlay = Overlay([("a", "b")], total_queue_bytes=1, max_commands=0)
    overlay.settle()
    overlay.client("s", "b").subscribe("t")
    overlay.link("a", "b").faults = Faults(delay=0.2)
    client = overlay.client("p", "a")
    for payload in (b"taken", b"refused"):
        client.publish("t", [payload])
        overlay.run_for(0.02)
    assert "max_commands" in client.outcome(client.node.server.offer("c", overlay.now)).text
    overlay.run_until(lambda: client.is_flushed)
    with pytest.raises(Unconfirmed, match=r"1 message was .* total_queue_bytes"):
        client.node.publisher.reached(client.node.publisher.mark())


@pytest.mark.parametrize(("setting", "admitted_later"), [("max_clients", 2), ("handshake_rate", 5)])
def test_clients_over_a_limit_are_told_and_keep_trying(setting, admitted_later):
    world = World(**{setting: 2})
    clients = [world.client(f"c{n}") for n in range(5)]
    world.run_for(0.1)
    assert met(world.broker, world.now) == {setting: 3}
    assert sum("at a limit" in client.node.why_silent() for client in clients) == 3
    world.run_for(3)
    assert sum(client.node.is_connected for client in clients) == admitted_later


def test_quiet_clients_are_not_looked_at_in_each_review_and_are_still_missed_in_time(monkeypatch):
    world = World()
    client = world.client("c", keepalive=20)
    world.run_for(11)
    client.host.suspended = True
    session, away_at, looks = world.broker.core.sessions.by_name["c"], Session.away_at.fget, []
    due = session.away_at
    monkeypatch.setattr(Session, "away_at", property(lambda each: looks.append(each) or away_at(each)))
    world.run_for(30)
    assert len(looks) <= 3
    world.run_until(lambda: session.is_announced_away, within=60)
    assert due <= world.now <= due + REVIEW_INTERVAL


def test_the_streams_remembered_are_bounded():
    world = World(max_streams=4)
    client = world.client("c")
    for topic in range(10):
        client.publish(str(topic), [b""])
    world.run_until(lambda: client.is_flushed)
    assert world.broker.counters().streams == 4 and met(world.broker, world.now) == {"max_streams": 6}


@pytest.mark.parametrize("setting", ["queue_bytes", "total_queue_bytes"])
def test_a_full_queue_is_counted(setting):
    world = World(**{setting: 100_000})
    world.client("s").subscribe("t", overflow="drop").appetite = 0
    world.client("p").publish("t", numbered(100, 10_000))
    world.run_for(1)
    assert setting in met(world.broker, world.now) and world.broker.counters().queued_bytes <= 100_000


def test_the_client_that_holds_most_of_the_reassembly_is_closed_and_the_others_go_on():
    world = World(total_reassembly_bytes=40 << 20)
    reader, hog, publisher = world.client("s").subscribe("t"), world.client("hog"), world.client("p")
    world.run_for(0.1)
    connection = hog.node.pool.first.connection
    for channel in (1, 2):
        start = Packet(Kind.PUBLICATION, channel, 1, 0, 0, 0, MAX_MESSAGE, b"x")
        world.inject(encode_run(connection.id, 100 + channel, start, 100), hog.host.address, BROKER_ADDRESS)
    hog.host.suspended = True
    publisher.publish("t", [bytes(10 << 20)])
    world.run_until(lambda: reader.messages, within=1)
    assert met(world.broker, world.now) == {"total_reassembly_bytes": 1}
    assert world.broker.listener.reassembly.total == 0


def test_links_from_other_brokers_are_bounded():
    overlay = Overlay([(name, "a") for name in "bcd"], max_peers=2)
    overlay.run_for(0.5)
    assert len(overlay.brokers["a"].links.up) == 2
    assert met(overlay.brokers["a"], overlay.now) == {"max_peers": 1}


def test_a_hub_encodes_its_list_of_links_once_for_all_its_neighbours(monkeypatch):
    encode, versions = peering.LINKS.encode, []

    def noting(state):
        versions.extend([state.version] if state.name == "hub" else [])
        return encode(state)

    overlay = Overlay([(f"b{number}", "hub") for number in range(10)])
    overlay.settle()
    monkeypatch.setattr(peering.LINKS, "encode", noting)
    overlay.brokers["hub"].cluster.router.announce(leaving=False)
    assert len(versions) == 1


def test_a_deleted_or_expired_durable_subscription_makes_room_for_another():
    overlay = Overlay([], stores=True, max_durable=1, durable_expiry=1)
    broker = overlay.start_broker("b")
    for number, is_deleted in enumerate([True, False, True]):
        client = overlay.client("c", "b")
        client.subscribe("t", durable=f"d{number}")
        client.close()
        if is_deleted:
            admin = overlay.client(f"admin{number}", "b")
            assert admin.outcome(admin.node.command("$delete", b"d%d" % number, overlay.now)).code == Code.OK
        else:
            overlay.run_for(3)
    assert met(broker, overlay.now) == {}


def test_the_expired_durable_subscriptions_that_are_remembered_are_bounded():
    overlay = Overlay([], stores=True, max_durable=2, durable_expiry=0.1)
    broker = overlay.start_broker("b")
    for number in range(5):
        client = overlay.client("c", "b")
        client.subscribe("t", durable=f"d{number}")
        client.close()
        overlay.run_for(1.5)
    remembered = broker.core.log.offsets.registry.by_key.values()
    assert [each.record.durable for each in remembered] == ["d3", "d4"]


def test_gaps_without_a_count_do_not_pile_up_for_a_subscriber_that_takes_nothing():
    world = World()
    subscriber, admin = world.client("s"), world.client("admin")
    subscriber.subscribe("t")
    subscriber.host.suspended = True
    world.run_for(4)
    for _ in range(20):
        admin.outcome(admin.node.command("$drop", b"t", world.now))
        admin.outcome(admin.node.create_topic("t", world.now))
    (subscription,) = world.broker.core.subscriptions
    assert [len(feed.gaps) for feed in subscription._queues.values()] == [1]


def test_a_status_that_is_too_long_is_cut_and_keeps_its_counters(monkeypatch):
    monkeypatch.setattr(own_commands, "MAX_MESSAGE", 20_000)
    world = World(max_topics=500)
    create_topics(world.broker, (f"t{number}" for number in range(501)))
    client = world.client("c")
    pending = client.node.command("$status", b"", world.now)
    world.run_until(lambda: pending.outcome is not None)
    found = json.loads(pending.outcome.body)
    assert (len(found["topics"]), found["cut"]) == (100, {"topics": 500})
    assert found["limits"]["max_topics"]["met"] == 1


@pytest.mark.parametrize("where", [None, "wanted = 1"])
def test_a_small_queue_keeps_its_limit_whatever_the_size_of_the_batches(where):
    world = World(queue_bytes=200_000)
    subscriber = world.client("s")
    subscriber.subscribe("t", where=where, overflow="drop")
    subscriber.host.suspended = True
    world.client("p").publish("t", [bytes(1000)] * 5000, attributes={"wanted": 1})
    world.run_for(1)
    assert 100_000 < world.broker.counters().queued_bytes <= 200_000
