"""Captures on the simulator. Hosts there have names, which `addresses` turns into IP addresses."""

from pubsub_udp.sim.network import Intercepted
from tests.capture.building import EPOCH_NS, ip_packet

ADDRESSES = {"broker": "10.0.0.1", "pub": "10.0.0.2", "sub": "10.0.0.3"}


def watch(host, note):
    """Calls `note(source, destination, data, segment_size)` for all that the host reads and sends."""
    receive, poll = host.node.receive, host.node.poll

    def watched_receive(data, segment_size, path, now):
        note(path.remote, host.address, data, segment_size)
        receive(data, segment_size, path, now)

    def watched_poll(now):
        transmits = list(poll(now))
        for transmit in transmits:
            note(host.address, transmit.path.remote, transmit.data, transmit.segment_size)
        return transmits

    host.node = Intercepted(host.node, receive=watched_receive, poll=watched_poll)


def tap(network, host, addresses=ADDRESSES):
    """The frames that tcpdump would see on the host, offload included."""
    frames = []

    def note(source, destination, data, _):
        frames.append(_frame(addresses, network.now, source, destination, data))

    watch(host, note)
    return frames


def tap_everywhere(network, addresses):
    """A frame for each datagram of the whole network, as it is sent."""
    frames = []
    network.on_send = lambda sent: frames.append(_frame(addresses, *sent))
    return frames


def _frame(addresses, time, source, destination, data):
    ends = ((addresses[name], port) for name, port in (source, destination))
    return EPOCH_NS + round(time * 1e9), ip_packet(*ends, bytes(data))
