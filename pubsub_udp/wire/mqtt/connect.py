"""Defines the layout of CONNECT, with which a client chooses its version of MQTT and opens its session."""

from typing import Final, NamedTuple

from construct import (
    BitsInteger,
    BitStruct,
    ConstructError,
    Flag,
    If,
    Int8ub,
    Int16ub,
    Struct,
    Terminated,
    this,
)

from pubsub_udp.wire.codec import Codec
from pubsub_udp.wire.mqtt.packets import V3, V5
from pubsub_udp.wire.mqtt.properties import (
    BINARY,
    OF_CONNECT,
    OF_WILL,
    PROPERTY_BLOCK,
    TEXT,
    Properties,
    check_text,
    decode_properties,
)
from pubsub_udp.wire.mqtt.reasons import MqttError, Reason, malformed

BRIDGE_V3: Final = 0x80 | V3  # Mosquitto's bridges call with this level, which is not in the standard.
_PROTOCOL: Final = Codec(
    tuple[str, int], Struct("protocol" / TEXT, "version" / Int8ub), lambda _: "a CONNECT names no protocol"
)
CONNECT: Final = Struct(
    *_PROTOCOL.layout.subcons,
    "flags"
    / BitStruct(
        "has_user_name" / Flag,
        "has_password" / Flag,
        "will_retain" / Flag,
        "will_qos" / BitsInteger(2),
        "has_will" / Flag,
        "clean_start" / Flag,
        "reserved" / Flag,
    ),
    "keep_alive" / Int16ub,
    "properties" / If(this.version == V5, PROPERTY_BLOCK),
    "client_id" / TEXT,
    "will_properties" / If(this.flags.has_will & (this.version == V5), PROPERTY_BLOCK),
    "will_topic" / If(this.flags.has_will, TEXT),
    "will_payload" / If(this.flags.has_will, BINARY),
    "user_name" / If(this.flags.has_user_name, TEXT),
    "password" / If(this.flags.has_password, BINARY),
    Terminated,
)


class Will(NamedTuple):
    topic: str
    payload: bytes
    qos: int
    retain: bool
    properties: Properties


class Connect(NamedTuple):
    client_id: str
    clean_start: bool
    keep_alive: int
    properties: Properties
    will: Will | None
    user_name: str | None
    password: bytes | None
    is_bridge: bool = False  # A bridge wants neither its own messages back, nor their retain flags cleared.


def version_of(body: bytes) -> int:
    """Return a CONNECT's protocol level, which says in what form even a refusal has to be."""
    protocol, version = _PROTOCOL.decode(body)
    if protocol not in ("MQTT", "MQIsdp"):  # The second is the name of MQTT 3.1.
        raise malformed("a CONNECT names another protocol than MQTT")
    if protocol != "MQTT" or version not in (V3, V5, BRIDGE_V3):
        text = f"it asks for protocol level {version}; set it to MQTT 3.1.1 or 5"
        raise MqttError(Reason.UNSUPPORTED_PROTOCOL_VERSION, text)
    return V3 if version == BRIDGE_V3 else version


def decode_connect(body: bytes) -> Connect:
    try:
        fields = CONNECT.parse(body)
    except (ConstructError, UnicodeDecodeError, OverflowError):
        raise malformed("a CONNECT is cut short, is too long, or has a string that is not UTF-8") from None
    flags, will = fields.flags, None
    check_text(fields.client_id, fields.will_topic, fields.user_name)
    if flags.reserved or flags.will_qos > 2 or (not flags.has_will and (flags.will_qos or flags.will_retain)):
        raise malformed("a CONNECT's flags contradict each other")
    if flags.has_password and not flags.has_user_name and fields.version != V5:
        raise malformed("a CONNECT has a password and no user name")
    if flags.has_will:
        of_will = decode_properties(fields.will_properties, OF_WILL)
        will = Will(fields.will_topic, fields.will_payload, flags.will_qos, flags.will_retain, of_will)
    properties = decode_properties(fields.properties, OF_CONNECT)
    return Connect(
        fields.client_id,
        flags.clean_start,
        fields.keep_alive,
        properties,
        will,
        fields.user_name,
        fields.password,
        fields.version == BRIDGE_V3,
    )
