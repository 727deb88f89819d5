"""One connection to another broker."""

from typing import TYPE_CHECKING, Final

from pubsub_udp.errors import InvalidArgument, MalformedPacket
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.liveness import KEEPALIVES_OF_SILENCE
from pubsub_udp.transport.records import Incoming
from pubsub_udp.wire.control import Close, Code

if TYPE_CHECKING:
    from pubsub_udp.cluster.links.manager import LinkManager

MAX_REASON: Final = 200  # bytes
# This is in keep-alives. A caller gives up one keep-alive sooner than a listener.
SOONER_THAN_SILENCE: Final = KEEPALIVES_OF_SILENCE - 1.1


class Link:
    """It lasts as long as its one connection."""

    session_id = 0

    def __init__(self, connection: Connection, broker: int, name: str, links: "LinkManager") -> None:
        self.connection = connection
        self.broker = broker
        self.name = name
        self._links = links

    def has_died(self, now: float) -> bool:
        """For a link that has ended: sooner than silence ends one, so its port was closed or is another's.

        The peer's silence counts, and so does ours to it: a peer that has given us up goes on without us.
        """
        connection = self.connection
        is_early = now - connection.worked_both_ways_at < SOONER_THAN_SILENCE * connection.keepalive
        return is_early and not connection.closing

    @property
    def has_said_goodbye(self) -> bool:
        close = self.connection.closed_by_peer
        return close is not None and close.code == Code.SHUTTING_DOWN

    def on_incoming(self, incoming: Incoming, now: float) -> None:
        try:
            if incoming.sequenced:
                self._links.owner.on_record(self, incoming, now)
        except MalformedPacket as error:
            # Records are answered by count, so none may be skipped. A new link starts from a known state.
            reason = str(error).encode()[:MAX_REASON].decode(errors="ignore")
            self.connection.close(Code.PROTOCOL_VIOLATION, now, reason)
            raise
        except InvalidArgument as error:  # its record has been counted, and has changed nothing
            raise MalformedPacket(str(error)) from None

    def on_disconnected(self, close: Close | None, now: float) -> None:
        self._links.remove(self, now)
