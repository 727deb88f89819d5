"""Tests which connections use the compact form, and what it saves."""

import pytest

from pubsub_udp.sim.faults import Faults
from pubsub_udp.transport.confirmations import MAX_PIGGYBACKED
from pubsub_udp.transport.parameters import BINDINGS_FROM_A_BROKER
from pubsub_udp.wire.abridged import BINDS
from pubsub_udp.wire.ack import ack_in
from pubsub_udp.wire.datagram import is_compact
from pubsub_udp.wire.header import ABRIDGED, Kind
from tests.traffic import Wiretap, has, packets
from tests.transport.long_links import LongLink

CLEAN = Faults(delay=0.05)


def on_the_link(tap):
    return [each for each in tap if "far" in (each.source[0], each.destination[0])]


def test_each_hop_uses_the_form_that_both_of_its_ends_have():
    world = LongLink(CLEAN, capabilities=0)
    tap = Wiretap(world)
    world.readings(5, 0.5)
    assert {(each.source[0], is_compact(each.data)) for each in tap if each.destination[0] == "broker"} == {
        ("far", False),
        ("near", True),
    }
    assert not any(is_compact(each.data) for each in on_the_link(tap))


def test_a_lone_reading_costs_two_datagrams():
    world = LongLink(CLEAN)
    world.readings(2, 0.5)
    tap = Wiretap(world)
    world.far.publish("sensors/7/temp", [bytes(20)])
    world.run_until(lambda: world.far.is_flushed)
    world.run_for(0.5)
    data, answer = on_the_link(tap)
    assert packets(data)[-1].flags & ABRIDGED and ack_in(packets(answer)[0]).confirmations == [(1, 3)]


@pytest.mark.parametrize("lost", [1, 3])
def test_a_confirmation_in_a_lost_ack_comes_again(lost):
    world = LongLink(CLEAN, keepalive=60, repair="off")
    Wiretap(world, lambda sent: sent.destination[0] == "far", lost)
    world.far.publish("t", [b""])
    world.run_until(lambda: world.far.is_flushed, 5)


def test_confirmations_beyond_those_that_are_piggybacked_are_sent_by_themselves():
    world = LongLink(CLEAN)
    tap = Wiretap(world)
    for number in range(3 * MAX_PIGGYBACKED):
        world.far.publish(f"t/{number}", [b""])
    world.run_until(lambda: world.far.is_flushed, 0.3)
    world.run_for(3)
    acks = [
        ack_in(packets(each)[0])
        for each in on_the_link(tap)
        if each.source[0] == "broker" and has(each, Kind.ACK)
    ]
    assert max(len(each.confirmations) for each in acks) == MAX_PIGGYBACKED and not acks[-1].confirmations


def test_more_publishers_than_bindings_share_a_channel():
    world = LongLink(Faults(delay=0.01, loss=0.1, reorder=0.2))
    reader, names = world.far.subscribe("t"), [f"p{number}" for number in range(BINDINGS_FROM_A_BROKER + 10)]
    publishers = [world.client(name) for name in names]
    for index in range(3):
        for name, publisher in zip(names, publishers, strict=True):
            publisher.publish("t", [f"{name} {index + 1}".encode()])
        world.run_for(1)
    world.run_until(lambda: len(reader.messages) == 3 * len(names))
    assert all(each.payload.decode() == f"{each.publisher} {each.index}" for each in reader.messages)


def test_names_are_repeated_within_a_small_share_of_the_bytes():
    world = LongLink(CLEAN, keepalive=60)
    tap = Wiretap(world)
    _, size = world.readings(300, 15)
    names = [packet for each in on_the_link(tap) for packet in packets(each) if packet.kind == Kind.CREATION]
    assert len(names) >= 3 and sum(len(each.body) for each in names) < 0.02 * 300 * size


def test_a_steady_flow_on_a_long_path_gets_an_ack_for_every_second_datagram():
    world = LongLink(CLEAN)
    tap = Wiretap(world)
    world.readings(101, 0.05)
    assert world.now - world.times[-1] < 0.2
    assert sum(each.source[0] == "broker" for each in on_the_link(tap)) <= 55


def test_a_publisher_that_waits_for_each_confirmation_is_not_slowed():
    world = LongLink(CLEAN)
    start = world.now
    for _ in range(10):
        world.far.publish("t", [b""])
        world.run_until(lambda: world.far.is_flushed)
    assert world.now - start < 1.01


def test_a_busy_channel_names_its_stream_several_times_a_second():
    world = LongLink(Faults(delay=0.001))
    tap = Wiretap(world)
    _, size = world.readings(1000, 0.002)
    sent = [packet for each in tap if each.source[0] == "far" for packet in packets(each)]
    bindings = [each for each in sent if each.kind == Kind.PUBLICATION and each.body[0] & BINDS]
    assert len(bindings) >= 20 and len(bindings) * len(b"stream id far") < 0.01 * 1000 * size
