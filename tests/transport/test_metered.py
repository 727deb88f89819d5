"""Tests what a link that is paid for by the byte costs, and how a client behind a NAT stays in reach."""

import pytest

from pubsub_udp.broker.keys import Keyring
from pubsub_udp.client.settings import ClientSettings
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.wire.header import Kind
from tests.keys import MASTER
from tests.traffic import Wiretap, has, packets
from tests.transport.long_links import CLEAN, MONTH, LongLink, Nat


def metered(faults=CLEAN, sealed=True, **options):
    return LongLink(faults, sealed=sealed, link="metered", **options)


@pytest.mark.parametrize("delay", [0.0005, 0.3])
@pytest.mark.parametrize(("sealed", "most"), [(False, 135), (True, 170)])
def test_a_reading_every_ten_seconds_costs_little(sealed, most, delay):
    _, size = metered(Faults(delay=delay), sealed).readings(120, 10)
    assert size <= most


def test_a_reading_once_a_keep_alive_needs_no_heartbeat():
    _, size = metered().readings(30, 60)
    assert size <= 170


def test_the_confirmation_of_a_store_is_piggybacked_on_the_ack():
    world = Overlay([], stores=True, faults=CLEAN)
    world.start_broker("b")
    publisher = world.client("p", "b", link="metered")
    publisher.publish("t", [b"first"])
    world.run_for(5)
    tap = Wiretap(world)
    publisher.publish("t", [b"second"])
    world.run_for(5)
    assert publisher.is_flushed and [each.source[0] for each in tap] == ["p", "b"]


@pytest.mark.parametrize("delay", [0.0005, 0.05, 0.3])
def test_connecting_sealed_costs_under_two_and_a_half_kilobytes(delay):
    world = metered(Faults(delay=delay))
    world.far.publish("sensors/7/temp", [bytes(20)])
    world.run_for(30)
    assert world.far.is_flushed and world.take_bytes() <= 2500


@pytest.mark.parametrize("delay", [0.0005, 0.3])
@pytest.mark.parametrize("publishes", [False, True])
def test_an_outage_of_four_minutes_costs_under_six_kilobytes_and_loses_nothing(publishes, delay):
    world = metered(Faults(delay=delay))
    reader = world.near.subscribe("t")
    world.far.publish("t", [bytes(20)])
    world.run_for(5)
    world.partition("far", "broker")
    world.take_bytes()
    for _ in range(24):
        world.far.publish("t", [bytes(20)] * publishes)
        world.run_for(10)
    assert world.take_bytes() <= 6000
    world.partition("far", "broker", cut=False)
    world.run_for(35)
    assert world.far.node.is_connected and len(reader.messages) == 1 + 24 * publishes


@pytest.mark.parametrize("subscribes", [False, True])
def test_an_idle_month_costs_under_eight_megabytes(subscribes):
    world = metered()
    world.kill(world.near.host)
    if subscribes:
        world.far.subscribe("commands")
    world.run_for(100)
    world.take_bytes()
    world.run_for(1800)
    assert world.take_bytes() * MONTH / 1800 <= 8e6


def test_the_keep_alive_is_a_minute_unless_one_is_given():
    assert ClientSettings(name="c", link="metered").keepalive == 60
    assert ClientSettings(name="c", link="metered", keepalive=1.0).keepalive == 1
    assert ClientSettings(name="c").keepalive == 1


@pytest.mark.parametrize("options", [{"link": "cheap"}, {"repair": "on"}, {"repair": True}, {"link": None}])
def test_a_wrong_choice_names_the_right_ones(options):
    with pytest.raises(InvalidArgument, match="must be '"):
        ClientSettings(name="c", **options)


@pytest.mark.parametrize("chooser", ["edge", "hub"])
def test_either_broker_makes_their_link_metered(chooser):
    world = Overlay([], faults=CLEAN, keys=Keyring([MASTER]))
    world.links = [("edge", "hub")]
    for name in ("hub", "edge"):
        world.start_broker(name, **({"link": "metered"} if name == chooser else {}))
    world.run_for(10)
    tap = Wiretap(world)
    world.run_for(600)
    assert world.is_settled and 18 <= len(tap) <= 22


def test_a_large_message_makes_a_metered_link_find_its_full_size():
    world = metered(sealed=False)
    world.readings(3, 10)
    tap = Wiretap(world)
    assert world.far.node.pool.first.connection.path_size.size == 512
    world.far.publish("big", [bytes(200_000)])
    world.run_until(lambda: world.far.is_flushed)
    assert max(len(each.data) for each in tap if has(each, Kind.PUBLICATION)) == 1400


