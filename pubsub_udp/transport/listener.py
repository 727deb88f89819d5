"""Implements the accepting end of the transport, which has many connections on one socket.

Datagrams find their connection by its id and not by address, so a client can move (`migration.py`). The
listener keeps nothing for a caller until its RTS has passed the `HandshakeValidator`. It remembers a closed
id for as long as a cookie lasts, so that a late copy of an RTS cannot open the connection again.

`poll` visits only the peers that have work or a timer that is due, so idle connections cost nothing.
"""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Protocol

from mypy_extensions import mypyc_attr

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.cookies import COOKIE_LIFETIME
from pubsub_udp.transport.credit import FIRST_CREDIT
from pubsub_udp.transport.endpoint import Endpoint
from pubsub_udp.transport.handshake_validator import HandshakeValidator, ValidatedRts
from pubsub_udp.transport.link_options import REPAIR_MODES
from pubsub_udp.transport.liveness import OVERDUE
from pubsub_udp.transport.migration import PathValidation
from pubsub_udp.transport.node import NEVER, Path, Transmit
from pubsub_udp.transport.parameters import LONGEST_KEEPALIVE, SHORTEST_KEEPALIVE, TransportParameters
from pubsub_udp.transport.reassembly_budget import ReassemblyBudget
from pubsub_udp.transport.records import Incoming
from pubsub_udp.wire.compact import CONNECTION_BITS
from pubsub_udp.wire.control import Close, Code
from pubsub_udp.wire.datagram import connection_of, is_windowed, read_head
from pubsub_udp.wire.handshake import CTS, SHORTEST_RTS, Cts, Repair, Rts, Verdict
from pubsub_udp.wire.header import MAX_DATAGRAM, MIN_DATAGRAM_LIMIT, UNNUMBERED, Kind
from pubsub_udp.wire.packet import Datagram


class PeerHandler(Protocol):
    """The layer above implements this to receive the events of one accepted connection."""

    session_id: int

    def on_incoming(self, incoming: Incoming, now: float) -> None:
        """Handle a record or a notice. The listener counts a MalformedPacket from this, and goes on."""

    def on_disconnected(self, close: Close | None, now: float) -> None: ...


@mypyc_attr(weakrefs=True)
class Peer:
    """Holds an accepted connection, and what the listener knows about it."""

    def __init__(
        self,
        parameters: TransportParameters,
        path: Path,
        validated: ValidatedRts,
        now: float,
        busy: dict["Peer", None],
        budget: ReassemblyBudget,
    ) -> None:
        self.connection = Connection(parameters, path, now, lambda: busy.setdefault(self), budget)
        self.cookie_time = validated.cookie_time
        self.secret = validated.secret
        self.encoded_cts = b""  # the CTS, until the client has shown that it has it
        self.handler: PeerHandler | None = None
        self.unreachable = False
        self.former_path = path
        self.validation: PathValidation | None = None
        self.timer_at = NEVER
        self._probed_for = -NEVER  # the start of the silence that the last idle probe was for

    @property
    def away_at(self) -> float:
        """Return when the peer counts as away, if nothing is heard from it before."""
        connection, loss = self.connection, self.connection.received.loss
        timeout = connection.liveness.silence_timeout(loss.chance_after_loss if loss.has_lost else 0.0)
        return connection.last_heard + connection.keepalive + timeout

    def ping_at(self) -> float:
        """Return when to send a heartbeat: one that the caller has asked for, or one of a burst."""
        connection, since = self.connection, self.connection.last_heard
        if connection.closing:
            return NEVER
        if connection.idle_probe_after < NEVER:
            return since + connection.idle_probe_after if since != self._probed_for else NEVER
        if not connection.liveness.needs_probe_bursts:
            return NEVER
        return connection.liveness.burst_probe_at(since, since + OVERDUE * connection.keepalive, self.away_at)

    def ping(self, now: float) -> None:
        self._probed_for = self.connection.last_heard
        self.connection.liveness.on_burst_probe(self._probed_for, self.away_at, now)
        self.connection.ping()

    def is_responsive(self, now: float) -> bool:
        return not self.unreachable and now < self.away_at


