"""MQTT's clients get what their QoS promises, while their sockets break and brokers restart."""

import json
from collections import Counter
from functools import partial
from typing import Final

from pubsub_udp.sim.hunt.checkers.loss import may_lose
from pubsub_udp.sim.hunt.context import Checker, TrialContext
from pubsub_udp.sim.hunt.plan import KEY
from pubsub_udp.sim.hunt.workload import DURATION, TOPICS
from pubsub_udp.sim.mqtt_client import MqttClient, MqttMessage
from pubsub_udp.wire.control import DELETE_DURABLE
from pubsub_udp.wire.handshake import ALL_CAPABILITIES
from pubsub_udp.wire.mqtt.connect import Connect
from pubsub_udp.wire.mqtt.packets import V3, V5, PacketType, SubscriptionOptions
from pubsub_udp.wire.mqtt.properties import Properties, Property

PATIENCE: Final = 90.0
EXPIRY: Final = 3600
KEEP_ALIVE: Final = 10
BURSTS: Final = 12
RESETS: Final = 6
FILTERS: Final = ("$gaps", "m/#", "t/+")


class Mqtt(Checker):
    """Its publishers have a topic each, and their payloads count from 1. Native messages are counted too."""

    promise = "MQTT's quality of service"

    def __init__(self, context: TrialContext) -> None:
        super().__init__(context)
        plan, overlay, _, _ = context
        self._random = overlay.new_random()
        self._brokers = [name for name in plan.brokers if overlay.capabilities[name] == ALL_CAPABILITIES]
        if plan.shape == "ring" and self._brokers != plan.brokers:
            self._brokers = []
        self._publishers: dict[MqttClient, int] = {}  # with their QoS, as are the subscribers
        self._subscribers: dict[MqttClient, int] = {}
        self._published = Counter[str]()

    def before(self) -> None:
        overlay, random = self.context.overlay, self._random
        if not self._brokers:
            return
        for number in range(2):
            self._publishers[self._client(f"device{number}")] = random.choice([1, 2])
            subscriber = self._client(f"service{number}")
            self._subscribers[subscriber] = random.choice([1, 2])
            subscriber.on_connected = partial(self._subscribe, subscriber)
        overlay.run_until(lambda: all(map(_is_subscribed, self._subscribers)))
        for _ in range(BURSTS):
            overlay.at(overlay.now + random.uniform(0, 2 * DURATION), self._publish)

    def after(self) -> None:
        overlay = self.context.overlay
        overlay.run_for(2 * DURATION)
        overlay.run_until(lambda: all(each.is_flushed for each in self._publishers), PATIENCE)
        for publisher in self._publishers:
            self.require(not any(code for _, code in publisher.answered), "a message was refused")
        end = overlay.now + PATIENCE
        while overlay.now < end and not all(map(self._is_accounted_for, self._subscribers)):
            overlay.run_for(0.5)
        for subscriber in self._subscribers:
            name, told = subscriber.connect_packet.client_id, self._told(subscriber)
            self.require(
                self._is_accounted_for(subscriber), f"{name} lacks {self._missing(subscriber)}: {told}"
            )
            self._check_order(subscriber)
        clients = (*self._publishers, *self._subscribers)
        has_lost_a_session = not all(
            is_present for each in clients for is_present in each.sessions_present[1:]
        )
        self._end_sessions()
        if has_lost_a_session:
            self._delete_subscriptions()

    def _client(self, name: str) -> MqttClient:
        plan, overlay, _, _ = self.context
        random, version = self._random, self._random.choice([V3, V5])
        properties: Properties = {
            Property.SESSION_EXPIRY: EXPIRY,
            Property.RECEIVE_MAXIMUM: random.choice([1, 5, 100]),
        }
        user_name, password = (KEY.name, KEY.mqtt_password.encode()) if plan.is_sealed else (None, None)
        connect = Connect(
            name, False, KEEP_ALIVE, properties if version == V5 else {}, None, user_name, password
        )
        client = MqttClient(overlay, connect, version)
        brokers = self._brokers if plan.shape == "ring" else [random.choice(self._brokers)]
        client.next_broker = partial(random.choice, brokers)
        client.connect(client.next_broker())
        return client

    def _subscribe(self, subscriber: MqttClient, is_present: bool) -> None:
        for text in FILTERS:
            subscriber.subscribe(text, SubscriptionOptions(self._subscribers[subscriber]))

    def _publish(self) -> None:
        """Publish a burst, and perhaps break a socket while it is under way."""
        overlay, random = self.context.overlay, self._random
        publisher = random.choice(list(self._publishers))
        topic = f"m/{publisher.connect_packet.client_id}"
        for _ in range(random.choice([1, 3, 30])):
            self._published[topic] += 1
            publisher.publish(MqttMessage(topic, b"%d" % self._published[topic], self._publishers[publisher]))
        if random.random() < RESETS / BURSTS:
            client = random.choice([publisher, *self._subscribers])
            overlay.at(
                overlay.now + random.choice([0.003, 0.02, 0.3]) * random.random(),
                partial(self._reset, client),
            )

    def _reset(self, client: MqttClient) -> None:
        if client.socket and client.next_broker:
            self.context.injector.record(f"{client.connect_packet.client_id}'s socket breaks")
            client.socket.reset(tells_broker=self._random.random() < 0.5)

    def _missing(self, subscriber: MqttClient) -> dict[str, list[int]]:
        """Return the numbers that each topic lacks. Native publishers share their topics, and each counts."""
        workload, got = self.context.workload, Counter(_numbered(subscriber))
        wanted = Counter(
            (topic, number + 1) for topic, count in self._published.items() for number in range(count)
        )
        for (publisher, topic), count in workload.published.items():
            numbers = range(1, count + 1)
            wanted.update(
                (topic, each) for each in numbers if (publisher, topic, each) not in workload.failed
            )
        missing: dict[str, list[int]] = {}
        for topic, number in wanted - got:
            missing.setdefault(topic, []).append(number)
        return missing

    def _told(self, subscriber: MqttClient) -> list[object]:
        gaps = [json.loads(each.payload) for each in subscriber.messages if each.topic == "$gaps"]
        return gaps + ["its session was lost"] * (not all(subscriber.sessions_present[1:]))

    def _is_accounted_for(self, subscriber: MqttClient) -> bool:
        context = self.context
        is_spared = context.plan.keeps_backlogs and len(context.injector.brokers) == len(context.plan.brokers)
        is_excused = may_lose(context, is_spared) and self._told(subscriber)
        return not self._missing(subscriber) or bool(is_excused)

    def _check_order(self, subscriber: MqttClient) -> None:
        """At QoS 2 nothing comes twice, unless a session is lost.

        At QoS 1 the first comings keep their order.
        """
        name, numbered = subscriber.connect_packet.client_id, _numbered(subscriber)
        is_exact = self._subscribers[subscriber] == 2 and all(subscriber.sessions_present[1:])
        if self.context.injector.has_corrupted:  # A record may have gone back to an earlier state.
            return
        for publisher, qos in self._publishers.items():
            own = f"m/{publisher.connect_packet.client_id}"
            numbers = [number for topic, number in numbered if topic == own]
            is_once = is_exact and qos == 2 and all(publisher.sessions_present[1:])
            firsts = numbers if is_once else list(dict.fromkeys(numbers))
            is_excused = not is_once and self._told(subscriber)  # A repeat may fill a gap late.
            self.require(firsts == sorted(set(firsts)) or is_excused, f"{name} got {numbers} on {own}")
        for (topic, number), count in Counter(numbered).items() if is_exact else ():
            most = sum(
                number <= last for (_, each), last in self.context.workload.published.items() if each == topic
            )
            self.require(
                topic not in TOPICS or count <= most, f"{name} got {number} on {topic} {count} times"
            )

    def _end_sessions(self) -> None:
        """Connect with a clean start and leave, so that the brokers' tables can end empty."""
        overlay = self.context.overlay
        for client in (*self._publishers, *self._subscribers):
            accepted = len(client.sessions_present)
            client.connect_packet = client.connect_packet._replace(clean_start=True, properties={})
            client.on_connected = lambda is_present: None
            if client.socket:
                client.socket.reset()
            overlay.run_until(partial(_has_reconnected, client, accepted))
            client.disconnect()

    def _delete_subscriptions(self) -> None:
        """Delete the durable subscriptions of lost sessions, which would only expire an hour later."""
        _, overlay, workload, _ = self.context
        for name in list(overlay.brokers):
            admin = workload.untracked_client(f"MQTT admin at {name}", name)
            workload.clients.append(admin)
            for row in overlay.status(name).get("durable", ()):
                if row["name"].startswith("mqtt/"):
                    commands = admin.node.windowed("commands")
                    admin.outcome(commands.command(DELETE_DURABLE, row["name"].encode(), overlay.now))


def _is_subscribed(client: MqttClient) -> bool:
    return sum(each.kind == PacketType.SUBACK and each.code <= 2 for each in client.responses) >= len(FILTERS)


def _has_reconnected(client: MqttClient, accepted: int) -> bool:
    return len(client.sessions_present) > accepted


def _numbered(subscriber: MqttClient) -> list[tuple[str, int]]:
    return [(each.topic, int(each.payload)) for each in subscriber.messages if each.topic != "$gaps"]
