"""A broker's tables, as a document whose long lists are lazy."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, Final

from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.frontends.classic.frontend import ClassicAdapter
from pubsub_udp.broker.frontends.native.connection import Session
from pubsub_udp.broker.lazy_tables import CHUNK, LazyDict, LazyList, work_done
from pubsub_udp.broker.requests import Facilities
from pubsub_udp.broker.sessions import Sessions
from pubsub_udp.transport.node import IN_PROCESS, format_address
from pubsub_udp.wire.control import TRACE_TOPIC

Row = dict[str, Any]
Rows = Iterator[Row | None]

NEVER_CUT: Final = ("peers", "network.brokers", "network.links", "ring.members")  # they refer to each other


def status(facilities: Facilities, sessions: Sessions, classic: ClassicAdapter, now: float) -> Row:
    exchange = facilities.exchange
    present = list(sessions.by_name.values())  # one copy, so that every client has a route
    return {
        "version": 1,
        "name": exchange.settings.name,
        "routing": exchange.settings.routing,
        "clients": LazyList(_clients(present, facilities, now)),
        "topics": LazyList(_topics(exchange, now)),
        "peers": [],
        "advertisements": LazyList(_advertisements(exchange)),
        "subscriptions": LazyList(chain(_subscriptions(exchange), _classic_subscriptions(classic))),
        "routes": LazyList(_routes(present, facilities)),
        "dropped": {
            "malformed": sessions.listener.drops.malformed,
            "stray": sessions.listener.drops.stray,
            "classic_skipped": classic.counts.skipped,
            "classic_overflowed": classic.counts.overflowed,
        },
    }


def shortened(tables: Row, most: int) -> Row:
    """Keep at most so many rows of each table. The last key, `cut`, has the full lengths of longer ones."""
    cut: dict[str, int] = {}

    def note_length(length: int, path: str) -> None:
        if length > most:
            cut[path] = max(cut.get(path, 0), length)

    def first_items(table: LazyList, path: str) -> Iterator[Any]:
        length = 0
        for item in table.items:
            length += item is not None
            yield shorten(item, path) if length <= most else None
        note_length(length, path)

    def shorten(value: Any, path: str) -> Any:
        if not isinstance(value, (list, dict, LazyList)) or path in NEVER_CUT:
            return value
        if isinstance(value, LazyList):
            return (LazyDict if isinstance(value, LazyDict) else LazyList)(first_items(value, path))
        note_length(len(value), path)
        if isinstance(value, list):
            return [shorten(each, path) for each in value[:most]]
        rows = islice(value.items(), most)
        return {key: shorten(each, f"{path}.{key}" if path else key) for key, each in rows}

    return {**shorten(tables, ""), "cut": cut}


def _clients(sessions: list[Session], facilities: Facilities, now: float) -> Rows:
    for session in sessions:
        member, queued_bytes, missed = session.member, 0, 0
        for subscription in list(session.requests.subscriptions.values()):
            queued_bytes += subscription.queued_bytes
            missed += subscription.missed
            yield None
        yield {
            "name": member.name,
            "address": member.address,
            "rtt_ms": round(member.peer.connection.rtt.smoothed * 1000, 3) if member.peer else None,
            "queued_bytes": queued_bytes,
            "missed": missed,
            "key": member.key_name or None,
            "away": member.away_at <= now,
            "commands": list(facilities.commands.served_by(member)),
        }


def _topics(exchange: Exchange, now: float) -> Rows:
    advertisements = exchange.advertisements
    for topic in list(exchange.topics.values()):
        count = len(advertisements.publishers(topic.name)) + len(advertisements.rivals.get(topic.name, ()))
        publishers = _publishers(topic.name, exchange, now) if count else ()
        yield {
            "name": topic.name,
            "published": topic.published,
            "suppressed": topic.suppressed,
            "history": topic.history,
            "publishers": LazyList(publishers) if count > CHUNK else list(publishers),
        }


def _publishers(topic: str, exchange: Exchange, now: float) -> Iterator[Row]:
    advertisements = exchange.advertisements
    owner = advertisements.owner(topic, now)
    for member in list(advertisements.publishers(topic)):
        if advertisement := advertisements.by_member.get(member, {}).get(topic):
            yield {"name": member.name, "strength": advertisement.strength, "owner": owner == member.name}
    for client, strength in dict(advertisements.rivals.get(topic, {})).items():
        yield {"name": client, "strength": strength, "owner": owner == client}


def _advertisements(exchange: Exchange) -> Rows:
    for member, by_topic in exchange.advertisements.by_member.copy().items():
        for topic, advertisement in by_topic.copy().items():
            if topic in exchange.topics:
                for where in advertisement.filters:
                    yield {"topic": topic, "filter": str(where) or None, "via": member.name}
            else:
                yield None
        yield None


def _subscriptions(exchange: Exchange) -> Rows:
    for client, by_number in exchange.subscriptions.copy().items():
        for subscription in list(by_number.values()):
            where = str(subscription.where) or None
            for pattern in subscription.patterns:
                yield None if pattern == TRACE_TOPIC else {"topic": pattern, "filter": where, "via": client}


def _classic_subscriptions(classic: ClassicAdapter) -> Rows:
    for peer in list(classic.peers.values()):
        for name in list(peer.subscribed):
            yield {"topic": name, "filter": None, "via": format_address(peer.path.remote)}


def _routes(sessions: list[Session], facilities: Facilities) -> Rows:
    for session in sessions:
        member = session.member
        lines: dict[str, None] = {}
        for subscription in list(session.requests.subscriptions.values()):
            lines |= subscription.patterns
            yield from work_done(len(subscription.patterns))
        commands = facilities.commands.served_by(member)
        yield {
            "client": member.name,
            "via": member.name,
            "link": "in-process" if member.address.startswith(IN_PROCESS) else "udp",
            "hordes": sorted({name.partition(".")[0] for name in commands}),
            "nice": member.nice,
            "lines": list(lines),
        }
        yield from work_done(len(commands))
