"""Defines the bodies of the packets by which brokers agree on the members of a hash ring."""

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
    Prefixed,
    PrefixedArray,
    Struct,
)

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.codec import Codec
from pubsub_udp.wire.control import NAME
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.layout import as_tuple

MAX_COUNT: Final = 1 << 62  # of epochs, rounds, versions and offsets, which have to grow and to fit a store


class RingMember(NamedTuple):
    name: str
    broker: int  # random for each run, or for each store
    host: str  # empty while it does not know how others reach it
    port: int
    has_store: bool


_MEMBER: Final = as_tuple(
    RingMember, Struct("name" / NAME, "broker" / Int64ub, "host" / NAME, "port" / Int16ub, "has_store" / Flag)
)


class PastView(NamedTuple):
    epoch: int
    members: Sequence[RingMember]


class View(NamedTuple):
    """Lists the members of the ring in one epoch. A client works out each topic's owner from it."""

    ring: int
    epoch: int
    copies: int
    members: Sequence[RingMember]  # by name
    floor: int = 0  # a copy from an epoch before this is outdated
    past: Sequence[PastView] = ()  # the views whose holders may still have the only copies of something

    @property
    def participants(self) -> set[int]:
        return {each.broker for each in self.members} | {
            each.broker for view in self.past for each in view.members
        }


REDIRECT: Final = Codec(
    View,
    Struct(
        "ring" / Int64ub,
        "epoch" / Int64ub,
        "copies" / Int8ub,
        "members" / PrefixedArray(Int16ub, _MEMBER),
        "floor" / Int64ub,
        "past"
        / PrefixedArray(
            Int16ub,
            as_tuple(PastView, Struct("epoch" / Int64ub, "members" / PrefixedArray(Int16ub, _MEMBER))),
        ),
    ),
)


def decode_view(body: bytes) -> View:
    view = REDIRECT.decode(body)
    if not view.copies or not view.members or not all(each.members for each in view.past):
        raise MalformedPacket("a ring has no members or no copies")
    if not view.floor <= view.epoch < MAX_COUNT:
        raise MalformedPacket("a ring's epoch is out of range")
    return view


class FounderCandidate(NamedTuple):
    """Names the best candidate to found a ring that a broker without a ring has heard of. The least wins."""

    rank: int
    name: str
    hops: int


class MemberStatus(NamedTuple):
    """A broker sends this status to each of its peers whenever it changes."""

    member: RingMember
    ring: int
    epoch: int
    leaving: bool
    wants_view: bool  # something that it sent in this epoch may not have arrived
    restored: bool  # all its topics have all their copies
    knows_subscriptions: bool
    complete: int  # the latest epoch in which it knows all members to have been restored
    unlinked: Sequence[int]
    founder: FounderCandidate
    seen_as: str = ""  # the receiver's IP address


STANDING: Final = Codec(
    MemberStatus,
    Struct(
        "member" / _MEMBER,
        "ring" / Int64ub,
        "epoch" / Int64ub,
        "leaving" / Flag,
        "wants_view" / Flag,
        "restored" / Flag,
        "knows_subscriptions" / Flag,
        "complete" / Int64ub,
        "unlinked" / PrefixedArray(Int16ub, Int64ub),
        "founder" / as_tuple(FounderCandidate, Struct("rank" / Int8ub, "name" / NAME, "hops" / Int8ub)),
        "seen_as" / NAME,
    ),
)


class BallotStep(IntEnum):
    PREPARE = 0
    PROMISE = 1
    ACCEPT = 2
    ACCEPTED = 3
    REJECT = 4


class Ballot(NamedTuple):
    """Carries one step of Paxos for the view that follows `epoch`."""

    epoch: int
    step: int
    round: int
    proposer: int
    accepted_round: int = 0
    accepted_from: int = 0
    view: bytes = b""


BALLOT: Final = Codec(
    Ballot,
    Struct(
        "epoch" / Int64ub,
        "step" / Int8ub,
        "round" / Int64ub,
        "proposer" / Int64ub,
        "accepted_round" / Int64ub,
        "accepted_from" / Int64ub,
        "view" / Prefixed(Int32ub, GreedyBytes),
    ),
)


class Capacity(NamedTuple):
    """Tells a broker's peers how full its disk is. All fields are in bytes."""

    room: int  # for further batches; it is negative once part of the reserve is taken
    reserve: int
    used: int
    demand: int  # the room that the largest recent batch of its own publishers needs


CAPACITY: Final = Codec(
    Capacity, Struct("room" / Int64sb, "reserve" / Int64ub, "used" / Int64ub, "demand" / Int64ub)
)


def epoch_of(body: bytes) -> int:
    """Return the epoch of the view that a body of `copies.py` belongs to. Each of them begins with it."""
    return int.from_bytes(body[: Int64ub.sizeof()])


CODECS: Final[dict[int, Codec[Any]]] = {
    Kind.REDIRECT: REDIRECT,
    Kind.STANDING: STANDING,
    Kind.BALLOT: BALLOT,
    Kind.CAPACITY: CAPACITY,
}
