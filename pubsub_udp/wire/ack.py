"""The body of ACK and NAK."""

from typing import Final, NamedTuple

from construct import Int8ub, Int32ub, Int64ub, Struct

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.layout import packer

# The totals come first, so that a capture cut short by its snap length still gives exact loss.
ACK_HEAD: Final = Struct(
    "largest" / Int64ub,
    "received" / Int64ub,
    "duplicated" / Int32ub,
    "held_us" / Int32ub,
    "range_count" / Int8ub,
)

# Ranges run downwards from `largest`: so many numbers that arrived, then so many that did not.
ACK_RANGE: Final = Struct("arrived" / Int32ub, "missing" / Int32ub)

MAX_RANGES: Final = 48  # fits the smallest datagram limit
MAX_COUNT: Final = 0xFFFF_FFFF

_HEAD: Final = packer(ACK_HEAD)
_RANGE: Final = packer(ACK_RANGE)


class Ack(NamedTuple):
    received: int
    duplicated: int
    held_us: int
    floor: int  # the ACK says nothing of numbers below this
    ranges: list[tuple[int, int]]  # numbers that arrived: ascending, each end excluded, never empty

    @property
    def largest(self) -> int:
        return self.ranges[-1][1] - 1


def encode_ack(ack: Ack) -> bytes:
    parts = []
    below = ack.floor
    for start, end in ack.ranges:
        parts.append(_RANGE.pack(end - start, start - below))
        below = end
    held_us = min(ack.held_us, MAX_COUNT)
    parts.append(_HEAD.pack(below - 1, ack.received, ack.duplicated & MAX_COUNT, held_us, len(ack.ranges)))
    parts.reverse()
    return b"".join(parts)


def decode_ack(body: bytes) -> Ack:
    if len(body) < _HEAD.size:
        raise MalformedPacket("an ACK is too short for its totals")
    largest, received, duplicated, held_us, range_count = _HEAD.unpack_from(body)
    size = _HEAD.size + range_count * _RANGE.size
    if not range_count or len(body) < size:
        raise MalformedPacket("an ACK lacks its ranges")
    ranges = []
    floor = largest + 1
    for arrived, missing in _RANGE.iter_unpack(body[_HEAD.size : size]):
        ranges.append((floor - arrived, floor))
        floor -= arrived + missing
        if not arrived or floor < 1:
            raise MalformedPacket("an ACK has an empty range, or one below the first datagram number")
    ranges.reverse()
    return Ack(received, duplicated, held_us, floor, ranges)
