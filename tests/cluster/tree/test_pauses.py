"""A link that has just been cut holds up a change of the tree, until the cut is noticed."""

import pytest

from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.overlay import Overlay


def delay_after_two_edges_go(**settings):
    """The edge `metered` falls silent, and then `other` dies. Return the network, and a message's delay."""
    network = Overlay([("near", "hub"), ("other", "hub"), ("metered", "hub")], faults=Faults(delay=0.01))
    network.stop_broker("metered")
    network.start_broker("metered", link="metered", **settings)
    network.settle()
    reader, publisher = network.client("sub", "hub").subscribe("t"), network.client("pub", "near")
    publisher.publish("t", [b"before"]), network.run_for(2)
    network.kill_broker("metered"), network.kill_broker("other", closes_port=True), network.run_for(3)
    start = network.now
    publisher.publish("t", [b"after"])
    network.run_until(lambda: len(reader.messages) == 2, within=200)
    delay = network.now - start
    network.run_for(1)
    assert not reader.gaps
    return network, delay


def test_a_long_pause_is_logged_once_at_each_broker_with_the_peer_that_it_waits_for():
    network, _ = delay_after_two_edges_go()
    lines = [line for line in network.log.lines if "forwarding" in line]
    assert len(lines) == 4
    assert "from or through 'metered'." in lines[0] + lines[1]
    assert "from or through 'hub'." in lines[0] + lines[1]
    assert all("goes on after a pause of 17" in line for line in lines[2:])


@pytest.mark.parametrize("keepalive", [3, 10])
def test_a_shorter_keep_alive_at_the_metered_broker_bounds_the_pause(keepalive):
    network, delay = delay_after_two_edges_go(peer_keepalive=keepalive)
    assert delay < 3 * keepalive
    assert any("forwarding" in line for line in network.log.lines) == (keepalive == 10)
