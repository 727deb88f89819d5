"""Defines the bodies of the packets by which the members of a ring replicate a topic's log."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from construct import (
    Flag,
    GreedyBytes,
    Int8sb,
    Int8ub,
    Int16ub,
    Int32ub,
    Int64ub,
    Prefixed,
    PrefixedArray,
    Struct,
)

from pubsub_udp.wire.codec import Codec
from pubsub_udp.wire.control import CURSOR_AS_TUPLE, FILTER, NAME, Cursor
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.layout import as_tuple, converted


class ReplicaPosition(NamedTuple):
    """Says how far one replica of a topic has come. Of two, the one with the later epoch and version wins."""

    topic: str
    epoch: int = 0
    version: int = 0
    log: int = 0
    start: int = 0
    end: int = 0


_REPLICA_POSITION: Final = as_tuple(
    ReplicaPosition,
    Struct(
        "topic" / NAME,
        "epoch" / Int64ub,
        "version" / Int64ub,
        "log" / Int64ub,
        "start" / Int64ub,
        "end" / Int64ub,
    ),
)


class SubscriptionRecord(NamedTuple):
    """Describes a subscription that every member has to know: a durable one, or one with a wildcard."""

    key: int
    durable: str
    client: str
    patterns: Sequence[str]
    where: str
    expiry_s: int
    idle_s: int = 0
    gap: int = 0  # a GapReason that it has still to be told
    owner: str = ""  # the name of the key that made it


_SUBSCRIPTION_RECORD: Final = as_tuple(
    SubscriptionRecord,
    Struct(
        "key" / Int64ub,
        "durable" / NAME,
        "client" / NAME,
        "patterns" / PrefixedArray(Int16ub, NAME),
        "where" / FILTER,
        "expiry_s" / Int32ub,
        "idle_s" / Int32ub,
        "gap" / Int8ub,
        "owner" / NAME,
    ),
)


class ReplicaReport(NamedTuple):
    """Lists the sender's replicas of the topics that the receiver owns in a new view."""

    epoch: int
    is_last: bool
    complete: int
    knows_subscriptions: bool
    holdings: Sequence[ReplicaPosition]
    enrolments: Sequence[SubscriptionRecord]


HOLDINGS: Final = Codec(
    ReplicaReport,
    Struct(
        "epoch" / Int64ub,
        "is_last" / Flag,
        "complete" / Int64ub,
        "knows_subscriptions" / Flag,
        "holdings" / PrefixedArray(Int16ub, _REPLICA_POSITION),
        "enrolments" / PrefixedArray(Int16ub, _SUBSCRIPTION_RECORD),
    ),
)


class Fetch(NamedTuple):
    """Asks for the part of a topic's log that the sender's replica lacks."""

    epoch: int
    holding: ReplicaPosition  # the asker's own


FETCH: Final = Codec(Fetch, Struct("epoch" / Int64ub, "holding" / _REPLICA_POSITION))


class Copy(NamedTuple):
    """Carries one batch of a log. With version 0 it is part of a transfer, and counts only with its STATE."""

    epoch: int
    version: int
    start: int
    nice: int
    topic: str
    batch: bytes


_LENIENT_NAME: Final = converted(
    Prefixed(Int8ub, GreedyBytes), lambda name: name.decode("utf8", "replace"), str.encode
)
COPY: Final = Codec(
    Copy,
    Struct(
        "epoch" / Int64ub,
        "version" / Int64ub,
        "start" / Int64ub,
        "nice" / Int8sb,
        "topic" / _LENIENT_NAME,
        "batch" / GreedyBytes,
    ),
    lambda _: "a COPY is too short for its header",
)


class CommittedOffset(NamedTuple):
    """A subscription has had all of a log's messages before this offset."""

    key: int
    offset: int


_COMMITTED_OFFSETS: Final = PrefixedArray(
    Int32ub, as_tuple(CommittedOffset, Struct("key" / Int64ub, "offset" / Int64ub))
)


class LogHead(NamedTuple):
    """Holds a log's identity, settings and start. Offsets count a topic's messages from 0."""

    log: int  # random, so that an offset is never taken for one of another log of the same name
    exists: int  # a TopicState
    history: int
    start: int = 0
    history_start: int = 0


_LOG_HEAD: Final = as_tuple(
    LogHead,
    Struct(
        "log" / Int64ub, "exists" / Int8ub, "history" / Int32ub, "start" / Int64ub, "history_start" / Int64ub
    ),
)


class Amendment(NamedTuple):
    """Carries any change of a log other than a new batch. Log id 0 deletes the replica."""

    epoch: int
    version: int
    topic: str
    head: LogHead
    places: Sequence[CommittedOffset] = ()
    departed: Sequence[int] = ()  # keys
    ended: Sequence[int] = ()  # streams


AMENDMENT: Final = Codec(
    Amendment,
    Struct(
        "epoch" / Int64ub,
        "version" / Int64ub,
        "topic" / NAME,
        "head" / _LOG_HEAD,
        "places" / _COMMITTED_OFFSETS,
        "departed" / PrefixedArray(Int32ub, Int64ub),
        "ended" / PrefixedArray(Int32ub, Int64ub),
    ),
)


class EpochEntry(NamedTuple):
    """Gives the offset at which an epoch's batches start, as in Kafka's leader epoch cache."""

    epoch: int
    start: int


class State(NamedTuple):
    """Ends a transfer. The receiver keeps its own batches before `common`."""

    epoch: int
    topic: str
    head: LogHead
    version: int
    end: int
    addressed_end: int
    eras: Sequence[EpochEntry]
    places: Sequence[CommittedOffset]
    cursors: Sequence[Cursor]
    common: int = 0


STATE: Final = Codec(
    State,
    Struct(
        "epoch" / Int64ub,
        "topic" / NAME,
        "head" / _LOG_HEAD,
        "version" / Int64ub,
        "end" / Int64ub,
        "addressed_end" / Int64ub,
        "common" / Int64ub,
        "eras" / PrefixedArray(Int8ub, as_tuple(EpochEntry, Struct("epoch" / Int64ub, "start" / Int64ub))),
        "places" / _COMMITTED_OFFSETS,
        "cursors" / PrefixedArray(Int32ub, CURSOR_AS_TUPLE),
    ),
)

# A PROBE asks for a HELD with the same fields, once all that came before it is kept.
PROBE: Final = Codec(
    tuple[int, int], Struct("epoch" / Int64ub, "version" / Int64ub), lambda _: "a PROBE or HELD is too short"
)
HELD: Final = PROBE


CODECS: Final[dict[int, Codec[Any]]] = {
    Kind.HOLDINGS: HOLDINGS,
    Kind.FETCH: FETCH,
    Kind.AMENDMENT: AMENDMENT,
    Kind.STATE: STATE,
}
