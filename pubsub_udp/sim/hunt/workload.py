"""The workload runs a trial's publishers and subscribers, and records what each subscriber should get."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any, Final, NamedTuple

from pubsub_udp.client.message import Gap
from pubsub_udp.errors import Unconfirmed
from pubsub_udp.matching.covering import pattern_matches
from pubsub_udp.sim.applications import Reader, SimulatedClient
from pubsub_udp.sim.hunt.plan import Plan
from pubsub_udp.sim.overlay import Overlay

TOPICS: Final = ("t/a", "t/b")
DURATION: Final = 4.0

StreamName = tuple[str, str]  # publisher and topic
MessageName = tuple[str, str, int]  # and index


class ReportedGap(NamedTuple):
    """This holds a gap, and how far each stream had been published when its subscriber heard of it."""

    gap: Gap
    published: dict[StreamName, int]

    def covers(self, message: MessageName) -> bool:
        publisher, topic, index = message
        is_about_it = pattern_matches(self.gap.topic, topic) and self.gap.publisher in (None, publisher)
        return is_about_it and index <= self.published.get((publisher, topic), 0)


class TrackedSubscription:
    """The checkers watch this subscription.

    A payload starts with its index, and `odd` gives that index's parity.
    """

    def __init__(self, client: SimulatedClient, pattern: str, is_filtered: bool, **options: Any) -> None:
        self.pattern = pattern
        self.is_filtered = is_filtered
        self.is_durable = "durable" in options
        self.expected_after: dict[StreamName, int] | None = (
            None  # what had been published when it was answered
        )
        self.reported: list[ReportedGap] = []
        self.reader: Reader = client.subscribe(
            pattern, where="odd = 1" if is_filtered else None, wait=False, **options
        )
        self.title = (
            f"{client.host.address[0]}'s subscription to {pattern} {'where odd ' * is_filtered}{options}"
        )

    def wants(self, topic: str, index: int) -> bool:
        return pattern_matches(self.pattern, topic) and (index % 2 == 1 or not self.is_filtered)


class Workload:
    def __init__(self, overlay: Overlay, plan: Plan, secret: bytes | None, random: Random) -> None:
        self.clients: list[SimulatedClient] = []
        self.tracked_subscriptions: list[TrackedSubscription] = []
        self.published: dict[StreamName, int] = {}
        self.failed: dict[MessageName, float] = {}  # with its age when its publisher heard of that
        self.publishers: dict[str, SimulatedClient] = {}
        self._published_at: dict[MessageName, float] = {}
        self._overlay = overlay
        self._plan = plan
        self._secret = secret
        self._random = random
        self.first_publishers_brokers = random.choices(plan.brokers, k=2)
        for broker in self.first_publishers_brokers:
            self._add_publisher(broker)
        self.subscribers = [self.client(name) for name in ("s1", "s2")]

    def client(self, name: str, broker: str | None = None) -> SimulatedClient:
        at = broker or self._random.choice(self._plan.brokers)
        random, plan = self._random, self._plan
        options: dict[str, Any] = {"capabilities": plan.capabilities_of_a_node(random)}
        options["repair"] = random.choice([None, None, "off", "max"])
        if plan.has_metered_clients and random.random() < 0.5:
            options |= {"link": "metered", "keepalive": 1.0}  # A minute would outlast every scenario.
        self.clients.append(self._overlay.client(name, at, secret=self._secret, **options))
        return self.clients[-1]

    def untracked_client(self, name: str, broker: str, **settings: Any) -> SimulatedClient:
        """Return a client with default settings, which no scenario and no other checker picks."""
        return self._overlay.client(name, broker, secret=self._secret, **settings)

    def add_clients_at(self, broker: str) -> None:
        self._add_publisher(broker)
        self.subscribers.append(self.client(f"s{len(self.subscribers) + 1}", broker))
        self.subscribe(self.subscribers[-1])

    def _add_publisher(self, broker: str) -> None:
        name = f"p{len(self.publishers) + 1}"
        client = self.publishers[name] = self.client(name, broker)
        client.host.before_poll = partial(self._noting_failures, name, client.host.before_poll)

    def _noting_failures(self, name: str, action: Callable[[], object]) -> None:
        while True:
            try:
                action()
                return
            except Unconfirmed as error:
                for each in error.messages:
                    message = name, each.topic, int(each.payload)
                    self.failed[message] = self._overlay.now - self._published_at[message]

    def collect_failures(self) -> None:
        """Collect the failures that no later `publish` has raised, as a last `flush` would."""
        for name, client in self.publishers.items():
            self._noting_failures(name, partial(_flush, client))

    def start(self) -> None:
        overlay, random = self._overlay, self._random
        for _ in range(3):
            self.subscribe()
        overlay.run_until(
            lambda: (
                all(each.node.is_connected for each in self.clients)
                and all(each.expected_after is not None for each in self.tracked_subscriptions)
            )
        )
        overlay.at(overlay.now + random.uniform(0, DURATION), self.subscribe)
        for _ in range(30):
            overlay.at(overlay.now + random.uniform(0, DURATION), self.publish)

    def subscribe(self, client: SimulatedClient | None = None) -> None:
        random, client = self._random, client or self._random.choice(self.subscribers)
        options: dict[str, Any] = {"overflow": random.choice(["wait", "drop"])}
        if (self._plan.has_stores or self._plan.shape == "ring") and random.random() < 0.3:
            options = {"durable": f"d{len(self.tracked_subscriptions)}"}
        tracked = TrackedSubscription(
            client, random.choice(["t/#", "t/+", *TOPICS]), random.random() < 0.4, **options
        )
        self.tracked_subscriptions.append(tracked)
        client.host.after_poll = self._note_answers_and_gaps

    def _note_answers_and_gaps(self) -> None:
        for tracked in self.tracked_subscriptions:
            if tracked.expected_after is None and tracked.reader.is_answered:
                tracked.expected_after = dict(self.published)
            for gap in tracked.reader.gaps[len(tracked.reported) :]:
                tracked.reported.append(ReportedGap(gap, dict(self.published)))

    def publish(self) -> None:
        random = self._random
        name, topic = stream = random.choice(list(self.publishers)), random.choice(TOPICS)
        count, size = random.choice([(1, 0), (1, 0), (6, 0), (1, 1400), (3, 6000)])
        for _ in range(count):
            index = self.published[stream] = self.published.get(stream, 0) + 1
            self._published_at[name, topic, index] = self._overlay.now
            self.publishers[name].publish(topic, [(b"%d" % index).ljust(size)], attributes={"odd": index % 2})


def _flush(client: SimulatedClient) -> None:
    client.node.publisher.reached(client.node.publisher.mark())
