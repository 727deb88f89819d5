"""Calls one peer, and calls again whenever the link ends or the peer refuses."""

from collections.abc import Sequence
from typing import Final

from pubsub_udp.cluster.links.link import Link, LinkTable
from pubsub_udp.transport.backoff import Backoff
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.destination import Destination
from pubsub_udp.transport.dialer import KEY_CODES, Dialer
from pubsub_udp.transport.node import NEVER, Address, Path, Transmit
from pubsub_udp.transport.records import Incoming
from pubsub_udp.wire.control import Close, Code
from pubsub_udp.wire.handshake import Cts

PORT_CLOSED: Final = "nothing listens there"
WAIT_AFTER_REFUSAL: Final = 1.0
IDLE_LOOKUP_INTERVAL: Final = 10.0


class Dial:
    def __init__(self, destination: Destination, links: LinkTable) -> None:
        self.destination = destination
        self.is_port_closed = False
        self.is_self = False
        self.link: Link | None = None
        self.dialer: Dialer | None = None
        self._links = links
        self._backoff = Backoff(links.own.metered, links.random)
        self._is_key_refused = False
        self._peer_name: str | None = None
        self._refusal: str | None = None
        self._network_problem: str | None = None  # a failed lookup or send
        self._known_addresses = destination.addresses
        self._look_up_at = 0.0
        self._call_at = 0.0
        self._due_at = 0.0  # This caches the dialer's deadline, since a ring has a dial for each member.

    @property
    def name(self) -> str:
        """Return the peer's name, or its address while the name is unknown."""
        return self._peer_name or str(self.destination)

    @property
    def problem(self) -> str | None:
        """Return why the calls fail, if that is known."""
        return self._network_problem or (PORT_CLOSED if self.is_port_closed else self._refusal)

    @property
    def addresses(self) -> Sequence[Address]:
        """Return where answers come from. A link keeps its address when the host name moves."""
        if self.link and self.link.connection.path.remote not in self.destination.addresses:
            return [self.link.connection.path.remote]
        return self.destination.addresses

    def take_new_addresses(self, now: float) -> bool:
        """Return whether a lookup has found other addresses, and if so forget what the old ones answered."""
        known, self._known_addresses = self._known_addresses, self.destination.addresses
        if known is self._known_addresses or set(known) == set(self._known_addresses):
            return False
        if self.is_self and not self._links.is_closing:
            self._call_at = now
        self.is_self, self.is_port_closed, self._refusal = False, False, None
        return True

    def look_up_while_idle(self, now: float) -> None:
        """Watch the name of a peer that is not called, since it may come to mean another broker."""
        if now >= self._look_up_at:
            self._look_up_at = now + IDLE_LOOKUP_INTERVAL
            self.destination.refresh()

    def poll(self, now: float) -> list[Transmit]:
        if self.dialer and now < self._due_at and not self.dialer.needs_poll:
            return []
        if self.dialer is None:
            if now < self._call_at:
                return []
            self.dialer = Dialer(
                self.destination, self._links.own, self, self._links.random, self._links.secret, self._backoff
            )
        transmits = self.dialer.poll(now)
        self._due_at = self.dialer.deadline()
        if not self.link:
            self._review_network()
        if refusal := self.dialer.last_refusal:
            self.is_self = refusal.incarnation == self._links.own.instance
            if not self.is_self:
                self._note_refusal(self._links.explain(refusal.code, self._links.own.name, refusal.routing))
        if refusal or self.dialer.finished:
            self.dialer = None
            wait = max(WAIT_AFTER_REFUSAL, self._backoff.after_refusal(self._is_key_refused, now))
            self._call_at = NEVER if self.is_self or self._links.is_closing else now + wait
            self._is_key_refused = False
        return transmits

    def deadline(self) -> float:
        return self._due_at if self.dialer else self._call_at

    def call_soon(self, now: float) -> None:
        """End a long wait after a refusal, since its cause may be over."""
        if self.dialer is None and self._call_at < NEVER:
            self._call_at = min(self._call_at, now + WAIT_AFTER_REFUSAL)

    def close(self, code: Code, now: float) -> None:
        self._call_at, self._due_at = NEVER, now
        if self.dialer:
            self.dialer.close(code, now)

    def receive(self, data: bytes, segment_size: int, path: Path, now: float) -> None:
        assert self.dialer
        self._due_at = now
        self.dialer.receive(data, segment_size, path, now)

    def unreachable(self, connection_id: int, now: float) -> None:
        if self.dialer and self.dialer.is_calling(connection_id):
            self.is_port_closed, self._refusal = True, None
            self.dialer.drop(now)

    def on_connected(self, connection: Connection, answer: Cts, now: float) -> None:
        if (code := self._links.check_peer(answer.name, answer.incarnation, answer.routing, now)) != Code.OK:
            self._note_refusal(self._links.explain(code, answer.name, answer.routing))
            self.close(code, now)
        else:
            self._peer_name, self.is_port_closed = answer.name, False
            self._refusal = self._network_problem = None
            self._links.send_errors.on_connected(connection.path.remote)
            self.link = self._links.add(connection, answer.incarnation, answer.name, now)

    def on_incoming(self, incoming: Incoming, now: float) -> None:
        if self.link:
            self.link.on_incoming(incoming, now)

    def on_disconnected(self, now: float) -> None:
        link, self.link = self.link, None
        if link:
            self._links.remove(link, now)

    def on_refused(self, reason: Close) -> None:
        self._is_key_refused = reason.code in KEY_CODES
        self._note_refusal(reason.text or self._links.explain(reason.code, "", 0))

    def _note_refusal(self, refusal: str) -> None:
        if refusal != self._refusal:
            self._warn(refusal)
        self._refusal, self.is_port_closed = refusal, False

    def _review_network(self) -> None:
        addresses, send_errors = self.destination.addresses, self._links.send_errors
        errors = send_errors.of(addresses)
        if len(errors) < len(addresses):  # Another of its addresses may be about to answer.
            errors = send_errors.of(addresses, only_lasting=True)
        problems = [*(str(each.problem) for each in errors[:1]), *map(str, self.destination.lookup_problems)]
        problem = "; also, ".join(problems) or None
        if problem and problem != self._network_problem:
            self._warn(problem)
        self._network_problem = problem

    def _warn(self, problem: str) -> None:
        self._links.log.warning("no link to the peer %s: %s", self.destination, problem)
