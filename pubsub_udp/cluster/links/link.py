"""A link is one connection to another broker, whichever side called. The table holds those that are up."""

from collections.abc import Callable
from random import Random
from typing import Final, Protocol

from pubsub_udp.errors import InvalidArgument, MalformedPacket
from pubsub_udp.matching.names import check_name
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.liveness import KEEPALIVES_OF_SILENCE
from pubsub_udp.transport.node import Address, Logger, format_address
from pubsub_udp.transport.records import Incoming
from pubsub_udp.transport.send_errors import SendErrors
from pubsub_udp.wire.control import OUTCOME, Close, Code
from pubsub_udp.wire.handshake import Rts
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.reasons import refusal_text, routing_name

REMEMBERED_REFUSALS: Final = 1000
MAX_REASON: Final = 200  # bytes
# This is in keep-alives. A caller gives up one keep-alive sooner than a listener.
SOONER_THAN_SILENCE: Final = KEEPALIVES_OF_SILENCE - 1.1


class Link:
    session_id = 0

    def __init__(self, connection: Connection, broker: int, name: str, table: "LinkTable") -> None:
        self.connection = connection
        self.broker = broker
        self.name = name
        # This is called with a channel, the number of its records that the peer confirms, and the time.
        self.on_confirmation: Callable[[int, int, float], None] | None = None
        self._table = table

    def has_died(self, now: float) -> bool:
        """Return whether the link has ended sooner than a timeout would, so the peer's port is gone.

        Silence in either direction counts, because a peer that has timed us out goes on without us.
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
                self._table.owner.on_record(self, incoming, now)
            elif incoming.kind == Kind.MESSAGE and self.on_confirmation:
                self.on_confirmation(incoming.channel, OUTCOME.decode(incoming.body).request, now)
        except MalformedPacket as error:
            # Records are answered by count, so none may be skipped. A new link starts from a known state.
            reason = str(error).encode()[:MAX_REASON].decode(errors="ignore")
            self.connection.close(Code.PROTOCOL_VIOLATION, now, reason)
            raise
        except InvalidArgument as error:  # The record has been counted, and has changed nothing.
            raise MalformedPacket(str(error)) from None

    def on_disconnected(self, close: Close | None, now: float) -> None:
        self._table.remove(self, now)


class LinkOwner(Protocol):
    def is_name_taken(self, name: str, broker: int, now: float) -> bool: ...

    def on_link_up(self, link: Link, now: float) -> None: ...

    def on_link_down(self, link: Link, now: float) -> None: ...

    def on_record(self, link: Link, incoming: Incoming, now: float) -> None:
        """Handle a record. A MalformedPacket from this is counted, and ends the link."""


class LinkTable:
    """Decides which brokers may link, and reports each link's start and end to the owner."""

    owner: LinkOwner  # A cluster enters itself here.

    def __init__(self, own: Rts, random: Random, log: Logger) -> None:
        self.own = own
        self.random = random
        self.log = log
        self.up: dict[Link, None] = {}
        self.send_errors = SendErrors()
        self.is_closing = False
        self.secret: bytes | None = None  # This broker uses it to call its peers.
        self._refusals: dict[tuple[Address, str], None] = {}

    def check_peer(self, name: str, broker: int, routing: int, now: float) -> Code:
        try:
            check_name(name, "broker name")
        except InvalidArgument:
            return Code.INVALID
        if routing != self.own.routing:
            return Code.OTHER_ROUTING
        return Code.NAME_IN_USE if self.owner.is_name_taken(name, broker, now) else Code.OK

    def explain(self, code: int, name: str, routing: int) -> str:
        if code == Code.OTHER_ROUTING:
            return (
                f"its routing model is {routing_name(routing)}, and ours is {routing_name(self.own.routing)};"
                " give all brokers the same --routing"
            )
        if code == Code.NAME_IN_USE:
            return (
                f"the name {name!r} is in use in the network; give each broker its own --name"
                " (after a restart, this passes in a few seconds)"
            )
        return "our key may not be used to link brokers" if code == Code.DENIED else refusal_text(code)

    def add(self, connection: Connection, broker: int, name: str, now: float) -> Link:
        link = Link(connection, broker, name, self)
        self.up[link] = None
        self.log.info("linked to the peer %r (%s)", name, format_address(connection.path.remote))
        self.owner.on_link_up(link, now)
        return link

    def remove(self, link: Link, now: float) -> None:
        del self.up[link]
        close = link.connection.closed_by_peer
        if close and close.code == Code.NAME_IN_USE:
            self.warn_of_refusal(link.connection.path.remote, self.explain(close.code, self.own.name, 0))
        elif not self.is_closing:
            write = self.log.info if close else self.log.warning
            write("lost the link to the peer %r", link.name)
        self.owner.on_link_down(link, now)

    def problem_of(self, link: Link) -> str | None:
        """Return the error of a path that is too small for data. Heartbeats fit, so the link stays up."""
        errors = self.send_errors.of([link.connection.path.remote])
        return next((str(error.problem) for error in errors if error.is_too_large), None)

    def warn_of_refusal(self, remote: Address, problem: str) -> None:
        if (remote, problem) not in self._refusals:
            if len(self._refusals) >= REMEMBERED_REFUSALS:
                self._refusals.clear()
            self._refusals[remote, problem] = None
            self.log.warning("no link to the peer %s: %s", format_address(remote), problem)
