"""Tests the losses that only a returning client, or a peer's keep-alive, can reveal."""

import pytest

from pubsub_udp.sim.overlay import Overlay
from tests.broker.storing import told


@pytest.mark.parametrize("returns_after", [0, 10])
def test_a_run_that_no_broker_met_is_reported_when_its_client_returns(returns_after):
    world = Overlay([])
    world.links = [("edge", "hub")]
    world.partition("edge", "hub")
    for name in ("hub", "edge"):
        world.start_broker(name)
    reader, publisher = world.client("s", "hub").subscribe("t"), world.client("p", "edge")
    publisher.publish("t", [b"lost"])
    world.run_until(lambda: publisher.is_flushed)
    world.kill_broker("edge")
    publisher.host.suspended = True
    world.run_for(1)
    world.start_broker("edge")
    world.partition("edge", "hub", cut=False)
    world.run_for(returns_after)
    assert not reader.gaps
    publisher.host.suspended = False
    world.run_for(10)
    assert (reader.payloads, told(reader)) == ([], [("broker cut off", None)])


def test_a_hub_keeps_what_it_sent_while_a_slow_link_had_not_timed_out():
    world = Overlay([])
    world.links = [("edge", "hub")]
    world.start_broker("hub", replay_time=1)
    world.start_broker("edge", peer_keepalive=20)
    world.settle()
    publisher = world.client("p", "hub")
    publisher.publish("t", [b"early"])
    world.run_for(1)
    world.partition("edge", "hub")
    reader = world.client("s", "edge").subscribe("t")  # it is answered when the edge gives the link up
    assert world.brokers["hub"].links.up
    publisher.publish("t", [b"unnoticed"])
    world.run_until(lambda: not world.brokers["hub"].links.up)
    world.partition("edge", "hub", cut=False)
    world.run_for(10)
    assert reader.payloads[-1:] == [b"unnoticed"] and not reader.gaps
