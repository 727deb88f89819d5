"""Checks a CONNECT against the broker's keys, and gives the client its name."""

from hmac import compare_digest
from random import Random

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.frontends.mqtt.codes import reason_for
from pubsub_udp.broker.frontends.mqtt.messages import attributes_of, is_mqtt_topic
from pubsub_udp.broker.keys import Key, Keyring
from pubsub_udp.broker.receipt import Answer
from pubsub_udp.broker.session import Session
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.names import check_name, check_topic, new_client_name
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.mqtt.connect import Connect
from pubsub_udp.wire.mqtt.packets import V3
from pubsub_udp.wire.mqtt.properties import Property
from pubsub_udp.wire.mqtt.reasons import MqttError, Reason


def admit(core: BrokerCore, connect: Connect, version: int) -> Session:
    """Return a session with the client's name and key, or raise `MqttError`."""
    context, name = core.context, connect.client_id
    if Property.AUTHENTICATION_METHOD in connect.properties:
        raise MqttError(Reason.BAD_AUTHENTICATION_METHOD, "the broker takes only a user name and a password")
    key = _key_of(context.keys, connect) if context.keys else None
    if not name and version == V3 and not connect.clean_start:
        raise MqttError(Reason.CLIENT_IDENTIFIER_NOT_VALID, "a persistent session needs a client identifier")
    name = name or _assigned_name(key, context.random)
    try:
        check_name(name, "client identifier")
    except InvalidArgument as error:
        raise MqttError(Reason.CLIENT_IDENTIFIER_NOT_VALID, str(error)) from None
    if context.keys and key and not context.keys.may_go_by(key, name):
        raise MqttError(Reason.NOT_AUTHORIZED, f"the key {key.name!r} may not take the name {name!r}")
    session = Session(name, context.random.getrandbits(64), key=key)
    if will := connect.will:
        attributes_of(will.properties)
        # A Mosquitto bridge has its will under $SYS. That is refused only when it is due, with a line in the
        # log.
        if not will.topic.startswith("$") and (refusal := topic_refusal(core, session, will.topic)):
            raise MqttError(reason_for(refusal[0], Reason.TOPIC_NAME_INVALID), f"for its will, {refusal[1]}")
    return session


def _assigned_name(key: Key | None, random: Random) -> str:
    """Return a name that no other client has. A fixed one would end the session of the device that has it."""
    templates = [each for each in key.names if each.endswith("*")] if key else ["*"]
    if key and not templates:
        text = f"the key {key.name!r} allows only fixed names, so its client has to give its identifier"
        raise MqttError(Reason.CLIENT_IDENTIFIER_NOT_VALID, text)
    return new_client_name(templates, random)


def topic_refusal(core: BrokerCore, session: Session, topic: str) -> Answer | None:
    """Return why the client may not publish on the topic.

    The name is checked here first, because in a ring the core lets a client publish on its session's topic.
    """
    try:
        check_topic(topic)
    except InvalidArgument as error:
        return Code.INVALID, str(error)
    if not is_mqtt_topic(topic):
        return Code.INVALID, f"the topic {topic!r} contains a control character"
    return core.publishing.refusal(session, topic)


def _key_of(keys: Keyring, connect: Connect) -> Key:
    if connect.user_name is None or connect.password is None:
        text = "the broker has keys; give a key's name as the user name, and its `pubsub-udp mqtt-password`"
        raise MqttError(Reason.NOT_AUTHORIZED, text)
    key = keys.by_name.get(connect.user_name)
    if key is None or not compare_digest(key.mqtt_password.encode(), connect.password):
        text = f"the user name {connect.user_name[:100]!r} or its password is wrong"
        raise MqttError(Reason.BAD_USER_NAME_OR_PASSWORD, text)
    return key
