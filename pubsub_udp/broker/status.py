"""A broker's tables, as plain data."""

from typing import Any

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.session import Session
from pubsub_udp.transport.node import format_address


def status(broker: BrokerCore, now: float) -> dict[str, Any]:
    sessions = broker.sessions.by_name.values()
    return {
        "version": 1,
        "name": broker.exchange.settings.name,
        "clients": [_client(session, now) for session in sessions],
        "topics": [
            {"name": name, "published": topic.published} for name, topic in broker.exchange.topics.items()
        ],
        "subscriptions": [
            {"topic": pattern, "via": session.name}
            for session in sessions
            for subscription in session.requests.subscriptions.values()
            for pattern in subscription.patterns
        ]
        + [
            {"topic": name, "via": format_address(address)}
            for address, peer in broker.classic.peers.items()
            for name in peer.subscribed
        ],
        "dropped": {
            "malformed": broker.listener.drops.malformed,
            "stray": broker.listener.drops.stray,
            "classic_skipped": broker.classic.counts.skipped,
            "classic_overflowed": broker.classic.counts.overflowed,
        },
    }


def _client(session: Session, now: float) -> dict[str, Any]:
    connection = session.peer.connection if session.peer else None
    subscriptions = session.requests.subscriptions.values()
    return {
        "name": session.name,
        "address": format_address(connection.path.remote) if connection else None,
        "rtt_ms": round(connection.rtt.smoothed * 1000, 3) if connection else None,
        "queued_bytes": sum(subscription.queued_bytes for subscription in subscriptions),
        "missed": sum(subscription.missed for subscription in subscriptions),
        "away": session.away_at <= now,
    }
