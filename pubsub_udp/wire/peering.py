"""Defines the bodies of the packets that only the brokers of a network exchange."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from construct import (
    Flag,
    GreedyBytes,
    Int8sb,
    Int8ub,
    Int16ub,
    Int32ub,
    Int64sb,
    Int64ub,
    Optional,
    Prefixed,
    PrefixedArray,
    Struct,
)

from pubsub_udp.wire.codec import Codec
from pubsub_udp.wire.control import CURSOR_AS_TUPLE, FILTER, NAME, Cursor
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.layout import as_tuple
from pubsub_udp.wire.topic_state import TopicState


class Links(NamedTuple):
    """Lists one broker's links. Each is named by its connection id, so both its ends list the same number."""

    broker: int  # its incarnation
    version: int
    name: str
    rendezvous: str = ""  # the broker that it wants at the root of the tree
    leaving: bool = False
    links: Sequence[int] = ()
    dead: Sequence[int] = ()  # neighbours that were gone before they could have noticed being cut off


LINKS: Final = Codec(
    Links,
    Struct(
        "broker" / Int64ub,
        "version" / Int64ub,
        "leaving" / Flag,
        "name" / NAME,
        "rendezvous" / NAME,
        "links" / PrefixedArray(Int16ub, Int64ub),
        "dead" / PrefixedArray(Int8ub, Int64ub),
    ),
)


class Incarnation(NamedTuple):
    """Describes one run of a broker. The record outlives the run, so that others learn what they missed."""

    broker: int
    version: int  # of the fields that the broker sets itself, all but its end and the times; else 0
    name: str
    knows_last_publisher: bool = False
    last_publisher: int = 0  # the last incarnation that published on its store before it, or 0
    never_published: bool = False  # it says so only as it stops
    is_replaying: bool = False  # it still owes messages or gaps to a broker in reach
    has_ended: bool = False
    started_us: int = 0  # how long ago
    left_us: int = 0  # how long ago it ended or left the sender's reach; 0 if it is in reach
    has_returners: bool = False  # clients have come back to it, so an earlier run may have had them
    keepalive_ms: int = 0  # its `peer_keepalive`


INCARNATION: Final = Codec(
    Incarnation,
    Struct(
        "broker" / Int64ub,
        "version" / Int64ub,
        "name" / NAME,
        "knows_last_publisher" / Flag,
        "last_publisher" / Int64ub,
        "never_published" / Flag,
        "is_replaying" / Flag,
        "has_ended" / Flag,
        "started_us" / Int64ub,
        "left_us" / Int64ub,
        "has_returners" / Flag,
        "keepalive_ms" / Int32ub,
    ),
)


class Identity(NamedTuple):
    """Says which broker an incarnation is a run of."""

    broker: int  # the incarnation
    version: int
    number: int  # With a store, it is the same in every run.
    has_store: bool
    has_older_subscriptions: bool = False  # Its store had durable subscriptions when this run began.
    patterns: Sequence[str] = ()  # of its durable subscriptions


IDENTITY: Final = Codec(
    Identity,
    Struct(
        "broker" / Int64ub,
        "version" / Int64ub,
        "number" / Int64ub,
        "has_store" / Flag,
        "has_older_subscriptions" / Flag,
        "patterns" / PrefixedArray(Int8ub, NAME),
    ),
)


class Phase(NamedTuple):
    epoch: int
    phase: int


PHASE: Final = Codec(Phase, Struct("epoch" / Int64ub, "phase" / Int8ub))


class Settled(NamedTuple):
    updates: int  # so many of the link's updates have had their whole effect


SETTLED: Final = Codec(Settled, Struct("updates" / Int64ub))


class RemoteSubscription(NamedTuple):
    """Announces a subscription, and names one of the clients that have it."""

    pattern: str
    where: str
    client: str
    present: bool = True


LINE: Final = Codec(
    RemoteSubscription, Struct("present" / Flag, "pattern" / NAME, "where" / FILTER, "client" / NAME)
)


class Registration(NamedTuple):
    """Carries a subscription towards the rendezvous broker."""

    pattern: str
    where: str
    client: str
    broker: int
    epoch: int
    present: bool = True


REGISTRATION: Final = Codec(Registration, Struct(*LINE.layout.subcons, "broker" / Int64ub, "epoch" / Int64ub))


class RemoteAdvertisement(NamedTuple):
    """Announces that a publisher has advertised a topic, with this filter."""

    topic: str
    where: str
    present: bool = True


SUPPLY: Final = Codec(RemoteAdvertisement, Struct("present" / Flag, "topic" / NAME, "where" / FILTER))


class Claim(NamedTuple):
    topic: str
    client: str
    strength: int
    present: bool = True


CLAIM: Final = Codec(Claim, Struct("present" / Flag, "topic" / NAME, "client" / NAME, "strength" / Int64sb))


class Route(NamedTuple):
    client: str
    broker: int
    instance: int
    serial: int  # above that of each route to this name that its broker knew when the client came
    nice: int
    away: bool
    key: str = ""
    present: bool = True


ROUTE: Final = Codec(
    Route,
    Struct(
        "present" / Flag,
        "client" / NAME,
        "broker" / Int64ub,
        "instance" / Int64ub,
        "serial" / Int64ub,
        "nice" / Int8sb,
        "away" / Flag,
        "key" / NAME,
    ),
)


