"""Tests links that are very lossy, very slow, or take only small datagrams."""

import pytest

from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.transport.congestion import MIN_WINDOW
from pubsub_udp.wire.header import Kind
from tests.inspection import peer_of
from tests.traffic import Wiretap, has
from tests.transport.long_links import LongLink


@pytest.mark.parametrize("loss", [0.18, 0.25])
def test_bulk_does_not_collapse_under_heavy_random_loss(loss):
    world = LongLink(Faults(delay=0.02, loss=loss, bandwidth=20e6, queue_time=0.04))
    reader, world.on_send = world.near.subscribe("t"), None
    world.far.publish("t", [bytes(1024)] * 12_000)
    world.run_for(5)
    assert len(reader.messages) * 1024 * 8 / 5 > 0.6 * 20e6


def test_heavy_loss_that_a_smaller_window_cures_is_still_congestion():
    world = LongLink(Faults(delay=0.02, bandwidth=10e6, queue_time=0.001))
    world.near.subscribe("t")
    world.far.publish("t", [bytes(1024)] * 8000)
    world.run_for(6)
    counts = world.link("far", "broker").counts
    assert counts.dropped < 0.15 * counts.received


@pytest.mark.parametrize("downwards", [False, True])
@pytest.mark.parametrize(("queue_time", "size"), [(0.3, 1024), (2, 100_000), (30, 1024), (30, 20)])
def test_a_backlog_on_a_thin_link_neither_breaks_it_nor_starves_an_alarm(queue_time, size, downwards):
    world = LongLink(Faults(delay=0.05, bandwidth=50e3, queue_time=queue_time))
    publisher, subscriber = (world.near, world.far) if downwards else (world.far, world.near)
    backlog, alarms, times = subscriber.subscribe("backlog"), subscriber.subscribe("alarm"), []
    publisher.publish("backlog", [bytes(size)] * (500_000 // size))
    for _ in range(30):
        times.append(world.now)
        publisher.publish("alarm", [b"fire"])
        world.run_for(2)
    delays = [arrival - time for arrival, time in zip(alarms.arrival_times, times, strict=True)]
    assert max(delays) < 3.5 and max(delays[5:]) < 2
    assert len(backlog.messages) * size * 8 > 0.5 * 50e3 * 60
    assert not any("lost the" in line or "departed" in line for line in world.log.lines)


@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize("mtu", [512, 548, 972, 1172])
@pytest.mark.parametrize("shrinks_later", [False, True])
def test_a_path_below_the_safe_size_is_found_and_used(mtu, shrinks_later, sealed):
    world = LongLink(Faults(delay=0.02, mtu=1400 if shrinks_later else mtu), sealed=sealed)
    world.set_link(Faults(delay=0.02, mtu=mtu))
    for downwards in (False, True):
        world.readings(40, 0.5, 3000, downwards)
        (world.far if downwards else world.near).unsubscribe(world.reader)
        connections = (
            world.far.node.pool.first.connection,
            peer_of(world.broker, "far").connection,
        )
        assert mtu - 32 <= connections[downwards].path_size.size <= mtu


@pytest.mark.parametrize("outage", [60, 600])
def test_a_client_on_a_long_small_path_comes_back_after_an_outage(outage):
    world = LongLink(Faults(delay=0.3, mtu=1000))
    world.partition("far", "broker")
    world.run_for(outage)
    world.partition("far", "broker", cut=False)
    world.run_for(25)
    assert world.far.node.is_connected


def test_size_probes_that_are_too_large_do_not_count_as_loss():
    world = LongLink(Faults(delay=0.05, mtu=1280))
    world.readings(300, 0.1)
    recovery = world.far.node.pool.first.connection.recovery
    assert recovery.lost >= 2 and not recovery.loss.has_lost


def test_a_window_that_a_long_queue_has_shrunk_opens_again_without_a_backlog():
    world = LongLink(Faults(delay=0.3), repair="max")
    world.at(world.now + 3, lambda: world.set_link(Faults(delay=0.55)))
    world.at(world.now + 5, lambda: world.set_link(Faults(delay=0.3)))
    window, sizes = world.far.node.pool.first.connection.recovery.window, []
    for step in range(100):
        world.at(world.now + step / 10, lambda: sizes.append(window.size))
    world.readings(12, 1)
    assert min(sizes) < MIN_WINDOW <= sizes[-1]


def test_a_brokers_mtu_holds_for_its_clients_and_its_peers():
    world = Overlay([])
    world.links = [("edge", "hub"), ("hub", "far")]
    world.start_broker("hub", mtu=700)
    world.start_broker("edge")
    world.start_broker("far")
    world.settle()
    readers = [world.client(f"s{name}", name).subscribe("t") for name in ("far", "hub")]
    tap = Wiretap(world)
    world.client("p", "edge").publish("t", [bytes(50_000)])
    world.run_for(10)
    assert all(each.payloads == [bytes(50_000)] for each in readers)
    at_hub = [
        each for each in tap if "hub" in (each.source[0], each.destination[0]) and not has(each, Kind.RTS)
    ]
    assert max(len(each.data) for each in at_hub) == 700
