"""Runs pools of workers at one broker, in a routed network and in a ring, on virtual time."""

import pytest

from pubsub_udp.client.groups.options import GroupOptions
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.workers import Worker

CHAIN = [("a", "b"), ("b", "c")]
SHAPES = {
    "alone": {},
    "store": {"stores": True},
    "routed": {"links": CHAIN},
    "routed stores": {"links": CHAIN, "stores": True},
    "flood": {"links": CHAIN, "routing": "flood"},
    "rendezvous": {"links": CHAIN, "routing": "rendezvous"},
    "ring": {"links": [*CHAIN, ("a", "c")], "routing": "ring"},
}
everywhere = pytest.mark.parametrize("shape", SHAPES)
with_a_log = pytest.mark.parametrize("shape", ["store", "routed stores", "ring"])


class Pool(Overlay):
    """Its workers go to the brokers in turn, and its publisher is at the last."""

    def __init__(self, shape="alone", secret=None, **settings):
        super().__init__(**{"links": (), **SHAPES[shape], **settings})
        if not self.brokers:
            self.start_broker("a")
        self.settle()
        self.names, self.secret = sorted(self.brokers), secret
        self.workers = []
        self.publisher = self.client("p", self.names[-1], secret=secret)
        self.sent = 0

    def worker(
        self, seconds=0.0, pattern="t/#", durable=None, at=None, name=None, wait=True, where=None, **options
    ):
        number = len(self.workers)
        at = at or self.names[number % len(self.names)]
        client = self.client(name or f"w{number}", at, secret=self.secret)
        options = GroupOptions(**{"group": "g", **options})
        worker = Worker(self, client, pattern, options, seconds, durable=durable, where=where)
        self.workers.append(worker)
        if wait:
            self.run_until(lambda: worker.subscribed.request.outcome)
        return worker

    def send(self, count, topics=1, **options):
        for number in range(self.sent, self.sent + count):
            self.publisher.publish(f"t/{number % topics}", [b"%d" % number], **options)
        self.sent += count
        self.run_until(lambda: self.publisher.is_flushed)

    @property
    def done(self):
        return sorted(number for worker in self.workers for number in numbers(worker.done))

    @property
    def gaps(self):
        return [gap for worker in self.workers for gap in worker.gaps]

    def finish(self, within=60):
        """Run until every message is done, and a little longer, in case more comes."""
        end = self.now + within
        while set(self.done) != set(range(self.sent)) and self.now < end:
            self.run_for(0.25)
        self.run_for(1)
        assert set(self.done) == set(range(self.sent))


def numbers(messages):
    return [int(each.payload) for each in messages]
