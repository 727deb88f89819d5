"""Every pair of features at a lone broker, in a routed network and in a ring, and each in each routing model.

One story is played each time. A feature adds its step, and changes what each subscriber is owed.
"""

from itertools import combinations, cycle, product
from random import Random
from typing import NamedTuple

import pytest

from pubsub_udp.broker.frontends.classic.frontend import NOT_IN_A_RING
from pubsub_udp.broker.keys import Keyring
from pubsub_udp.client.classic import ClassicClient
from pubsub_udp.client.settings import ClientSettings
from pubsub_udp.errors import Unconfirmed
from pubsub_udp.sim.mqtt_client import MqttClient, MqttMessage
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.world import SimulatedClient
from pubsub_udp.wire.classic import fits_classic
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.header import DEFAULT_PORT
from pubsub_udp.wire.mqtt.connect import Connect
from pubsub_udp.wire.mqtt.packets import SubscriptionOptions
from pubsub_udp.wire.mqtt.properties import Property
from tests.cluster.tree.graphs import MODELS
from tests.keys import MASTER

SHAPES = ["lone", *MODELS, "ring"]
FEATURES = [
    "filter",
    "pattern",
    "history",
    "strength",
    "ttl",
    "recipient",
    "will",
    "request",
    "durable",
    "drop",
    "large",
    "keys",
    "classic",
    "strict",
    "store",
]
OVERRULING = [{"keys", "classic"}, {"durable", "drop"}]  # the first would hide the second from a third
TOPIC = "t/a"
LARGE = 20_000  # bytes, so many datagrams


class Sent(NamedTuple):
    payload: bytes
    is_odd: bool = False  # what the filter asks for
    is_addressed: bool = False
    is_stale: bool = False


