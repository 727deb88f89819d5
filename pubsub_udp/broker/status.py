"""A broker's tables, as plain data."""

from itertools import islice
from typing import Any, Final

from pubsub_udp.broker.classic import ClassicAdapter
from pubsub_udp.broker.member import Member
from pubsub_udp.broker.requests import Facilities
from pubsub_udp.broker.sessions import Sessions
from pubsub_udp.transport.node import IN_PROCESS, format_address
from pubsub_udp.wire.control import TRACE_TOPIC

Row = dict[str, Any]

NEVER_CUT: Final = ("peers", "network.brokers", "network.links", "ring.members")  # they refer to each other


def status(facilities: Facilities, sessions: Sessions, classic: ClassicAdapter, now: float) -> Row:
    exchange = facilities.exchange
    members = [session.member for session in sessions.by_name.values()]
    return {
        "version": 1,
        "name": exchange.settings.name,
        "routing": exchange.settings.routing,
        "clients": [_client(member, facilities, now) for member in members],
        "topics": _topics(facilities, now),
        "peers": [],
        "advertisements": [
            {"topic": topic, "filter": str(where) or None, "via": member.name}
            for member, by_topic in exchange.advertisements.by_member.items()
            for topic, advertisement in by_topic.items()
            for where in advertisement.filters
            if topic in exchange.topics
        ],
        "subscriptions": [
            {"topic": pattern, "filter": str(subscription.where) or None, "via": client}
            for client, by_number in exchange.subscriptions.items()
            for subscription in by_number.values()
            for pattern in subscription.patterns
            if pattern != TRACE_TOPIC
        ]
        + [
            {"topic": name, "filter": None, "via": format_address(address)}
            for address, peer in classic.peers.items()
            for name in peer.subscribed
        ],
        "routes": [_route(member, facilities) for member in members],
        "dropped": {
            "malformed": sessions.listener.drops.malformed,
            "stray": sessions.listener.drops.stray,
            "classic_skipped": classic.counts.skipped,
            "classic_overflowed": classic.counts.overflowed,
        },
    }


def shortened(tables: Row, most: int) -> Row:
    """With at most so many rows in each table. `cut` tells how many each had, if it had more."""
    cut: dict[str, int] = {}

    def shorten(value: Any, path: str) -> Any:
        if not isinstance(value, list | dict) or path in NEVER_CUT:
            return value
        if len(value) > most:
            cut[path] = max(cut.get(path, 0), len(value))
        if isinstance(value, list):
            return [shorten(each, path) for each in value[:most]]
        rows = islice(value.items(), most)
        return {key: shorten(each, f"{path}.{key}" if path else key) for key, each in rows}

    return {**shorten(tables, ""), "cut": cut}


def _client(member: Member, facilities: Facilities, now: float) -> Row:
    subscriptions = facilities.exchange.subscriptions.get(member.name, {}).values()
    return {
        "name": member.name,
        "address": member.address,
        "rtt_ms": round(member.peer.connection.rtt.smoothed * 1000, 3) if member.peer else None,
        "queued_bytes": sum(subscription.queued_bytes for subscription in subscriptions),
        "missed": sum(subscription.missed for subscription in subscriptions),
        "key": member.key_name or None,
        "away": member.away_at <= now,
        "commands": list(facilities.commands.served_by(member)),
    }


def _topics(facilities: Facilities, now: float) -> list[Row]:
    exchange = facilities.exchange
    owners = {name: exchange.advertisements.owner(name, now) for name in exchange.topics}
    publishers: dict[str, list[Row]] = {}
    for member, by_topic in exchange.advertisements.by_member.items():
        for name, advertisement in by_topic.items():
            row = {
                "name": member.name,
                "strength": advertisement.strength,
                "owner": owners.get(name) == member.name,
            }
            publishers.setdefault(name, []).append(row)
    for name, rivals in exchange.advertisements.rivals.items():
        for client, strength in rivals.items():
            row = {"name": client, "strength": strength, "owner": owners.get(name) == client}
            publishers.setdefault(name, []).append(row)
    return [
        {
            "name": name,
            "published": topic.published,
            "suppressed": topic.suppressed,
            "history": topic.history,
            "publishers": publishers.get(name, []),
        }
        for name, topic in exchange.topics.items()
    ]


def _route(member: Member, facilities: Facilities) -> Row:
    subscriptions = facilities.exchange.subscriptions.get(member.name, {}).values()
    return {
        "client": member.name,
        "via": member.name,
        "link": "in-process" if member.address.startswith(IN_PROCESS) else "udp",
        "hordes": sorted({name.partition(".")[0] for name in facilities.commands.served_by(member)}),
        "nice": member.nice,
        "lines": list(dict.fromkeys(pattern for each in subscriptions for pattern in each.patterns)),
    }
