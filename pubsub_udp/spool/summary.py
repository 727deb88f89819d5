"""Reads what a spool holds, without its lock, so that a running sensor can be looked at."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pubsub_udp.client.spool.boots import Boot
from pubsub_udp.client.spool.storage import LAST_INDEX, ROW_OVERHEAD, StoredStream
from pubsub_udp.spool import schema
from pubsub_udp.wire.attributes import Attributes, decode_attributes
from pubsub_udp.wire.batch import UNKNOWN_COUNT


@dataclass
class TopicSummary:
    topic: str
    oldest: float | None  # in seconds since the epoch, or None if the clock was unset
    messages: int = 0
    bytes: int = 0
    dropped: int = 0  # Subscribers have yet to be told of at least so many.


@dataclass
class SetAsideSummary:
    topic: str
    reason: str
    messages: int


@dataclass
class Summary:
    name: str | None = None
    waiting: int = 0
    topics: list[TopicSummary] = field(default_factory=list)
    set_aside: list[SetAsideSummary] = field(default_factory=list)


class SetAsideMessage(NamedTuple):
    topic: str
    reason: str
    to: str | None
    attributes: Attributes
    payload: bytes


def summarize(folder: Path) -> Summary:
    with schema.explaining(folder), closing(schema.connect_read_only(folder)) as database:
        database.execute("BEGIN")  # All queries see the same moment.
        schema.check_identity(database, folder)
        contents, topics = schema.read_contents(database), dict[str, TopicSummary]()
        boots = {boot.number: boot for boot in contents.boots}
        for stream in (each for each in contents.streams if each.count):
            oldest = _first_date(stream, boots.get(stream.boot))
            topic = topics.setdefault(stream.topic, TopicSummary(stream.topic, oldest))
            topic.messages += stream.count
            topic.bytes += stream.weight - stream.count * ROW_OVERHEAD
            query = f"SELECT total(dropped % {UNKNOWN_COUNT}) FROM messages WHERE key BETWEEN ? AND ?"
            topic.dropped += int(
                database.execute(query, (stream.key(0), stream.key(LAST_INDEX))).fetchone()[0]
            )
        query = "SELECT CAST(topic AS TEXT), CAST(reason AS TEXT), count(*) FROM set_aside GROUP BY 1, 2"
        set_aside = [SetAsideSummary(*row) for row in database.execute(query)]
    waiting = sum(each.messages for each in topics.values())
    return Summary(contents.name, waiting, [topics[name] for name in sorted(topics)], set_aside)


def set_aside_messages(folder: Path) -> Iterator[SetAsideMessage]:
    with schema.explaining(folder), closing(schema.connect_read_only(folder)) as database:
        schema.check_identity(database, folder)
        rows = database.execute(f"SELECT {schema.SET_ASIDE_COLUMNS} FROM set_aside")
        for _, topic, reason, recipient, attributes, payload in rows:
            to = recipient.decode(errors="replace") or None
            yield SetAsideMessage(topic, reason, to, decode_attributes(attributes), payload)


def _first_date(stream: StoredStream, boot: Boot | None) -> float | None:
    is_dated = boot and (boot.broker_offset is not None or boot.is_plausible)
    return stream.first_time + boot.offset if boot and is_dated else None