class Story(Overlay):
    """The publishers are clients of the broker `a`, and the subscribers of the farthest one."""

    def __init__(self, shape, features):
        self.has = features.__contains__
        self.is_ring, self.is_routed = shape == "ring", shape in MODELS
        links = [] if shape == "lone" else [("b", "a"), ("c", "b")]
        settings = {"routing": shape} if links else {}
        if self.has("drop"):
            settings["queue_bytes"] = 4 * LARGE if self.has("large") else 10_000
        stores = self.has("store") or (self.has("durable") and not self.is_ring)
        keys = Keyring([MASTER]) if self.has("keys") else None
        settings |= {"strict_topics": self.has("strict"), "mqtt": self.has("mqtt")}
        super().__init__(links, stores=stores, keys=keys, **settings)
        if not links:
            self.start_broker("a")
        self.settle()
        self.far = max(self.brokers)
        self.sent = []

    def client(self, name, broker):
        secret = MASTER.secret if self.has("keys") else None
        return super().client(name, broker, secret=secret, keepalive=0.5)

    def classic(self, name, broker):
        node = ClassicClient(ClientSettings(name=name), [(broker, DEFAULT_PORT)], Random(0))
        return SimulatedClient(self, node, (name, 1))

    def mqtt(self, name, broker):
        login = (MASTER.name, MASTER.mqtt_password.encode()) if self.has("keys") else (None, None)
        client = MqttClient(self, Connect(name, False, 0, {Property.SESSION_EXPIRY: 60}, None, *login))
        client.on_connected = lambda is_present: client.subscribe(
            TOPIC, SubscriptionOptions(2, retain_handling=2)
        )
        client.connect(broker)
        self.run_until(lambda: len(client.responses) == 2)
        return client

    def padded(self, text):
        return text.ljust(LARGE if self.has("large") else 0)

    def flush(self, client):
        """Sooner than a suspended subscriber is away, and so holds nobody back in any case."""
        self.run_until(lambda: client.is_flushed, within=0.5)
        client.node.publisher.reached(client.node.publisher.mark())

    def publish(self, count, size=0, **options):
        """Each in a batch of its own. Every other one matches the filter."""
        for _ in range(count):
            payload, is_odd = self.padded(b"%d" % len(self.sent)).ljust(size), len(self.sent) % 2 == 1
            self.publisher.publish(TOPIC, [payload], attributes={"odd": is_odd}, **options)
            self.flush(self.publisher)
            self.sent.append(Sent(payload, is_odd, "to" in options, options.get("ttl", 60) < 1))

    def subscribe(self):
        self.subscriber = self.client("s", self.far)
        reader = self.subscriber.subscribe(
            "t/+" if self.has("pattern") else TOPIC,
            where="odd = true" if self.has("filter") else None,
            history=2 * self.has("history"),
            durable="d" if self.has("durable") else None,
            overflow="drop" if self.has("drop") else "wait",
            retained=self.has("retained"),
            wait=False,
        )
        reader.appetite = 0
        self.run_until(lambda: reader.is_answered)
        assert reader.subscribed.failure is None
        return reader

    def matching(self, messages):
        return [each for each in messages if each.is_odd or not self.has("filter")]

    def play(self):
        self.prepare_topics()
        self.publish(4, retain=self.has("retained"))
        history, live_from = self.matching(self.sent)[-2:] if self.has("history") else [], len(self.sent)
        history += self.sent[-1:] if self.has("retained") else []
        readers, bystander = [self.subscribe()], self.client("bystander", self.far).subscribe(TOPIC)
        classic = self.admit_classic_subscriber() if self.has("classic") else None
        self.device = self.mqtt("device", "a") if self.has("mqtt") else None
        service = self.mqtt("service", self.far) if self.has("mqtt") else None
        self.publish_while_nothing_is_taken()
        if self.has("durable"):
            readers[0].appetite = max(1, len(history) if self.is_routed else 0)  # which no log there has
            self.run_for(0.2)
            self.subscriber.close()
            self.publish(2)
            readers.append(self.subscribe())
        readers[-1].appetite = float("inf")
        self.run_for(0.2)
        self.publish_in_other_ways(classic)
        self.run_for(0.3)

        live = self.sent[live_from:]
        self.check(readers, history + self.matching(live))
        public = [each.payload for each in live if not each.is_addressed]
        assert (bystander.payloads, bystander.gaps) == (public, [])
        if service:
            assert service.payloads == public
        if classic:
            assert classic.payloads == list(filter(fits_classic, public))

    def prepare_topics(self):
        publisher = self.publisher = self.client("p", "a")
        if self.has("strict"):
            publisher.publish(TOPIC, [b"too early"])
            with pytest.raises(Unconfirmed, match="does not exist; create it first"):
                self.flush(publisher)
        for topic in (TOPIC, "t/a/below") if self.has("strict") or self.has("history") else ():
            pending = publisher.node.create_topic(topic, self.now, history=4 * self.has("history"))
            assert publisher.outcome(pending).code == Code.OK
        if self.has("strength"):
            self.rival = self.client("rival", self.far)
            for client, strength in ((publisher, 9), (self.rival, 1)):
                client.outcome(client.node.advertiser.advertise(TOPIC, None, strength, self.now))
            self.rival.publish(TOPIC, [b"weak, for history"], attributes={"odd": True})

    def admit_classic_subscriber(self):
        client = self.classic("old-s", self.far)
        reader = client.subscribe(TOPIC, wait=not self.has("keys"))
        if self.has("keys"):
            self.run_for(0.1)
            assert not reader.is_answered and "has the classic dialect off" in client.node.why_silent()
        elif self.is_ring:
            assert NOT_IN_A_RING.decode() in str(reader.subscribed.failure)
            assert client.outcome(client.node.create_topic("new", self.now)).body == NOT_IN_A_RING
        else:
            return reader
        return None

    def publish_while_nothing_is_taken(self):
        self.publish(2)
        if self.has("ttl"):
            self.publish(2, ttl=0.1)
            self.publish(2, ttl=60)
            self.run_for(0.2)
        if self.has("recipient"):
            self.publish(2, to="s")
        if self.has("drop"):
            self.subscriber.host.suspended = True
            self.publish(20, size=4000)  # more than may be under way to it
            self.subscriber.host.suspended = False

    def publish_in_other_ways(self, classic):
        if self.has("pattern"):
            self.publisher.publish("t/a/below", [b"not matched"], attributes={"odd": True})
        if self.has("strength"):
            self.rival.publish(TOPIC, [b"weak"], attributes={"odd": True})
            self.flush(self.rival)
        if classic:
            client = self.classic("old-p", "a")
            client.publish(TOPIC, [b"classic"])
            self.flush(client)
            self.sent.append(Sent(b"classic"))
        if self.device:
            self.device.publish(MqttMessage(TOPIC, self.padded(b"mqtt"), 2))
            self.run_until(lambda: self.device.is_flushed)
            self.sent.append(Sent(self.padded(b"mqtt")))
        if self.has("request"):
            self.request()
        if self.has("will"):
            self.publisher.outcome(self.publisher.node.leave_will(TOPIC, self.padded(b"will"), self.now))
            self.kill(self.publisher.host)
            self.sent.append(Sent(self.padded(b"will")))
            self.run_for(2)

    def request(self):
        server = self.subscriber.node.server
        self.subscriber.outcome(server.offer("shout", self.now))
        pending = self.publisher.node.command("shout", self.padded(b"hello"), self.now)
        self.run_until(lambda: server.offers["shout"].calls)
        call = server.offers["shout"].calls.popleft()
        call.reply(Code.OK, call.argument.upper(), self.now)
        assert self.publisher.outcome(pending).body == self.padded(b"HELLO")

    def check(self, readers, owed):
        got = [payload for reader in readers for payload in reader.payloads]
        fresh = [each.payload for each in owed if not each.is_stale]
        reasons = {gap.reason for reader in readers for gap in reader.gaps} - {"ttl expired"}
        if self.has("drop") and not self.has("durable"):  # whose backlog waits in the log
            assert got == [each for each in fresh if each in got] and got[-1] == fresh[-1]
            assert reasons == {"overflow"}
        else:
            assert (got, reasons) == (fresh, set())
        assert readers[-1].missed == len(owed) - len(got)


