"""Who is connected: admits clients, settles who holds a name, and notices who is away or gone."""

from random import Random
from typing import Final

from pubsub_udp.broker.frontends.native.connection import Session
from pubsub_udp.broker.keys import Key, Keyring
from pubsub_udp.broker.presence import Presence
from pubsub_udp.broker.requests import Facilities
from pubsub_udp.broker.session import Member
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.names import check_name
from pubsub_udp.transport.listener import Listener, Peer
from pubsub_udp.wire.control import Close, Code
from pubsub_udp.wire.handshake import Rts
from pubsub_udp.wire.header import MAX_NICE, MIN_NICE
from pubsub_udp.wire.reasons import code_name

REMEMBERED_EVICTIONS: Final = 10_000
SWEEP_INTERVAL: Final = 10.0


class Sessions:
    def __init__(self, facilities: Facilities, listener: Listener, random: Random) -> None:
        self.by_name: dict[str, Session] = {}
        self.listener = listener
        self.keys: Keyring | None = None
        self.presence = Presence(facilities.exchange, random, facilities.log)
        self._facilities = facilities
        self._exchange = facilities.exchange
        self._random = random
        self._evicted: dict[int, None] = {}  # instances, in case they missed the news and call again
        self._watched: dict[Session, None] = {}  # those that may be away before the next sweep
        self._sweep_at = 0.0

    def review(self, now: float) -> None:
        if now >= self._sweep_at:
            self._sweep_at = now + SWEEP_INTERVAL
            self._watched = {
                each: None
                for each in self.by_name.values()
                if each.announced_away or each.member.away_at < self._sweep_at
            }
        self.presence.publish_due_wills(now)
        # A member that may be out of its ring cannot tell a silent client from one that has moved on.
        can_tell = not self._exchange.federation.obstacle_to_members(None)
        for session in list(self._watched):
            away_at = session.member.away_at
            if can_tell and session.announced_away != (now >= away_at):
                self._note_presence(session, now >= away_at, now)
            if now >= away_at + self._exchange.settings.grace:
                self._hang_up(session, now)
                self._remove(session, "gone", now)

    def evict(self, name: str, now: float) -> bool:
        session = self.by_name.get(name)
        if session is None:
            return False
        self._evicted[session.member.instance] = None
        if len(self._evicted) > REMEMBERED_EVICTIONS:
            del self._evicted[next(iter(self._evicted))]
        self._expel(session, Code.EVICTED, now)
        return True

    def yield_name(self, session: Session, instance: int, now: float) -> None:
        """To that run of a client, at another broker."""
        if instance == session.member.instance:
            self._hang_up(session, now)
            self._remove(session, "moved", now)
        else:
            self._expel(session, Code.REPLACED, now)

    def dismiss_all(self, now: float) -> None:
        """Without a word to anybody else. Clients that are still there call again."""
        for session in list(self.by_name.values()):
            if session.member.peer:
                session.member.peer.connection.close(Code.UNAVAILABLE, now)
            self._end(session, now)
            session.requests.will = None

    def set_keys(self, keys: Keyring, now: float) -> None:
        self.keys = keys
        for session in list(self.by_name.values()):
            before = session.member.key
            key = keys.by_secret.get(before.secret) if before else None
            if key is None or not self._may_go_by(session.member.name, key, None):
                session.requests.will = None
                self._expel(session, Code.WRONG_KEY if key is None else Code.DENIED, now)
            elif key != before:
                if peer := session.member.peer:
                    peer.connection.close(Code.UNAVAILABLE, now)
                session.detach(now)
                session.change_key(key, now)

    def close_all(self, now: float) -> None:
        for peer in self.listener.peers.values():
            peer.connection.close(Code.SHUTTING_DOWN, now)

    def admit(self, peer: Peer, rts: Rts, now: float) -> Code:
        session = self.by_name.get(rts.name)
        key = self.keys.by_secret[peer.secret] if self.keys and peer.secret else None
        if key and not self._may_go_by(rts.name, key, session):
            return Code.DENIED
        if (code := self._objection(peer, rts, session, key)) != Code.OK:
            return code
        if session and session.member.instance == rts.instance:
            self._hang_up(session, now)
            self._attach(session, peer)
            self._note_presence(session, False, now)
            return Code.OK
        if session:
            self._expel(session, Code.REPLACED, now)
        if rts.returning:
            self._exchange.federation.on_returning_client(now)
        member = Member(rts, key)
        session = Session(member, self._random.getrandbits(64), self._facilities, self._on_left)
        self.by_name[rts.name] = session
        self._attach(session, peer)
        self._exchange.federation.on_presence(member, False)
        self.presence.announce(member, "arrived", "connected", now)
        return Code.OK

    def _attach(self, session: Session, peer: Peer) -> None:
        session.attach(peer)
        self._watched[session] = None

    def _may_go_by(self, name: str, key: Key, holder: Session | None) -> bool:
        assert self.keys
        return self.keys.may_go_by(key, name) and (holder is None or holder.member.key_name == key.name)

    def _objection(self, peer: Peer, rts: Rts, holder: Session | None, key: Key | None) -> Code:
        try:
            check_name(rts.name, "client name")
        except InvalidArgument:
            return Code.INVALID
        if not MIN_NICE <= rts.nice <= MAX_NICE:
            return Code.INVALID
        if rts.instance in self._evicted:
            return Code.EVICTED
        if not self._exchange.accepting:
            return Code.SHUTTING_DOWN
        if holder is None:
            if self._exchange.limits.refusal("max_clients", len(self.by_name) + 1):
                return Code.LIMIT
            return self._exchange.federation.objection_to_client(rts, key.name if key else "")
        is_overtaken = peer.cookie_time < holder.cookie_time
        if holder.member.instance == rts.instance:  # a ring's client may call one member twice at once
            return Code.UNAVAILABLE if is_overtaken else Code.OK
        # A client that was replaced and missed the news must not push its successor out in turn.
        return Code.REPLACED if rts.returning or is_overtaken else Code.OK

    def _note_presence(self, session: Session, is_away: bool, now: float) -> None:
        if is_away:
            self._facilities.commands.fail_calls(session.member, now)
            self.presence.announce(session.member, "departed", "away", now)
            self._publish_will(session, now)
        elif session.announced_away:
            self.presence.announce(session.member, "arrived", "back", now)
        session.announced_away = is_away
        self._exchange.federation.on_presence(session.member, is_away)

    def _publish_will(self, session: Session, now: float) -> None:
        if session.requests.will and not session.announced_away:
            self.presence.publish_will(session.member, session.requests.will, now)

    def _hang_up(self, session: Session, now: float) -> None:
        if peer := session.member.peer:
            session.detach(now)
            self.listener.forget(peer, now)

    def _expel(self, session: Session, code: Code, now: float) -> None:
        if session.member.peer:
            session.member.peer.connection.close(code, now)
        self._remove(session, code_name(code), now)

    def _on_left(self, session: Session, close: Close, now: float) -> None:
        self._remove(session, "closed" if close.code == Code.OK else "failed", now)

    def _end(self, session: Session, now: float) -> None:
        del self.by_name[session.member.name]
        self._watched.pop(session, None)
        session.end(now)
        self._exchange.federation.on_presence(session.member, None)

    def _remove(self, session: Session, reason: str, now: float) -> None:
        self._end(session, now)
        self.presence.announce(session.member, "departed", reason, now)
        if reason not in ("closed", "moved"):
            self._publish_will(session, now)
        session.requests.will = None
