"""Keys for tests."""

from hashlib import sha256

from pubsub_udp.broker.keys import Key

ALL_RIGHTS = {
    "publish": ("#",),
    "subscribe": ("#",),
    "serve": ("*",),
    "call": ("*",),
    "admin": True,
    "peer": True,
}


def key(name, **rights):
    return Key(name=name, secret=sha256(name.encode()).digest(), **rights)


MASTER = key("master", **ALL_RIGHTS)
