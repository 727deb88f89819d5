"""Checks each request against the rights of its client's key."""

from collections.abc import Callable

from pubsub_udp.broker.context import Context
from pubsub_udp.broker.keys import Key
from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.receipt import Answer
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.session_topics import SESSION_PREFIX, session_topic
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Code, Command, Request

# Each key sees and deletes only what is its own.
_FOR_ANY_KEY = (control.READY, control.LIST_TOPICS, control.LIST_DURABLE, control.DELETE_DURABLE)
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


def session_topic_denial(context: Context, session: Session, name: str) -> Answer | None:
    """Refuse a topic or pattern under the sessions' prefix, unless it is the client's own in a ring."""
    if context.settings.routing == "ring" and name == session_topic(session.key_name, session.name):
        return denial(context, session, lambda key: None)
    return Code.DENIED, f"the topics under {SESSION_PREFIX!r} hold MQTT sessions, and are not for other uses"


def session_pattern_denial(context: Context, session: Session, request: Request) -> Answer | None:
    """Refuse a subscription that could read the record of another client's session."""
    if isinstance(request, control.Join):
        is_named = any(each.startswith(SESSION_PREFIX) for each in request.subscribe.patterns)
        return session_topic_denial(context, session, SESSION_PREFIX) if is_named else None
    patterns = request.patterns if isinstance(request, control.Subscribe) else ()
    named = (each for each in patterns if each.startswith(SESSION_PREFIX))
    return next(filter(None, (session_topic_denial(context, session, each) for each in named)), None)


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
            others = (
                each for each in patterns if not each.startswith(SESSION_PREFIX)
            )  # Those need no right.
            return next((f"subscribe to {each!r}" for each in others if not key.may_subscribe(each)), None)
        case control.Service(name=name, offered=True) if not key.may_serve(name):
            return f"serve {name!r}"
        case control.Consumed(durable=name) if log.offsets.owner_of(name) != key.name:
            return f"use the durable subscription {name!r}" if log.offsets.exists(name) else None
        case Command(name=name) if name.startswith("$"):
            return None if key.admin or name in _FOR_ANY_KEY else "administer"
        case Command(name=name) if not key.may_call(name):
            return f"call {name!r}"
    return None
