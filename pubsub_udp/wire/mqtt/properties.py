"""Encodes the properties of MQTT 5 packets. Each is an identifier, followed by a value of its own type."""

from collections.abc import Collection, Mapping
from enum import IntEnum
from typing import Any, Final, NamedTuple

from construct import GreedyBytes, Int8ub, Int16ub, Int32ub, PascalString, Prefixed, Struct, VarInt

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.codec import Codec
from pubsub_udp.wire.layout import Layout, as_tuple
from pubsub_udp.wire.mqtt.reasons import MqttError, Reason, malformed, protocol_error

TEXT: Final = PascalString(Int16ub, "utf8")
BINARY: Final = Prefixed(Int16ub, GreedyBytes)
PROPERTY_BLOCK: Final = Prefixed(VarInt, GreedyBytes)

MAX_VARIABLE_INTEGER: Final = 268_435_455
MAX_PROPERTY_BYTES: Final = 128 << 10
MAX_PROPERTIES: Final = 256


class Property(IntEnum):
    PAYLOAD_FORMAT = 0x01
    MESSAGE_EXPIRY = 0x02
    CONTENT_TYPE = 0x03
    RESPONSE_TOPIC = 0x08
    CORRELATION_DATA = 0x09
    SUBSCRIPTION_IDENTIFIER = 0x0B
    SESSION_EXPIRY = 0x11
    ASSIGNED_CLIENT_IDENTIFIER = 0x12
    AUTHENTICATION_METHOD = 0x15
    AUTHENTICATION_DATA = 0x16
    REQUEST_PROBLEM_INFORMATION = 0x17
    WILL_DELAY = 0x18
    REQUEST_RESPONSE_INFORMATION = 0x19
    REASON_STRING = 0x1F
    RECEIVE_MAXIMUM = 0x21
    TOPIC_ALIAS_MAXIMUM = 0x22
    TOPIC_ALIAS = 0x23
    USER = 0x26
    MAXIMUM_PACKET_SIZE = 0x27


class UserProperty(NamedTuple):
    name: str
    value: str


class _ValueType(NamedTuple):
    codec: Codec[tuple[Any, bytes]]  # It gives the value, and the properties that follow.
    allowed: range | None


def _type(layout: Layout, allowed: range | None = None) -> _ValueType:
    return _ValueType(Codec(tuple[Any, bytes], Struct("value" / layout, "rest" / GreedyBytes)), allowed)


_FLAG: Final = _type(Int8ub, range(2))
_TWO_BYTES: Final = _type(Int16ub)
_SECONDS: Final = _type(Int32ub)
_TEXT: Final = _type(TEXT)
_BINARY: Final = _type(BINARY)
_TYPES: Final[dict[int, _ValueType]] = {
    Property.PAYLOAD_FORMAT: _FLAG,
    Property.MESSAGE_EXPIRY: _SECONDS,
    Property.CONTENT_TYPE: _TEXT,
    Property.RESPONSE_TOPIC: _TEXT,
    Property.CORRELATION_DATA: _BINARY,
    Property.SUBSCRIPTION_IDENTIFIER: _type(VarInt, range(1, MAX_VARIABLE_INTEGER + 1)),
    Property.SESSION_EXPIRY: _SECONDS,
    Property.ASSIGNED_CLIENT_IDENTIFIER: _TEXT,
    Property.AUTHENTICATION_METHOD: _TEXT,
    Property.AUTHENTICATION_DATA: _BINARY,
    Property.REQUEST_PROBLEM_INFORMATION: _FLAG,
    Property.WILL_DELAY: _SECONDS,
    Property.REQUEST_RESPONSE_INFORMATION: _FLAG,
    Property.REASON_STRING: _TEXT,
    Property.RECEIVE_MAXIMUM: _type(Int16ub, range(1, 1 << 16)),
    Property.TOPIC_ALIAS_MAXIMUM: _TWO_BYTES,
    Property.TOPIC_ALIAS: _TWO_BYTES,
    Property.USER: _type(as_tuple(UserProperty, Struct("name" / TEXT, "value" / TEXT))),
    Property.MAXIMUM_PACKET_SIZE: _type(Int32ub, range(1, 1 << 32)),
}

# A client may send these in each packet, and user properties in all.
_OF_MESSAGE: Final = (
    Property.PAYLOAD_FORMAT,
    Property.MESSAGE_EXPIRY,
    Property.CONTENT_TYPE,
    Property.RESPONSE_TOPIC,
    Property.CORRELATION_DATA,
)
OF_PUBLISH: Final = (*_OF_MESSAGE, Property.TOPIC_ALIAS)
OF_WILL: Final = (*_OF_MESSAGE, Property.WILL_DELAY)
OF_CONNECT: Final = (
    Property.SESSION_EXPIRY,
    Property.AUTHENTICATION_METHOD,
    Property.AUTHENTICATION_DATA,
    Property.REQUEST_PROBLEM_INFORMATION,
    Property.REQUEST_RESPONSE_INFORMATION,
    Property.RECEIVE_MAXIMUM,
    Property.TOPIC_ALIAS_MAXIMUM,
    Property.MAXIMUM_PACKET_SIZE,
)
OF_ACKNOWLEDGEMENT: Final = (Property.REASON_STRING,)
OF_SUBSCRIBE: Final = (Property.SUBSCRIPTION_IDENTIFIER,)
OF_DISCONNECT: Final = (Property.SESSION_EXPIRY, Property.REASON_STRING)

Properties = Mapping[int, Any]  # User properties are a list, since they keep their order and may repeat.


def check_text(*texts: object) -> None:
    if any(isinstance(text, str) and "\0" in text for text in texts):
        raise malformed("a string contains U+0000")


def decode_properties(block: bytes | None, allowed: Collection[int] = ()) -> Properties:
    """Decode a packet's properties. MQTT 3.1.1 has no block."""
    found: dict[int, Any] = {}
    if block and len(block) > MAX_PROPERTY_BYTES:
        raise MqttError(Reason.PACKET_TOO_LARGE, "a packet's properties take over 128 KiB")
    count = 0
    while block:
        number, count = block[0], count + 1
        if count > MAX_PROPERTIES:
            raise MqttError(Reason.PACKET_TOO_LARGE, f"a packet has over {MAX_PROPERTIES} properties")
        if number != Property.USER and number not in allowed:
            raise malformed(f"the property {number:#04x} does not belong in this packet")
        values, (_, value, block) = _TYPES[number].allowed, decode_property(block)
        if number == Property.USER:
            check_text(*value)
            found.setdefault(number, []).append(value)
        elif number in found:
            raise protocol_error(f"the property {number:#04x} comes twice")
        elif values and value not in values:
            raise protocol_error(f"the property {number:#04x} cannot be {value}")
        else:
            check_text(value)
            found[number] = value
    return found


def decode_property(block: bytes) -> tuple[int, Any, bytes]:
    """Return the first property's identifier and value, and the rest of the block."""
    try:
        return block[0], *_TYPES[block[0]].codec.decode(block[1:])
    except MalformedPacket:
        raise malformed(f"the property {block[0]:#04x} is cut short, or is not UTF-8") from None


def encode_property(number: Property, value: object) -> bytes:
    return number.to_bytes() + _TYPES[number].codec.encode((value, b""))
