"""Defines the bodies of RTS and CTS, the handshake's request and answer. Both may be padded with zeros."""

from enum import IntEnum, IntFlag
from typing import Final, NamedTuple

from construct import Bytes, Flag, GreedyBytes, Int8sb, Int8ub, Int16ub, Int32ub, Int64ub, Prefixed, Struct

from pubsub_udp.wire.codec import Codec
from pubsub_udp.wire.control import NAME, Code
from pubsub_udp.wire.header import MAX_DATAGRAM, VERSION
from pubsub_udp.wire.layout import offset_of, trailing

COOKIE_SIZE: Final = 24
NO_COOKIE: Final = bytes(COOKIE_SIZE)
SHORTEST_RTS: Final = 112  # as a datagram; no answer to an RTS without a cookie is larger
_NOISE: Final = Prefixed(Int16ub, GreedyBytes)  # a handshake message, where there is a key


class Routing(IntEnum):
    NONE = 0  # a client's
    ADVERTISE = 1
    FLOOD = 2
    RENDEZVOUS = 3
    RING = 4


class Capability(IntFlag):
    """A connection uses the capabilities that both of its ends have. The first release has none."""

    COMPACT = 0x01  # compact datagrams, send stamps, and a first RTS without padding
    REPAIR = 0x02  # redundant copies and repair symbols; it needs COMPACT
    IDLE_PROBE = 0x04
    GROUPS = 0x08  # JOIN and SETTLEMENT
    SINCE = 0x10  # a subscription that starts from a time
    BACKLOGS = 0x20  # between brokers: identities, and what a store kept for an absent peer
    RETAINED = 0x40  # retained messages
    LEAN_LINKS = 0x80  # between brokers: implied envelopes, receipts in ACKs, and symbols for small records


ALL_CAPABILITIES: Final = sum(Capability)


class Repair(IntEnum):
    UNSPECIFIED = 0  # the caller leaves it to the listener
    AUTO = 1
    OFF = 2
    MAX = 3


class Rts(NamedTuple):
    name: str
    instance: int  # random for each run of a client: tells its reconnection from a namesake
    keepalive_ms: int
    credit: int
    window: int
    datagram_limit: int = MAX_DATAGRAM
    returning: bool = False  # this instance has been connected before
    rtt_us: int = 0
    key_id: int = 0
    cookie: bytes = NO_COOKIE
    nice: int = 0
    routing: int = 0  # the model of a broker that calls as a peer
    noise: bytes = b""
    version: int = VERSION
    capabilities: int = 0
    repair: int = Repair.UNSPECIFIED
    metered: bool = False


RTS: Final = Codec(
    Rts,
    Struct(
        "version" / Int8ub,
        "returning" / Flag,
        "instance" / Int64ub,
        "keepalive_ms" / Int32ub,
        "credit" / Int32ub,
        "window" / Int32ub,
        "datagram_limit" / Int16ub,
        "rtt_us" / Int32ub,
        "key_id" / Int32ub,
        "cookie" / Bytes(COOKIE_SIZE),
        "name" / NAME,
        "nice" / Int8sb,
        "routing" / Int8ub,
        "noise" / _NOISE,
        "capabilities" / trailing(Int32ub),
        "repair" / trailing(Int8ub),
        "metered" / trailing(Flag),
    ),
)


class Verdict(IntEnum):
    RETRY = 0  # ask again, with this cookie
    ACCEPT = 1
    REFUSE = 2


class Cts(NamedTuple):
    verdict: int
    code: int = Code.OK
    incarnation: int = 0  # random for each run of a broker
    session: int = 0  # the same as last time if the broker has kept the client's subscriptions
    keepalive_ms: int = 0
    credit: int = 0
    window: int = 0
    cookie: bytes = NO_COOKIE
    name: str = ""
    routing: int = 0
    tells_gaps: bool = False  # it knows what a subscription missed, whatever became of its session
    noise: bytes = b""
    version: int = VERSION
    capabilities: int = 0  # those in force, like the next two
    repair: int = Repair.UNSPECIFIED
    metered: bool = False
    datagram_limit: int = 0  # the broker's; 0 if it does not say
    grace_s: int = 0  # how long the broker waits for an absent caller; 0 if it does not say


CTS: Final = Codec(
    Cts,
    Struct(
        "version" / Int8ub,
        "verdict" / Int8ub,
        "code" / Int8ub,
        "incarnation" / Int64ub,
        "session" / Int64ub,
        "keepalive_ms" / Int32ub,
        "credit" / Int32ub,
        "window" / Int32ub,
        "cookie" / Bytes(COOKIE_SIZE),
        "name" / NAME,
        "routing" / Int8ub,
        "tells_gaps" / Flag,
        "noise" / _NOISE,
        "capabilities" / trailing(Int32ub),
        "repair" / trailing(Int8ub),
        "metered" / trailing(Flag),
        "datagram_limit" / trailing(Int16ub),
        "grace_s" / trailing(Int32ub),
    ),
)

# An address that has not been validated is answered without decoding its RTS, so that a flood costs little.
_RTS_COOKIE: Final = offset_of(RTS.layout, "cookie")
_RTS_KEY_ID: Final = offset_of(RTS.layout, "key_id")
_CTS_COOKIE: Final = offset_of(CTS.layout, "cookie")
_RETRY: Final = CTS.encode(Cts(Verdict.RETRY))


def cookie_of(rts: bytes) -> bytes:
    return rts[_RTS_COOKIE : _RTS_COOKIE + COOKIE_SIZE]


def key_id_in(rts: bytes) -> int:
    return int.from_bytes(rts[_RTS_KEY_ID:_RTS_COOKIE])


def encode_retry(cookie: bytes) -> bytes:
    return _RETRY[:_CTS_COOKIE] + cookie + _RETRY[_CTS_COOKIE + COOKIE_SIZE :]
