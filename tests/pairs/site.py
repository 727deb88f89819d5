"""A site is the brokers and the clients of one story, set up for its features, on virtual time."""

from random import Random

from pubsub_udp.broker.keys import Keyring
from pubsub_udp.client.classic import ClassicClient
from pubsub_udp.client.settings import ClientSettings
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.mqtt_client import MqttClient
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.world import SimulatedClient
from pubsub_udp.wire.header import DEFAULT_PORT
from pubsub_udp.wire.mqtt.connect import Connect
from pubsub_udp.wire.mqtt.properties import Property
from tests.cluster.tree.graphs import MODELS
from tests.keys import MASTER

SHAPES = ["lone", *MODELS, "ring"]
TOPIC = "t/a"
LARGE = 20_000  # bytes, so many datagrams


class Site(Overlay):
    """The brokers `a`, `b` and `c` are linked in a row, unless `a` is alone. In a ring `c` owns the topic."""

    def __init__(self, shape, features, **options):
        self.has = features.__contains__
        self.is_ring, self.is_routed = shape == "ring", shape in MODELS
        links = [] if shape == "lone" else [("b", "a"), ("c", "b")]
        self.far = "c" if links else "a"
        self.link_options = {"repair": "max"} if self.has("repair") else {}
        self.link_options |= {"link": "metered"} if self.has("metered") else {}
        if links:
            options["routing"] = shape
        if self.has("repair"):  # On a shorter link a resend would come first.
            options.setdefault("faults", Faults(delay=0.002))
        if self.has("drop"):
            options["queue_bytes"] = 4 * LARGE if self.has("large") else 10_000
        old = [self.far] * self.has("old broker") + ["b"] * self.has("old peer")
        stores = self.has("store") or (self.has("durable") and not self.is_ring)
        self.has_log = stores or self.is_ring or self.has("since")
        super().__init__(
            links,
            stores=stores,
            keys=Keyring([MASTER]) if self.has("keys") else None,
            capabilities=dict.fromkeys(old, 0),
            mqtt=self.has("mqtt"),
            strict_topics=self.has("strict"),
            keep=3600 * self.has("since"),
            **self.link_options,
            **options,
        )
        if not links:
            self.start_broker("a")
        self.settle()

    def client(self, name, broker, **settings):
        secret = MASTER.secret if self.has("keys") else None
        keepalive = {} if self.has("metered") else {"keepalive": 0.5}
        return super().client(name, broker, secret=secret, **keepalive, **self.link_options, **settings)

    def classic(self, name, broker):
        node = ClassicClient(ClientSettings(name=name), [(broker, DEFAULT_PORT)], Random(0))
        return SimulatedClient(self, node, (name, 1))

    def mqtt(self, name, broker):
        """Connect a client with a persistent session, and wait for the broker's answer."""
        login = (MASTER.name, MASTER.mqtt_password.encode()) if self.has("keys") else (None, None)
        client = MqttClient(self, Connect(name, False, 0, {Property.SESSION_EXPIRY: 600}, None, *login))
        client.connect(broker)
        self.run_until(lambda: client.responses)
        return client

    def cut_off(self, name, cut=True):
        for broker in self.brokers:
            self.partition(name, broker, cut)

    def flush(self, client, within=0.5):
        """By default this ends before a suspended subscriber is away, and so holds nobody back anyway."""
        self.run_until(lambda: client.is_flushed, within)
        client.node.publisher.reached(client.node.publisher.mark())
