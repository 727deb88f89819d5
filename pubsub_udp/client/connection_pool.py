"""The pool holds a client's connections, and knows which of them leads to a topic's owner.

A lone broker or a tree of brokers needs one connection. A ring member instead sends a view, which lists the
members. The pool then connects to each member as soon as the client uses a topic that it owns.

Within one ring, only a view with a later epoch replaces the current one. While a member is silent or
unavailable, the view may be stale, so the pool connects to the other members in turn to get a newer one.
"""

from collections.abc import Sequence
from random import Random
from typing import Final, Protocol

from pubsub_udp.cluster.ring.placement import ConsistentHash
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.destination import Destination
from pubsub_udp.transport.dialer import FINAL_CODES, KEY_CODES, Dialer
from pubsub_udp.transport.endpoint import Drops
from pubsub_udp.transport.node import NEVER, Address, Path, Transmit, addresses_like, same_address, scope_of
from pubsub_udp.transport.records import Incoming
from pubsub_udp.wire.control import Close, Code
from pubsub_udp.wire.datagram import connection_of, segments
from pubsub_udp.wire.handshake import Cts, Routing, Rts
from pubsub_udp.wire.header import CONTROL_CHANNEL, Kind
from pubsub_udp.wire.ring import RingMember, View, decode_view

PROBE_INTERVAL: Final = 0.5
ALWAYS_CONNECTED: Final = (
    2  # This many members stay connected, so that one is left to report the other's failure.
)


class ConnectionHandler(Protocol):
    """The client implements this to get the pool's events."""

    def on_connected(self, broker: "BrokerConnection", connection: Connection, now: float) -> None: ...

    def on_incoming(self, broker: "BrokerConnection", incoming: Incoming, now: float) -> None: ...

    def on_disconnected(self, broker: "BrokerConnection", connection: Connection, now: float) -> None: ...

    def on_refused(self, reason: Close) -> None: ...

    def on_redirect(self, now: float) -> None:
        """Handle a new view, in which topics may have other owners."""

    def is_listening(self) -> bool:
        """Return whether a broker may send the client something unasked."""

    def is_waiting(self, broker: "BrokerConnection") -> bool:
        """Return whether this broker owes the client a confirmation or a reply."""

    def is_unavailable(self, now: float) -> bool: ...

    def ask_for_reason(self, now: float) -> None:
        """Ask a connected member why the ring is unavailable, since a silent member cannot say."""


class BrokerConnection:
    """This stands for one broker across reconnections. `connection` is None between them."""

    def __init__(self, destination: Destination, pool: "ConnectionPool", returning: bool = False) -> None:
        rts = pool.rts._replace(returning=returning)
        self.dialer = Dialer(destination, rts, self, pool.random, pool.secret)
        self.dialer.drops = pool.drops
        self.dialer.final_codes = pool.final_codes
        self.dialer.is_listening = pool.handler.is_listening
        self.dialer.is_waiting = lambda: pool.handler.is_waiting(self)
        self.dialer.is_first_contact = pool.view is None
        self.connection: Connection | None = None
        self.cts = Cts(0)
        self.ring = 0
        self._pool = pool

    @property
    def addresses(self) -> Sequence[Address]:
        return self.dialer.addresses

    def on_connected(self, connection: Connection, cts: Cts, now: float) -> None:
        self.connection, self.cts, self.ring = connection, cts, 0
        self._pool.on_connected(self, connection, now)

    def on_incoming(self, incoming: Incoming, now: float) -> None:
        if incoming.kind == Kind.REDIRECT and incoming.channel == CONTROL_CHANNEL:
            self._pool.on_view(self, decode_view(incoming.body), now)
        else:
            self._pool.handler.on_incoming(self, incoming, now)

    def on_disconnected(self, now: float) -> None:
        connection, self.connection = self.connection, None
        if connection:
            self._pool.on_disconnected(self, connection, now)

    def on_refused(self, reason: Close) -> None:
        self._pool.handler.on_refused(reason)


