"""A simulated MQTT client keeps its session across connections, and checks the broker's packets."""

from collections import deque
from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import Final, NamedTuple

from pubsub_udp.sim.mqtt_packets import (
    decode_brokers_properties,
    encode_connect,
    encode_filter_request,
    encode_properties,
)
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.promises import BrokenPromise
from pubsub_udp.sim.tcp import TcpSocket
from pubsub_udp.wire.mqtt.connect import Connect
from pubsub_udp.wire.mqtt.packets import (
    DUP,
    FIRST_BYTE,
    PACKET,
    PUBLISH,
    QOS_SHIFT,
    RETAIN,
    V5,
    PacketType,
    Publish,
    SubscriptionOptions,
    body_bounds,
    decode_packet_id,
    decode_reason,
    encode_acknowledgement,
    encode_disconnect,
    encode_packet,
)
from pubsub_udp.wire.mqtt.properties import Properties, Property
from pubsub_udp.wire.mqtt.reasons import Reason

WINDOW: Final = 20
PACKET_IDS: Final = 50  # They are few, so that they are used again soon.
RECONNECT_DELAY: Final = 0.3


class MqttMessage(NamedTuple):
    topic: str
    payload: bytes
    qos: int = 0
    retain: bool = False
    properties: Properties = MappingProxyType({})
    is_duplicate: bool = False


class Response(NamedTuple):
    """This is a broker's CONNACK, DISCONNECT, or answer to a PUBLISH or a request."""

    kind: PacketType
    code: int
    properties: Properties


