"""Keeps the subscriptions of persistent sessions whose clients are away, where no log can keep for them.

They are ordinary subscriptions without a sink. So they queue in memory, within the limits of any
subscription.
"""

from pubsub_udp.broker.frontends.mqtt.context import MqttContext
from pubsub_udp.broker.session import Session


class _OfflineSession:
    def __init__(self, session: Session, table: "OfflineSessions") -> None:
        self.session = session
        self._table = table

    def poll(self, now: float) -> None:
        if self._table.by_client.get((self.session.key_name, self.session.name)) is self:
            self._table.discard(self.session.key_name, self.session.name, now)


class OfflineSessions:
    def __init__(self, context: MqttContext) -> None:
        self.by_client: dict[tuple[str, str], _OfflineSession] = {}  # by key name and client name
        self._context = context

    def keep(self, session: Session, until: float) -> None:
        offline = self.by_client[session.key_name, session.name] = _OfflineSession(session, self)
        self._context.scheduler.wake_at(offline, until)

    def peek(self, key_name: str, name: str) -> Session | None:
        offline = self.by_client.get((key_name, name))
        return offline.session if offline else None

    def remove(self, key_name: str, name: str) -> None:
        if offline := self.by_client.pop((key_name, name), None):
            self._context.scheduler.cancel_timer(offline)

    def discard(self, key_name: str, name: str, now: float) -> None:
        """End the session's subscriptions, and drop what they have queued."""
        if session := self.peek(key_name, name):
            self.remove(key_name, name)
            session.is_persistent = False
            self._context.core.sessions.release(session, now)
