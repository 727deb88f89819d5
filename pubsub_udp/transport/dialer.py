"""Implements the calling end of the transport: one connection, which is opened again whenever it is lost.

A dialer has either a handshake under way or a connection, and never both. Each new handshake draws a new
connection id, so no datagram of an earlier connection can enter a later one. It stops only when it is closed,
or when the broker gives one of its `final_codes`.
"""

from collections.abc import Callable, Sequence
from random import Random
from typing import Protocol

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.backoff import EAGER_WAIT, Backoff
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.destination import Destination
from pubsub_udp.transport.endpoint import Endpoint
from pubsub_udp.transport.handshake import Handshake
from pubsub_udp.transport.heartbeats import Heartbeats
from pubsub_udp.transport.liveness import KEEPALIVES_OF_SILENCE
from pubsub_udp.transport.nat import NatTimeout
from pubsub_udp.transport.node import NEVER, Address, Path, Transmit, same_address
from pubsub_udp.transport.parameters import TransportParameters
from pubsub_udp.transport.records import Incoming
from pubsub_udp.transport.sealed_handshake import Ciphers, key_id_of
from pubsub_udp.wire.compact import CONNECTION_BITS
from pubsub_udp.wire.control import Close, Code
from pubsub_udp.wire.handshake import CTS, RTS, Cts, Rts, Verdict
from pubsub_udp.wire.header import CONTROL_CHANNEL, UNNUMBERED, VERSION, Kind
from pubsub_udp.wire.packet import Datagram

# After these, calling again would only bring the same answer, or push the other client out in turn.
FINAL_CODES = frozenset(
    {
        Code.REPLACED,
        Code.EVICTED,
        Code.UNSUPPORTED,
        Code.INVALID,
        Code.PROTOCOL_VIOLATION,
        Code.DENIED,
        Code.KEY_NEEDED,
        Code.WRONG_KEY,
        Code.KEY_UNEXPECTED,
    }
)
KEY_CODES = frozenset({Code.KEY_NEEDED, Code.WRONG_KEY, Code.KEY_UNEXPECTED, Code.DENIED})
LOOKUP_PATIENCE = 0.25  # how long a new call waits for its lookup, before it tries the addresses that it has


class DialerHandler(Protocol):
    """The layer above implements this to receive a dialer's events."""

    def on_connected(self, connection: Connection, answer: Cts, now: float) -> None: ...

    def on_incoming(self, incoming: Incoming, now: float) -> None:
        """Handle a record or a notice. The dialer counts a MalformedPacket from this, and goes on."""

    def on_disconnected(self, now: float) -> None: ...

    def on_refused(self, reason: Close) -> None:
        """Handle a final refusal, after which the dialer makes no further attempt."""


