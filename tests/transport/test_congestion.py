from dataclasses import replace

import pytest

from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from pubsub_udp.transport.congestion import (
    MIN_WINDOW,
    ROUNDS_TO_ACCEPT_A_LONGER_PATH,
    CongestionWindow,
)
from pubsub_udp.transport.loss_history import LENGTH as HISTORY_LENGTH
from pubsub_udp.transport.rtt import RttEstimator
from pubsub_udp.wire.header import Kind
from tests.inspection import topics_of
from tests.traffic import Wiretap, has

LINK = Faults(delay=0.02, bandwidth=5e6)


def flood(world, name="p", port=1):
    world.client(name, address=("site", port)).publish(name, [bytes(1000)] * 50_000)


def share_of_link(world, seconds, *names):
    def published():
        return [topics_of(world.broker)[name]["published"] for name in names]

    before = published()
    world.run_for(seconds)
    return [
        (after - start) * 8000 / seconds / LINK.bandwidth
        for start, after in zip(before, published(), strict=True)
    ]


@pytest.mark.parametrize(("loss", "least"), [(0, 0.88), (0.05, 0.75)])
def test_random_loss_is_not_taken_for_congestion(loss, least):
    world = World(0, replace(LINK, loss=loss))
    flood(world)
    world.run_for(3)
    assert share_of_link(world, 10, "p")[0] > least


@pytest.mark.parametrize("queue_time", [0.02, 0.2])
def test_a_full_bottleneck_loses_little(queue_time):
    world = World(0, replace(LINK, queue_time=queue_time))
    flood(world)
    world.run_for(3)
    counts = world.link("site", "broker").counts
    before = replace(counts)
    world.run_for(10)
    assert (counts.dropped - before.dropped) / (counts.received - before.received) < 0.01


def test_two_flows_share_a_bottleneck():
    world = World(0, LINK)
    flood(world, "early", 1)
    world.run_for(2)
    flood(world, "late", 2)
    world.run_for(15)
    assert min(share_of_link(world, 10, "early", "late")) > 1 / 3


def test_the_rate_recovers_when_the_route_gets_longer():
    world = World(0, replace(LINK, delay=0.005, loss=0.02))
    flood(world)
    world.run_for(2)
    world.set_faults(replace(LINK, loss=0.02))
    world.run_for(8)
    assert share_of_link(world, 5, "p")[0] > 0.7


def test_a_window_leaves_paced_and_not_in_one_burst():
    world = World(0, Faults(delay=0.05))
    world.client("p", window=200).publish("t", [bytes(1000)] * 1000)
    tap = Wiretap(world)
    world.run_for(2)
    times = [sent.time for sent in tap if has(sent, Kind.PUBLICATION)]
    assert len(times) > 700
    assert max(map(times.count, set(times))) <= 30


def test_a_dead_path_is_sent_only_a_few_probes():
    world = World(0, LINK)
    world.client("p", keepalive=30).publish("t", [bytes(1000)] * 5000)
    world.run_for(2)
    world.partition("p", "broker")
    world.run_for(0.2)
    tap = Wiretap(world)
    world.run_for(10)
    assert 5 < len(tap) < 40


def test_a_cut_takes_no_more_than_the_queue_so_a_lossy_link_stays_full():
    world = World(0, Faults(delay=0.02, bandwidth=20e6, queue_time=0.04, loss=0.05))
    flood(world)
    world.run_for(2)
    assert share_of_link(world, 5, "p")[0] * LINK.bandwidth / 20e6 > 0.88


def test_a_broker_that_is_kept_from_running_is_not_taken_for_an_outage():
    world = World(0, Faults(delay=0.0005, bandwidth=1e9, loss=0.05))
    publisher = world.client("p")
    publisher.publish("t", [bytes(1000)] * 8000)
    world.run_for(0.012)
    window = publisher.node.pool.first.connection.recovery.window
    before, world.broker_host.suspended = window.size, True
    world.run_for(0.04)
    world.broker_host.suspended = False
    world.wake(world.broker_host)
    world.run_for(0.002)
    assert window.size > before / 2 > 50_000


def after_an_overflow(at=80, path=40):
    window = CongestionWindow(RttEstimator(path / 1000), 1 << 30, 1)
    window.on_rtt_sample(at / 1000, 1, 100)
    window.on_lost(2, 1, 100)
    window.on_acked(3, HISTORY_LENGTH, 0)
    return window


def share_kept(window, round_trips):
    window.size = 100_000
    for number, milliseconds in enumerate(round_trips, 1):
        window.on_window_limited(100 * number + 100)
        window.on_rtt_sample(milliseconds / 1000, 100 * number, 100 * number + 100)
    return window.size / 100_000


@pytest.mark.parametrize(
    ("round_trips", "kept"),
    [
        pytest.param([65, 70, 75, 78, 74], 0.7, id="a full queue shrinks"),
        pytest.param([65, 70, 75, 78, 77], 1, id="by very little"),
        pytest.param([55, 58, 60, 62, 56], 1, id="a half-full queue shrinks"),
        pytest.param([80, 76, 65], 1, id="by our own cut"),
        pytest.param([120, 78, 78, 78, 74], 1, id="a queue that has been far longer shrinks"),
    ],
)
def test_a_flow_yields_when_another_has_taken_the_loss(round_trips, kept):
    assert share_kept(after_an_overflow(), round_trips) == pytest.approx(kept)


def test_a_flow_yields_no_more_than_the_queue():
    assert share_kept(after_an_overflow(at=50), [45, 47, 49, 50, 46]) == pytest.approx(0.8)


def test_jitter_in_a_short_queue_is_no_reason_to_yield():
    assert share_kept(after_an_overflow(at=46), [43, 44, 45, 46, 42]) == 1


def test_a_flow_that_has_losses_of_its_own_does_not_yield():
    window = after_an_overflow()
    window.on_lost(4, 1, 100)
    assert share_kept(window, [65, 70, 75, 78, 74]) == 1


def test_the_size_of_the_queue_is_forgotten_in_an_outage():
    window = after_an_overflow()
    window.on_outage(100)
    assert share_kept(window, [65, 70, 75, 78, 74]) == 1


def test_the_size_of_the_queue_is_forgotten_on_a_longer_route():
    window = after_an_overflow()
    window.size = MIN_WINDOW
    for _ in range(ROUNDS_TO_ACCEPT_A_LONGER_PATH):
        window.on_rtt_sample(0.1, 100, 100)
    assert share_kept(window, [105, 110, 115, 118, 114]) == 1
