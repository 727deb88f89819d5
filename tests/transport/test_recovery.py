import pytest

from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from pubsub_udp.transport import numbering
from pubsub_udp.wire.datagram import decode_datagram
from pubsub_udp.wire.header import MAX_MESSAGE, RETRANSMISSION, SEQUENCE_MASK, UNNUMBERED, Kind
from tests.traffic import Wiretap, has, numbered, packets, pair, publish_steadily, to_broker

BAD_LINKS = [
    Faults(delay=0.001, loss=0.2, duplicate=0.05, reorder=0.1),
    Faults(delay=0.02, jitter=0.01, loss=0.1, burst=5, bandwidth=5e6),
    Faults(delay=0.005, reorder=0.5, duplicate=0.5, duplicate_delay=1),
    Faults(delay=0.001, loss=0.4),
]


def resent(tap):
    return [packet for sent in tap for packet in packets(sent) if packet.flags & RETRANSMISSION]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("faults", BAD_LINKS)
def test_messages_of_every_size_come_in_order_and_once(faults, seed):
    world = World(seed, faults)
    readers = [world.client(name).subscribe("#") for name in ("s1", "s2")]
    sent = {}
    for name in ("p1", "p2"):
        client = world.client(name)
        for topic in ("a", "b"):
            sizes = [world.random.choice([0, 1, 60, 60, 60, 1300, 1400, 9000]) for _ in range(60)]
            sent[name, topic] = [world.random.randbytes(size) for size in sizes]
            publish_steadily(world, client, topic, sent[name, topic], 0.002)
    world.run_until(lambda: all(len(reader.messages) >= 240 for reader in readers), 600)
    world.run_for(5)
    for reader in readers:
        got = {key: [m.payload for m in reader.messages if (m.publisher, m.topic) == key] for key in sent}
        assert (got, reader.gaps) == (sent, [])


def test_datagrams_are_small_numbered_without_holes_and_all_acknowledged():
    world = World()
    tap = Wiretap(world)
    world.client("p").publish("t", numbered(100, 3000))
    world.run_for(0.5)
    assert max(len(sent.data) for sent in tap) == 1400
    ordinary = [sent for sent in tap if packets(sent)[0].kind not in UNNUMBERED]
    for direction in (True, False):
        numbers = [decode_datagram(sent.data).number for sent in ordinary if to_broker(sent) == direction]
        assert numbers == list(range(1, len(numbers) + 1))
    world.run_for(0.4)
    assert not resent(tap)


def test_only_what_was_lost_is_sent_again_and_a_nak_asks_for_it():
    world, publisher, reader = pair()
    third = lambda sent: to_broker(sent) and packets(sent)[0].offset == 2 * 1351  # noqa: E731
    tap = Wiretap(world, third, times=1)
    publisher.publish("t", [bytes(12_000)])
    world.run_until(lambda: reader.messages)
    assert [(packet.offset, len(packet.body)) for packet in resent(tap)] == [(2 * 1351, 1351)]
    assert sum(has(sent, Kind.NAK) for sent in tap) == 1


def test_a_lost_last_packet_is_resent_within_three_milliseconds_on_a_lan():
    world, publisher, reader = pair(0, Faults(delay=0.0001))
    tap = Wiretap(world, lambda sent: has(sent, Kind.PUBLICATION), times=1)
    publisher.publish("t", [b"alone"])
    world.run_until(lambda: reader.messages)
    assert world.now - tap.lost[0].time < 0.003


@pytest.mark.parametrize("towards_broker", [True, False])
def test_a_lost_packet_delays_no_other_topic_on_its_connection(towards_broker):
    world, publisher, reader = pair(0, Faults(delay=0.02), topic="#")
    Wiretap(world, lambda sent: to_broker(sent) == towards_broker and b"unlucky" in sent.data, times=3)
    started = world.now
    publisher.publish("a", [b"unlucky"])
    world.at(started + 0.001, lambda: publisher.publish("a", [b"behind it"]))
    world.at(started + 0.002, lambda: publisher.publish("b", [b"other topic"]))
    world.run_until(lambda: len(reader.messages) == 3)
    assert reader.payloads == [b"other topic", b"unlucky", b"behind it"]
    assert reader.arrival_times[0] == pytest.approx(started + 0.002 + 0.04)


def test_a_lone_message_leaves_at_once_and_waiting_ones_share_a_datagram():
    world, publisher, reader = pair(topic="#")
    tap, started = Wiretap(world), world.now
    publisher.publish("a", numbered(20))
    publisher.publish("b", numbered(20))
    world.run_until(lambda: len(reader.messages) == 40)
    assert [sent.time for sent in tap if to_broker(sent) and has(sent, Kind.PUBLICATION)] == [started]