class MqttClient:
    def __init__(self, overlay: Overlay, connect: Connect, version: int = V5) -> None:
        self.connect_packet = connect
        self.version = version
        self.socket: TcpSocket | None = None
        self.is_connected = False
        self.sessions_present: list[bool] = []  # for each accepted connection
        self.messages: list[MqttMessage] = []
        self.responses: list[Response] = []
        self.answered: list[tuple[MqttMessage, int]] = []  # with the reason code
        self.acknowledges = True
        self.next_broker: Callable[[], str] | None = None  # With this, it reconnects by itself.
        self.on_connected: Callable[[bool], None] = lambda is_present: None
        self._overlay = overlay
        self._input = bytearray()
        self._aliases: dict[int, str] = {}
        self._last_packet_id = 0
        self._unsent: deque[MqttMessage] = deque()
        self._in_flight: dict[int, MqttMessage | None] = {}  # None stands for a PUBREL.
        self._unreleased: set[int] = set()  # These QoS 2 messages have been received.
        self._unanswered: set[int] = set()  # The broker has sent these on this connection.

    @property
    def is_flushed(self) -> bool:
        return not self._unsent and not self._in_flight

    @property
    def payloads(self) -> list[bytes]:
        return [each.payload for each in self.messages]

    def connect(self, broker: str) -> None:
        if (listener := self._overlay.listeners.get(broker)) is None:
            self._reconnect_later()
            return
        self._input, self._aliases, self._unanswered = bytearray(), {}, set()
        socket = self.socket = TcpSocket(
            listener, f"{self.connect_packet.client_id}:1", lambda data: self._on_data(socket, data)
        )
        self.send(encode_connect(self.version, self.connect_packet))

    def disconnect(self, reason: Reason = Reason.SUCCESS, properties: Properties | None = None) -> None:
        self.send(encode_disconnect(reason, encode_properties(properties or {})))
        if self.socket:
            self.socket.close()
        self.socket, self.is_connected, self.next_broker = None, False, None

    def send(self, data: bytes) -> None:
        if self.socket:
            self.socket.send(data)

    def publish(self, message: MqttMessage) -> None:
        self._unsent.append(message)
        self._send_unsent()

    def subscribe(self, text: str, options: SubscriptionOptions | None, identifier: int = 0) -> None:
        """Subscribe, or without options unsubscribe."""
        properties: Properties = {Property.SUBSCRIPTION_IDENTIFIER: identifier} if identifier else {}
        self.send(encode_filter_request(self.version, PACKET_IDS + 1, text, options, properties))

    def _send_unsent(self) -> None:
        while self.is_connected and self._unsent and len(self._in_flight) < WINDOW:
            message = self._unsent.popleft()
            while (packet_id := self._last_packet_id % PACKET_IDS + 1) in self._in_flight:
                self._last_packet_id = packet_id
            if message.qos:
                self._last_packet_id, self._in_flight[packet_id] = packet_id, message
            self._send_publish(message, packet_id if message.qos else None, 0)

    def _send_publish(self, message: MqttMessage, packet_id: int | None, flags: int) -> None:
        block = encode_properties(message.properties) if self.version == V5 else None
        body = PUBLISH[self.version][message.qos].encode(
            Publish(message.topic, packet_id, block, message.payload)
        )
        flags |= FIRST_BYTE[PacketType.PUBLISH] | message.qos << QOS_SHIFT | message.retain
        self.send(PACKET.encode((flags, body)))

    def _reconnect_later(self) -> None:
        def reconnect() -> None:
            if self.next_broker and self.socket is None:
                self.connect(self.next_broker())

        self._overlay.at(self._overlay.now + RECONNECT_DELAY, reconnect)

    def _on_data(self, socket: TcpSocket, data: bytes) -> None:
        if socket is not self.socket:
            return
        if not data:
            self.socket, self.is_connected = None, False
            self._reconnect_later()
        self._input += data
        while (
            socket is self.socket
            and (bounds := body_bounds(self._input, 0))
            and bounds[1] <= len(self._input)
        ):
            first_byte, body = self._input[0], bytes(self._input[bounds[0] : bounds[1]])
            del self._input[: bounds[1]]
            self._on_packet(PacketType(first_byte >> 4), first_byte, body)

    def _on_packet(self, kind: PacketType, first_byte: int, body: bytes) -> None:
        _require(self.is_connected != (kind == PacketType.CONNACK), f"a {kind.name} comes out of turn")
        if kind == PacketType.PUBLISH:
            self._on_publish(first_byte, body)
        elif kind == PacketType.CONNACK:
            self._on_connack(body)
        elif kind == PacketType.DISCONNECT:
            self._note(kind, body)
        elif kind in (PacketType.SUBACK, PacketType.UNSUBACK):  # Here the code follows the properties.
            self._note(kind, body[2:][-1:] + body[2:-1])
        elif kind != PacketType.PINGRESP:
            self._on_acknowledgement(kind, *decode_packet_id(body))

    def _note(self, kind: PacketType, rest: bytes) -> int:
        code, block = decode_reason(V5, rest)
        self.responses.append(Response(kind, code, decode_brokers_properties(block)))
        return code

    def _on_connack(self, body: bytes) -> None:
        if self._note(PacketType.CONNACK, body[1:]):
            return
        self.is_connected, is_present = True, bool(body[0])
        self.sessions_present.append(is_present)
        if not is_present:
            self._unreleased.clear()
        for packet_id, message in self._in_flight.items():
            if message:
                self._send_publish(message, packet_id, DUP)
            else:
                self.send(encode_acknowledgement(PacketType.PUBREL, packet_id))
        self.on_connected(is_present)
        self._send_unsent()
        self._ping(self.socket)

    def _ping(self, socket: TcpSocket | None) -> None:
        if socket is self.socket and (interval := self.connect_packet.keep_alive):
            self.send(encode_packet(PacketType.PINGREQ))
            self._overlay.at(self._overlay.now + interval, partial(self._ping, socket))

    def _on_publish(self, first_byte: int, body: bytes) -> None:
        qos = first_byte >> QOS_SHIFT & 0x03
        topic, packet_id, block, payload = PUBLISH[self.version][qos].decode(body)
        properties = decode_brokers_properties(block)
        if alias := properties.get(Property.TOPIC_ALIAS):
            topic = self._aliases[alias] = topic or self._aliases[alias]
        if packet_id not in self._unreleased:
            is_retained, is_duplicate = bool(first_byte & RETAIN), bool(first_byte & DUP)
            self.messages.append(MqttMessage(topic, payload, qos, is_retained, properties, is_duplicate))
        if packet_id is None:
            return
        _require(packet_id not in self._unanswered, f"the packet identifier {packet_id} is in use")
        _require(qos == 2 or packet_id not in self._unreleased, f"{packet_id} has not been released")
        self._unanswered.add(packet_id)
        window = self.connect_packet.properties.get(Property.RECEIVE_MAXIMUM, 0xFFFF)
        _require(len(self._unanswered) <= window, "the broker exceeds the client's Receive Maximum")
        if qos == 2:
            self._unreleased.add(packet_id)
        if self.acknowledges:
            self.send(encode_acknowledgement(PacketType.PUBREC if qos == 2 else PacketType.PUBACK, packet_id))
            if qos == 1:
                self._unanswered.remove(packet_id)

    def _on_acknowledgement(self, kind: PacketType, packet_id: int, rest: bytes) -> None:
        if kind == PacketType.PUBREL:
            self._unreleased.discard(packet_id)
            self._unanswered.discard(packet_id)
            self.send(encode_acknowledgement(PacketType.PUBCOMP, packet_id))
            return
        _require(packet_id in self._in_flight, f"a {kind.name} answers no packet")
        code = self._note(kind, rest)
        if kind != PacketType.PUBCOMP:
            oldest, message = next((number, each) for number, each in self._in_flight.items() if each)
            _require(oldest == packet_id, f"a {kind.name} overtakes the answer to an earlier PUBLISH")
            self.answered.append((message, code))
        del self._in_flight[packet_id]
        if kind == PacketType.PUBREC and code < Reason.UNSPECIFIED_ERROR:
            self._in_flight[packet_id] = None
            self.send(encode_acknowledgement(PacketType.PUBREL, packet_id))
        self._send_unsent()


def _require(holds: bool, violation: str) -> None:
    if not holds:
        raise BrokenPromise(f"MQTT: {violation}")