def groups():
    """Triples, for speed: of the numbers 1 to 15, any two lie in just one triple whose XOR is 0."""
    for numbers in combinations(range(1, len(FEATURES) + 1), 3):
        triple = tuple(FEATURES[number - 1] for number in numbers)
        if numbers[0] ^ numbers[1] == numbers[2]:
            yield from combinations(triple, 2) if any(each < set(triple) for each in OVERRULING) else [triple]


def stories():
    """A group is played in one routing model, and in a further one if a feature has not met that yet."""
    met = set()
    for group, in_turn in zip(groups(), cycle(MODELS)):
        for shape in SHAPES:
            if shape in ("lone", in_turn, "ring") or not met.issuperset(product([shape], group)):
                met.update(product([shape], group))
                yield shape, group


STORIES = list(stories())


def test_every_pair_is_played():
    assert {pair for _, group in STORIES for pair in combinations(group, 2)} == set(combinations(FEATURES, 2))
    assert {(shape, each) for shape, group in STORIES for each in group} == set(product(SHAPES, FEATURES))


@pytest.mark.parametrize(("shape", "features"), STORIES, ids=["+".join([a, *b]) for a, b in STORIES])
def test_features_work_together_or_are_refused_with_a_reason(shape, features):
    Story(shape, features).play()


@pytest.mark.parametrize("shape", ["lone", MODELS[0], "ring"])
@pytest.mark.parametrize("feature", [each for each in FEATURES if each != "history"])  # which it excludes
def test_retained_messages_work_with_each_other_feature(shape, feature):
    Story(shape, ("retained", feature)).play()


@pytest.mark.parametrize("shape", ["lone", MODELS[0], "ring"])
@pytest.mark.parametrize("feature", [*FEATURES, "retained"])
def test_mqtt_clients_work_with_each_other_feature(shape, feature):
    Story(shape, ("mqtt", feature)).play()


@pytest.mark.parametrize("shape", SHAPES[:-1])
def test_a_durable_subscription_without_a_store_or_a_ring_is_refused_with_a_reason(shape):
    story = Story(shape, ())
    reader = story.client("s", story.far).subscribe(TOPIC, durable="d")
    assert "start it with --store DIR, or in a ring" in str(reader.subscribed.failure)
