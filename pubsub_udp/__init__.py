"""pubsub-udp is reliable publish/subscribe over UDP.

Names are imported on first use, so that Spark's executors need no trio and the command line starts fast.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pubsub_udp import compiled
from pubsub_udp.errors import (
    AddressUnavailable,
    BrokerUnreachable,
    CaptureError,
    Closed,
    ConfigError,
    Evicted,
    InvalidArgument,
    MessageTooLarge,
    NoServer,
    NoSuchTopic,
    NotAdvertised,
    NotPermitted,
    PubSubError,
    Refused,
    Replaced,
    RequestFailed,
    SpoolError,
    SpoolFull,
    StoreError,
    Unavailable,
    Unconfirmed,
    UnconfirmedMessage,
    WrongKey,
)

if TYPE_CHECKING:
    from pubsub_udp.client.message import Acknowledgement, Gap, Message
    from pubsub_udp.runtime.trio.broker import Broker
    from pubsub_udp.runtime.trio.client import Client
    from pubsub_udp.runtime.trio.connect import connect
    from pubsub_udp.runtime.trio.subscription import Subscription

__all__ = [
    "Acknowledgement",
    "AddressUnavailable",
    "Broker",
    "BrokerUnreachable",
    "CaptureError",
    "Client",
    "Closed",
    "ConfigError",
    "Evicted",
    "Gap",
    "InvalidArgument",
    "Message",
    "MessageTooLarge",
    "NoServer",
    "NoSuchTopic",
    "NotAdvertised",
    "NotPermitted",
    "PubSubError",
    "Refused",
    "Replaced",
    "RequestFailed",
    "SpoolError",
    "SpoolFull",
    "StoreError",
    "Subscription",
    "Unavailable",
    "Unconfirmed",
    "UnconfirmedMessage",
    "WrongKey",
    "connect",
]

compiled.install()

_LAZY = {
    "Acknowledgement": "client.message",
    "Broker": "runtime.trio.broker",
    "Client": "runtime.trio.client",
    "Gap": "client.message",
    "Message": "client.message",
    "Subscription": "runtime.trio.subscription",
    "connect": "runtime.trio.connect",
}


def __dir__() -> list[str]:
    """List the public names without `analysis`, since a tool that fetches each would fail without Spark."""
    return [*__all__, "aio", "blocking", *(name for name in globals() if name.startswith("__"))]


if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name in ("aio", "analysis", "blocking"):
            return import_module(f"{__name__}.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
        return value