class ConnectionPool:
    def __init__(
        self,
        seeds: Destination,
        rts: Rts,
        handler: ConnectionHandler,
        random: Random,
        secret: bytes | None,
        outlasts_key_refusals: bool = False,
    ) -> None:
        self.final_codes = FINAL_CODES - KEY_CODES if outlasts_key_refusals else FINAL_CODES
        self.secret = secret
        self.rts = rts
        self.handler = handler
        self.random = random
        self.drops = Drops()
        self.view: View | None = None
        self.first = BrokerConnection(seeds, self)  # It dials the addresses that the client was given.
        self.all: dict[BrokerConnection, None] = {self.first: None}
        self._seeds = seeds
        self._scopes: list[int] = []  # the interface on which link-local members are, once it is known
        self._placement: ConsistentHash | None = None
        self._by_name: dict[str, BrokerConnection] = {}
        self._probe_at = NEVER
        self._probes = 0
        self._is_closing = False

    @property
    def epoch(self) -> int:
        return self.view.epoch if self.view else 0

    @property
    def connected(self) -> list[BrokerConnection]:
        """Return the connections that can be used now."""
        if self.view:
            return [broker for broker in self._by_name.values() if broker.connection]
        return [self.first] if self.first.connection and self.first.cts.routing != Routing.RING else []

    @property
    def key_refusal(self) -> int | None:
        """Return the code with which a broker has last refused the key, unless one is connected."""
        refusals = [] if self.connected else [broker.dialer.last_refusal for broker in self.all]
        return next((each.code for each in refusals if each and each.code in KEY_CODES), None)

    def broker_for(self, key: str) -> BrokerConnection | None:
        """Return the connection to a topic's or command's owner, or None until a ring has sent its view."""
        if self._placement:
            return self._connect_to(self._placement.owner(key))
        return None if self.first.cts.routing == Routing.RING else self.first

    def to_every_member(self) -> list[BrokerConnection]:
        """Return a connection to each member, and dial those that have none yet."""
        if self.view:
            return list(map(self._connect_to, self.view.members))
        return [] if self.first.cts.routing == Routing.RING else [self.first]

    def to_known_members(self) -> list[BrokerConnection]:
        """Return the pool's existing connections to members, including those that are down."""
        if self.view:
            return [self._by_name[each.name] for each in self.view.members if each.name in self._by_name]
        return self.to_every_member()

    def receive(self, data: bytes, segment_size: int, path: Path, now: float) -> None:
        if len(self.all) == 1 and self.first in self.all:
            self.first.dialer.receive(data, segment_size, path, now)
            return
        there = [
            broker for broker in self.all if any(same_address(each, path.remote) for each in broker.addresses)
        ]
        for piece in [data] if len(there) == 1 else segments(data, segment_size):
            broker = next((each for each in there if each.dialer.is_calling(connection_of(piece))), None)
            (broker or next(iter(self.all), self.first)).dialer.receive(piece, segment_size, path, now)

    def poll(self, now: float) -> list[Transmit]:
        if len(self.all) == 1 and not self.view:
            return self.first.dialer.poll(now)
        if now >= self._probe_at:
            self._probe_members(now)
        transmits = []
        for broker in list(self.all):
            transmits += broker.dialer.poll(now)
            if broker.dialer.finished:
                self.all.pop(broker, None)
        if self._probe_at == NEVER and self._may_have_stale_view(now):
            self._probe_at = now + PROBE_INTERVAL
        return transmits

    def deadline(self) -> float:
        if len(self.all) == 1 and not self.view:
            return self.first.dialer.deadline()
        dialers = [broker.dialer for broker in self.all]
        return min([self._probe_at] + [-NEVER if each.needs_poll else each.deadline() for each in dialers])

    def close(self, code: Code, now: float) -> None:
        self._is_closing, self._probe_at = True, NEVER
        for broker in self.all:
            broker.dialer.close(code, now)

    def on_connected(self, broker: BrokerConnection, connection: Connection, now: float) -> None:
        if broker.cts.routing != Routing.RING and (self.view or broker is not self.first):
            if any(each is not broker for each in self.connected):
                self._retire(broker, now)
                return
            self._forget_ring(broker, now)
        elif self.view:
            self._index_by_name(broker, now)
        self.handler.on_connected(broker, connection, now)

    def on_disconnected(self, broker: BrokerConnection, connection: Connection, now: float) -> None:
        self.handler.on_disconnected(broker, connection, now)

    def on_view(self, broker: BrokerConnection, view: View, now: float) -> None:
        """Adopt the view if it is newer, and close the connections to members that have left or moved."""
        broker.ring, known = view.ring, self.view
        if scope := scope_of(self._seeds.bound_to or ()) or scope_of(broker.addresses[0]):
            self._scopes = [scope]
        if known and view.ring == known.ring and view.epoch <= known.epoch:
            return
        # A member that has restarted may found a ring of its own before it hears of the old one.
        if known and view.ring != known.ring and any(each.ring == known.ring for each in self.connected):
            return
        is_announced = self._is_connected_to_name_owner()
        self.view, self._placement = view, ConsistentHash(view.members, ALWAYS_CONNECTED)
        if known is None:
            self._index_by_name(broker, now)
        members = {member.name: member for member in view.members}
        for name, each in list(self._by_name.items()):
            if name not in members or (
                not each.connection and set(self._addresses_of(members[name])).isdisjoint(each.addresses)
            ):
                self._retire(each, now)
        # The owner of the client's name settles who holds that name, and announces it unless it is returning.
        # An older member may hold the name for an earlier run, and would refuse a returning client for that.
        older = known.members if known and known.ring == view.ring else view.members
        for member in self._placement.replicas(self.rts.name):
            self._connect_to(member, is_announced and member not in older)
        self.handler.on_redirect(now)

    def _is_connected_to_name_owner(self) -> bool:
        broker = self._by_name.get(self._placement.owner(self.rts.name).name) if self._placement else None
        return broker is not None and broker.connection is not None

    def _may_have_stale_view(self, now: float) -> bool:
        lacks_any = not self._by_name or any(not broker.connection for broker in self._by_name.values())
        return (
            self.view is not None and not self._is_closing and (lacks_any or self.handler.is_unavailable(now))
        )

    def _probe_members(self, now: float) -> None:
        """Connect to one more member, in case the connected ones are cut off from the latest view."""
        self._probe_at = NEVER
        if self.view is None or not self._may_have_stale_view(now):
            return
        self.handler.ask_for_reason(now)
        self._probes += 1
        members = self.view.members
        self._connect_to(members[self._probes % len(members)])
        for broker in [each for each in self.connected if each.ring not in (0, self.view.ring)]:
            broker.dialer.drop(now)  # It sends its view again when we reconnect.
        if not self.connected and (self.first not in self.all or self.first in self._by_name.values()):
            self.first = BrokerConnection(self._seeds, self)
            self.all[self.first] = None

    def _addresses_of(self, member: RingMember) -> list[Address]:
        return addresses_like(self._seeds.addresses[0], member.host, member.port, self._scopes)

    def _connect_to(self, member: RingMember, returning: bool = False) -> BrokerConnection:
        if member.name not in self._by_name:
            destination = Destination(self._addresses_of(member)) if member.host else self._seeds
            broker = self._by_name[member.name] = BrokerConnection(destination, self, returning)
            self.all[broker] = None
            if self._is_closing:
                broker.dialer.close(Code.OK, 0.0)
        return self._by_name[member.name]

    def _index_by_name(self, broker: BrokerConnection, now: float) -> None:
        """Index the connection by the member that answered, which may not be the one that was dialled."""
        name, other = broker.cts.name, self._by_name.get(broker.cts.name)
        if other is broker:
            return
        self._by_name = {each: kept for each, kept in self._by_name.items() if kept is not broker} | {
            name: broker
        }
        if other:  # The broker has closed the older connection.
            other.dialer.drop(now)
            self._retire(other, now)

    def _retire(self, broker: BrokerConnection, now: float) -> None:
        """Close a connection as unavailable, since a normal close would end the session at that member."""
        self._by_name = {name: kept for name, kept in self._by_name.items() if kept is not broker}
        broker.dialer.close(Code.UNAVAILABLE, now)
        broker.on_disconnected(now)

    def _forget_ring(self, broker: BrokerConnection, now: float) -> None:
        for other in [each for each in self.all if each is not broker]:
            self._retire(other, now)
        self.view = self._placement = None
        self.first, self.all, self._by_name, self._probe_at = broker, {broker: None}, {}, NEVER
