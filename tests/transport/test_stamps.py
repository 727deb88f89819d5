"""A message's time counts what it has waited in the network's queues, whatever the two clocks do."""

from dataclasses import replace

import pytest

from pubsub_udp.sim.faults import Faults
from tests.transport.long_links import LongLink

THIN = Faults(delay=0.05, bandwidth=1e6, queue_time=5)


def clog(world, source, destination, seconds):
    """Let other traffic fill the queue of one direction."""
    link = world.link(source, destination)
    link.arrivals(int(seconds * link.faults.bandwidth / 8), world.now)


def errors(world):
    return [message.time - time for message, time in zip(world.reader.messages, world.times, strict=True)]


@pytest.mark.parametrize("size", [20, 3000])
@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize("downwards", [False, True])
@pytest.mark.parametrize("clogged", [("far", "broker"), ("broker", "far")])
def test_the_time_is_true_behind_a_queue_in_either_direction(clogged, downwards, sealed, size):
    world = LongLink(THIN, sealed=sealed)
    world.at(world.now + 2, lambda: clog(world, *clogged, 1.3))
    latencies, _ = world.readings(50, 0.1, size, downwards)
    is_in_the_way = (clogged[0] == "broker") == downwards
    assert latencies[-1] > 1.2 or not is_in_the_way
    assert max(map(abs, errors(world))) < 0.015


def test_a_message_expires_in_a_queue():
    world = LongLink(THIN)
    world.readings(10, 0.1)
    clog(world, "far", "broker", 1.5)
    world.far.publish("sensors/7/temp", [b"stale"], ttl=1)
    world.run_for(3)
    assert len(world.reader.messages) == 10 and [gap.reason for gap in world.reader.gaps] == ["ttl expired"]


class Drifting:
    """Wraps a node so that its clock runs at another rate."""

    def __init__(self, node, rate, start):
        self._node, self._rate, self._start = node, rate, start

    def own(self, now):
        return self._start + (now - self._start) * self._rate

    def receive(self, data, segment_size, path, now):
        self._node.receive(data, segment_size, path, self.own(now))

    def poll(self, now):
        return self._node.poll(self.own(now))

    def deadline(self):
        return self._start + (self._node.deadline() - self._start) / self._rate + 1e-6


@pytest.mark.parametrize("rate", [1 - 2e-4, 1 + 2e-4])
@pytest.mark.parametrize("link", ["default", "metered"])
def test_clocks_that_drift_apart_for_hours_make_no_queue(rate, link):
    """The stamp also wraps several times."""
    world = LongLink(Faults(delay=0.05), link=link, keepalive=30)
    world.kill(world.near.host)
    world.near = world.client("near", keepalive=3600)
    reader, clock = world.near.subscribe("t"), Drifting(world.far.node, rate, world.now)
    world.far.host.node, times = clock, []
    for _ in range(400):
        times.append(world.now)
        world.far.node.publisher.publish("t", b"", None, clock.own(world.now), ttl=0.2)
        world.run_for(20)
    assert len(reader.messages) == 400 and not reader.gaps
    assert max(abs(message.time - time) for message, time in zip(reader.messages, times, strict=True)) < 0.04


def test_a_longer_route_is_counted_once():
    world = LongLink(Faults(delay=0.05))
    world.at(world.now + 2, lambda: world.set_link(replace(THIN, delay=0.15, bandwidth=float("inf"))))
    world.readings(200, 0.1)
    assert max(map(abs, errors(world)[-50:])) < 0.015
