"""The accepting end of the transport: many connections on one socket."""

import heapq
from collections import OrderedDict
from collections.abc import Callable
from random import Random
from typing import Final, Protocol

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.connection import KEEPALIVES_OF_SILENCE, Connection, Terms
from pubsub_udp.transport.cookies import COOKIE_LIFETIME, Cookies
from pubsub_udp.transport.credit import FIRST_CREDIT
from pubsub_udp.transport.endpoint import Endpoint
from pubsub_udp.transport.migration import Candidate
from pubsub_udp.transport.node import NEVER, Path, Transmit
from pubsub_udp.transport.records import Incoming
from pubsub_udp.wire.control import Close, Code
from pubsub_udp.wire.datagram import PLAIN_HEAD, Datagram, is_windowed
from pubsub_udp.wire.handshake import CTS, RTS, Cts, Rts, Verdict
from pubsub_udp.wire.header import MAX_DATAGRAM, MIN_DATAGRAM_LIMIT, UNNUMBERED, VERSION, Kind

SHORTEST_KEEPALIVE: Final = 0.01
LONGEST_KEEPALIVE: Final = 3600.0


class Owner(Protocol):
    """The layer above, for one connection."""

    session_id: int

    def on_incoming(self, incoming: Incoming, now: float) -> None:
        """May raise MalformedPacket, which is counted."""

    def on_disconnected(self, close: Close | None, now: float) -> None: ...


class Peer:
    """An accepted connection, and what the listener knows about it."""

    def __init__(
        self, terms: Terms, path: Path, cookie_time: float, now: float, busy: dict["Peer", None]
    ) -> None:
        self.connection = Connection(terms, path, now, lambda: busy.setdefault(self))
        self.cookie_time = cookie_time
        self.owner: Owner | None = None
        self.unreachable = False
        self.former_path = path
        self.candidate: Candidate | None = None
        self.timer_at = NEVER

    @property
    def away_at(self) -> float:
        return self.connection.last_heard + KEEPALIVES_OF_SILENCE * self.connection.keepalive

    def is_responsive(self, now: float) -> bool:
        return not self.unreachable and now < self.away_at


# Sets the peer's owner and returns OK, or returns why not.
Admit = Callable[[Peer, Rts, float], Code]


