"""Defines the bodies of requests, outcomes and the other small packets."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Final, NamedTuple

from construct import (
    Flag,
    GreedyBytes,
    Int8ub,
    Int16ub,
    Int32ub,
    Int64sb,
    Int64ub,
    Optional,
    PascalString,
    Prefixed,
    PrefixedArray,
    Struct,
)

from pubsub_udp.wire.codec import Codec
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.layout import as_tuple, offset_of, struct_of

NAME: Final = PascalString(Int8ub, "utf8")
FILTER: Final = PascalString(Int16ub, "utf8")


class Code(IntEnum):
    """A code says why a request, a connection or a channel ended as it did."""

    OK = 0
    ALREADY_EXISTS = 1
    NO_SUCH_TOPIC = 2
    NOT_SUBSCRIBED = 3
    INVALID = 4
    UNSUPPORTED = 5
    LIMIT = 6
    REPLACED = 7
    SHUTTING_DOWN = 8
    PROTOCOL_VIOLATION = 9
    NO_SUCH_CLIENT = 10
    NO_SERVER = 11
    FAILED = 12
    EVICTED = 13
    OTHER_ROUTING = 14
    NAME_IN_USE = 15
    UNAVAILABLE = 16  # not now, or not at this member of the ring; nothing was lost, so try again
    KEY_NEEDED = 17
    WRONG_KEY = 18
    KEY_UNEXPECTED = 19
    DENIED = 20


MAX_HISTORY: Final = 1_000_000
DEFAULT_HISTORY: Final = 0xFFFF_FFFF  # leaves it to the broker


class Creation(NamedTuple):
    """On the control channel this asks to create a topic. On any other, it names that channel's topic."""

    name: str
    request: int = 0  # on a publisher's channel, the salt of its stream's id
    subscription: int = 0  # which subscription a channel from the broker serves
    history: int = DEFAULT_HISTORY
    spooled: int | None = (
        None  # With 1, the channel's stream is on a disk, and may come again after a goodbye.
    )


CREATION: Final = Codec(
    Creation,
    Struct(
        "request" / Int64ub,
        "subscription" / Int32ub,
        "name" / NAME,
        "history" / Int32ub,
        "spooled" / Optional(Int8ub),
    ),
)


class Overflow(IntEnum):
    WAIT = 0
    DROP = 1


class SendRetained(IntEnum):
    """Says when a subscription gets the retained messages of its topics."""

    IF_NEW = 1
    ALWAYS = 2  # also when the request names a subscription that exists


class Cursor(NamedTuple):
    stream: int
    reached: int


CURSOR: Final = Struct("stream" / Int64ub, "reached" / Int64ub)
CURSOR_AS_TUPLE: Final = as_tuple(Cursor, CURSOR)


class Subscribe(NamedTuple):
    request: int
    subscription: int
    patterns: Sequence[str]
    overflow: int = Overflow.WAIT
    standing_us: int = 0  # how long ago it was first confirmed; 0 for a new one
    cursors: Sequence[Cursor] = ()
    history: int = 0
    where: str = ""
    durable: str = ""
    expiry_s: int = 0  # how long a durable one may go unused; 0 leaves it to the broker
    epoch: int = 0  # of the ring, as the client knows it
    since_us: int | None = None  # a new one starts with what was published this long ago
    retained: int | None = None  # With a `SendRetained`, it starts with its topics' retained messages.

    @property
    def starts_in_the_past(self) -> bool:
        return self.history > 0 or self.since_us is not None


SUBSCRIPTION: Final = Codec(
    Subscribe,
    Struct(
        "request" / Int64ub,
        "subscription" / Int32ub,
        "overflow" / Int8ub,
        "standing_us" / Int64ub,
        "patterns" / PrefixedArray(Int16ub, NAME),
        "cursors" / PrefixedArray(Int16ub, CURSOR_AS_TUPLE),
        "history" / Int32ub,
        "where" / FILTER,
        "durable" / NAME,
        "expiry_s" / Int32ub,
        "epoch" / Int64ub,
        # Either of these may come without the other, because one byte is too short for `since_us`.
        "since_us" / Optional(Int64ub),
        "retained" / Optional(Int8ub),
    ),
)


