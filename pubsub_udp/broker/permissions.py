"""Holds each request against its client's key."""

from pubsub_udp.broker.keys import Key
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Command, Request

_FOR_ANY_KEY = (control.LIST_TOPICS, control.LIST_DURABLE, control.DELETE_DURABLE)  # each sees only its own


def denial(key: Key | None, wish: str) -> str:
    return f"the key {key.name if key else ''!r} may not {wish}"


def forbidden_part(request: Request, key: Key) -> str | None:
    """What the key may not do, of all that the request asks."""
    match request:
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
        case Command(name=name) if name.startswith("$"):
            return None if key.admin or name in _FOR_ANY_KEY else "administer"
        case Command(name=name) if not key.may_call(name):
            return f"call {name!r}"
    return None
