"""Holds each request against its client's key."""

from pubsub_udp.broker.keys import Key
from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Command, Request

_FOR_ANY_KEY = (
    control.READY,
    control.LIST_TOPICS,
    control.LIST_DURABLE,
    control.DELETE_DURABLE,
)  # each sees only its own


def denial(key: Key | None, wish: str) -> str:
    return f"the key {key.name if key else ''!r} may not {wish}"


def forbidden_part(request: Request, key: Key, journal: MessageLog | None) -> str | None:
    """What the key may not do, of all that the request asks."""
    match request:
        case control.Subscribe(durable=name) if (
            name and journal and journal.subscribers.owner_of(name) not in ("", key.name)
        ):
            return f"use the durable subscription {name!r}, which is another key's"
        case Command(name=control.DELETE_DURABLE, argument=argument) if journal and not key.admin:
            name = argument.decode(errors="replace")
            is_anothers = journal.subscribers.exists(name) and journal.subscribers.owner_of(name) != key.name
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
        case control.Consumed(durable=name) if journal and journal.subscribers.owner_of(name) != key.name:
            return f"use the durable subscription {name!r}" if journal.subscribers.exists(name) else None
        case Command(name=name) if name.startswith("$"):
            return None if key.admin or name in _FOR_ANY_KEY else "administer"
        case Command(name=name) if not key.may_call(name):
            return f"call {name!r}"
    return None
