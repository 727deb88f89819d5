"""One connection to another broker."""

from typing import TYPE_CHECKING

from pubsub_udp.transport.connection import KEEPALIVES_OF_SILENCE, Connection
from pubsub_udp.transport.records import Incoming
from pubsub_udp.wire.control import Close

if TYPE_CHECKING:
    from pubsub_udp.broker.links import Links


class Link:
    """It lasts as long as its one connection."""

    session_id = 0

    def __init__(self, connection: Connection, broker: int, name: str, links: "Links") -> None:
        self.connection = connection
        self.broker = broker
        self.name = name
        self._links = links

    def has_died(self, now: float) -> bool:
        """For a link that has ended: sooner than silence ends one, so its port was closed or is another's."""
        connection = self.connection
        is_early = now - connection.last_heard < (KEEPALIVES_OF_SILENCE - 1) * connection.keepalive
        return is_early and not connection.closing

    def on_incoming(self, incoming: Incoming, now: float) -> None:
        if incoming.sequenced:
            self._links.owner.on_record(self, incoming, now)

    def on_disconnected(self, close: Close | None, now: float) -> None:
        self._links.remove(self, now)
