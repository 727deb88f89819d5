from contextlib import suppress
from random import Random

import pytest

from pubsub_udp.errors import Refused, Replaced, Unconfirmed
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.network import Intercepted
from pubsub_udp.sim.world import BROKER_ADDRESS, World
from pubsub_udp.transport.records import Record
from pubsub_udp.wire.datagram import decode_datagram, encode_plain
from pubsub_udp.wire.handshake import CTS, RTS, Rts, Verdict
from pubsub_udp.wire.header import Kind
from tests.inspection import clients_of
from tests.traffic import Wiretap, has, numbered, packets, pair, publish_steadily, to_broker

STRANGER = ("stranger", 1)


def rts(size=1200, **values):
    return encode_plain(
        Kind.RTS, 0, 5, 1, 0, RTS.encode(Rts("x", 1, 1000, 1000, 10, **values)).ljust(size - 29, b"\0")
    )


def test_a_connection_opens_with_a_cookie_and_padded_packets():
    world = World()
    tap = Wiretap(world)
    client = world.client("c")
    world.run_until(lambda: client.node.is_connected)
    assert [(packets(sent)[0].kind, len(sent.data)) for sent in tap] == [
        (2, 512),
        (3, 101),
        (2, 1400),
        (3, 1400),
    ]


@pytest.mark.parametrize(
    "data", [rts(), rts(512), rts(100), rts(cookie=b"x" * 24), encode_plain(Kind.HEARTBEAT, 0, 5, 1, 0)]
)
def test_an_unproven_address_costs_no_state_and_draws_no_more_bytes_than_it_sent(data):
    world = World()
    tap = Wiretap(world)
    world.inject(data, STRANGER, BROKER_ADDRESS)
    world.run_for(30)
    assert sum(len(sent.data) for sent in tap) <= len(data)
    assert not world.broker.listener.peers
    assert not clients_of(world.broker)


def test_another_version_is_refused():
    world = World()
    tap = Wiretap(world)
    world.inject(rts(version=2), STRANGER, BROKER_ADDRESS)
    world.run_for(1)
    assert CTS.decode(packets(tap[0])[0].body).verdict == Verdict.REFUSE


@pytest.mark.parametrize("lateness", [0.5, 60])
def test_a_late_copy_of_an_old_rts_revives_nothing(lateness):
    world = World()
    tap = Wiretap(world)
    old = world.client("c")
    world.run_until(lambda: old.node.is_connected)
    old.close()
    copies = [sent for sent in tap if has(sent, Kind.RTS)]
    successor = world.client("c")
    reader = successor.subscribe("t")
    for sent in copies:
        world.inject(sent.data, sent.source, sent.destination, lateness)
    world.run_for(lateness + 5)
    assert list(world.broker.listener.peers) == [successor.node.pool.first.dialer.connection.id]
    assert (successor.node.failure, reader.gaps) == (None, [])


@pytest.mark.parametrize("hears_of_it", [True, False])
def test_a_second_client_of_one_name_replaces_the_first_for_good(hears_of_it):
    world = World()
    first = world.client("twin", address=("a", 1))
    first.subscribe("t")
    world.partition("a", "broker", cut=not hears_of_it)
    second = world.client("twin", address=("b", 1))
    reader = second.subscribe("t")
    world.run_for(5)
    world.partition("a", "broker", cut=False)
    world.client("p").publish("t", [b"x"])
    world.run_for(5)
    assert isinstance(first.node.failure, Replaced)
    assert (second.node.failure, reader.payloads, reader.gaps) == (None, [b"x"], [])


def test_a_full_broker_says_so_and_admits_the_client_later():
    world = World(max_clients=1)
    first = world.client("a")
    first.subscribe("t")
    second = world.client("b")
    world.run_for(3)
    assert "limit" in second.node.why_silent()
    first.close()
    world.run_until(lambda: second.node.is_connected)


