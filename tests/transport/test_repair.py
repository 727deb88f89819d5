"""Tests what forward error correction gains on long lossy links, and where it stays off."""

from dataclasses import replace
from statistics import median

import pytest

from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.transport.repair import TRIAL_SAMPLES
from pubsub_udp.wire.handshake import Capability
from pubsub_udp.wire.header import REDUNDANT, Kind
from pubsub_udp.wire.packet import IS_COMPACT
from tests.traffic import Wiretap, packets, publish_steadily
from tests.transport.long_links import BURSTY, CELLULAR, SATELLITE, LongLink, p99


def is_repair(packet):
    return packet.kind == Kind.REPAIR or bool(packet.flags & IS_COMPACT and packet.flags & REDUNDANT)


def repair_in(tap):
    return [packet for sent in tap for packet in packets(sent) if is_repair(packet)]


@pytest.mark.parametrize(
    ("faults", "interval", "repair", "longest", "most_bytes"),
    [
        (CELLULAR, 0.05, None, 0.126, 192),
        (SATELLITE, 0.1, None, 0.632, 220),
        (BURSTY, 0.05, None, 0.242, 274),
        (CELLULAR, 0.05, "max", 0.0625, 384),
        (SATELLITE, 0.1, "max", 0.375, 440),
    ],
)
def test_readings_come_sooner_than_a_resend_could_bring_them(faults, interval, repair, longest, most_bytes):
    runs = [LongLink(faults, seed, repair=repair).readings(600, interval) for seed in range(3)]
    assert median(p99(latencies) for latencies, _ in runs) <= longest
    assert median(size for _, size in runs) <= most_bytes


@pytest.mark.parametrize("downwards", [False, True])
@pytest.mark.parametrize("size", [20, 500, 3000])
def test_it_works_sealed_in_both_directions_and_for_records_of_any_size(size, downwards):
    def late(repair):
        world = LongLink(SATELLITE, sealed=True, repair=repair)
        latencies, _ = world.readings(150, 0.5, size, downwards)
        assert world.reader.payloads == [bytes(size)] * 150
        return sum(each > 0.85 for each in latencies)

    assert late("auto") <= late("off") / 3


@pytest.mark.parametrize("size", [20, 500])
def test_auto_adds_at_most_its_share_of_bytes(size):
    def upwards(repair):
        world = LongLink(replace(SATELLITE, loss=0.3), repair=repair)
        tap = Wiretap(world)
        world.readings(200, 0.1, size)
        return sum(len(each.data) + 28 for each in tap if each.source[0] == "far")

    assert upwards("auto") < 2.5 * upwards("off")


@pytest.mark.parametrize(
    ("faults", "options"),
    [
        (Faults(delay=0.05), {}),
        (Faults(delay=0.05, reorder=0.02), {"repair": "off"}),
        (Faults(delay=0.002, loss=0.1), {}),
        (CELLULAR, {"repair": "off", "broker": {"repair": "max"}}),
        (CELLULAR, {"broker": {"repair": "off"}}),
        (CELLULAR, {"repair": "max", "capabilities": Capability.COMPACT}),
        (CELLULAR, {"repair": "max", "capabilities": 0}),
    ],
)
def test_there_is_none_on_a_clean_link_on_a_short_one_or_without_consent(faults, options):
    world = LongLink(faults, **options)
    tap = Wiretap(world)
    world.readings(200, 0.05)
    assert not repair_in(each for each in tap if "far" in (each.source[0], each.destination[0]))


def test_a_clients_choice_outweighs_its_brokers():
    world = LongLink(CELLULAR, repair="auto", broker={"repair": "off"})
    tap = Wiretap(world)
    world.readings(200, 0.05, downwards=True)
    assert repair_in(each for each in tap if each.destination[0] == "far")


def test_a_very_long_path_is_protected_only_until_it_has_proved_clean():
    world = LongLink(Faults(delay=0.3))
    tap = Wiretap(world)
    world.readings(200, 0.1)
    with_repair = [each for each in tap if repair_in([each])]
    assert 0 < len(with_repair) < TRIAL_SAMPLES + 15 and with_repair[-1].time < world.times[40]


def test_bulk_gets_none():
    world = LongLink(replace(CELLULAR, bandwidth=2e6))
    world.readings(100, 0.05)
    world.far.publish("sensors/7/temp", [bytes(1000)] * 1000)
    world.run_for(0.5)
    tap = Wiretap(world)
    world.run_for(2)
    assert len(tap) > 400 and not repair_in(tap)


def test_an_outage_is_not_taken_for_loss():
    world = LongLink(Faults(delay=0.05), keepalive=10)
    world.at(world.now + 6, lambda: world.partition("far", "broker"))
    world.at(world.now + 8, lambda: world.partition("far", "broker", cut=False))
    tap = Wiretap(world)
    world.readings(200, 0.05)
    assert not repair_in(each for each in tap if each.time > world.times[160])


def test_a_repaired_loss_still_counts_as_a_loss_and_is_not_resent():
    world = LongLink(Faults(delay=0.05), repair="max")
    world.readings(5, 0.5)
    tap = Wiretap(
        world, lambda sent: sent.source[0] == "far" and packets(sent)[-1].kind == Kind.PUBLICATION, 1
    )
    world.far.publish("sensors/7/temp", [b"lost once"])
    world.run_for(0.06)
    assert world.reader.payloads[-1] == b"lost once"
    world.run_for(0.9)
    assert world.far.node.statistics()["datagrams_lost"] == 1
    assert not any(packet.flags & 0x04 for sent in tap for packet in packets(sent))


@pytest.mark.parametrize("routing", ["advertise", "ring"])
def test_links_between_brokers_are_repaired_too(routing):
    def late(repair):
        world = Overlay([("edge", "hub")], routing=routing, repair=repair)
        world.link("edge", "hub").faults = world.link("hub", "edge").faults = Faults(delay=0.05)
        world.settle()
        reader, publisher = world.client("s", "hub").subscribe("t"), world.client("p", "edge")
        publisher.publish("t", [b""])
        world.run_for(2)
        world.link("edge", "hub").faults = world.link("hub", "edge").faults = CELLULAR
        times = [world.now + 0.05 * each for each in range(400)]
        publish_steadily(world, publisher, "t", [bytes(20)] * 400, 0.05)
        confirmed = []
        for time in times:
            world.at(time + 0.225, lambda: confirmed.append(publisher.node.publisher._streams["t"].confirmed))
        world.run_for(25)
        assert len(reader.messages) == 401
        return sum(count < index + 2 for index, count in enumerate(confirmed))

    assert late("auto") <= late("off") / 3


@pytest.mark.parametrize("downwards", [False, True])
@pytest.mark.parametrize("size", [20, 600])
def test_a_client_that_moves_from_a_short_path_to_a_long_one_gets_repair(size, downwards):
    world = LongLink(Faults(delay=0.001))
    world.run_for(3)
    world.set_link(CELLULAR)
    world.move(world.far.host, ("far", 50_000))
    world.run_for(10)
    latencies, _ = world.readings(1000, 0.05, size, downwards)
    assert p99(latencies) < 0.15


def test_repair_goes_on_while_heavy_loss_is_on_trial():
    latencies, _ = LongLink(replace(SATELLITE, loss=0.14), repair="max").readings(400, 0.1)
    assert p99(latencies) < 0.45
