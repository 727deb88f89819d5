"""Who is connected: admits clients, settles who holds a name, and forgets those that are gone."""

from random import Random

from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.session import Session
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.names import check_name
from pubsub_udp.transport.listener import Listener, Peer
from pubsub_udp.transport.node import Log, format_address
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.handshake import Rts


class Sessions:
    def __init__(self, exchange: Exchange, window: int, random: Random, log: Log) -> None:
        self.by_name: dict[str, Session] = {}
        self.listener = Listener(exchange.settings.name, window, self._admit, random)
        self._exchange = exchange
        self._random = random
        self._log = log

    def review(self, now: float) -> None:
        gone_before = now - self._exchange.settings.grace
        for session in [session for session in self.by_name.values() if session.away_at <= gone_before]:
            self._log.info("%r is gone: it was silent for the whole grace period", session.name)
            self._hang_up(session, now)
            self._remove(session, now)

    def close_all(self, now: float) -> None:
        for peer in self.listener.peers.values():
            peer.connection.close(Code.SHUTTING_DOWN, now)

    def _admit(self, peer: Peer, rts: Rts, now: float) -> Code:
        session = self.by_name.get(rts.name)
        if (code := self._objection(peer, rts, session)) != Code.OK:
            return code
        address = format_address(peer.connection.path.remote)
        if session and session.instance == rts.instance:
            self._hang_up(session, now)
            self._log.info("%r is back, from %s", rts.name, address)
        else:
            if session:
                self._replace(session, now)
            session_id = self._random.getrandbits(64)
            session = Session(rts.name, rts.instance, session_id, self._exchange, self._log, self._on_left)
            self.by_name[rts.name] = session
            self._log.info("%r connected from %s", rts.name, address)
        session.attach(peer)
        return Code.OK

    def _objection(self, peer: Peer, rts: Rts, holder: Session | None) -> Code:
        try:
            check_name(rts.name, "client name")
        except InvalidArgument:
            return Code.INVALID
        if not self._exchange.accepting:
            return Code.SHUTTING_DOWN
        if holder is None:
            return Code.LIMIT if len(self.by_name) >= self._exchange.settings.max_clients else Code.OK
        # A client that was replaced and missed the news must not push its successor out in turn.
        was_replaced = rts.returning and holder.instance != rts.instance
        return Code.REPLACED if was_replaced or peer.cookie_time < holder.cookie_time else Code.OK

    def _hang_up(self, session: Session, now: float) -> None:
        if session.peer:
            self.listener.forget(session.peer, now)

    def _replace(self, session: Session, now: float) -> None:
        self._log.info("%r is replaced by a new client of that name", session.name)
        if session.peer:
            session.peer.connection.close(Code.REPLACED, now)
        self._remove(session, now)

    def _on_left(self, session: Session, now: float) -> None:
        self._log.info("%r left", session.name)
        self._remove(session, now)

    def _remove(self, session: Session, now: float) -> None:
        del self.by_name[session.name]
        session.end(now)
