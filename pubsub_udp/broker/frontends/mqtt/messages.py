"""Maps a message's MQTT properties to attributes and back.

Each user property is an attribute with a string value. The other properties have reserved names, so that
native clients can read and set them too. A JSON object cannot repeat a name, so where user properties do, the
whole list is added under one more name. Native clients and filters skip that, since a list is no attribute's
value.
"""

import json
import re
from base64 import b64decode, b64encode
from contextlib import suppress
from functools import lru_cache
from typing import Final, NamedTuple

import msgspec

from pubsub_udp.matching.names import has_wildcard
from pubsub_udp.wire.attributes import MAX_ATTRIBUTES, Value, decode_attributes
from pubsub_udp.wire.mqtt.properties import (
    OF_PUBLISH,
    Properties,
    Property,
    decode_properties,
    encode_property,
)
from pubsub_udp.wire.mqtt.reasons import MqttError, Reason, protocol_error

_NAMES: Final = {
    Property.PAYLOAD_FORMAT: "$payload_format",
    Property.CONTENT_TYPE: "$content_type",
    Property.RESPONSE_TOPIC: "$response_topic",
    Property.CORRELATION_DATA: "$correlation_data",  # in base64
}
_BY_NAME: Final = {name: number for number, name in _NAMES.items()}
_ALL_USER_PROPERTIES: Final = "$user_properties"
_RESERVED: Final = {*_BY_NAME, _ALL_USER_PROPERTIES}
_NOT_IN_TEXT: Final = re.compile("[\0\ud800-\udfff]")
# Clients may treat control characters and non-characters in a topic as an error, and would then reconnect for
# ever.
_NOT_IN_TOPIC: Final = re.compile("[+#\0-\x1f\x7f-\x9f\ufdd0-\ufdef\ufffe\uffff]")
CACHED: Final = 64  # Most publishers send the same properties again and again.


class MessageProperties(NamedTuple):
    attributes: bytes = b""
    ttl_us: int | None = None
    topic_alias: int | None = None


NO_PROPERTIES: Final = MessageProperties()


class _Listed(msgspec.Struct):
    pairs: list[tuple[str, str]] = msgspec.field(name=_ALL_USER_PROPERTIES)


def is_mqtt_topic(topic: str) -> bool:
    return _NOT_IN_TOPIC.search(topic) is None


@lru_cache(maxsize=CACHED)
def read_publish_properties(block: bytes) -> MessageProperties:
    return attributes_of(decode_properties(block, OF_PUBLISH))


def attributes_of(properties: Properties) -> MessageProperties:
    if has_wildcard(properties.get(Property.RESPONSE_TOPIC, "")):
        raise protocol_error("a response topic contains '+' or '#'")
    pairs, found = properties.get(Property.USER, ()), dict[str, object]()
    for name, value in pairs:
        if name not in _RESERVED:
            found.setdefault(name, value)
    if len(found) < len(pairs):
        found[_ALL_USER_PROPERTIES] = pairs
    for number, name in _NAMES.items():
        if (value := properties.get(number)) is not None:
            found[name] = b64encode(value).decode() if isinstance(value, bytes) else value
    encoded = json.dumps(found, ensure_ascii=False, separators=(",", ":")).encode() if found else b""
    if len(encoded) > MAX_ATTRIBUTES:
        raise MqttError(Reason.PACKET_TOO_LARGE, "a message's properties take over 64 KiB as attributes")
    expiry = properties.get(Property.MESSAGE_EXPIRY)
    # An interval of 0 gets the shortest that MQTT can express, so that subscribers who are here have it.
    ttl_us = None if expiry is None else max(1, expiry) * 1_000_000
    return MessageProperties(encoded, ttl_us, properties.get(Property.TOPIC_ALIAS))


@lru_cache(maxsize=CACHED)
def properties_of(encoded: bytes) -> bytes:
    """Return the properties that stand for a message's attributes. Text that MQTT forbids is left out."""
    properties, pairs = [], []
    for name, value in decode_attributes(encoded).items():
        if reserved := _reserved_property(name, value):
            properties.append(reserved)
        else:
            pairs.append((name, value if isinstance(value, str) else json.dumps(value)))
    for pair in _listed_pairs(encoded) or pairs:
        if not any(map(_NOT_IN_TEXT.search, pair)):
            properties.append(encode_property(Property.USER, pair))
    return b"".join(properties)


def _reserved_property(name: str, value: Value) -> bytes | None:
    """Return the property for a reserved name. With a value that does not fit, it is a user property."""
    number = _BY_NAME.get(name)
    if number == Property.PAYLOAD_FORMAT:
        return encode_property(number, int(value)) if value in (0, 1) else None
    if number is None or not isinstance(value, str) or _NOT_IN_TEXT.search(value):
        return None
    if number == Property.CORRELATION_DATA:
        with suppress(ValueError):
            return encode_property(number, b64decode(value, validate=True))
        return None
    return (
        None if number == Property.RESPONSE_TOPIC and has_wildcard(value) else encode_property(number, value)
    )


def _listed_pairs(encoded: bytes) -> list[tuple[str, str]]:
    if _ALL_USER_PROPERTIES.encode() in encoded and len(encoded) <= MAX_ATTRIBUTES:
        with suppress(msgspec.MsgspecError, ValueError, RecursionError):
            return msgspec.json.decode(encoded, type=_Listed).pairs
    return []
