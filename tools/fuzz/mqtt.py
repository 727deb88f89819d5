"""Feeds bytes to a running broker's MQTT front end, which must go on serving its other client."""

from collections.abc import Iterator

from pubsub_udp.sim.mqtt_client import MqttClient, MqttMessage
from pubsub_udp.sim.mqtt_packets import encode_connect, encode_filter_request, encode_properties
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.tcp import TcpSocket
from pubsub_udp.wire.mqtt.connect import Connect, Will
from pubsub_udp.wire.mqtt.packets import (
    PACKET,
    PUBLISH,
    V3,
    V5,
    PacketType,
    Publish,
    SubscriptionOptions,
    encode_acknowledgement,
    encode_disconnect,
)
from pubsub_udp.wire.mqtt.properties import Property
from pubsub_udp.wire.mqtt.reasons import Reason

PAUSE = b"\xfe\xfd"  # At these bytes the broker runs for a moment. If they come twice, the client reconnects.
MOST_PIECES = 16
LAST_WORD = MqttMessage("last/word", b"The broker still works.", 1)


def mqtt_connections(data: bytes) -> None:
    """The first byte says whether the broker has a store."""
    overlay = Overlay([], stores=bool(sum(data[:1]) & 1), mqtt=True)
    context = overlay.start_broker("b").mqtt.context
    bystander = MqttClient(overlay, Connect("the bystander", True, 0, {}, None, None, None))
    bystander.on_connected = lambda _: bystander.subscribe("#", SubscriptionOptions(2))
    bystander.connect("b")
    socket = TcpSocket(overlay.listeners["b"], "fuzzer:1", lambda _: None)
    for piece in data[1:].split(PAUSE, MOST_PIECES):
        if piece:
            socket.send(piece)
            overlay.run_for(0.02)
        else:
            socket.reset()
            socket = TcpSocket(overlay.listeners["b"], "fuzzer:1", lambda _: None)
    socket.close()
    bystander.publish(LAST_WORD)
    overlay.run_for(0.1)
    overlay.status("b")
    is_replaced = bystander.responses[-1].code == Reason.SESSION_TAKEN_OVER
    assert LAST_WORD.payload in bystander.payloads or is_replaced
    assert context.input_bytes == context.output_bytes == 0


def mqtt_seeds() -> Iterator[bytes]:
    properties = {
        Property.MESSAGE_EXPIRY: 9,
        Property.PAYLOAD_FORMAT: 1,
        Property.RESPONSE_TOPIC: "r",
        Property.CORRELATION_DATA: b"c",
        Property.USER: [("a", "1"), ("a", "2")],
    }
    limits = {Property.SESSION_EXPIRY: 9, Property.RECEIVE_MAXIMUM: 2, Property.TOPIC_ALIAS_MAXIMUM: 1}
    will = Will("w", b"gone", 1, True, properties | {Property.WILL_DELAY: 1})
    for version in (V3, V5):
        connect = encode_connect(version, Connect("c", False, 5, limits, will, "u", b"p"))
        block = encode_properties(properties | {Property.TOPIC_ALIAS: 1}) if version == V5 else None
        for qos, text in enumerate(("$gaps", "$share/g/t", "+")):
            options, named = SubscriptionOptions(qos), {Property.SUBSCRIPTION_IDENTIFIER: 5}
            subscribe = b"".join(
                encode_filter_request(version, 7, each, options, named) for each in ("t", text)
            )
            body = PUBLISH[version][qos].encode(Publish("t", 1 if qos else None, block, b"x"))
            publish = PACKET.encode((0x31 | qos << 1, body))
            kinds = (
                [PacketType.PUBREL, PacketType.PUBREC, PacketType.PUBCOMP]
                if qos == 2
                else [PacketType.PUBACK]
            )
            answers = [encode_acknowledgement(kind, 1) for kind in kinds]
            end = encode_filter_request(version, 8, text, None, {}) + encode_disconnect(Reason.SUCCESS, b"")
            for has_store in (0, 1):
                pieces = [connect, subscribe, publish, b"", connect + publish, *answers, b"\xc0\0" + end]
                yield bytes([has_store]) + PAUSE.join(pieces)
