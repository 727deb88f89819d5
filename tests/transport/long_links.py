"""Sets up a client across a long link from its broker, and counts all bytes on that link."""

from pubsub_udp.broker.keys import Keyring
from pubsub_udp.sim.faults import UDP_AND_IP_HEADERS, Faults
from pubsub_udp.sim.world import World
from tests.keys import MASTER

CLEAN = Faults(delay=0.05)
CELLULAR = Faults(delay=0.05, loss=0.05)
BURSTY = Faults(delay=0.05, loss=0.05, burst=3)
SATELLITE = Faults(delay=0.3, loss=0.1)
MONTH = 30 * 86400


class LongLink(World):
    """The client "far" is across the link, and "near" is beside the broker."""

    def __init__(self, faults, seed=0, sealed=False, broker=None, **far):
        super().__init__(seed, keys=Keyring([MASTER]) if sealed else None, **(broker or {}))
        self.secret = MASTER.secret if sealed else None
        self.sent = []
        self.on_send = lambda sent: (
            self.sent.append(sent) if "far" in (sent.source[0], sent.destination[0]) else None
        )
        self.set_link(faults)
        self.near = self.client("near", secret=self.secret)
        self.far = self.client("far", secret=self.secret, **far)
        self.run_until(lambda: self.far.node.is_connected and self.near.node.is_connected)

    def set_link(self, faults):
        self.link("far", "broker").faults = self.link("broker", "far").faults = faults

    def take_bytes(self):
        """Return the IP bytes, both ways, since the last call."""
        sent, self.sent = self.sent, []
        return sum(len(each.data) + UDP_AND_IP_HEADERS for each in sent)

    def readings(self, count, interval, size=20, downwards=False, **options):
        """Return the sorted latencies of steady readings, and the bytes that each took."""
        publisher, subscriber = (self.near, self.far) if downwards else (self.far, self.near)
        self.reader = subscriber.subscribe("sensors/7/temp")
        self.take_bytes()
        self.times = [self.now + interval * each for each in range(count)]
        for time in self.times:
            self.at(time, lambda: publisher.publish("sensors/7/temp", [bytes(size)], **options))
        self.run_until(
            lambda: len(self.reader.messages) == count and publisher.is_flushed, count * interval + 60
        )
        latencies = [
            arrival - time for arrival, time in zip(self.reader.arrival_times, self.times, strict=True)
        ]
        return sorted(latencies), self.take_bytes() / count


class Nat:
    """Forgets the far client's mapping when it has sent nothing for a while."""

    def __init__(self, world, timeout, keeps_port, answers_with_icmp=False):
        self._answers_with_icmp = answers_with_icmp
        self._world, self._timeout, self._keeps_port = world, timeout, keeps_port
        self._used_at = world.now
        world.intercept = self._is_dropped

    def _is_dropped(self, sent):
        world, is_forgotten = self._world, sent.time - self._used_at > self._timeout
        if sent.source[0] != "far":
            is_dropped = is_forgotten and sent.destination[0] == "far"
            if is_dropped and self._answers_with_icmp:
                world.at(sent.time + CLEAN.delay, lambda: world.broker.unreachable(sent.data, world.now))
            return is_dropped
        self._used_at = sent.time
        if is_forgotten and not self._keeps_port:
            world.move(world.far.host, ("far", sent.source[1] + 1))
            world.inject(sent.data, world.far.host.address, sent.destination, CLEAN.delay)
            return True
        return False


def p99(latencies):
    return latencies[len(latencies) * 99 // 100]
