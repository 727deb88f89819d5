"""Encodes the MQTT packets that only a client sends, and decodes the properties that only a broker sends."""

from collections.abc import Iterator
from typing import Any

from pubsub_udp.wire.mqtt.connect import CONNECT, Connect
from pubsub_udp.wire.mqtt.packets import V5, PacketType, SubscriptionOptions, encode_packet
from pubsub_udp.wire.mqtt.properties import (
    PROPERTY_BLOCK,
    TEXT,
    Properties,
    Property,
    decode_property,
    encode_property,
)

_REPEATED = (Property.USER, Property.SUBSCRIPTION_IDENTIFIER)


def encode_properties(properties: Properties) -> bytes:
    def encoded() -> Iterator[bytes]:
        for number, value in properties.items():
            for each in value if isinstance(value, list) else [value]:
                yield encode_property(Property(number), each)

    return b"".join(encoded())


def decode_brokers_properties(block: bytes | None) -> Properties:
    found: dict[int, Any] = {}
    while block:
        number, value, block = decode_property(block)
        found[number] = [*found.get(number, ()), value] if number in _REPEATED else value
    return found


def encode_connect(version: int, connect: Connect) -> bytes:
    will = connect.will
    flags = {
        "has_user_name": connect.user_name is not None,
        "has_password": connect.password is not None,
        "will_retain": bool(will and will.retain),
        "will_qos": will.qos if will else 0,
        "has_will": will is not None,
        "clean_start": connect.clean_start,
        "reserved": False,
    }
    fields = connect._asdict() | {
        "protocol": "MQTT",
        "version": version,
        "flags": flags,
        "properties": encode_properties(connect.properties),
        "will_properties": will and encode_properties(will.properties),
        "will_topic": will and will.topic,
        "will_payload": will and will.payload,
    }
    return encode_packet(PacketType.CONNECT, CONNECT.build(fields))


def encode_filter_request(
    version: int, packet_id: int, text: str, options: SubscriptionOptions | None, properties: Properties
) -> bytes:
    """Encode a SUBSCRIBE, or without options an UNSUBSCRIBE."""
    block = PROPERTY_BLOCK.build(encode_properties(properties)) if version == V5 else b""
    body = packet_id.to_bytes(2) + block + TEXT.build(text)
    if options is None:
        return encode_packet(PacketType.UNSUBSCRIBE, body)
    flags = (
        options.qos | options.no_local << 2 | options.retain_as_published << 3 | options.retain_handling << 4
    )
    return encode_packet(PacketType.SUBSCRIBE, body + flags.to_bytes())