def test_an_idle_connection_lives_on_one_heartbeat_for_each_keepalive():
    world = World()
    client = world.client("c", keepalive=15)
    client.subscribe("t")
    world.run_for(1)
    connection, tap = client.node.pool.first.dialer.connection, Wiretap(world)
    world.run_for(300)
    assert client.node.pool.first.dialer.connection is connection
    assert [packets(sent)[-1].kind for sent in tap] == [Kind.HEARTBEAT, Kind.ACK] * 20


def test_a_client_that_closes_is_forgotten_at_once():
    world, publisher, _ = pair()
    publisher.publish("t", [b"x"])
    world.run_until(lambda: publisher.is_flushed)
    publisher.close()
    assert clients_of(world.broker) == ["s"]
    world.run_for(0.3)  # the connection lingers, to acknowledge a repeated CLOSE
    assert (len(world.broker.listener.peers), world.broker.counters().streams) == (1, 0)


def test_every_repeat_of_a_close_brings_the_final_ack():
    world, publisher, _ = pair()
    publisher.publish("t", [b"x"])
    world.run_until(lambda: publisher.is_flushed)
    tap = Wiretap(world, lambda sent: has(sent, Kind.CLOSE), times=2)
    publisher.close()
    world.run_for(0.3)
    closes = [[packet.kind for packet in packets(sent)] for sent in tap if has(sent, Kind.CLOSE)]
    assert len(closes) > 2
    assert closes == [[Kind.ACK, Kind.CLOSE]] * len(closes)


def test_a_path_that_shrinks_in_mid_message_falls_back_and_recovers_later():
    world, publisher, reader = pair(0, Faults(delay=0.005, bandwidth=20e6))
    message = world.random.randbytes(2_000_000)
    publisher.publish("t", [message])
    world.run_for(0.3)
    connection = publisher.node.pool.first.dialer.connection
    world.set_faults(Faults(delay=0.005, bandwidth=20e6, mtu=1232))
    world.run_until(lambda: reader.messages, 10)
    assert reader.payloads == [message]
    assert (publisher.node.pool.first.dialer.connection, connection.path_size.size) == (connection, 1200)
    world.set_faults(Faults(delay=0.005))
    world.run_until(lambda: connection.path_size.size == 1400)


def test_neither_side_exceeds_the_clients_mtu():
    world = World(0, Faults(delay=0.001, loss=0.1))
    tap = Wiretap(world)
    client = world.client("c" * 255, address=("c", 1), mtu=512)
    reader = client.subscribe("t" * 255)
    client.publish("t" * 255, numbered(50, 2000))
    world.run_until(lambda: len(reader.messages) == 50)
    assert max(len(sent.data) for sent in tap) == 512


def test_a_copy_from_another_address_does_not_move_the_connection():
    world, publisher, reader = pair()

    def race(sent):
        if sent.source[0] == "s":
            world.inject(sent.data, STRANGER, BROKER_ADDRESS)
        return False

    tap = Wiretap(world, race)
    publish_steadily(world, publisher, "t", numbered(50), 0.01)
    world.run_for(1)
    assert reader.payloads == numbered(50)
    assert {packets(sent)[0].kind for sent in tap if sent.destination == STRANGER} == {Kind.CHALLENGE}


def test_unknown_types_leave_no_hole():
    world, publisher, reader = pair()
    publisher.publish("t", [b"before"])
    world.run_for(0.1)
    outbound = publisher.node.pool.first.dialer.connection.outbound
    channel = outbound._channels[1]
    channel._taken.extend(Record(63, bytes(30_000), world.now) for _ in range(10))
    outbound.notify(62, 1, b"news")
    publisher.node.pool.first.dialer.connection.send_control(61, b"?", world.now)
    publisher.publish("t", [b"after"])
    assert publisher.outcome(publisher.node.create_topic("new", world.now)).code == 0
    world.run_for(0.1)
    assert reader.payloads == [b"before", b"after"]


