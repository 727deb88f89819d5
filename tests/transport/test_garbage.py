"""An ended connection is freed at once, since a quiet broker may have no full collection for hours."""

import gc

import pytest

from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.transport.connection import Connection
from pubsub_udp.wire.control import Code


def connections():
    """Count the connections that belong to brokers."""
    found = (each.parameters for each in gc.get_objects() if type(each) is Connection)
    return sum(each.is_listener or each.is_between_brokers for each in found)


@pytest.fixture
def network():
    gc.collect()
    gc.disable()
    network = Overlay([("edge", "hub")], faults=Faults(delay=0.05, loss=0.05), stores=True)
    network.settle()
    yield network
    gc.enable()


def test_clients_and_links_that_come_and_go_leave_no_connection_behind(network):
    network.client("sub", "hub").subscribe("t")
    network.run_for(2)
    before = connections()
    for _ in range(3):
        visitor = network.client("visitor", "edge")
        visitor.subscribe("t"), visitor.publish("t", [b"x"]), network.run_for(3)
        next(iter(network.brokers["hub"].links.up)).connection.close(Code.UNAVAILABLE, network.now)
        network.run_for(10)
        visitor.close(), network.run_for(60)
    assert connections() == before