class Listener(Endpoint):
    def __init__(self, introduction: Cts, admit: Admit, random: Random) -> None:
        """`introduction` has what the CTS says of this broker."""
        super().__init__(is_listener=True)
        self.peers: dict[int, Peer] = {}
        self._admit = admit
        self._random = random
        self._cookies = Cookies(random.randbytes(32))
        self._answer = introduction._replace(verdict=Verdict.ACCEPT, credit=FIRST_CREDIT)
        self._closed_at: OrderedDict[int, float] = OrderedDict()
        self._busy: dict[Peer, None] = {}  # a set that keeps its order, so that simulations repeat
        self._timers: list[tuple[float, int]] = []

    def poll(self, now: float) -> list[Transmit]:
        while self._timers and self._timers[0][0] <= now:
            due, connection_id = heapq.heappop(self._timers)
            if (peer := self.peers.get(connection_id)) and peer.timer_at == due:
                peer.timer_at = NEVER
                self._busy[peer] = None
        transmits = self._take_replies()
        while self._busy:
            for peer in list(self._busy):
                transmits += self._poll_peer(peer, now)
                self._busy.pop(peer, None)
        return transmits

    def _poll_peer(self, peer: Peer, now: float) -> list[Transmit]:
        connection = peer.connection
        if self.peers.get(connection.id) is not peer or not (peer.is_responsive(now) or connection.closing):
            return []  # a client that is away speaks first when it is back
        transmits = connection.poll(now)
        if connection.closed_by_peer:
            self._part_with_owner(peer, now)
        if connection.finished(now):
            self.forget(peer, now)
        elif (deadline := connection.deadline()) < peer.timer_at:
            peer.timer_at = deadline
            heapq.heappush(self._timers, (deadline, connection.id))
        return transmits

    @property
    def has_work(self) -> bool:
        """Whether something was given to a connection since the last poll."""
        return bool(self._busy)

    def deadline(self) -> float:
        return self._timers[0][0] if self._timers else NEVER

    def forget(self, peer: Peer, now: float) -> None:
        connection = peer.connection
        del self.peers[connection.id]
        connection.outbound.abandon()
        self._closed_at[connection.id] = now
        while now - next(iter(self._closed_at.values())) > COOKIE_LIFETIME:
            self._closed_at.popitem(last=False)
        self._part_with_owner(peer, now)

    def _part_with_owner(self, peer: Peer, now: float) -> None:
        owner, peer.owner = peer.owner, None
        if owner:
            owner.on_disconnected(peer.connection.closed_by_peer, now)

    def unreachable(self, start_of_datagram: bytes, now: float) -> None:
        if is_windowed(start_of_datagram) and len(start_of_datagram) >= PLAIN_HEAD.size:
            kind, _, _, connection_id, *_ = PLAIN_HEAD.unpack_from(start_of_datagram)
            if kind & 0x7F not in UNNUMBERED and (peer := self.peers.get(connection_id)):
                peer.unreachable = True

    def _on_datagram(self, datagram: Datagram, path: Path, now: float) -> None:
        kind = datagram.packets[0].kind
        peer = self.peers.get(datagram.connection)
        if kind in UNNUMBERED:
            self._on_unnumbered(datagram, peer, path, now)
        elif peer is None:
            self.drops.stray += 1
            self._send_unnumbered(Kind.RESET, datagram.connection, datagram.number, path)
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
        peer.unreachable = False
        self._busy[peer] = None
        for incoming in ready:
            try:
                if peer.owner:
                    peer.owner.on_incoming(incoming, now)
            except MalformedPacket:
                self.drops.malformed += 1

    def _challenge(self, peer: Peer, datagram: Datagram, path: Path, now: float) -> None:
        if peer.candidate is None or peer.candidate.path != path:
            peer.candidate = Candidate(path, self._random.getrandbits(64))
        if peer.candidate.hold(datagram, now):
            self._send_unnumbered(Kind.CHALLENGE, datagram.connection, peer.candidate.token, path)

    def _migrate(self, peer: Peer, candidate: Candidate, now: float) -> None:
        peer.former_path, peer.connection.path = peer.connection.path, candidate.path
        peer.candidate = None
        peer.connection.recovery.probe_soon()
        for datagram in candidate.held:
            try:
                self._deliver(peer, datagram, now)
            except MalformedPacket:
                self.drops.malformed += 1

    def _on_unnumbered(self, datagram: Datagram, peer: Peer | None, path: Path, now: float) -> None:
        kind = datagram.packets[0].kind
        candidate = peer.candidate if peer else None
        if kind == Kind.RTS:
            self._on_rts(datagram, peer, path, now)
        elif kind == Kind.RESET and peer and path == peer.connection.path:
            self.forget(peer, now)
        elif kind == Kind.RESPONSE and peer and candidate and datagram.number == candidate.token:
            self._migrate(peer, candidate, now)
        else:
            self.drops.stray += 1

    def _on_rts(self, datagram: Datagram, peer: Peer | None, path: Path, now: float) -> None:
        if datagram.size < MIN_DATAGRAM_LIMIT:
            raise MalformedPacket("an RTS is not padded")
        if datagram.connection in self._closed_at:
            self.drops.stray += 1
            return
        answer = self._judge(datagram, peer, path, now)
        pad_to = datagram.size if answer.verdict == Verdict.ACCEPT else 0
        self._send_unnumbered(
            Kind.CTS, datagram.connection, datagram.number, path, CTS.encode(answer), pad_to
        )

    def _judge(self, datagram: Datagram, peer: Peer | None, path: Path, now: float) -> Cts:
        body = datagram.packets[0].body
        if body[0] != VERSION or (rts := RTS.decode(body)).key_id:
            return Cts(Verdict.REFUSE, Code.UNSUPPORTED)
        cookie_time = self._cookies.issued_at(rts.cookie, datagram.connection, path.remote, now)
        if cookie_time is None:
            return Cts(Verdict.RETRY, cookie=self._cookies.make(datagram.connection, path.remote, now))
        if peer is None:
            peer = Peer(_terms(datagram, rts), path, cookie_time, now, self._busy)
            if (code := self._admit(peer, rts, now)) != Code.OK:
                return self._answer._replace(verdict=Verdict.REFUSE, code=code)
            self.peers[datagram.connection] = peer
        elif not peer.connection.received.largest:
            path_size = peer.connection.path_size  # our last answer may have been too large to arrive
            path_size.size = min(path_size.size, datagram.size)
        if peer.owner is None:
            return Cts(Verdict.REFUSE, Code.REPLACED)
        keepalive_ms = round(peer.connection.keepalive * 1000)
        return self._answer._replace(session=peer.owner.session_id, keepalive_ms=keepalive_ms)


def _terms(datagram: Datagram, rts: Rts) -> Terms:
    return Terms(
        connection_id=datagram.connection,
        is_listener=True,
        keepalive=min(max(rts.keepalive_ms / 1000, SHORTEST_KEEPALIVE), LONGEST_KEEPALIVE),
        rtt=rts.rtt_us / 1e6,
        peer_credit=rts.credit,
        peer_window=rts.window,
        datagram_size=datagram.size,
        datagram_limit=min(max(rts.datagram_limit, datagram.size), MAX_DATAGRAM),
        nice=rts.nice,
    )
