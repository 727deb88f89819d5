"""Defines what brokers of a routed network say to a group's home, in the argument and reply of a CALL."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Final, NamedTuple

from construct import Flag, GreedyBytes, Int8ub, Int32ub, Int64ub, Prefixed, PrefixedArray, Struct

from pubsub_udp.wire.codec import Codec
from pubsub_udp.wire.control import MESSAGE_RANGE, NAME, MessageRange
from pubsub_udp.wire.layout import as_tuple

GROUP_COMMAND_PREFIX: Final = "$group/"


class Presence(IntEnum):
    PRESENT = 0
    LEFT = 1  # It has said goodbye.
    LOST = 2


class Poll(NamedTuple):
    """Says what a member has done, and asks for its next messages."""

    member: int
    prefetch: int
    ranges: Sequence[MessageRange] = ()
    presence: int = Presence.PRESENT
    # Only a member's first poll has the rest.
    replaces: int = 0  # This was its id before a call failed.
    key: str = ""
    join: bytes = b""


POLL: Final = Codec(
    Poll,
    Struct(
        "member" / Int64ub,
        "prefetch" / Int32ub,
        "presence" / Int8ub,
        "ranges" / PrefixedArray(Int32ub, MESSAGE_RANGE),
        "replaces" / Int64ub,
        "key" / NAME,
        "join" / GreedyBytes,
    ),
)


class PolledItem(NamedTuple):
    topic: str
    is_gap: bool
    age_us: int
    body: bytes  # This is a PUBLICATION's or a GAP's, as the member's client gets it.


class PollReply(NamedTuple):
    held_us: int  # The home has held the poll for so long.
    items: Sequence[PolledItem]


_ITEM: Final = Struct(
    "topic" / NAME, "is_gap" / Flag, "age_us" / Int64ub, "body" / Prefixed(Int32ub, GreedyBytes)
)
POLL_REPLY: Final = Codec(
    PollReply, Struct("held_us" / Int64ub, "items" / PrefixedArray(Int32ub, as_tuple(PolledItem, _ITEM)))
)
