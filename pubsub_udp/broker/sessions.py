"""Admits clients, settles who holds a name, and notices who is away or gone.

A session whose connection is lost stays for the grace period, and its subscriptions go on queueing. The
same run of the client resumes it. A new run under the same name replaces it.
"""

from typing import Final

from pubsub_udp.broker.cluster import PresenceEvent
from pubsub_udp.broker.commands import Commands
from pubsub_udp.broker.context import Context
from pubsub_udp.broker.keys import Key, Keyring
from pubsub_udp.broker.presence import Presence
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.sink import ClientConnection
from pubsub_udp.broker.subscriptions import Subscriptions
from pubsub_udp.broker.topics import Topics
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.names import check_name
from pubsub_udp.wire.control import Code, Will
from pubsub_udp.wire.header import MAX_NICE, MIN_NICE
from pubsub_udp.wire.reasons import code_name

REMEMBERED_EVICTIONS: Final = 10_000
SWEEP_INTERVAL: Final = 10.0


class Sessions:
    def __init__(
        self,
        context: Context,
        topics: Topics,
        subscriptions: Subscriptions,
        commands: Commands,
        presence: Presence,
    ) -> None:
        self.by_name = context.sessions
        self._context = context
        self._topics = topics
        self._subscriptions = subscriptions
        self._commands = commands
        self._presence = presence
        self._evicted: dict[int, None] = {}  # These instances may have missed the news, and call again.
        self._watched: dict[Session, None] = {}  # These may be away before the next sweep.
        self._sweep_at = 0.0

    def connect(self, session: Session, connection: ClientConnection, now: float) -> Session | Code:
        """Admit a client, and return its session, which may be an earlier one. Otherwise return why not."""
        holder = self.by_name.get(session.name)
        if (code := self._refusal(session, connection, holder, now)) != Code.OK:
            self._log_refusal(code, session, connection.address)
            return code
        if holder and holder.instance == session.instance:
            self._drop_connection(holder, now)
            holder.attach(connection)
            self._watched[holder] = None
            self._note_presence(holder, False, now)
            return holder
        if holder:
            self._expel(holder, Code.REPLACED, now)
        session.id = self._context.random.getrandbits(64)
        session.attach(connection)
        self.by_name[session.name], self._watched[session] = session, None
        self._context.events.notify(PresenceEvent(session, False))
        self._presence.announce(session, "arrived", "connected", now)
        return session

    def disconnect(self, session: Session, now: float) -> None:
        """Note that the connection is lost. Each subscription resumes when the client asks for it again."""
        session.detach()
        session.open_requests.cancel_all(now)
        self._commands.remove(session, now)
        for subscription in self._subscriptions.of(session).values():
            subscription.detach(now)

    def leave(self, session: Session, reason: str, now: float) -> None:
        """End an admitted session, and announce that with the reason, which is "closed" for a goodbye.

        Its will is published unless it has closed or moved.
        """
        session.end_reason = reason
        self._remove(session, now)
        self._presence.announce(session, "departed", reason, now)
        if reason not in ("closed", "moved"):
            self._publish_will(session, now)
        self.set_will(session, None)

    def release(self, session: Session, now: float) -> None:
        """Remove all that the session has in the core. This is how one that was never admitted ends."""
        self.disconnect(session, now)
        self._topics.advertisements.withdraw_all(session)
        for subscription in () if session.is_persistent else list(self._subscriptions.of(session).values()):
            self._subscriptions.remove(subscription, now)

    def set_will(self, session: Session, will: Will | None) -> None:
        """Replace the session's will. A will holds its topic, so that there is room when it is published."""
        if will:
            self._topics.idle.hold(will.topic)
        if session.will:
            self._topics.idle.release(session.will.topic)
        session.will = will

    def evict(self, name: str, now: float) -> bool:
        session = self.by_name.get(name)
        if session is None:
            return False
        self._evicted[session.instance] = None
        if len(self._evicted) > REMEMBERED_EVICTIONS:
            del self._evicted[next(iter(self._evicted))]
        self._expel(session, Code.EVICTED, now)
        return True

    def yield_name(self, session: Session, instance: int, now: float) -> None:
        """End the session, because that instance of a client now holds its name at another broker."""
        if instance == session.instance:
            self._drop_connection(session, now)
            self.leave(session, "moved", now)
        else:
            self._expel(session, Code.REPLACED, now)

    def dismiss_all(self, now: float) -> None:
        """End all sessions without announcements or wills. Clients that are still there connect again."""
        for session in list(self.by_name.values()):
            session.close(Code.UNAVAILABLE, now)
            self._remove(session, now)
            self._presence.write_to_log(session, "departed", "unavailable")
            self.set_will(session, None)

    def set_keys(self, keys: Keyring, now: float) -> None:
        """Expel the clients whose key is gone, and make those whose rights have changed connect again."""
        if self._context.keys:
            self._context.refusals.note_revocations(self._context.keys, keys)
        self._context.keys = keys
        for session in list(self.by_name.values()):
            key = keys.by_secret.get(session.key.secret) if session.key else None
            if key is None or not keys.may_go_by(key, session.name):
                self.set_will(session, None)
                self._expel(session, Code.WRONG_KEY if key is None else Code.DENIED, now)
            elif key != session.key:
                self._change_key(session, key, now)

    def review(self, now: float) -> None:
        if now >= self._sweep_at:
            self._sweep_at = now + SWEEP_INTERVAL
            every = self.by_name.values()
            self._watched = {
                each: None for each in every if each.is_announced_away or each.away_at < self._sweep_at
            }
        self._presence.publish_due_wills(now)
        self._context.refusals.review(now)
        # A member that may be out of its ring cannot tell a silent client from one that has moved on.
        can_tell = not self._context.placement.membership_problem()
        for session in list(self._watched):
            away_at = session.away_at
            if can_tell and session.is_announced_away != (now >= away_at):
                self._note_presence(session, now >= away_at, now)
            if now >= away_at + self._context.settings.grace:
                self._drop_connection(session, now)
                self.leave(session, "gone", now)

    def _refusal(
        self, new: Session, connection: ClientConnection, holder: Session | None, now: float
    ) -> Code:
        if keys := self._context.keys:
            if new.key is None:
                return Code.KEY_NEEDED
            is_anothers = holder is not None and holder.key_name != new.key_name
            if is_anothers or not keys.may_go_by(new.key, new.name):
                return Code.DENIED
        try:
            check_name(new.name, "client name")
        except InvalidArgument:
            return Code.INVALID
        if not MIN_NICE <= new.nice <= MAX_NICE:
            return Code.INVALID
        if new.instance in self._evicted:
            return Code.EVICTED
        if not self._context.is_accepting:
            return Code.SHUTTING_DOWN
        if holder is None:
            is_full = self._context.limits.refusal("max_clients", len(self.by_name) + 1)
            return Code.LIMIT if is_full else self._context.events.admit(new, now)
        is_overtaken = connection.opened_at < holder.connected_at
        if holder.instance == new.instance:  # A ring's client may call one member twice at once.
            return Code.UNAVAILABLE if is_overtaken else Code.OK
        # A client that was replaced and missed the news must not push its successor out in turn.
        return Code.REPLACED if new.is_returning or is_overtaken else Code.OK

    def _log_refusal(self, code: Code, session: Session, address: str) -> None:
        refusals = self._context.refusals
        if code == Code.KEY_NEEDED:
            refusals.log_bad_key(code, address, 0, session.name)
        elif code == Code.DENIED:
            refusals.log_denial(session, address, "forbidden name", f"take the name {session.name!r}")

    def _change_key(self, session: Session, key: Key, now: float) -> None:
        """Keep only the subscriptions that the key allows. The rest is checked when the client returns."""
        session.close(Code.UNAVAILABLE, now)
        self.disconnect(session, now)
        session.key = key
        self.set_will(session, None)
        self._topics.advertisements.withdraw_all(session)
        for subscription in list(self._subscriptions.of(session).values()):
            if not all(map(key.may_subscribe, subscription.patterns)):
                self._subscriptions.remove(subscription, now)

    def _note_presence(self, session: Session, is_away: bool, now: float) -> None:
        if is_away:
            self._commands.fail_calls(session, now)
            self._presence.announce(session, "departed", "away", now)
            self._publish_will(session, now)
        elif session.is_announced_away:
            self._presence.announce(session, "arrived", "back", now)
        session.is_announced_away = is_away
        self._context.events.notify(PresenceEvent(session, is_away))

    def _publish_will(self, session: Session, now: float) -> None:
        if session.will and not session.is_announced_away:
            self._presence.publish_will(session.name, session.will, now)

    def _drop_connection(self, session: Session, now: float) -> None:
        if connection := session.connection:
            self.disconnect(session, now)
            connection.close(None, now)

    def _expel(self, session: Session, code: Code, now: float) -> None:
        session.close(code, now)
        self.leave(session, code_name(code), now)

    def _remove(self, session: Session, now: float) -> None:
        del self.by_name[session.name]
        self._watched.pop(session, None)
        self.release(session, now)
        self._context.events.notify(PresenceEvent(session, None))
