"""Runs a broker with a store on virtual time, and has the steps that its tests share."""

from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Code


def numbered(start, end, size=0):
    return [str(number).encode().ljust(size) for number in range(start, end)]


class Storing(Overlay):
    def __init__(self, links=(), stores=True, **options):
        super().__init__(links, stores=stores, **options)
        if not links:
            self.start_broker("b")

    @property
    def disk(self):
        return self.disks["b"]

    @property
    def journal(self):
        """Return the log's state. `released/` uses this name and `journal.logs.by_topic`, so they stay."""
        return self.brokers["b"].core.log.state

    @property
    def stored_bytes(self):
        return sum(len(entry.body) for entries in self.disk.storage.entries.values() for entry in entries)

    def crash(self, pause=0.0, **settings):
        self.kill_broker("b")
        self.run_for(pause)
        self.start_broker("b", **settings)

    def make_durable(self, *patterns, durable="d", **options):
        """Make a durable subscription whose client then leaves."""
        client = self.client("first", "b")
        assert client.subscribe(*patterns, durable=durable, **options).subscribed.failure is None
        client.close()

    def resume(self, *patterns, durable="d", name="again", **options):
        """Let a new client take all that there is, and leave."""
        client = self.client(name, "b")
        reader = client.subscribe(*patterns, durable=durable, **options)
        self.run_for(2)
        client.close()
        return reader

    def send(self, client, topic, payloads, **options):
        client.publish(topic, payloads, **options)
        self.run_until(lambda: client.is_flushed)
        assert client.node.publisher.is_settled

    def command(self, client, name, argument=""):
        return client.outcome(client.node.command(name, argument.encode(), self.now))

    def drop(self, client, topic):
        assert self.command(client, control.DROP_TOPIC, topic).code == Code.OK

    def unread(self):
        return {row["name"]: row["unread"] for row in self.status("b")["durable"]}


def told(reader):
    return [(gap.reason, gap.count) for gap in reader.gaps]
