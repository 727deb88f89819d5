"""This is the client and the broker on asyncio. Their errors and messages are those of `pubsub_udp`."""

from typing import TYPE_CHECKING, Any

from pubsub_udp.runtime.asyncio.client import Client
from pubsub_udp.runtime.asyncio.event_loop import AsyncioLoop
from pubsub_udp.runtime.asyncio.subscription import Subscription
from pubsub_udp.runtime.connect import Connector

__all__ = ["Broker", "Client", "Subscription", "connect"]

connect = Connector(AsyncioLoop, Client).connect

if TYPE_CHECKING:
    from pubsub_udp.runtime.asyncio.broker import Broker
else:

    def __getattr__(name: str) -> Any:
        """Import `Broker` on first use, since a client starts faster without it."""
        if name != "Broker":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from pubsub_udp.runtime.asyncio.broker import Broker

        return Broker


def __dir__() -> list[str]:
    return __all__
