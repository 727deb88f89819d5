"""The store keeps records about itself in the table `facts`, beside the broker's."""

import sqlite3
from math import inf
from typing import Final, NamedTuple

from msgspec import msgpack

from pubsub_udp.broker.log.storage import LOST_FACTS, LOST_WRITES
from pubsub_udp.store.clock import Reading
from pubsub_udp.store.commits import Commits
from pubsub_udp.store.errors import Damaged
from pubsub_udp.store.rows import seal, unseal

PREFIX: Final = "store "
STATE: Final = PREFIX + "state"
PAST: Final = PREFIX + "past"
MIGRATION: Final = PREFIX + "migration"
LOST_SUBSCRIPTIONS: Final = PREFIX + "lost subscriptions"


class State(NamedTuple):
    """Every commit records this."""

    commits: Commits
    clock: Reading


class Past(NamedTuple):
    """This changes only when the broker starts."""

    wall_offsets: list[float]
    clock_floor: float
    subscriptions_lost_at: float = -inf


def read_fact(database: sqlite3.Connection, name: str) -> bytes | None:
    row = database.execute("SELECT * FROM facts WHERE name = ?", (name,)).fetchone()
    if row is None:
        return None
    if (value := unseal(row)) is None:
        raise Damaged(f"the record {name!r} fails its checksum")
    return value


def write_fact(database: sqlite3.Connection, name: str, value: bytes | State | Past) -> None:
    content = value if isinstance(value, bytes) else msgpack.encode(value)
    database.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", seal((name,), content))


def delete_fact(database: sqlite3.Connection, name: str) -> None:
    database.execute("DELETE FROM facts WHERE name = ?", (name,))


def read_state(database: sqlite3.Connection) -> State | None:
    value = read_fact(database, STATE)
    return None if value is None else msgpack.decode(value, type=State)


def read_past(database: sqlite3.Connection) -> Past | None:
    value = read_fact(database, PAST)
    return None if value is None else msgpack.decode(value, type=Past)


def record_loss(database: sqlite3.Connection, of_subscriptions: bool, of_facts: bool = False) -> None:
    """Note that confirmed changes are gone. The note outlives a crash, so the subscribers are always told."""
    write_fact(database, LOST_WRITES, b"\1")
    if of_subscriptions:
        write_fact(database, LOST_SUBSCRIPTIONS, b"\1")
    if of_facts:
        write_fact(database, LOST_FACTS, b"\1")