# This callback sets the peer's handler and returns OK, or returns the reason for a refusal.
Admit = Callable[[Peer, Rts, float], Code]


class Listener(Endpoint):
    def __init__(
        self, cts_template: Cts, admit: Admit, random: Random, handshake_rate: float, reassembly_bytes: float
    ) -> None:
        """`cts_template` has what the CTS says of this broker. Its keep-alive is for metered peers."""
        super().__init__(is_listener=True)
        self.peers: dict[int, Peer] = {}
        self._admit = admit
        self._random = random
        self.validator = HandshakeValidator(random, handshake_rate)
        self.reassembly = ReassemblyBudget(reassembly_bytes)
        self._answer = cts_template._replace(verdict=Verdict.ACCEPT, credit=FIRST_CREDIT)
        self._datagram_limit = cts_template.datagram_limit or MAX_DATAGRAM
        self._closed_at: OrderedDict[int, float] = OrderedDict()
        self._refusals: dict[int, bytes] = {}  # so that a copy of a refused RTS is not judged anew
        self._busy: dict[Peer, None] = {}  # a set that keeps its order, so that simulations repeat
        self._timers: list[tuple[float, int]] = []

    def set_secrets(self, secrets: Mapping[int, Sequence[bytes]]) -> None:
        """Set the secrets, by key id. From now on nobody is admitted without one of them."""
        self.validator.secrets, self.has_keys = secrets, True

    def _connection_with(self, connection_id: int) -> Connection | None:
        peer = self.peers.get(connection_id)
        return peer.connection if peer else None

    def poll(self, now: float) -> Iterator[Transmit]:
        while self._timers and self._timers[0][0] <= now:
            due, connection_id = heapq.heappop(self._timers)
            if (peer := self.peers.get(connection_id)) and peer.timer_at == due:
                peer.timer_at = NEVER
                self._busy[peer] = None
        if self._replies:
            yield from self._take_replies()
        while self._busy:
            # Poll the latest first, so that a message is passed on before its ACK is made.
            peers = list(self._busy)
            while peers:
                peer = peers.pop()
                transmits = self._poll_peer(peer, now)
                self._busy.pop(peer, None)
                yield from transmits

    def _poll_peer(self, peer: Peer, now: float) -> list[Transmit]:
        connection = peer.connection
        if self.peers.get(connection.id) is not peer or not (peer.is_responsive(now) or connection.closing):
            return []  # a client that is away speaks first when it is back
        if now >= (ping_at := peer.ping_at()):
            peer.ping(now)
            ping_at = peer.ping_at()
        transmits = connection.poll(now)
        if connection.closed_by_peer:
            self._detach_handler(peer, now)
        if connection.finished(now):
            self.forget(peer, now)
        elif (deadline := min(connection.deadline(), ping_at)) != peer.timer_at:
            peer.timer_at = deadline
            if deadline < NEVER:
                heapq.heappush(self._timers, (deadline, connection.id))
        return transmits

    @property
    def has_work(self) -> bool:
        """Return whether something was given to a connection since the last poll."""
        return bool(self._busy)

    def deadline(self) -> float:
        timers = self._timers
        while timers and not ((peer := self.peers.get(timers[0][1])) and peer.timer_at == timers[0][0]):
            heapq.heappop(timers)  # it has moved, and would wake us for nothing
        return timers[0][0] if timers else NEVER

    def forget(self, peer: Peer, now: float) -> None:
        connection = peer.connection
        del self.peers[connection.id]
        connection.dispose()
        self._note_closed(connection.id, now)
        self._detach_handler(peer, now)

    def _note_closed(self, connection_id: int, now: float) -> None:
        self._closed_at[connection_id] = now
        while now - next(iter(self._closed_at.values())) > COOKIE_LIFETIME:
            self._refusals.pop(self._closed_at.popitem(last=False)[0], None)

    def _detach_handler(self, peer: Peer, now: float) -> None:
        handler, peer.handler = peer.handler, None
        if handler:
            handler.on_disconnected(peer.connection.closed_by_peer, now)

    def unreachable(self, start_of_datagram: bytes, now: float) -> None:
        peer = self.peers.get(connection_of(start_of_datagram)) if is_windowed(start_of_datagram) else None
        # A caller that asks for idle probes may be behind a NAT, which reports a forgotten mapping this way.
        is_believed = peer and peer.connection.idle_probe_after == NEVER
        if peer and is_believed and read_head(start_of_datagram)[0] not in UNNUMBERED:
            peer.unreachable = True

    def _on_datagram(self, datagram: Datagram, path: Path, now: float) -> None:
        kind = datagram.packets[0].kind
        peer = self.peers.get(datagram.connection)
        if kind in UNNUMBERED:
            self._on_unnumbered(datagram, peer, path, now)
        elif peer is None:
            self.drops.stray += 1
            self._send_reset(datagram, path)
        elif path == peer.connection.path:
            self._deliver(peer, datagram, now)
        elif datagram.number > peer.connection.received.largest:
            self._challenge(peer, datagram, path, now)
        elif path == peer.former_path:
            self._deliver(peer, datagram, now)
        else:
            self.drops.stray += 1

    def _deliver(self, peer: Peer, datagram: Datagram, now: float) -> None:
        ready = peer.connection.receive(datagram, now)
        peer.unreachable, peer.encoded_cts = False, b""
        self._busy[peer] = None
        if self.reassembly.total:
            self.reassembly.enforce(now)
        for incoming in ready:
            try:
                if peer.handler:
                    peer.handler.on_incoming(incoming, now)
            except MalformedPacket:
                self.drops.malformed += 1

    def _challenge(self, peer: Peer, datagram: Datagram, path: Path, now: float) -> None:
        if peer.validation is None or peer.validation.path != path:
            peer.validation = PathValidation(path, self._random.getrandbits(64))
        is_due = peer.validation.hold(datagram, now)
        if peer.connection.ciphers and peer.validation.is_answered_by(datagram):
            self._migrate(peer, peer.validation, now)
        elif is_due:
            self._send_unnumbered(Kind.CHALLENGE, datagram.connection, peer.validation.token, path)

    def _migrate(self, peer: Peer, validation: PathValidation, now: float) -> None:
        peer.former_path, peer.connection.path = peer.connection.path, validation.path
        peer.validation = None
        peer.connection.rtt.on_new_path()
        peer.connection.recovery.probe_soon()
        for datagram in validation.held:
            try:
                self._deliver(peer, datagram, now)
            except MalformedPacket:
                self.drops.malformed += 1

    def _on_unnumbered(self, datagram: Datagram, peer: Peer | None, path: Path, now: float) -> None:
        kind = datagram.packets[0].kind
        validation = peer.validation if peer else None
        if kind == Kind.RTS:
            self._on_rts(datagram, peer, path, now)
        elif self.has_keys:
            self.drops.stray += 1  # anybody could have sent it
        elif kind == Kind.RESET and peer and path == peer.connection.path:
            self.forget(peer, now)
        elif kind == Kind.RESPONSE and peer and validation and datagram.number == validation.token:
            self._migrate(peer, validation, now)
        else:
            self.drops.stray += 1

    def _on_rts(self, datagram: Datagram, peer: Peer | None, path: Path, now: float) -> None:
        if datagram.size < SHORTEST_RTS or datagram.compact:
            raise MalformedPacket("an RTS is not padded")
        if peer and not peer.encoded_cts and path.remote != peer.connection.path.remote:
            taken = CTS.encode(Cts(Verdict.REFUSE, Code.UNAVAILABLE))  # the caller then draws another id
            self._send_unnumbered(Kind.CTS, datagram.connection, datagram.number, path, taken)
            return
        refusal = self._refusals.get(datagram.connection)
        if (datagram.connection in self._closed_at and not refusal) or (peer and not peer.encoded_cts):
            self.drops.stray += 1
            return
        body = datagram.packets[0].body
        answer, is_accepted = self.validator.check_address(body, datagram.connection, path, now), False
        if isinstance(answer, float) and datagram.size < MIN_DATAGRAM_LIMIT:
            raise MalformedPacket("an RTS with a cookie is not padded")
        if isinstance(answer, float) and refusal:
            answer = refusal
        elif isinstance(answer, float):
            answer, is_accepted = (
                self._answer_again(datagram, peer, path, now)
                if peer
                else self._accept_or_refuse(datagram, answer, path, now)
            )
        pad_to = min(datagram.size, self._datagram_limit) if is_accepted else 0
        self._send_unnumbered(Kind.CTS, datagram.connection, datagram.number, path, answer, pad_to)

    def _answer_again(self, datagram: Datagram, peer: Peer, path: Path, now: float) -> tuple[bytes, bool]:
        if peer.handler is None or path.remote != peer.connection.path.remote:
            return CTS.encode(Cts(Verdict.REFUSE, Code.UNAVAILABLE)), False
        peer.connection.last_heard, self._busy[peer] = now, None
        path_size = peer.connection.path_size  # our last answer may have been too large to arrive
        path_size.size = min(path_size.size, datagram.size)
        return peer.encoded_cts, True

    def _accept_or_refuse(
        self, datagram: Datagram, cookie_time: float, path: Path, now: float
    ) -> tuple[bytes, bool]:
        body = datagram.packets[0].body
        validated = self.validator.validate(body, datagram.connection, cookie_time, path, now)
        if isinstance(validated, bytes):
            return validated, False
        parameters = self._negotiate(datagram, validated.rts)
        peer = Peer(parameters, path, validated, now, self._busy, self.reassembly)
        code = self._admit(peer, validated.rts, now)
        answer = self._answer._replace(verdict=Verdict.REFUSE, code=code)
        if code == Code.OK and peer.handler:
            keepalive_ms = round(peer.connection.keepalive * 1000)
            answer = self._answer._replace(
                session=peer.handler.session_id,
                keepalive_ms=keepalive_ms,
                capabilities=parameters.capabilities,
                repair=parameters.repair,
                metered=parameters.is_metered,
            )
            self.peers[datagram.connection] = peer
        if validated.responder:
            answer, peer.connection.ciphers = validated.responder.answer(answer)
        peer.encoded_cts = CTS.encode(answer)
        if code != Code.OK:
            self._refusals[datagram.connection] = peer.encoded_cts
            self._note_closed(datagram.connection, now)
        else:
            self._busy[peer] = None
        return peer.encoded_cts, code == Code.OK

    def _negotiate(self, datagram: Datagram, rts: Rts) -> TransportParameters:
        own, limit = self._answer, min(max(rts.datagram_limit, datagram.size), self._datagram_limit)
        is_metered_peer = bool(rts.routing and own.metered)
        keepalive_ms = max(rts.keepalive_ms, own.keepalive_ms if is_metered_peer else 0)
        return TransportParameters(
            connection_id=datagram.connection,
            is_listener=True,
            keepalive=min(max(keepalive_ms / 1000, SHORTEST_KEEPALIVE), LONGEST_KEEPALIVE),
            rtt=rts.rtt_us / 1e6,
            peer_credit=rts.credit,
            peer_window=rts.window,
            datagram_size=min(datagram.size, limit),
            datagram_limit=limit,
            nice=rts.nice,
            capabilities=0 if datagram.connection >> CONNECTION_BITS else rts.capabilities & own.capabilities,
            repair=rts.repair if rts.repair in REPAIR_MODES.values() else own.repair or Repair.AUTO,
            is_metered=bool(rts.metered or is_metered_peer),
            is_between_brokers=bool(rts.routing),
        )