class Dialer(Endpoint):
    def __init__(
        self,
        destination: Destination | Sequence[Address],
        rts: Rts,
        handler: DialerHandler,
        random: Random,
        secret: bytes | None = None,
        backoff: Backoff | None = None,
    ) -> None:
        """Pass the `backoff` of an earlier dialer to carry on with its waits."""
        super().__init__(is_listener=False)
        self.has_keys = secret is not None
        self.secret = secret
        self.is_first_contact = True  # the key has not been seen to work
        self.final_codes = FINAL_CODES
        self.connection: Connection | None = None
        self.last_refusal: Cts | None = None  # one that may pass, such as a full broker's
        self._destination = Destination.of(destination)
        self._lookups_seen = self._destination.lookups
        self.addresses = list(self._destination.addresses)  # in the order in which they are tried
        self._rts = rts._replace(key_id=key_id_of(secret)) if secret else rts
        self._handler = handler
        self._random = random
        self._handshake: Handshake | None = None
        self.is_listening: Callable[[], bool] = lambda: True  # whether the broker may send something unasked
        self.is_waiting: Callable[[], bool] = lambda: False  # for a confirmation or a reply
        self._backoff = backoff or Backoff(rts.metered, random)
        self._nat = NatTimeout()
        self._heartbeats: Heartbeats | None = None  # of the connection
        self._known_capabilities = 0
        self._stopped = False
        self.has_work = False  # something was given to the connection since the last poll

    @property
    def finished(self) -> bool:
        return self._stopped and self.connection is None

    @property
    def needs_poll(self) -> bool:
        """Return whether there is something to send that `deadline` does not account for."""
        if self.has_work or self.connection or self._stopped:
            return self.has_work
        return self._handshake is None or self._lookups_seen != self._destination.lookups

    def close(self, code: Code, now: float) -> None:
        self._stopped = True
        self._handshake = None
        if self.connection:
            self.connection.close(code, now)

    @property
    def connection_id(self) -> int | None:
        """Return the id that the answers to the present connection or handshake bear."""
        if self.connection:
            return self.connection.id
        return self._handshake.connection_id if self._handshake else None

    def is_calling(self, connection_id: int) -> bool:
        return self.connection_id == connection_id

    def poll(self, now: float) -> list[Transmit]:
        transmits = self._poll_connection(self._heartbeats, now) if self._heartbeats else []
        self.has_work = False
        if self.connection is None and not self._stopped:
            self._call(now)
        return self._take_replies() + transmits if self._replies else transmits

    def deadline(self) -> float:
        if heartbeats := self._heartbeats:
            return min(heartbeats.connection.deadline(), heartbeats.deadline())
        return self._handshake.deadline if self._handshake else NEVER

    def _connection_with(self, connection_id: int) -> Connection | None:
        return self.connection if self.connection and self.connection.id == connection_id else None

    def _on_work(self) -> None:
        self.has_work = True

    def _poll_connection(self, heartbeats: Heartbeats, now: float) -> list[Transmit]:
        connection = heartbeats.connection
        if now >= heartbeats.give_up_at():
            self.drop(now)
            return []
        transmits = heartbeats.poll(now)
        if connection.closed_by_peer or connection.finished(now):
            self.drop(now)
        return transmits

    def drop(self, now: float) -> None:
        """Give the connection up without telling the peer."""
        connection, heartbeats = self.connection, self._heartbeats
        self.connection = self._heartbeats = None
        if connection is None or heartbeats is None:
            return
        self._backoff.on_failing(min(heartbeats.awaiting_answer_since, now))
        connection.dispose()
        self._handler.on_disconnected(now)
        if connection.closed_by_peer and connection.closed_by_peer.code in self.final_codes:
            self._stop(connection.closed_by_peer)

    def _stop(self, reason: Close) -> None:
        self._stopped = True
        self._handshake = None
        self._handler.on_refused(reason)

    def _call(self, now: float) -> None:
        if self._lookups_seen != self._destination.lookups:
            self._take_lookup(now)
        handshake = self._handshake
        if handshake is None or (handshake.exhausted and now >= handshake.deadline):
            if handshake:
                self.addresses = self.addresses[1:] + self.addresses[:1]
            self._backoff.on_failing(now)
            # An id that fits the compact form is the same in both forms, so no reader needs the handshake.
            connection_id = self._random.getrandbits(CONNECTION_BITS if self._rts.capabilities else 64)
            handshake = self._handshake = Handshake(
                connection_id,
                self._rts,
                self._paths(),
                self.secret,
                self._random,
                self._backoff,
                self._known_capabilities,
                now,
            )
            if self._destination.refresh():
                handshake.deadline = now + LOOKUP_PATIENCE
        if now >= handshake.deadline:
            self._destination.refresh()
            if not self.addresses:
                handshake.deadline = now + EAGER_WAIT
                return
            number, rts, path, size, _ = handshake.next_attempt(now)
            self._send_unnumbered(Kind.RTS, handshake.connection_id, number, path, RTS.encode(rts), size)

    def _take_lookup(self, now: float) -> None:
        self._lookups_seen, found = self._destination.lookups, self._destination.addresses
        if set(found) != set(self.addresses):  # a name server may give the same ones in another order
            self.addresses = list(found)
        if self._handshake:
            self._handshake.on_lookup(self._paths(), now)

    def _paths(self) -> list[Path]:
        return [Path(address) for address in self.addresses]

    def _on_datagram(self, datagram: Datagram, path: Path, now: float) -> None:
        kind = datagram.packets[0].kind
        connection, heartbeats, handshake = self.connection, self._heartbeats, self._handshake
        if connection and heartbeats and datagram.connection == connection.id:
            if path.remote != connection.path.remote and not same_address(
                path.remote, connection.path.remote
            ):
                self.drops.stray += 1
            elif kind not in UNNUMBERED:
                self._deliver(heartbeats, datagram, now)
            elif kind == Kind.CHALLENGE:
                heartbeats.on_challenged(now)
                connection.rtt.on_new_path()
                self._answer_challenge(connection, datagram.number)
            elif kind == Kind.RESET and connection.ciphers:
                heartbeats.has_unverified_reset = True
            elif kind == Kind.RESET:
                self.drop(now)
        elif handshake and datagram.connection == handshake.connection_id:
            if kind == Kind.CTS:
                self._on_cts(handshake, datagram, path, now)
        else:
            self.drops.stray += 1
            if kind not in UNNUMBERED:
                self._send_reset(datagram, path)

    def _answer_challenge(self, connection: Connection, token: int) -> None:
        if connection.ciphers:
            connection.outbound.notify(Kind.HEARTBEAT, CONTROL_CHANNEL, token.to_bytes(8))
            connection.recovery.allow_probe()
        else:
            self._send_unnumbered(Kind.RESPONSE, connection.id, token, connection.path)

    def _deliver(self, heartbeats: Heartbeats, datagram: Datagram, now: float) -> None:
        connection = heartbeats.connection
        received_before, missed = (
            connection.received.received,
            datagram.number - connection.received.largest - 1,
        )
        ready = connection.receive(datagram, now)
        if connection.received.received > received_before:
            heartbeats.on_heard(missed, now)
        for incoming in ready:
            try:
                self._handler.on_incoming(incoming, now)
            except MalformedPacket:
                self.drops.malformed += 1

    def _on_cts(self, handshake: Handshake, datagram: Datagram, path: Path, now: float) -> None:
        attempt = handshake.attempt_answered(datagram.number, path)
        body = datagram.packets[0].body
        if attempt is None:
            self.drops.stray += 1
        elif body and body[0] != VERSION:
            text = f"it speaks protocol version {body[0]}, and we speak {VERSION}"
            self._on_refusal(handshake, Cts(Verdict.REFUSE, Code.UNSUPPORTED), not self.has_keys, now, text)
        elif (cts := CTS.decode(body)).verdict == Verdict.RETRY:
            handshake.retry(attempt, cts, now)
        else:
            ciphers: Ciphers | None = None
            if handshake.initiator and cts.noise:
                cts, ciphers = handshake.initiator.read_answer(cts)
            is_genuine = ciphers is not None or not self.has_keys
            if cts.verdict != Verdict.ACCEPT:
                self._on_refusal(handshake, cts, is_genuine, now)
            elif is_genuine:
                self._open(handshake.parameters(attempt, cts, now), attempt.path, cts, ciphers, now)
            else:
                raise MalformedPacket("a CTS accepts a key without proving it")

    def _open(
        self, parameters: TransportParameters, path: Path, answer: Cts, ciphers: Ciphers | None, now: float
    ) -> None:
        self.connection = Connection(parameters, path, now, self._on_work)
        self.connection.ciphers = ciphers
        self._handshake = self.last_refusal = None
        self._heartbeats = Heartbeats(self.connection, self._nat, self.is_listening, self.is_waiting, now)
        self._known_capabilities = parameters.capabilities
        self._backoff.is_metered = parameters.is_metered  # the broker may have chosen that
        self._backoff.on_connected(answer.grace_s, (KEEPALIVES_OF_SILENCE + 1) * parameters.keepalive)
        self._rts, self.is_first_contact = self._rts._replace(returning=True), False
        self.addresses = [path.remote, *[each for each in self.addresses if each != path.remote]]
        self._handler.on_connected(self.connection, answer, now)

    def _on_refusal(
        self, handshake: Handshake, cts: Cts, is_genuine: bool, now: float, text: str = ""
    ) -> None:
        """Stop for good, or back off.

        A broker that lacks our key cannot prove its refusal, so that is believed only at first contact.
        """
        is_about_the_key = cts.code in (Code.WRONG_KEY, Code.KEY_UNEXPECTED, Code.UNSUPPORTED)
        if cts.code in self.final_codes and (is_genuine or (is_about_the_key and self.is_first_contact)):
            self._stop(Close(cts.code, text))
        else:
            self.last_refusal = cts
            handshake.give_up(cts.code in KEY_CODES, now)