class Join(NamedTuple):
    """Subscribes as a member of a group. Without a name, the group is the client's alone."""

    subscribe: Subscribe
    group: str = ""
    is_ordered: bool = False  # by topic
    max_unacked: int = 1
    ack_timeout_ms: int = 30_000
    max_deliveries: int = 0  # 0 for no limit
    dead_letter: str = ""
    request: int = 0


JOIN: Final = Codec(
    Join,
    Struct(
        "request" / Int64ub,
        "group" / NAME,
        "is_ordered" / Flag,
        "max_unacked" / Int32ub,
        "ack_timeout_ms" / Int32ub,
        "max_deliveries" / Int32ub,
        "dead_letter" / NAME,
        "subscribe" / as_tuple(Subscribe, SUBSCRIPTION.layout),
    ),
)

# This follows each batch for a member of a group.
DELIVERY_TAG: Final = Struct("batch" / Int64ub, "deliveries" / Int32ub)
PACKED_DELIVERY_TAG: Final = struct_of(DELIVERY_TAG)


class MessageState(IntEnum):
    TAKEN = 0  # The application has it.
    ACKNOWLEDGED = 1
    REJECTED = 2


class MessageRange(NamedTuple):
    batch: int  # from its tag
    first: int  # an index
    messages: int
    state: int


MESSAGE_RANGE: Final = as_tuple(
    MessageRange, Struct("batch" / Int64ub, "first" / Int64ub, "messages" / Int16ub, "state" / Int8ub)
)


class Settlement(NamedTuple):
    """Says what has become of a member's messages, and how many may wait for its application."""

    request: int
    subscription: int
    prefetch: int
    ranges: Sequence[MessageRange] = ()


SETTLEMENT: Final = Codec(
    Settlement,
    Struct(
        "request" / Int64ub,
        "subscription" / Int32ub,
        "prefetch" / Int32ub,
        "ranges" / PrefixedArray(Int16ub, MESSAGE_RANGE),
    ),
)


class Unsubscribe(NamedTuple):
    request: int
    subscription: int


UNSUBSCRIPTION: Final = Codec(Unsubscribe, Struct("request" / Int64ub, "subscription" / Int32ub))


class Command(NamedTuple):
    request: int
    name: str
    argument: bytes = b""
    ttl_us: int | None = None  # how long the caller waits, from when the record was made


COMMAND: Final = Codec(
    Command,
    Struct(
        "request" / Int64ub,
        "name" / NAME,
        "argument" / Prefixed(Int32ub, GreedyBytes),
        "ttl_us" / Optional(Int64ub),
    ),
)
LIST_TOPICS: Final = "$topics"
DROP_TOPIC: Final = "$drop"
STATUS: Final = "$status"
EVICT: Final = "$evict"
PEER_PREFIX: Final = "$peer/"  # With this before its argument, `$evict` gives up an absent broker.
CANCEL: Final = "$cancel"  # bears the id of the request whose caller has given up, and gets no answer
READY: Final = "$ready"  # is answered once the broker can serve clients
WITH_TIME: Final = b"time"  # With this argument, READY's answer is the broker's wall clock as a decimal.
LIST_DURABLE: Final = "$durables"
DELETE_DURABLE: Final = "$delete"
READ_SESSION: Final = "$session"  # is answered with the batch that holds the caller's MQTT session
TRACE_TOPIC: Final = "$trace"


class Advertise(NamedTuple):
    """Replaces all that the client has advertised on the topic. Without filters, it withdraws all of that."""

    request: int
    topic: str
    filters: Sequence[str] = ()  # "" is the whole topic
    has_strength: bool = False
    strength: int = 0


ADVERTISEMENT: Final = Codec(
    Advertise,
    Struct(
        "request" / Int64ub,
        "has_strength" / Flag,
        "strength" / Int64sb,
        "topic" / NAME,
        "filters" / PrefixedArray(Int8ub, FILTER),
    ),
)


class Service(NamedTuple):
    request: int
    name: str
    offered: bool = True


SERVICE: Final = Codec(Service, Struct("request" / Int64ub, "offered" / Flag, "name" / NAME))


class Will(NamedTuple):
    request: int
    topic: str
    payload: bytes


MAX_WILL: Final = 64 << 10
WILL: Final = Codec(
    Will, Struct("request" / Int64ub, "topic" / NAME, "payload" / Prefixed(Int32ub, GreedyBytes))
)


class ConsumedOffset(NamedTuple):
    """Says that all of a topic's log before this offset has been consumed."""

    topic: str
    log: int
    offset: int


