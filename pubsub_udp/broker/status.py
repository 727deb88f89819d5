"""Makes the status document. Its long lists are lazy, so that they cost nothing until they are read."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Final

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.lazy_tables import CHUNK, LazyDict, LazyList, in_order, work_done
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.topics import Topics
from pubsub_udp.transport.node import IN_PROCESS
from pubsub_udp.wire.control import TRACE_TOPIC

Row = dict[str, Any]
Rows = Iterator[Row | None]

# These tables refer to each other.
NEVER_CUT: Final = ("peers", "network.brokers", "network.links", "ring.members")


def status(core: BrokerCore, now: float) -> Row:
    settings = core.context.settings
    sessions = core.sessions.by_name.copy()  # Both tables use one copy, so every client has a route.
    tables = {
        "version": 1,
        "name": settings.name,
        "routing": settings.routing,
        "clients": LazyList(_clients(sessions, core, now)),
        "topics": LazyList(_topics(core.topics, now)),
        "peers": [],
        "advertisements": LazyList(_advertisements(core.topics)),
        "subscriptions": LazyList(_subscriptions(core)),
        "routes": LazyList(_routes(sessions.values(), core)),
        "dropped": {},
        "limits": core.context.limits.table(
            {"max_streams": core.publishing.cursors.forgotten, **core.log.history.evicted}
        ),
    }
    if core.groups.by_id:
        tables["groups"] = LazyList(core.groups.status_rows())
    for add_rows in core.status_sources:
        add_rows(tables)
    return tables | core.log.status(now)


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


def _clients(sessions: dict[str, Session], core: BrokerCore, now: float) -> Rows:
    for name in in_order(list(sessions)):
        if name is None:
            yield None
            continue
        session = sessions[name]
        queued_bytes = missed = 0
        for subscription in list(core.subscriptions.of(session).values()):
            queued_bytes += subscription.queued_bytes
            missed += subscription.missed
            yield None
        yield {
            "name": session.name,
            "address": session.address,
            "protocol": "native",
            "rtt_ms": round(session.connection.round_trip * 1000, 3) if session.connection else None,
            "queued_bytes": queued_bytes,
            "missed": missed,
            "key": session.key_name or None,
            "away": session.away_at <= now,
            # A client can be heard after `now`, while earlier slices are made.
            "last_heard_s": round(max(0.0, now - session.last_heard), 3),
            "commands": list(core.commands.served_by(session)),
        }


def _topics(topics: Topics, now: float) -> Rows:
    advertisements = topics.advertisements
    for topic in list(topics.by_name.values()):
        count = len(advertisements.publishers(topic.name)) + len(
            advertisements.remote_strengths.get(topic.name, ())
        )
        publishers = _publishers(topic.name, topics, now) if count else ()
        yield {
            "name": topic.name,
            "published": topic.published,
            "suppressed": topic.suppressed,
            "history": topic.history,
            "publishers": LazyList(publishers) if count > CHUNK else list(publishers),
        }


def _publishers(topic: str, topics: Topics, now: float) -> Iterator[Row]:
    advertisements = topics.advertisements
    owner = advertisements.owner(topic, now)
    for session in list(advertisements.publishers(topic)):
        if advertisement := advertisements.by_session.get(session, {}).get(topic):
            yield {"name": session.name, "strength": advertisement.strength, "owner": owner == session.name}
    for client, strength in dict(advertisements.remote_strengths.get(topic, {})).items():
        yield {"name": client, "strength": strength, "owner": owner == client}


def _advertisements(topics: Topics) -> Rows:
    for session, by_topic in topics.advertisements.by_session.copy().items():
        for topic, advertisement in by_topic.copy().items():
            if topic in topics.by_name:
                for where in advertisement.filters:
                    yield {"topic": topic, "filter": str(where) or None, "via": session.name}
            else:
                yield None
        yield None


def _subscriptions(core: BrokerCore) -> Rows:
    for session, by_number in core.subscriptions.by_session.copy().items():
        for subscription in list(by_number.values()):
            where = str(subscription.where) or None
            for pattern in subscription.patterns:
                yield (
                    None
                    if pattern == TRACE_TOPIC
                    else {"topic": pattern, "filter": where, "via": session.name}
                )


def _routes(sessions: Iterable[Session], core: BrokerCore) -> Rows:
    for session in sessions:
        patterns: dict[str, None] = {}
        for subscription in list(core.subscriptions.of(session).values()):
            patterns |= subscription.patterns
            yield from work_done(len(subscription.patterns))
        commands = core.commands.served_by(session)
        yield {
            "client": session.name,
            "via": session.name,
            "link": "in-process" if session.address.startswith(IN_PROCESS) else "udp",
            "hordes": sorted({name.partition(".")[0] for name in commands}),
            "nice": session.nice,
            "lines": list(patterns),
        }
        yield from work_done(len(commands))
