"""Clients of both dialects answer `Client.statistics` with the same keys."""

from dataclasses import asdict
from typing import Any

from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.endpoint import Drops
from pubsub_udp.transport.node import format_address


def statistics_of(is_connected: bool, drops: Drops, connection: Connection | None = None) -> dict[str, Any]:
    """Return the figures. Those of the connection are None if there is none."""
    return {
        "connected": is_connected,
        "broker": format_address(connection.path.remote) if connection else None,
        "rtt_ms": round(connection.rtt.smoothed * 1000, 3) if connection else None,
        "datagrams_sent": connection.recovery.next_number - 1 if connection else None,
        "datagrams_lost": connection.recovery.lost if connection else None,
        "datagrams_received": connection.received.received if connection else None,
        **asdict(drops),
    }