# This follows each batch for a durable subscription, and gives the offset of its first message.
LOG_POSITION: Final = Struct("log" / Int64ub, "offset" / Int64ub)
PACKED_LOG_POSITION: Final = struct_of(LOG_POSITION)


class Consumed(NamedTuple):
    request: int
    epoch: int
    durable: str
    marks: Sequence[ConsumedOffset]


CONSUMED: Final = Codec(
    Consumed,
    Struct(
        "request" / Int64ub,
        "epoch" / Int64ub,
        "durable" / NAME,
        "marks"
        / PrefixedArray(Int16ub, as_tuple(ConsumedOffset, Struct("topic" / NAME, *LOG_POSITION.subcons))),
    ),
)

Request = (
    Creation | Subscribe | Unsubscribe | Command | Advertise | Service | Will | Consumed | Join | Settlement
)
REQUEST_CODECS: Final[dict[int, Codec[Any]]] = {
    Kind.CREATION: CREATION,
    Kind.SUBSCRIPTION: SUBSCRIPTION,
    Kind.UNSUBSCRIPTION: UNSUBSCRIPTION,
    Kind.COMMAND: COMMAND,
    Kind.ADVERTISEMENT: ADVERTISEMENT,
    Kind.SERVICE: SERVICE,
    Kind.WILL: WILL,
    Kind.CONSUMED: CONSUMED,
    Kind.JOIN: JOIN,
    Kind.SETTLEMENT: SETTLEMENT,
}


class GapReason(IntEnum):
    OVERFLOW = 1
    TOPIC_DROPPED = 2
    EXPIRED = 3
    CUT_OFF = 4
    RETENTION = 5
    COPIES_LOST = 6
    SUBSCRIPTION_EXPIRED = 7
    STORE_DAMAGED = 8
    SPOOL = 9


class GapNotice(NamedTuple):
    """Messages `first` to `last` of a stream will not come. With stream 0 they cannot be named."""

    reason: int
    stream: int = 0
    first: int = 0
    last: int = 0
    missed: int = 0  # how many of them were meant for this subscription; 0 if that is unknown
    publisher: str = ""
    previous: int = 0  # as in the batch that held `first`
    log: int = 0
    offset: int = 0  # where it ends in that log


GAP_HEAD: Final = Struct(
    "stream" / Int64ub, "first" / Int64ub, "last" / Int64ub, "missed" / Int64ub, "reason" / Int8ub
)
GAP: Final = Codec(
    GapNotice,
    Struct(
        *GAP_HEAD.subcons,
        "publisher" / NAME,
        "previous" / Int64ub,
        "log" / Int64ub,
        "offset" / Int64ub,
    ),
)


class Close(NamedTuple):
    code: int
    text: str = ""


CLOSE: Final = Codec(Close, Struct("code" / Int8ub, "text" / NAME))


class Outcome(NamedTuple):
    """This is a MESSAGE's body. On a publisher's channel, `request` is the highest index it covers."""

    request: int
    code: int = Code.OK
    body: bytes = b""  # a command's reply, or the reason for a refusal

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")


OUTCOME: Final[Codec[Outcome]] = Codec(
    Outcome,
    Struct("request" / Int64ub, "code" / Int8ub, "body" / Prefixed(Int32ub, GreedyBytes)),
    lambda body: (
        "a MESSAGE is too short for its request and code"
        if len(body) < offset_of(OUTCOME.layout, "body") + Int32ub.sizeof()
        else "a MESSAGE ends inside its text"
    ),
)
CREDIT: Final = Codec(int, Struct("limit" / Int64ub), lambda _: "a CREDIT is too short for its limit")
IDLE_PROBE: Final = Struct("after_ms" / Int32ub)  # of silence from the sender; 0 asks for no probe
_IDLE_PROBE: Final = struct_of(IDLE_PROBE)


def encode_idle_probe(after: float) -> bytes:
    return _IDLE_PROBE.pack(round(after * 1000))


def decode_idle_probe(body: bytes) -> float:
    """Return the silence in seconds, or 0 for none. A body that is too short asks for none."""
    after_ms = _IDLE_PROBE.unpack_from(body)[0] if len(body) >= _IDLE_PROBE.size else 0
    return max(1000, after_ms) / 1000 if after_ms else 0.0
