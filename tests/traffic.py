"""Helpers for tests on the simulator."""

from pubsub_udp.sim.world import BROKER_ADDRESS, World
from pubsub_udp.wire.datagram import decode_datagram, is_windowed


def numbered(count, size=0, start=0):
    return [(b"%d" % number).ljust(size, b".") for number in range(start, start + count)]


def pair(*arguments, topic="t", **settings):
    """A world with a connected publisher "p", and the reader of a subscriber "s"."""
    world = World(*arguments, **settings)
    reader = world.client("s").subscribe(topic)
    publisher = world.client("p")
    world.run_until(lambda: publisher.node.is_connected)
    return world, publisher, reader


def publish_steadily(world, client, topic, payloads, interval, **options):
    for position, payload in enumerate(payloads):
        world.at(
            world.now + position * interval,
            lambda payload=payload: client.publish(topic, [payload], **options),
        )


def packets(sent):
    return decode_datagram(sent.data).packets if is_windowed(sent.data) else []


def has(sent, kind):
    return any(packet.kind == kind for packet in packets(sent))


def to_broker(sent):
    return sent.destination == BROKER_ADDRESS


class Wiretap(list):
    """Records every datagram, and loses those for which `lose` is true, up to `times` of them."""

    def __init__(self, world, lose=lambda sent: False, times=float("inf")):
        self.lost = []

        def intercept(sent):
            self.append(sent)
            if len(self.lost) < times and lose(sent):
                self.lost.append(sent)
                return True
            return False

        world.intercept = intercept
