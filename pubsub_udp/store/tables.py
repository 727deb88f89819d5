"""Load and change the small tables, which the broker holds in memory as well."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pubsub_udp.broker.log.storage import Changes, StoredSubscription
from pubsub_udp.store import facts
from pubsub_udp.store.clock import StoreClock
from pubsub_udp.store.errors import Damaged
from pubsub_udp.store.rows import (
    Row,
    log_row,
    seal,
    signed,
    subscription_of,
    subscription_row,
    summary_of,
    unseal,
    unsigned,
)
from pubsub_udp.store.schema import SMALL_TABLES


def load_tables(database: sqlite3.Connection, clock: StoreClock) -> Changes:
    tables = Changes()
    for row, eras in _sound_rows(database, "logs"):
        tables.logs[row[0]] = summary_of(row, eras)
    for (topic, stream, reached, _), _ in _sound_rows(database, "cursors"):
        tables.cursors[topic, unsigned(stream)] = unsigned(reached)
    for (topic, key, offset, _), _ in _sound_rows(database, "places"):
        tables.places[topic, unsigned(key)] = offset
    for row, _ in _sound_rows(database, "subscriptions"):
        terms, used_at = subscription_of(row)
        tables.enrolments[terms.key] = StoredSubscription(
            terms, clock.to_monotonic(used_at), clock.downtime(used_at)
        )
    for (name, _), value in _sound_rows(database, "facts"):
        if not name.startswith(facts.PREFIX):
            tables.facts[name] = value
    if any(topic not in tables.logs for table in (tables.cursors, tables.places) for topic, _ in table):
        raise Damaged("its tables contradict each other")
    return tables


def change_tables(database: sqlite3.Connection, changes: Changes, clock: StoreClock) -> None:
    def stored_key(key: tuple[str, int]) -> Row:
        return key[0], signed(key[1])

    def numbered_row(key: tuple[str, int], value: int) -> Row:
        return seal((*stored_key(key), signed(value)))

    def stored_subscription_row(key: int, stored: StoredSubscription) -> Row:
        return subscription_row(stored.terms, clock.to_stored(stored.used_at))

    _change(database, "logs", changes.logs, lambda topic: (topic,), log_row)
    _change(database, "cursors", changes.cursors, stored_key, numbered_row)
    _change(database, "places", changes.places, stored_key, numbered_row)
    _change(
        database, "subscriptions", changes.enrolments, lambda key: (signed(key),), stored_subscription_row
    )
    for name, value in changes.facts.items():
        facts.write_fact(database, name, value)


def _sound_rows(database: sqlite3.Connection, table: str) -> Iterator[tuple[Row, bytes]]:
    for row in database.execute(f"SELECT * FROM {table}"):
        if (blob := unseal(row)) is None:
            raise Damaged(f"a row of its table {table!r} fails its checksum")
        yield row, blob


def _change(
    database: sqlite3.Connection,
    table: str,
    changed: Mapping[Any, Any],
    stored_key: Callable[[Any], Row],
    stored_row: Callable[[Any, Any], Row],
) -> None:
    if deleted := [stored_key(key) for key, value in changed.items() if value is None]:
        condition = " AND ".join(f"{column} = ?" for column in SMALL_TABLES[table])
        database.executemany(f"DELETE FROM {table} WHERE {condition}", deleted)
    if kept := [stored_row(key, value) for key, value in changed.items() if value is not None]:
        database.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * len(kept[0]))})", kept)
