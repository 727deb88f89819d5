"""Runs MQTT clients at one broker, in a routed network and in a ring, on virtual time."""

import json

import pytest

from pubsub_udp.sim.mqtt_client import MqttClient, MqttMessage
from pubsub_udp.sim.tcp import TcpSocket
from pubsub_udp.wire.mqtt.connect import Connect
from pubsub_udp.wire.mqtt.packets import V3, V5, SubscriptionOptions
from pubsub_udp.wire.mqtt.properties import Property
from tests.broker.groups.pools import Pool

SHAPES = ["alone", "store", "routed", "routed stores", "ring"]
everywhere = pytest.mark.parametrize("shape", SHAPES)
in_both_versions = pytest.mark.parametrize("version", [V3, V5])


class Site(Pool):
    """Subscribers are at the first broker, and publishers at the last."""

    def __init__(self, shape="alone", **settings):
        super().__init__(shape, mqtt=True, **settings)
        self.last = self.names[-1]
        self.devices = 0

    def mqtt(self, name, at="a", version=V5, expiry=0, keep_alive=0, will=None, key=None, **properties):
        properties = {Property[each.upper()]: value for each, value in properties.items()}
        properties |= {Property.SESSION_EXPIRY: expiry} if expiry else {}
        login = (key.name, key.mqtt_password.encode()) if key else (None, None)
        client = MqttClient(self, Connect(name, not expiry, keep_alive, properties, will, *login), version)
        self.connect(client, at)
        return client

    def device(self, **options):
        self.devices += 1
        return self.mqtt(f"device{self.devices}", self.last, **options)

    def connect(self, client, at="a", **changes):
        """Return the broker's CONNACK."""
        client.connect_packet = client.connect_packet._replace(**changes)
        return self.response(client, lambda: client.connect(at))

    def response(self, client, action):
        before = len(client.responses)
        action()
        self.run_until(lambda: len(client.responses) > before or client.socket is None)
        return client.responses[before] if len(client.responses) > before else None

    def subscribe(self, client, text, qos=1, identifier=0, **options):
        """Return the reason code."""
        options = SubscriptionOptions(qos, **options)
        return self.response(client, lambda: client.subscribe(text, options, identifier)).code

    def listener(self, text="t/#", qos=1, name="service", **options):
        client = self.mqtt(name, **options)
        assert self.subscribe(client, "$gaps") == 1 and self.subscribe(client, text, qos) <= qos
        return client

    def publish(self, client, topic, *payloads, qos=1, retain=False, **properties):
        properties = {Property[each.upper()]: value for each, value in properties.items()}
        for payload in payloads:
            client.publish(MqttMessage(topic, payload, qos, retain, properties))
        self.run_until(lambda: client.is_flushed or client.socket is None)
        self.run_for(0.3)

    def leave(self, client, *arguments):
        client.disconnect(*arguments)
        self.run_for(0.3)

    def lose(self, client):
        client.socket.reset()
        self.run_for(0.3)

    def restart(self, name="a", has_crashed=True):
        (self.kill_broker if has_crashed else self.stop_broker)(name)
        self.run_for(1)
        if self.brokers and self.brokers[max(self.brokers)].core.log.is_replicated:
            self.links += [(name, other) for other in self.brokers]
        self.start_broker(name)
        self.settle()

    def raw(self, *pieces, wait=0.1):
        """Send the bytes on a new socket. Return it, and the list in which the broker's bytes gather."""
        received = []
        socket = TcpSocket(self.listeners["a"], "stranger:1", received.append)
        for piece in pieces:
            socket.send(piece)
        self.run_for(wait)
        return socket, received

    def has_logged(self, words):
        return any(words in line for line in self.log.lines)


def counted(count, start=0):
    return [b"%d" % number for number in range(start, start + count)]


def gaps_of(client):
    return [json.loads(each.payload) for each in client.messages if each.topic == "$gaps"]


def payloads_of(client):
    return [each.payload for each in client.messages if each.topic != "$gaps"]
