"""Decides whether and when a client's will is published."""

from pubsub_udp.broker.context import Context
from pubsub_udp.broker.session import Session
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.mqtt.connect import Will
from pubsub_udp.wire.mqtt.properties import Property


class PendingWill:
    def __init__(self, will: Will | None, session: Session, context: Context) -> None:
        self.due_at = NEVER
        self._will = will
        self._session = session
        self._context = context

    @property
    def is_pending(self) -> bool:
        return self._will is not None

    def cancel(self) -> None:
        self._will, self.due_at = None, NEVER

    def start_delay(self, session_lifetime: float, now: float) -> None:
        if self._will:
            self.due_at = now + min(self._will.properties.get(Property.WILL_DELAY, 0), session_lifetime)

    def on_client_back(self, keeps_session: bool, now: float) -> None:
        """Cancel a will that is still delayed if its session goes on, and otherwise make it due."""
        if keeps_session and self.due_at > now:
            self.cancel()
        elif self._will:
            self.due_at = now

    def take(self) -> Will | None:
        """Return the will, unless its key has lost the right to publish it since the client connected."""
        will, keys, key = self._will, self._context.keys, self._session.key
        self.cancel()
        key = keys.by_secret.get(key.secret) if keys and key else None
        return will if will and (keys is None or (key and key.may_publish(will.topic))) else None
