"""Real nodes' traffic over a bad virtual network, as the broker's host sees it."""

from functools import cache
from typing import NamedTuple

from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from pubsub_udp.wire.datagram import segments
from pubsub_udp.wire.handshake import ALL_CAPABILITIES
from tests.capture.building import EPOCH_NS
from tests.capture.taps import ADDRESSES, watch

MESSAGES = 60


class Sent(NamedTuple):
    time_ns: int
    source: tuple[str, int]
    destination: tuple[str, int]
    payload: bytes


@cache
def broker_traffic(loss=0.1, offload=False, capabilities=ALL_CAPABILITIES):
    """Small messages and fragmented ones. With `offload`, a run is one payload."""
    world = World(1, Faults(loss=loss, delay=0.005))
    sent = []

    def note(source, destination, data, segment_size):
        ends = [(ADDRESSES[name], port) for name, port in (source, destination)]
        for payload in [data] if offload else segments(data, segment_size or len(data)):
            sent.append(Sent(EPOCH_NS + round(world.now * 1e6) * 1000, *ends, bytes(payload)))

    watch(world.broker_host, note)
    reader = world.client("sub", capabilities=capabilities).subscribe("stock")
    publisher = world.client("pub", capabilities=capabilities)
    world.run_until(lambda: publisher.node.is_connected)
    for number in range(MESSAGES):
        payload = b"%d" % number * (1 if number % 10 else 4000)
        world.at(world.now + number * 0.004, lambda payload=payload: publisher.publish("stock", [payload]))
    world.run_until(lambda: len(reader.payloads) == MESSAGES)
    world.run_for(0.5)
    return tuple(sent)
