"""Faults that users of similar systems have met. Those that need a kernel are tested with real sockets."""

from itertools import pairwise

import pytest

from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from pubsub_udp.wire.header import RETRANSMISSION
from tests.inspection import topics_of
from tests.traffic import Wiretap, numbered, packets, pair, publish_steadily

LOSSY = Faults(delay=0.002, loss=0.1, duplicate=0.02, reorder=0.05)
SEEDS = pytest.mark.parametrize("seed", range(5))


@SEEDS
@pytest.mark.parametrize("who", ["p", "s"])
def test_a_stream_goes_on_when_the_source_port_changes(who, seed):
    world = World(seed, LOSSY)
    clients = {name: world.client(name) for name in "ps"}
    reader = clients["s"].subscribe("t")
    publish_steadily(world, clients["p"], "t", numbered(500), 0.01)
    for port in (1, 2):
        world.run_for(2)
        world.move(clients[who].host, (who, port))
    world.run_until(lambda: len(reader.messages) >= 500)
    assert (reader.payloads, reader.gaps) == (numbered(500), [])
    assert not any("again" in line for line in world.log.lines)


@SEEDS
def test_clients_resume_when_the_broker_is_killed_and_back_in_200_ms(seed):
    world, publisher, reader = pair(seed, LOSSY)
    publish_steadily(world, publisher, "t", numbered(2000), 0.001)
    world.run_for(0.5)
    world.kill(world.broker_host)
    accepted = topics_of(world.broker)["t"]["published"]
    world.run_for(0.2)
    delivered = len(reader.messages)
    world.start_broker()
    world.run_until(lambda: reader.messages[-1].index == 2000)
    indices = [message.index for message in reader.messages]
    assert indices == sorted(set(indices))
    assert len(indices) + reader.missed == 2000
    # Only what died in the old broker's memory is missed, though the publisher was back first.
    assert set(range(1, 2001)) - set(indices) <= set(range(delivered + 1, accepted + 1))
    assert ("broker restarted", None) in [(gap.reason, gap.count) for gap in reader.gaps]


@SEEDS
def test_a_client_that_restarts_on_its_port_starts_clean(seed):
    world = World(seed, LOSSY)
    old, publisher = world.client("old", address=("host", 7)), world.client("p")
    old.subscribe("a")
    old.publish("b", numbered(1000, 1000))
    publish_steadily(world, publisher, "a", numbered(300), 0.01)
    world.run_for(0.1)
    world.kill(old.host)
    new = world.client("new", address=("host", 7))
    world.run_for(0.1)
    reader = new.subscribe("b")
    new.publish("b", [b"fresh"])
    world.run_for(5)
    assert [(m.topic, m.payload, m.publisher, m.index) for m in reader.messages] == [
        ("b", b"fresh", "new", 1)
    ]


def test_one_message_and_exit_at_20_percent_loss():
    world = World(0, Faults(delay=0.001, loss=0.2))
    reader = world.client("s").subscribe("t")
    for payload in numbered(200):
        publisher = world.client(f"p{payload}", address=("p", 1))
        publisher.publish("t", [payload])
        world.run_until(lambda: publisher.is_flushed, 10)  # noqa: B023
        publisher.close()
    world.run_for(5)
    assert reader.payloads == numbered(200)


def test_a_client_that_starts_first_keeps_trying():
    world = World()
    world.kill(world.broker_host)
    client = world.client("c")
    world.run_for(8)
    world.start_broker()
    world.run_until(lambda: client.node.is_connected, 1.1)
    assert client.node.pool.first.dialer.connection.path_size.size == 1400


def test_nine_subscribers_see_no_pause_when_the_tenth_is_killed():
    world = World()
    clients = [world.client(f"s{number}") for number in range(10)]
    readers = [client.subscribe("t") for client in clients]
    publish_steadily(world, world.client("p"), "t", numbered(400, 1000), 0.02)
    world.run_for(1)
    world.kill(clients[0].host)
    world.run_for(8)
    for reader in readers[1:]:
        assert reader.payloads == numbered(400, 1000)
        assert max(at - m.time for at, m in zip(reader.arrival_times, reader.messages, strict=True)) < 0.005