def test_one_large_message_starts_only_one_search_on_a_small_path():
    world = metered(Faults(delay=0.05, mtu=1280), sealed=False)
    world.far.publish("big", [bytes(5000)])
    world.run_for(1200)
    world.take_bytes()
    world.run_for(3600)
    assert max(len(each.data) for each in world.sent) < 100


def test_a_metered_client_does_not_back_off_from_a_broker_that_has_just_answered():
    world, lost = metered(sealed=False), []
    world.partition("far", "broker")
    world.run_for(300)

    def is_one_of_four_acceptances(sent):
        if is_lost := has(sent, Kind.CTS) and len(sent.data) >= 512 and len(lost) < 4:
            lost.append(sent.time)
        return is_lost

    world.intercept = is_one_of_four_acceptances
    world.partition("far", "broker", cut=False)
    world.run_until(lambda: world.far.node.is_connected)
    assert len(lost) == 4 and world.now - lost[0] < 4.5


def test_a_caller_retries_slowly_if_the_broker_that_it_calls_is_metered():
    world = Overlay([], faults=CLEAN)
    world.links = [("edge", "hub")]
    world.start_broker("hub", link="metered")
    world.start_broker("edge")
    world.run_for(10)
    world.partition("edge", "hub")
    world.run_for(200)
    tap = Wiretap(world)
    world.run_for(240)
    assert 0 < sum(has(each, Kind.RTS) for each in tap) <= 20


def test_a_publisher_hears_from_its_broker_while_a_confirmation_is_delayed():
    world = metered(sealed=False, broker={"queue_bytes": 1 << 20})
    reader = world.near.subscribe("t")
    reader.appetite = 0
    for second in range(100):
        world.at(world.now + second, lambda: setattr(reader, "appetite", 1))
    world.far.publish("t", [bytes(1000)] * 10_000)
    world.run_for(20)
    for _ in range(20):
        progress = world.far.node.publisher.progress()
        world.run_for(4)
        assert not world.far.is_flushed and world.far.node.publisher.progress() != progress


@pytest.mark.parametrize("answers_with_icmp", [False, True])
@pytest.mark.parametrize("keeps_port", [False, True])
@pytest.mark.parametrize(("timeout", "megabytes"), [(30, 18), (20, 37), (90, 8)])
def test_a_subscriber_behind_a_nat_shortens_its_keep_alive_as_far_as_it_must(
    timeout, megabytes, keeps_port, answers_with_icmp
):
    world = metered()
    reader = world.far.subscribe("commands")
    Nat(world, timeout, keeps_port, answers_with_icmp)
    world.run_for(200)
    world.take_bytes()
    world.run_for(600)
    assert world.take_bytes() * MONTH / 600 <= megabytes * 1e6
    for wait in (17, 33, 48, 59):
        world.run_for(wait)
        world.near.publish("commands", [b"%d" % wait])
        world.run_for(0.1)
        assert reader.payloads[-1] == b"%d" % wait


def test_a_publisher_behind_a_nat_keeps_its_long_keep_alive():
    world = metered(sealed=False)
    Nat(world, 30, keeps_port=False)
    world.run_for(600)
    assert sum(has(each, Kind.HEARTBEAT) for each in world.sent) <= 10 and world.far.node.is_connected
    assert not any(has(each, Kind.RTS) for each in world.sent[4:])


def test_loss_and_outages_are_not_taken_for_a_nat():
    world = metered(Faults(delay=0.05, loss=0.05), sealed=False)
    world.far.subscribe("commands")
    world.kill(world.near.host)
    world.run_for(40)
    world.partition("far", "broker")
    world.run_for(50)
    world.partition("far", "broker", cut=False)
    world.run_for(1800)
    asked = {packet.body for each in world.sent for packet in packets(each) if packet.kind == Kind.IDLE_PROBE}
    assert asked == {(54_000).to_bytes(4)}


def test_an_idle_client_keeps_its_connections_to_a_ring():
    """Its first datagram only acknowledges the ring's view, so no answer to that is owed."""
    world = Overlay([("a", "b")], routing="ring", link="metered")
    world.settle()
    world.client("p", "a", link="metered")
    world.run_for(5)
    tap = Wiretap(world)
    world.run_for(300)
    sent = [each for each in tap if each.source[0] == "p"]
    assert sent and all(has(each, Kind.HEARTBEAT) for each in sent)
