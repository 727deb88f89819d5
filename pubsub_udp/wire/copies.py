"""A topic's log, and the bodies of the packets by which a ring's members keep copies of it."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from construct import (
    Bytes,
    Flag,
    GreedyBytes,
    Int8sb,
    Int8ub,
    Int16ub,
    Int32ub,
    Int64ub,
    PrefixedArray,
    Struct,
    this,
)

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.control import CURSOR_AS_TUPLE, FILTER, NAME, Cursor
from pubsub_udp.wire.derived import DerivedCodec
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.layout import Codec, as_tuple, packer


class Holding(NamedTuple):
    """How far one copy of a topic has come. Of two, the one with the later epoch and version is better."""

    topic: str
    epoch: int = 0
    version: int = 0
    log: int = 0
    start: int = 0
    end: int = 0


_HOLDING: Final = as_tuple(
    Holding,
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
    """A subscription that every member has to know: a durable one, or one with a wildcard."""

    key: int
    durable: str
    client: str
    patterns: Sequence[str]
    where: str
    expiry_s: int
    idle_s: int = 0
    gap: int = 0  # a GapReason that it has still to be told
    owner: str = ""  # the name of the key that made it


_ENROLMENT: Final = as_tuple(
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


class Holdings(NamedTuple):
    """What a broker has of the topics that the receiver owns in a new view."""

    epoch: int
    is_last: bool
    complete: int
    knows_subscriptions: bool
    holdings: Sequence[Holding]
    enrolments: Sequence[SubscriptionRecord]


HOLDINGS: Final = DerivedCodec(
    Holdings,
    Struct(
        "epoch" / Int64ub,
        "is_last" / Flag,
        "complete" / Int64ub,
        "knows_subscriptions" / Flag,
        "holdings" / PrefixedArray(Int16ub, _HOLDING),
        "enrolments" / PrefixedArray(Int16ub, _ENROLMENT),
    ),
)


class Fetch(NamedTuple):
    epoch: int
    holding: Holding  # the asker's own


FETCH: Final = DerivedCodec(Fetch, Struct("epoch" / Int64ub, "holding" / _HOLDING))


class Copy(NamedTuple):
    """One batch of a topic's log. With version 0 it is part of a transfer, and counts only with its STATE."""

    epoch: int
    version: int
    start: int
    nice: int
    topic: str
    batch: bytes


_COPY_HEAD: Final = Struct(
    "epoch" / Int64ub, "version" / Int64ub, "start" / Int64ub, "nice" / Int8sb, "topic_length" / Int8ub
)
COPY: Final = Struct(*_COPY_HEAD.subcons, "text" / Bytes(this.topic_length), "batch" / GreedyBytes)
_COPY: Final = packer(_COPY_HEAD)


def encode_copy(copy: Copy) -> bytes:
    topic = copy.topic.encode()
    return b"".join([_COPY.pack(*copy[:4], len(topic)), topic, copy.batch])


def decode_copy(body: bytes) -> Copy:
    if len(body) < _COPY.size:
        raise MalformedPacket("a COPY is too short for its header")
    epoch, version, start, nice, length = _COPY.unpack_from(body)
    topic = body[_COPY.size : _COPY.size + length].decode(errors="replace")
    return Copy(epoch, version, start, nice, topic, body[_COPY.size + length :])


class CommittedOffset(NamedTuple):
    """A subscription has had all of a log's messages before this offset."""

    key: int
    offset: int


_PLACES: Final = PrefixedArray(
    Int32ub, as_tuple(CommittedOffset, Struct("key" / Int64ub, "offset" / Int64ub))
)


class LogHead(NamedTuple):
    """Offsets count a topic's messages from 0."""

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
    """Any change of a log but a new batch. Log id 0 deletes the copy."""

    epoch: int
    version: int
    topic: str
    head: LogHead
    places: Sequence[CommittedOffset] = ()
    departed: Sequence[int] = ()  # keys
    ended: Sequence[int] = ()  # streams


AMENDMENT: Final = DerivedCodec(
    Amendment,
    Struct(
        "epoch" / Int64ub,
        "version" / Int64ub,
        "topic" / NAME,
        "head" / _LOG_HEAD,
        "places" / _PLACES,
        "departed" / PrefixedArray(Int32ub, Int64ub),
        "ended" / PrefixedArray(Int32ub, Int64ub),
    ),
)


class Era(NamedTuple):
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
    eras: Sequence[Era]
    places: Sequence[CommittedOffset]
    cursors: Sequence[Cursor]
    common: int = 0


STATE: Final = DerivedCodec(
    State,
    Struct(
        "epoch" / Int64ub,
        "topic" / NAME,
        "head" / _LOG_HEAD,
        "version" / Int64ub,
        "end" / Int64ub,
        "addressed_end" / Int64ub,
        "common" / Int64ub,
        "eras" / PrefixedArray(Int8ub, as_tuple(Era, Struct("epoch" / Int64ub, "start" / Int64ub))),
        "places" / _PLACES,
        "cursors" / PrefixedArray(Int32ub, CURSOR_AS_TUPLE),
    ),
)

# A PROBE asks for a HELD with the same fields, once all that came before it is kept.
PROBE: Final = Struct("epoch" / Int64ub, "version" / Int64ub)
HELD: Final = PROBE
_PROBE: Final = packer(PROBE)


def encode_probe(epoch: int, version: int) -> bytes:
    return _PROBE.pack(epoch, version)


def decode_probe(body: bytes) -> tuple[int, int]:
    if len(body) < _PROBE.size:
        raise MalformedPacket("a PROBE or HELD is too short")
    epoch, version = _PROBE.unpack_from(body)
    return epoch, version


CODECS: Final[dict[int, Codec[Any]]] = {
    Kind.HOLDINGS: HOLDINGS,
    Kind.FETCH: FETCH,
    Kind.AMENDMENT: AMENDMENT,
    Kind.STATE: STATE,
}