class Offer(NamedTuple):
    command: str
    client: str
    present: bool = True


OFFER: Final = Codec(Offer, Struct("present" / Flag, "command" / NAME, "client" / NAME))


class TopicUpdate(NamedTuple):
    name: str
    version: int  # of its depth of history; 0 leaves that to each broker
    history: int
    present: int = TopicState.CREATED


TOPIC: Final = Codec(
    TopicUpdate, Struct("present" / Int8ub, "name" / NAME, "version" / Int64ub, "history" / Int32ub)
)


class BacklogQuery(NamedTuple):
    """Asks a peer what it wants of the backlog that the origin has for it, or ends the question."""

    epoch: int
    origin: int
    peer: int
    present: bool = True


BACKLOG_QUERY: Final = Codec(
    BacklogQuery, Struct("present" / Flag, "epoch" / Int64ub, "origin" / Int64ub, "peer" / Int64ub)
)


class BacklogInterest(NamedTuple):
    """Answers a BACKLOG_QUERY with one subscription's pattern and filter, or withdraws it."""

    epoch: int
    origin: int
    peer: int
    pattern: str
    where: str
    present: bool = True


BACKLOG_INTEREST: Final = Codec(
    BacklogInterest, Struct(*BACKLOG_QUERY.layout.subcons, "pattern" / NAME, "where" / FILTER)
)


class GiveUp(NamedTuple):
    """Tells every broker that an operator has given up an absent one."""

    name: str


GIVE_UP: Final = Codec(GiveUp, Struct("name" / NAME))

BacklogUpdate = BacklogQuery | BacklogInterest | GiveUp
Fact = RemoteSubscription | RemoteAdvertisement | Claim | Route | Offer  # these hold until they are withdrawn
Update = Fact | Registration | TopicUpdate | BacklogUpdate


class Call(NamedTuple):
    request: int
    client: str  # who is to run it, or whom it is about
    caller: str
    hops_left: int
    name: str
    argument: bytes
    ttl_us: int | None = None  # as in a COMMAND


CALL: Final = Codec(
    Call,
    Struct(
        "request" / Int64ub,
        "hops_left" / Int16ub,
        "client" / NAME,
        "caller" / NAME,
        "name" / NAME,
        "argument" / Prefixed(Int32ub, GreedyBytes),
        "ttl_us" / Optional(Int64ub),
    ),
)


class Query(NamedTuple):
    """Asks each broker for history, or with a standing time for its replay buffer."""

    query: int
    epoch: int
    client: str
    patterns: Sequence[str]
    where: str
    history: int
    standing_us: int
    cursors: Sequence[Cursor]
    retained: int | None = None  # With 1, it asks for retained messages and their tombstones instead.


QUERY: Final = Codec(
    Query,
    Struct(
        "query" / Int64ub,
        "epoch" / Int64ub,
        "history" / Int32ub,
        "standing_us" / Int64ub,
        "client" / NAME,
        "where" / FILTER,
        "patterns" / PrefixedArray(Int16ub, NAME),
        "cursors" / PrefixedArray(Int16ub, CURSOR_AS_TUPLE),
        "retained" / Optional(Int8ub),
    ),
)


class Answer(NamedTuple):
    """Carries one batch for a QUERY. The last answer has none, and says whether any had to be left out."""

    query: int
    complete: bool = True
    topic: str = ""
    batch: bytes = b""


ANSWER: Final = Codec(
    Answer,
    Struct("query" / Int64ub, "complete" / Flag, "topic" / NAME, "batch" / Prefixed(Int32ub, GreedyBytes)),
)


class ChannelReceipt(NamedTuple):
    """Reports that the receiver has accepted or refused further records of one channel."""

    channel: int
    records: int  # how many more
    code: int


_CHANNEL_RECEIPT: Final = as_tuple(
    ChannelReceipt, Struct("channel" / Int32ub, "records" / Int32ub, "code" / Int8ub)
)
RECEIPT: Final = Codec(
    list[ChannelReceipt],
    Struct("taken" / PrefixedArray(Int16ub, _CHANNEL_RECEIPT)),
    lambda _: "a RECEIPT is shorter than its count says",
)
MAX_CHANNEL_RECEIPTS: Final = 0xFFFF

CODECS: Final[dict[int, Codec[Any]]] = {
    Kind.LINKS: LINKS,
    Kind.PHASE: PHASE,
    Kind.SETTLED: SETTLED,
    Kind.LINE: LINE,
    Kind.REGISTRATION: REGISTRATION,
    Kind.SUPPLY: SUPPLY,
    Kind.CLAIM: CLAIM,
    Kind.ROUTE: ROUTE,
    Kind.OFFER: OFFER,
    Kind.TOPIC: TOPIC,
    Kind.CALL: CALL,
    Kind.QUERY: QUERY,
    Kind.ANSWER: ANSWER,
    Kind.INCARNATION: INCARNATION,
    Kind.IDENTITY: IDENTITY,
    Kind.BACKLOG_QUERY: BACKLOG_QUERY,
    Kind.BACKLOG_INTEREST: BACKLOG_INTEREST,
    Kind.GIVE_UP: GIVE_UP,
}
