"""Real nodes' traffic over a bad virtual network, as the broker's host sees it."""

from functools import cache
from typing import NamedTuple

from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from pubsub_udp.wire.datagram import segments
from tests.capture.building import EPOCH_NS

ADDRESSES = {"broker": "10.0.0.1", "pub": "10.0.0.2", "sub": "10.0.0.3"}
MESSAGES = 60


class Sent(NamedTuple):
    time_ns: int
    source: tuple[str, int]
    destination: tuple[str, int]
    payload: bytes


@cache
def broker_traffic(loss=0.1, offload=False):
    """Small messages and fragmented ones. With `offload`, a run is one payload."""
    world = World(1, Faults(loss=loss, delay=0.005))
    host, sent = world.broker_host, []
    receive, poll = host.node.receive, host.node.poll

    def note(source, destination, data, segment_size):
        ends = [(ADDRESSES[name], port) for name, port in (source, destination)]
        for payload in [data] if offload else segments(data, segment_size or len(data)):
            sent.append(Sent(EPOCH_NS + round(world.now * 1e6) * 1000, *ends, bytes(payload)))

    def tapped_receive(data, segment_size, path, now):
        note(path.remote, host.address, data, segment_size)
        receive(data, segment_size, path, now)

    def tapped_poll(now):
        transmits = list(poll(now))
        for transmit in transmits:
            note(host.address, transmit.path.remote, transmit.data, transmit.segment_size)
        return transmits

    host.node.receive, host.node.poll = tapped_receive, tapped_poll
    reader = world.client("sub").subscribe("stock")
    publisher = world.client("pub")
    world.run_until(lambda: publisher.node.is_connected)
    for number in range(MESSAGES):
        payload = b"%d" % number * (1 if number % 10 else 4000)
        world.at(world.now + number * 0.004, lambda payload=payload: publisher.publish("stock", [payload]))
    world.run_until(lambda: len(reader.payloads) == MESSAGES)
    world.run_for(0.5)
    return tuple(sent)
