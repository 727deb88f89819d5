"""Accepts MQTT connections, gives each client identifier to one session at a time, and adds to the status."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.frontends.mqtt.admission import admit
from pubsub_udp.broker.frontends.mqtt.backend import NewBackend
from pubsub_udp.broker.frontends.mqtt.codes import ending_for
from pubsub_udp.broker.frontends.mqtt.connection import MqttConnection
from pubsub_udp.broker.frontends.mqtt.context import MqttContext
from pubsub_udp.broker.frontends.mqtt.local_backend import LocalBackend
from pubsub_udp.broker.frontends.mqtt.offline_sessions import OfflineSessions
from pubsub_udp.broker.frontends.mqtt.session import MqttSession
from pubsub_udp.broker.lazy_tables import LazyList
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.mqtt.connect import Connect
from pubsub_udp.wire.mqtt.packets import V5
from pubsub_udp.wire.mqtt.reasons import MqttError, Reason

Row = dict[str, Any]


class MqttFrontEnd:
    def __init__(self, core: BrokerCore) -> None:
        context = self.context = MqttContext(core)
        self._offline = OfflineSessions(context)
        self.new_backend: NewBackend = partial(LocalBackend, context, self._offline)  # A ring replaces it.
        self._connections: dict[MqttConnection, None] = {}
        self._changed: dict[MqttConnection, None] = {}
        self._sessions: dict[
            tuple[str, str], MqttSession
        ] = {}  # the latest, by key name and client identifier
        core.status_sources.append(self._add_status)

    @property
    def has_work(self) -> bool:
        return bool(self.context.scheduler.due)

    @property
    def is_closed(self) -> bool:
        """Return whether every session has finished, and so has its record saved."""
        return not self._sessions

    def accept(self, address: str, link: str, now: float) -> MqttConnection:
        connection = MqttConnection(self.context, address, link, self._on_connect, self._on_changed, now)
        core = self.context.core.context
        self._connections[connection] = None
        # A session outlasts its connection while its will is delayed.
        if refusal := core.limits.refusal("max_clients", max(len(self._connections), len(self._sessions))):
            connection.close(Reason.QUOTA_EXCEEDED, refusal[1], now)
        elif not core.is_accepting:
            connection.close(*ending_for(Code.SHUTTING_DOWN), now)
        return connection

    def take_changed(self) -> Iterable[MqttConnection]:
        """Return the connections that have new output, have been closed, or want more or less input."""
        changed, self._changed = self._changed, {}
        return changed

    def poll(self, now: float) -> None:
        scheduler = self.context.scheduler
        if scheduler.due or now >= scheduler.deadline:
            scheduler.run(now)

    def deadline(self) -> float:
        return self.context.scheduler.deadline

    def publish_wills(self, now: float) -> None:
        """Publish every will while the broker still takes messages."""
        for session in self._sessions.values():
            session.on_shutdown(now)

    def close_all(self, now: float) -> None:
        self.publish_wills(now)
        for connection in list(self._connections):
            connection.close(*ending_for(Code.SHUTTING_DOWN), now)

    def _on_changed(self, connection: MqttConnection) -> None:
        self._changed[connection] = None
        if connection.is_closed:
            self._connections.pop(connection, None)

    def _on_connect(self, connection: MqttConnection, connect: Connect, now: float) -> None:
        client = admit(self.context.core, connect, connection.version)
        connection.client_id = client.name
        session = MqttSession(self.context, connection, connect, client, self.new_backend, self._on_finished)
        # Without a store there are no durable subscriptions, so their limit bounds the absent sessions.
        away, limits = self._offline.by_client, self.context.core.context.limits
        is_new = session.expiry and session.identity not in away and session.identity not in self._sessions
        if is_new and away and (refusal := limits.refusal("max_durable", len(away) + 1)):
            raise MqttError(Reason.QUOTA_EXCEEDED, refusal[1])
        connection.handler = session
        if earlier := self._sessions.get(session.identity):
            earlier.hand_over(session, now)
        self._sessions[session.identity] = session
        session.poll(now)

    def _on_finished(self, session: MqttSession) -> None:
        if self._sessions.get(session.identity) is session:
            del self._sessions[session.identity]

    def _count_offline_sessions(self) -> int | None:
        """Return None in a ring, where no member knows whether a session's client is at another."""
        log = self.context.core.log
        if log.is_replicated:
            return None
        if not log.has_store:
            return len(self._offline.by_client)
        in_use = sum(bool(session.expiry) for session in self._sessions.values())
        return max(0, log.retained.session_count - in_use)

    def _add_status(self, status: Row) -> None:
        context = self.context
        by_name = {each.client_id: each for each in self._connections if each.is_accepted}
        status["clients"] = LazyList(_clients(status["clients"].items, by_name))
        status["routes"] = LazyList(_routes(status["routes"].items, by_name))
        status["mqtt"] = {
            "connections": len(self._connections),
            "offline_sessions": self._count_offline_sessions(),
            "received": context.received,
            "sent": context.sent,
            "gaps": context.gaps,
            "refused": context.refused,
            "closed": dict(context.closed),
        }


def _clients(rows: Iterable[Row | None], by_name: dict[str | None, MqttConnection]) -> Iterator[Row | None]:
    """Describe each MQTT client by its own connection. In a ring, the core sees only its backend's."""
    for row in rows:
        if row and (connection := by_name.get(row["name"])):
            protocol = "mqtt 5" if connection.version == V5 else "mqtt 3.1.1"
            row |= {"protocol": protocol, "address": connection.address, "rtt_ms": None}
        yield row


def _routes(rows: Iterable[Row | None], by_name: dict[str | None, MqttConnection]) -> Iterator[Row | None]:
    for row in rows:
        if row and row["via"] == row["client"] and (connection := by_name.get(row["client"])):
            row["link"] = connection.link
        yield row