def test_a_small_receive_buffer_is_never_overrun():
    world = World(0, Faults(delay=0.001))
    subscriber = world.client("s", window=40)
    reader = subscriber.subscribe("t")
    message = world.random.randbytes(6_000_000)
    tap = Wiretap(world)
    world.client("p").publish("t", [message])
    world.run_until(lambda: reader.messages)
    assert reader.payloads == [message]
    times = [sent.time for sent in tap if sent.destination[0] == "s"]
    assert min(later - earlier for earlier, later in zip(times, times[42:], strict=False)) > 0.0019
    assert not any(packet.flags & RETRANSMISSION for sent in tap for packet in packets(sent))


@SEEDS
@pytest.mark.parametrize("limited", ["up", "down", "both"])
def test_a_path_that_drops_datagrams_over_1232_bytes(limited, seed):
    world = World(seed, Faults(delay=0.01, loss=0.05))
    for direction, ends in (("up", ("c", "broker")), ("down", ("broker", "c"))):
        if limited in (direction, "both"):
            world.link(*ends).faults = Faults(delay=0.01, loss=0.05, mtu=1232)
    client = world.client("c")
    reader = client.subscribe("t")
    client.publish("t", numbered(100, 5000))
    world.run_until(lambda: len(reader.messages) == 100, 10)
    assert reader.payloads == numbered(100, 5000)


@pytest.mark.parametrize(("queue_bytes", "misses"), [(1 << 20, True), (64 << 20, False)])
def test_a_subscriber_is_suspended_for_20_s_under_load(queue_bytes, misses):
    world, publisher, awake = pair(queue_bytes=queue_bytes)
    sleeper = world.client("sleeper")
    reader = sleeper.subscribe("t")
    publish_steadily(world, publisher, "t", numbered(2500, 1000), 0.01)
    world.run_for(1)
    sleeper.host.suspended = True
    world.run_for(20)
    assert len(awake.messages) >= 2099
    sleeper.host.suspended = False
    world.run_for(10)
    assert awake.payloads == numbered(2500, 1000)
    assert len(reader.messages) + reader.missed == 2500
    assert sum(message.missed for message in reader.messages) == reader.missed
    assert (reader.missed > 0) == misses


@SEEDS
def test_every_datagram_arrives_twice_some_minutes_late(seed):
    world, publisher, reader = pair(seed, Faults(delay=0.002, duplicate=1, duplicate_delay=300))
    publish_steadily(world, publisher, "t", numbered(100), 2)
    for payload in numbered(5, start=100):
        one_shot = world.client("one-shot")
        one_shot.publish("t", [payload])
        world.run_until(lambda: one_shot.is_flushed)  # noqa: B023
        one_shot.close()
        world.run_for(3)
    world.run_for(600)
    assert (sorted(reader.payloads, key=int), reader.gaps) == (numbered(105), [])
    assert not any("again" in line for line in world.log.lines)


@pytest.mark.parametrize("seed", range(25))
def test_any_mix_of_outages_restarts_and_moves_keeps_order_and_loses_nothing_in_silence(seed):
    world = World(seed, LOSSY, queue_bytes=50_000)
    clients = {name: world.client(name) for name in ("p", "q", "s", "z")}
    readers = [clients["s"].subscribe("t"), clients["z"].subscribe("#", overflow="drop")]
    random, restarted = world.random, False
    for name in "pq":
        publish_steadily(world, clients[name], "t", numbered(400, random.choice([10, 2000])), 0.08)
    for step in range(8):
        name, pause = random.choice(list(clients)), random.choice([0.1, 2, 6])
        fault = random.choice(["cut", "one way", "suspend", "move", "restart"][: 4 + seed % 2])
        world.link(name, "broker").cut = fault == "cut"
        world.link("broker", name).cut = fault in ("cut", "one way")
        clients[name].host.suspended = fault == "suspend"
        if fault == "move":
            world.move(clients[name].host, (name, step))
        if fault == "restart":
            world.start_broker()
            restarted = True
        world.run_for(pause)
        world.partition(name, "broker", cut=False)
        clients[name].host.suspended = False
    world.run_for(60)
    assert clients["p"].is_flushed and clients["q"].is_flushed
    for reader in readers:
        for name in "pq":
            messages = [message for message in reader.messages if message.publisher == name]
            assert all(int(message.payload.rstrip(b".")) == message.index - 1 for message in messages)
            for earlier, later in pairwise(messages):
                assert later.index - earlier.index - 1 == later.missed
        assert any(gap.count is None for gap in reader.gaps) == restarted
        assert restarted or len(reader.messages) + reader.missed == 800
