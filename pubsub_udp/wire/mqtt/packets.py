"""Defines the layouts of MQTT's control packets, apart from CONNECT.

A packet is a byte of type and flags, the length of its body, and the body. MQTT 5 adds a block of properties
to most bodies. It stays encoded here, and is None in MQTT 3.1.1.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Final, NamedTuple

from construct import GreedyBytes, Int8ub, Int16ub, Pass, Prefixed, Struct, VarInt

from pubsub_udp.wire.codec import Codec
from pubsub_udp.wire.mqtt.properties import PROPERTY_BLOCK, TEXT, check_text
from pubsub_udp.wire.mqtt.reasons import MqttError, Reason, malformed, protocol_error

V3: Final = 4  # This is the protocol level of MQTT 3.1.1.
V5: Final = 5
MAX_FILTERS: Final = 1000  # in one packet


class PacketType(IntEnum):
    CONNECT = 1
    CONNACK = 2
    PUBLISH = 3
    PUBACK = 4
    PUBREC = 5
    PUBREL = 6
    PUBCOMP = 7
    SUBSCRIBE = 8
    SUBACK = 9
    UNSUBSCRIBE = 10
    UNSUBACK = 11
    PINGREQ = 12
    PINGRESP = 13
    DISCONNECT = 14
    AUTH = 15


# These are the flags of a PUBLISH.
RETAIN: Final = 0x01
QOS_SHIFT: Final = 1
DUP: Final = 0x08

_WITH_RESERVED_FLAG: Final = (PacketType.PUBREL, PacketType.SUBSCRIBE, PacketType.UNSUBSCRIBE)
FIRST_BYTE: Final = {each: each << 4 | (0x02 if each in _WITH_RESERVED_FLAG else 0) for each in PacketType}

PACKET: Final = Codec(
    tuple[int, bytes], Struct("first_byte" / Int8ub, "body" / Prefixed(VarInt, GreedyBytes))
)


def body_bounds(data: bytes | bytearray, start: int) -> tuple[int, int] | None:
    """Return where the body of the packet at `start` begins and ends, or None if its header is cut short."""
    length = shift = 0
    for at in range(start + 1, min(start + 5, len(data))):
        length |= (data[at] & 0x7F) << shift
        if data[at] < 0x80:
            return at + 1, at + 1 + length
        shift += 7
    if shift == 28:
        raise malformed("a packet's length has more than four bytes")
    return None


def encode_packet(kind: PacketType, body: bytes = b"") -> bytes:
    return PACKET.encode((FIRST_BYTE[kind], body))


class Publish(NamedTuple):
    topic: str
    packet_id: int | None  # QoS 0 has none.
    properties: bytes | None
    payload: bytes


def _publish_codec(version: int, qos: int) -> Codec[Publish]:
    layout = Struct(
        "topic" / TEXT,
        "packet_id" / (Int16ub if qos else Pass),
        "properties" / (PROPERTY_BLOCK if version == V5 else Pass),
        "payload" / GreedyBytes,
    )
    return Codec(Publish, layout, lambda _: "a PUBLISH is cut short, or its topic is not UTF-8")


# This is indexed by version and then by QoS.
PUBLISH: Final = {version: [_publish_codec(version, qos) for qos in range(3)] for version in (V3, V5)}

_PACKET_ID: Final = Codec(
    tuple[int, bytes],
    Struct("packet_id" / Int16ub, "rest" / GreedyBytes),
    lambda _: "a packet is too short for its packet identifier",
)
_PROPERTIES: Final = Codec(
    tuple[bytes, bytes],
    Struct("properties" / PROPERTY_BLOCK, "rest" / GreedyBytes),
    lambda _: "a packet ends inside its properties",
)
_FILTER: Final = Codec(
    tuple[str, bytes],
    Struct("filter" / TEXT, "rest" / GreedyBytes),
    lambda _: "a topic filter is cut short, or is not UTF-8",
)
_CONNACK: Final = Codec(
    tuple[bool, int, bytes], Struct("session_present" / Int8ub, "reason" / Int8ub, "rest" / GreedyBytes)
)
# MQTT 3.1.1 has five return codes for a refused connection. 3 means that the server is unavailable.
_RETURN_CODES: Final = {
    Reason.SUCCESS: 0,
    Reason.UNSUPPORTED_PROTOCOL_VERSION: 1,
    Reason.CLIENT_IDENTIFIER_NOT_VALID: 2,
    Reason.BAD_USER_NAME_OR_PASSWORD: 4,
    Reason.NOT_AUTHORIZED: 5,
}


def encode_connack(version: int, is_present: bool, reason: Reason, properties: bytes) -> bytes:
    if version == V5:
        body = _CONNACK.encode((is_present, reason, _PROPERTIES.encode((properties, b""))))
    else:
        body = _CONNACK.encode((is_present, _RETURN_CODES.get(reason, 3), b""))
    return encode_packet(PacketType.CONNACK, body)


def _encode_reason(reason: int, properties: bytes) -> bytes:
    """Encode the end of an acknowledgement or a DISCONNECT, which MQTT 5 lets us shorten."""
    if properties:
        return reason.to_bytes() + _PROPERTIES.encode((properties, b""))
    return reason.to_bytes() if reason else b""


def decode_reason(version: int, rest: bytes) -> tuple[int, bytes]:
    """Return the reason code and the properties with which an acknowledgement or a DISCONNECT ends."""
    properties, extra = _PROPERTIES.decode(rest[1:]) if len(rest) > 1 else (b"", b"")
    if extra or (rest and version != V5):
        raise malformed("a packet has bytes after its end")
    return rest[0] if rest else Reason.SUCCESS, properties


def encode_disconnect(reason: Reason, properties: bytes) -> bytes:
    return encode_packet(PacketType.DISCONNECT, _encode_reason(reason, properties))


def encode_acknowledgement(
    kind: PacketType, packet_id: int, reason: int = 0, properties: bytes = b""
) -> bytes:
    """Encode a PUBACK, PUBREC, PUBREL or PUBCOMP. Only MQTT 5 may have a reason."""
    rest = _encode_reason(reason, properties) if reason else b""
    return PACKET.encode((FIRST_BYTE[kind], _PACKET_ID.encode((packet_id, rest))))


def decode_packet_id(body: bytes) -> tuple[int, bytes]:
    """Return the packet identifier with which a body begins, and the rest."""
    packet_id, rest = _PACKET_ID.decode(body)
    if not packet_id:
        raise malformed("a packet identifier is 0")
    return packet_id, rest


class SubscriptionOptions(NamedTuple):
    qos: int
    no_local: bool = False
    retain_as_published: bool = False
    retain_handling: int = 0  # 0 sends retained messages, 1 only to a new subscription, and 2 never.


def _decode_options(version: int, byte: int) -> SubscriptionOptions:
    options = SubscriptionOptions(byte & 0x03, bool(byte & 0x04), bool(byte & 0x08), byte >> 4)
    if options.qos > 2 or options.retain_handling > 2 or (version != V5 and byte > 2):
        raise malformed(f"a subscription's options cannot be {byte:#04x}")
    return options


class FilterRequest(NamedTuple):
    """This is a SUBSCRIBE, or an UNSUBSCRIBE, whose filters have no options."""

    packet_id: int
    properties: bytes | None
    filters: Sequence[tuple[str, SubscriptionOptions]]


def decode_filter_request(version: int, body: bytes, has_options: bool) -> FilterRequest:
    packet_id, rest = decode_packet_id(body)
    properties, rest = _PROPERTIES.decode(rest) if version == V5 else (None, rest)
    if not rest:
        raise protocol_error("a SUBSCRIBE or UNSUBSCRIBE has no topic filter")
    return FilterRequest(packet_id, properties, list(_filters(version, rest, has_options)))


def _filters(version: int, rest: bytes, has_options: bool) -> Iterator[tuple[str, SubscriptionOptions]]:
    for _ in range(MAX_FILTERS):
        text, rest = _FILTER.decode(rest)
        check_text(text)
        if has_options and not rest:
            raise malformed("a topic filter has no options")
        yield text, _decode_options(version, rest[0] if has_options else 0)
        if not (rest := rest[has_options:]):
            return
    raise MqttError(Reason.PACKET_TOO_LARGE, f"a packet has over {MAX_FILTERS:,} topic filters")


def encode_filter_answer(
    version: int, kind: PacketType, packet_id: int, codes: Sequence[int], properties: bytes = b""
) -> bytes:
    """Encode a SUBACK or an UNSUBACK. MQTT 3.1.1 has one code for all failures, and none in an UNSUBACK."""
    if version == V5:
        rest = _PROPERTIES.encode((properties, bytes(codes)))
    else:
        rest = bytes(min(each, Reason.UNSPECIFIED_ERROR) for each in codes if kind == PacketType.SUBACK)
    return encode_packet(kind, _PACKET_ID.encode((packet_id, rest)))
