"""A broker's calls to one peer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Final

from pubsub_udp.broker.link import Link
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.dialer import Dialer
from pubsub_udp.transport.node import NEVER, Address, Path, Transmit, format_address
from pubsub_udp.transport.records import Incoming
from pubsub_udp.wire.control import Close, Code
from pubsub_udp.wire.handshake import Cts

if TYPE_CHECKING:
    from pubsub_udp.broker.links import Links

PORT_CLOSED: Final = "nothing listens there"
WAIT_AFTER_REFUSAL: Final = 1.0


class Dial:
    """Calls one address for as long as the broker runs."""

    def __init__(self, addresses: Sequence[Address], links: "Links") -> None:
        self.addresses = addresses
        self.name = format_address(addresses[0])  # until it has told its own
        self.problem: str | None = None
        self.is_self = False
        self.link: Link | None = None
        self.dialer: Dialer | None = None
        self._links = links
        self._call_at = 0.0
        self._due_at = 0.0  # the dialer's deadline, kept because a ring's broker has a dial for each member

    def poll(self, now: float) -> list[Transmit]:
        if self.dialer and now < self._due_at and not self.dialer.needs_poll:
            return []
        if self.dialer is None:
            if now < self._call_at:
                return []
            self.dialer = Dialer(
                self.addresses, self._links.own, self, self._links.random, self._links.secret
            )
        transmits = self.dialer.poll(now)
        self._due_at = self.dialer.deadline()
        if refusal := self.dialer.last_refusal:
            self.is_self = refusal.incarnation == self._links.own.instance
            if not self.is_self:
                self._complain(self._links.explain(refusal.code, self._links.own.name, refusal.routing))
        if refusal or self.dialer.finished:
            self.dialer = None
            self._call_at = NEVER if self.is_self or self._links.is_closing else now + WAIT_AFTER_REFUSAL
        return transmits

    def deadline(self) -> float:
        return self._due_at if self.dialer else self._call_at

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
            self.problem = PORT_CLOSED
            self.dialer.drop(now)

    def on_connected(self, connection: Connection, answer: Cts, now: float) -> None:
        if (code := self._links.objection(answer.name, answer.incarnation, answer.routing, now)) != Code.OK:
            self._complain(self._links.explain(code, answer.name, answer.routing))
            self.close(code, now)
        else:
            self.name, self.problem = answer.name, None
            self.link = self._links.add(connection, answer.incarnation, answer.name, now)

    def on_incoming(self, incoming: Incoming, now: float) -> None:
        if self.link:
            self.link.on_incoming(incoming, now)

    def on_disconnected(self, now: float) -> None:
        link, self.link = self.link, None
        if link:
            self._links.remove(link, now)

    def on_refused(self, reason: Close) -> None:
        self._complain(reason.text or self._links.explain(reason.code, "", 0))

    def _complain(self, problem: str) -> None:
        if problem != self.problem:
            self._links.log.warning("no link to the peer %s: %s", format_address(self.addresses[0]), problem)
        self.problem = problem