def test_a_peer_that_ignores_credit_is_closed_and_told_why():
    world = World(queue_bytes=1000)
    world.client("s").subscribe("t").appetite = 0
    publisher = world.client("p")
    publisher.publish("t", numbered(5000, 1000))
    world.run_for(1)
    publisher.node.pool.first.dialer.connection.outbound.on_credit(1, 1 << 60)
    world.run_for(1)
    assert isinstance(publisher.node.failure, Refused)
    assert "past its credit" in str(publisher.node.failure)


def test_malformed_truncated_and_oversized_datagrams_are_counted_and_disturb_nothing():
    world, publisher, reader = pair()
    random, spoiled = Random(1), {True: 0, False: 0}

    def spoil(sent):
        # They come from the peer's own address, and ahead of the intact datagram.
        for data in (
            sent.data[:-1],
            sent.data[: random.randrange(6)],
            sent.data.ljust(1401),
            sent.data + b"x",
        ):
            world.inject(data, sent.source, sent.destination)
            spoiled[to_broker(sent)] += 1
        return False

    Wiretap(world, spoil)
    publish_steadily(world, publisher, "t", numbered(100, 2000), 0.002)
    world.run_for(0.9)
    assert reader.payloads == numbered(100, 2000)
    assert world.broker.listener.drops.malformed == spoiled[True] > 1000
    assert publisher.node.drops.malformed > 100
    assert not any("again" in line for line in world.log.lines)


@pytest.mark.parametrize("seed", range(5))
def test_damaged_copies_from_a_stranger_disturb_no_connection(seed):
    world, publisher, reader = pair(seed)

    def damage(sent):
        if sent.destination != STRANGER:
            data = bytearray(sent.data)
            data[world.random.randrange(min(len(data), 80))] = world.random.randrange(256)
            world.inject(bytes(data), STRANGER, sent.destination)
        return False

    Wiretap(world, damage)
    publish_steadily(world, publisher, "t", numbered(300), 0.002)
    world.run_for(2)
    assert (reader.payloads, reader.gaps) == (numbered(300), [])
    assert not any("again" in line for line in world.log.lines)


@pytest.mark.parametrize("seed", range(10))
def test_a_client_whose_datagrams_are_damaged_harms_only_itself(seed):
    world, publisher, reader = pair(seed)
    faulty = world.client("faulty")
    faulty.subscribe("own")

    def damage(sent):
        if "faulty" not in (sent.source[0], sent.destination[0]) or world.random.random() < 0.7:
            return False
        data = bytearray(sent.data)
        data[world.random.randrange(min(len(data), 130))] ^= 1 << world.random.randrange(8)
        world.inject(bytes(data), sent.source, sent.destination)
        return True

    Wiretap(world, damage)
    publish_steadily(world, faulty, "own", numbered(300, 700), 0.01)
    publish_steadily(world, publisher, "t", numbered(300), 0.01)
    faulty.host.before_poll = forgiving(faulty.host.before_poll)
    world.run_for(5)
    assert reader.payloads == numbered(300)


def forgiving(turn):
    def take_turn():
        with suppress(Unconfirmed):
            turn()

    return take_turn


def test_a_restart_is_noticed_within_a_round_trip():
    world, publisher, _ = pair(0, Faults(delay=0.01))
    old_id = publisher.node.pool.first.dialer.connection.id
    world.start_broker()
    tap, started = Wiretap(world), world.now
    publisher.publish("t", [b"x"])
    world.run_until(lambda: not publisher.node.is_connected)
    assert world.now - started == pytest.approx(0.02)
    assert [decode_datagram(sent.data).connection for sent in tap if has(sent, Kind.RESET)] == [old_id]


def test_an_answer_that_is_dated_before_its_question_gives_no_round_trip():
    world = World()
    client = world.client("c")
    receive = client.node.receive
    client.host.node = Intercepted(client.node, receive=lambda *read: receive(*read[:3], read[3] - 0.005))
    client.publish("t", [b"x"])
    world.run_until(lambda: client.is_flushed, within=1)
    assert client.node.pool.first.connection.rtt.minimum > 0
