"""A ring trial runs a ring under load, with the crashes, restarts, joins and partitions that a seed picks."""

from functools import partial
from random import Random
from typing import Final

from pubsub_udp.sim.applications import Reader, SimulatedClient
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.promises import BrokenPromise

TOPICS: Final = [f"t/{number}" for number in range(5)]
ROUNDS: Final = 5


class RingTrial:
    """The trial injects only failures that a ring survives, so nothing may be lost and no gap reported."""

    def __init__(self, seed: int) -> None:
        random = self._random = Random(seed)
        self.has_stores = random.random() < 0.5
        self._names = [f"b{number}" for number in range(random.randint(3, 5))]
        delay = random.choice([0.0005, 0.005, 0.02])
        faults = Faults(
            delay=delay, jitter=delay / 2, loss=random.choice([0, 0.01, 0.05]), reorder=0.02, duplicate=0.01
        )
        links = [(name, "b0") for name in self._names[1:]]
        self.overlay = Overlay(links, seed, faults, stores=self.has_stores, routing="ring")
        self.event_log: list[str] = []
        self._delay = delay
        self._steady: dict[str, SimulatedClient] = {}
        self._published: dict[tuple[str, str], int] = {}
        self._stranded: list[SimulatedClient] = []
        self._is_publishing = True

    def run(self) -> None:
        overlay = self.overlay
        overlay.settle()
        everything = self._client("all").subscribe("#")
        named = self._client("named").subscribe(*TOPICS[:3])
        odd = self._client("odd").subscribe("t/+", where="odd = 1")
        durable_client = self._client("durable")
        durable = [durable_client.subscribe("t/#", durable="d")]
        for name in ("p1", "p2"):
            self._steady[name] = self._client(name)
            self._keep_publishing(name, self._steady[name])
        for _ in range(ROUNDS):
            is_away = self._random.random() < 0.5
            if is_away:
                self._close_cleanly(durable_client, durable[-1])
            self._random.choice([self._crash, self._crash, self._split, self._cut, self._join, self._leave])()
            if is_away:
                overlay.settle()
                durable_client = self._client("durable")
                durable.append(durable_client.subscribe("t/#", durable="d"))
        self._is_publishing = False
        overlay.run_until(
            lambda: all(client.is_flushed for client in [*self._steady.values(), *self._stranded])
        )
        overlay.settle()
        overlay.run_for(3)
        self._check("all", [everything], TOPICS, 1)
        self._check("named", [named], TOPICS[:3], 1)
        self._check("odd", [odd], TOPICS, 2)
        self._check("durable", durable, TOPICS, 1)
        self._check_copies()

    def _client(self, name: str) -> SimulatedClient:
        client = self.overlay.client(name, self._random.choice(list(self.overlay.brokers)))
        # It knows only this broker, which must not fail before it has connected.
        self.overlay.run_until(lambda: client.node.is_connected)
        return client

    def _close_cleanly(self, client: SimulatedClient, reader: Reader) -> None:
        consumer, reader.appetite = reader.subscribed.consumer, 0
        self.overlay.run_until(lambda: consumer and not consumer.request)
        client.close()

    def _publish(self, name: str, client: SimulatedClient, topic: str) -> None:
        index = self._published[name, topic] = self._published.get((name, topic), 0) + 1
        client.publish(topic, [b"%d" % index], attributes={"odd": index % 2})

    def _keep_publishing(self, name: str, client: SimulatedClient) -> None:
        if self._is_publishing:
            topic = self._random.choice(TOPICS)
            for _ in range(self._random.choice([1, 1, 1, 5])):
                self._publish(name, client, topic)
            again = partial(self._keep_publishing, name, client)
            self.overlay.at(self.overlay.now + self._random.expovariate(2), again)

    def _publish_before_event(self, event: str) -> None:
        """Publish, and log the fault that follows.

        The fault then meets messages at every stage of their way.
        """
        for name, client in self._steady.items():
            for topic in self._random.sample(TOPICS, 2):
                self._publish(name, client, topic)
            self.overlay.run_for(self._random.uniform(0, 3 * self._delay + 0.002))
        self.event_log.append(f"{self.overlay.now:7.3f} {event}")

    def _pause(self, longest: float) -> None:
        self.overlay.run_for(self._random.choice([0.05, 1, longest]) * self._random.random())

    def _crash(self) -> None:
        """Kill and restart brokers.

        With stores, any number may crash at any time; without, only one at a time.
        """
        overlay, random = self.overlay, self._random
        if not self.has_stores:
            overlay.settle()
        victims = random.sample(
            list(overlay.brokers), random.randint(1, len(overlay.brokers)) if self.has_stores else 1
        )
        for name in victims:
            self._publish_before_event(f"kill {name}")
            overlay.kill_broker(name)
            self._pause(2)
        self._pause(4)
        for name in victims:
            self._start(name)
            self._pause(1)
        if not self.has_stores:
            overlay.settle()

    def _start(self, name: str) -> None:
        self._publish_before_event(f"start {name}")
        others = [each for each in self.overlay.brokers if each != name]
        self.overlay.links = [link for link in self.overlay.links if link[0] != name]
        self.overlay.links += [(name, other) for other in others[:2]]
        self.overlay.start_broker(name)

    def _join(self) -> None:
        self._names.append(f"b{len(self._names)}")
        self.overlay.settle()
        self._start(self._names[-1])
        self.overlay.run_until(lambda: self.overlay.status(self._names[-1])["ring"]["epoch"])
        self._pause(2)

    def _leave(self) -> None:
        if len(self.overlay.brokers) > 3:
            self.overlay.settle()
            name = self._random.choice(list(self.overlay.brokers))
            self._publish_before_event(f"stop {name}")
            self.overlay.stop_broker(name)

    def _split(self) -> None:
        names = list(self.overlay.brokers)
        side = self._random.sample(names, self._random.randint(1, len(names) // 2))
        self._publish_before_event(f"split off {side}")
        rest = [name for name in names if name not in side]
        pairs = [(one, other) for one in side for other in rest]
        if self._random.random() >= 0.3:
            pairs += [pair[::-1] for pair in pairs]
        # While the ring lacks members, a few brokers may well be most of it.
        if not self.overlay.is_settled:
            self._while_cut(pairs)
            return
        name = f"stranded{len(self._stranded)}"
        stranded = self.overlay.client(name, side[0])
        self._stranded.append(stranded)
        for topic in TOPICS:
            self._publish(name, stranded, topic)
        self._while_cut(pairs + [(name, other) for other in rest], stranded)

    def _cut(self) -> None:
        names = list(self.overlay.brokers)
        pairs = [self._random.sample(names, 2) for _ in range(self._random.randint(1, 3))]
        self._publish_before_event(f"cut {pairs}")
        self._while_cut([(one, other) for one, other in pairs])

    def _while_cut(self, pairs: list[tuple[str, str]], stranded: SimulatedClient | None = None) -> None:
        for pair in pairs:
            self.overlay.link(*pair).cut = True
        self.overlay.run_for(self._random.uniform(0.5, 6))
        if stranded and stranded.node.publisher.confirmations:
            raise BrokenPromise("a minority has confirmed a message")
        self._publish_before_event("heal")
        for pair in pairs:
            self.overlay.link(*pair).cut = False
        self._pause(2)

    def _check(self, who: str, readers: list[Reader], topics: list[str], step: int) -> None:
        if gaps := [gap for reader in readers for gap in reader.gaps]:
            raise BrokenPromise(f"{who} was told of gaps: {gaps}")
        got: dict[tuple[str, str], list[int]] = {}
        for message in (message for reader in readers for message in reader.messages):
            got.setdefault((message.publisher, message.topic), []).append(int(message.payload))
        for stream, count in self._published.items():
            if got.get(stream, []) != list(range(1, count + 1, step) if stream[1] in topics else ()):
                raise BrokenPromise(f"{who} got {got.get(stream)} of the {count} messages of {stream}")

    def _check_copies(self) -> None:
        rings = [self.overlay.status(name)["ring"] for name in self.overlay.brokers]
        counts = [
            sum(topic in ring[role] for ring in rings) for topic in TOPICS for role in ("owned", "backed_up")
        ]
        if counts != [1, 2] * len(TOPICS):
            raise BrokenPromise(f"the topics have {counts} owners and backups")
