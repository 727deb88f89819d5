"""Checks each request against the rights of its client's key."""

from collections.abc import Callable

from pubsub_udp.broker.context import Context
from pubsub_udp.broker.keys import Key
from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.receipt import Answer
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.session_topics import session_topic
from pubsub_udp.matching.names import SESSION_PREFIX
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Code, Command, Request

# Each key sees and deletes only what is its own.
_FOR_ANY_KEY = (
    control.READY,
    control.LIST_TOPICS,
    control.LIST_DURABLE,
    control.DELETE_DURABLE,
    control.READ_SESSION,
)
_NOT_FOR_OTHER_USES = (
    Code.DENIED,
    f"the topics under {SESSION_PREFIX!r} hold MQTT sessions, and are not for other uses",
)
KEY_NEEDED = Code.KEY_NEEDED, "this broker has keys, and the client has shown none"


def denial(context: Context, session: Session, forbidden: Callable[[Key], str | None]) -> Answer | None:
    """Refuse a client that lacks a key, or for whose key `forbidden` names an action, and log that."""
    if session.key is None:
        if context.keys is None:
            return None
        context.refusals.log_bad_key(Code.KEY_NEEDED, session.address, 0, session.name)
        return KEY_NEEDED
    if not (action := forbidden(session.key)):
        return None
    context.refusals.log_denial(session, session.address, "missing right", action)
    return Code.DENIED, f"the key {session.key.name!r} may not {action}"


def session_topic_denial(context: Context, session: Session, topic: str) -> Answer | None:
    """Refuse to publish under the sessions' prefix, unless the topic is the client's own in a ring."""
    if context.settings.routing == "ring" and topic == session_topic(session.key_name, session.name):
        return denial(context, session, lambda key: None)
    return _NOT_FOR_OTHER_USES


def session_pattern_denial(request: Request) -> Answer | None:
    """Refuse a subscription that could read the record of a session."""
    request = request.subscribe if isinstance(request, control.Join) else request
    patterns = request.patterns if isinstance(request, control.Subscribe) else ()
    return _NOT_FOR_OTHER_USES if any(each.startswith(SESSION_PREFIX) for each in patterns) else None


def forbidden_action(request: Request, key: Key, log: MessageLog) -> str | None:
    """Return a part of the request that the key may not do, or None."""
    match request:
        case control.Join(dead_letter=topic) if topic and not key.may_publish(topic):
            return f"publish on {topic!r}, its dead-letter topic"
        case control.Join(group=group) if group and log.offsets.owner_of(request.subscribe.durable) not in (
            "",
            key.name,
        ):
            return (
                f"join {group!r}, whose durable subscription is another key's (all members need the same key)"
            )
        case control.Join():
            return forbidden_action(request.subscribe, key, log)
        case control.Subscribe(durable=name) if name and log.offsets.owner_of(name) not in ("", key.name):
            return f"use the durable subscription {name!r}, which is another key's"
        case Command(name=control.DELETE_DURABLE, argument=argument) if not key.admin:
            name = argument.decode(errors="replace")
            is_anothers = log.offsets.exists(name) and log.offsets.owner_of(name) != key.name
            return f"delete the durable subscription {name!r}, which is not its own" if is_anothers else None
        case control.Creation(name=topic) if not (key.admin or key.may_publish(topic)):
            return f"create {topic!r}"
        case control.Creation(history=depth) if depth != control.DEFAULT_HISTORY and not key.admin:
            return "administer, which setting a topic's history needs"
        case control.Advertise(topic=topic) | control.Will(topic=topic) if not key.may_publish(topic):
            return f"publish on {topic!r}"
        case control.Subscribe(patterns=patterns):
            return next((f"subscribe to {each!r}" for each in patterns if not key.may_subscribe(each)), None)
        case control.Service(name=name, offered=True) if not key.may_serve(name):
            return f"serve {name!r}"
        case control.Consumed(durable=name) if log.offsets.owner_of(name) != key.name:
            return f"use the durable subscription {name!r}" if log.offsets.exists(name) else None
        case Command(name=name) if name.startswith("$"):
            return None if key.admin or name in _FOR_ANY_KEY else "administer"
        case Command(name=name) if not key.may_call(name):
            return f"call {name!r}"
    return None