def test_the_largest_messages_interleave_without_deadlock_and_small_ones_pass_them():
    world, publisher, reader = pair(0, Faults(delay=0.001, loss=0.02), topic="#")
    big = world.random.randbytes(MAX_MESSAGE)
    for topic in "abcde":
        publisher.publish(topic, [big])
    publisher.publish("small", [b"x"])
    world.run_until(lambda: len(reader.messages) == 6)
    assert reader.payloads == [b"x", *[big] * 5]


def test_sequences_wrap(monkeypatch):
    monkeypatch.setattr(numbering, "FIRST_SEQUENCE", SEQUENCE_MASK - 20)
    world, publisher, reader = pair(0, BAD_LINKS[0])
    tap = Wiretap(world)
    publish_steadily(world, publisher, "t", numbered(200), 0.001)
    world.run_until(lambda: len(reader.messages) == 200)
    assert reader.payloads == numbered(200)
    assert {0, SEQUENCE_MASK} <= {
        p.sequence for sent in tap for p in packets(sent) if p.kind == Kind.PUBLICATION
    }


def test_reordering_alone_causes_few_retransmissions():
    world, publisher, _ = pair(0, Faults(delay=0.01, reorder=0.2))
    tap = Wiretap(world)
    publish_steadily(world, publisher, "t", numbered(1000), 0.001)
    world.run_for(2)
    assert len([packet for packet in resent(tap) if packet.kind == Kind.PUBLICATION]) < 60


def test_a_message_is_dated_by_its_age_even_if_it_was_resent():
    world, publisher, reader = pair(0, Faults(delay=0.05))
    Wiretap(world, lambda sent: has(sent, Kind.PUBLICATION), times=2)
    started = world.now
    publisher.publish("t", [b"x"])
    world.run_until(lambda: reader.messages)
    assert world.now > started + 0.5
    assert reader.messages[0].time == pytest.approx(started, abs=0.001)


@pytest.mark.parametrize("pause", [0.5, 2, 100])
@pytest.mark.parametrize("who", ["publisher", "broker", "subscriber"])
def test_a_pause_of_a_process_does_not_make_the_next_loss_slow(who, pause):
    world = World()
    subscriber, publisher = world.client("s", keepalive=60), world.client("p", keepalive=60)
    reader = subscriber.subscribe("t")
    host = {"publisher": publisher.host, "broker": world.broker_host, "subscriber": subscriber.host}[who]
    for _ in range(3):
        publisher.publish("t", [b"before"])
        world.run_for(0.0001)
        host.suspended = True
        world.run_for(pause)
        host.suspended = False
        world.run_for(0.1)
    seen = set()
    Wiretap(
        world, lambda sent: b"after" in sent.data and sent.source not in seen and not seen.add(sent.source)
    )
    publisher.publish("t", [b"after"])
    world.run_until(lambda: b"after" in reader.payloads, 0.1)
    assert len(seen) == 2


def test_a_path_that_really_becomes_slow_is_believed():
    world, publisher, _ = pair()
    world.set_faults(Faults(delay=0.3))
    publish_steadily(world, publisher, "t", numbered(100), 0.1)
    world.run_for(10)
    assert publisher.node.pool.first.dialer.connection.rtt.smoothed == pytest.approx(0.6, rel=0.05)


def test_a_brokers_pause_during_the_handshake_does_not_slow_the_rest_of_it():
    world = World()
    world.broker_host.suspended = True
    client = world.client("c")
    world.run_for(8)
    Wiretap(world, lambda sent: len(sent.data) == 1400, times=1)
    world.broker_host.suspended = False
    world.run_until(lambda: client.node.is_connected, 1.1)


def test_a_publisher_of_many_topics_sends_some_at_a_time_and_the_rest_gather():
    world, publisher, reader = pair(topic="#")
    core, topics = publisher.node, [f"t{number}" for number in range(500)]
    publisher.publish("t0", [bytes(1000)] * 1000)  # opens the window, which is then no limit
    world.run_for(1)
    tap = Wiretap(world)
    for _ in range(20):
        for topic in topics:
            core.publisher.publish(topic, b"x", None, world.now)
        world.wake(publisher.host)
        world.run_for(0)
    world.run_until(lambda: len(reader.messages) == 11_000)
    batches = sum(each.kind == Kind.PUBLICATION for sent in tap if to_broker(sent) for each in packets(sent))
    assert batches < 1000
