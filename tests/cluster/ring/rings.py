"""Builds simulated rings, and has the steps that the tests share."""

from pubsub_udp.sim.network import DEFAULT_FAULTS
from pubsub_udp.sim.overlay import Overlay


class Ring(Overlay):
    def __init__(self, size, seed=0, faults=DEFAULT_FAULTS, stores=False, **settings):
        super().__init__([], seed, faults, stores, routing="ring", **settings)
        for number in range(size):
            self.join(f"b{number}", *["b0"][:number])
        self.settle()

    def join(self, name, *peers, **settings):
        self.links = [link for link in self.links if link[0] != name] + [(name, peer) for peer in peers]
        self.start_broker(name, **settings)

    def cluster(self, name):
        return self.brokers[name].cluster

    def replicas(self, key):
        latest = max(self.brokers, key=lambda name: self.cluster(name).epoch)
        return [member.name for member in self.cluster(latest).epoch_state.placement.replicas(key)]

    def owner(self, key):
        return self.replicas(key)[0]

    def key_of(self, *replicas):
        """Return a name whose first replicas are on these brokers."""
        keys = (f"t/{number}" for number in range(10_000))
        return next(key for key in keys if tuple(self.replicas(key)[: len(replicas)]) == replicas)

    def row(self, name, field):
        return self.status(name)["ring"][field]

    def isolate(self, *hosts, cut=True):
        for host in hosts:
            for other in self.brokers.keys() - set(hosts):
                self.partition(host, other, cut)

    def send(self, client, topic, payloads, within=60, **options):
        client.publish(topic, payloads, **options)
        self.run_until(lambda: client.is_flushed, within)

    def stream(self, client, topic, count, interval=0.05, **options):
        """Publish `numbers(count)` from now on."""
        for position, payload in enumerate(numbers(count)):
            self.at(
                self.now + position * interval, lambda each=payload: client.publish(topic, [each], **options)
            )

    def expect(self, reader, payloads, within=60):
        self.run_until(lambda: len(reader.messages) >= len(payloads), within)
        self.run_for(0.5)
        assert reader.payloads == payloads
        assert reader.gaps == []


def numbers(count, start=0):
    return [b"%d" % number for number in range(start, start + count)]
