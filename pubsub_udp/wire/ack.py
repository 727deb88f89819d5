"""Encodes the body of ACK and NAK, in the long form and in the compact one."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from construct import Array, GreedyRange, If, Int8ub, Int32ub, Int64ub, Struct, VarInt, this

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.compact import TIME_UNIT_US
from pubsub_udp.wire.layout import struct_of
from pubsub_udp.wire.packet import IS_COMPACT, Packet
from pubsub_udp.wire.varint import decode_varint, encode_varint

# The totals come first, so that a capture cut short by its snap length still gives exact loss.
ACK_HEAD: Final = Struct(
    "largest" / Int64ub,
    "received" / Int64ub,
    "duplicated" / Int32ub,
    "held_us" / Int32ub,
    "range_count" / Int8ub,
)

# Ranges run downwards from `largest`. Each counts numbers that arrived, and then numbers that did not.
ACK_RANGE: Final = Struct("arrived" / Int32ub, "missing" / Int32ub)

# A compact ACK also uses the fixed header. `sequence` is the number of counts, and `topic` is the channel of
# the first confirmation, or 0.
COMPACT_ACK: Final = Struct(
    "largest" / VarInt,
    "missing" / VarInt,  # `largest` less the number of datagrams that have arrived
    "duplicated" / VarInt,
    "held" / VarInt,
    "counts" / Array(this._.sequence, VarInt),  # arrived and missing in turn; a last 0 is left out
    "confirmed" / If(this._.topic, VarInt),
    "confirmations" / GreedyRange(Struct("topic" / VarInt, "confirmed" / VarInt)),
)

MAX_RANGES: Final = 48  # fits the smallest datagram limit
MAX_COUNT: Final = 0xFFFF_FFFF

_HEAD: Final = struct_of(ACK_HEAD)
_RANGE: Final = struct_of(ACK_RANGE)


class Ack(NamedTuple):
    received: int
    duplicated: int
    held_us: int
    floor: int  # the ACK says nothing of numbers below this
    ranges: list[tuple[int, int]]  # numbers that arrived: ascending, each end excluded, never empty
    confirmations: Sequence[tuple[int, int]] = ()  # channels, each with the index up to which it is confirmed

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


def encode_compact_ack(ack: Ack) -> tuple[int, int, bytes]:
    """Return the fixed header's topic number and sequence, and the body."""
    received, duplicated, held_us, below, ranges, confirmations = ack
    counts: list[int] = []
    for start, end in ranges:
        counts += start - below, end - start
        below = end
    counts.reverse()
    if not counts[-1]:
        counts.pop()
    values = [
        below - 1,
        below - 1 - received,
        duplicated & MAX_COUNT,
        max(0, held_us) // TIME_UNIT_US,
        *counts,
    ]
    for confirmation in confirmations:
        values += confirmation
    topic = values.pop(4 + len(counts)) if confirmations else 0
    return topic, len(counts), b"".join(map(encode_varint, values))


def ack_in(packet: Packet) -> Ack:
    """Decode an ACK or NAK of either form."""
    if not packet.flags & IS_COMPACT:
        return decode_ack(packet.body)
    body, count, values, position = packet.body, packet.sequence, list[int](), 0
    try:
        while position < len(body):
            value, position = decode_varint(body, position)
            values.append(value)
    except IndexError:
        raise MalformedPacket("an ACK ends inside an integer") from None
    pairs = [packet.topic, *values[4 + count :]] if packet.topic else values[4 + count :]
    if not count or len(values) < 4 + count or len(pairs) % 2 or values[1] >= values[0]:
        raise MalformedPacket("an ACK lacks its totals, its ranges or a confirmation's index")
    largest, missing, duplicated, held = values[:4]
    ranges, floor = [], largest + 1
    for index in range(4, 4 + count, 2):
        arrived = values[index]
        ranges.append((floor - arrived, floor))
        floor -= arrived + (values[index + 1] if index < 3 + count else 0)
        if not arrived or floor < 1:
            raise MalformedPacket("an ACK has an empty range, or one below the first datagram number")
    ranges.reverse()
    confirmations = list(zip(pairs[::2], pairs[1::2], strict=True)) if pairs else ()
    return Ack(largest - missing, duplicated, held * TIME_UNIT_US, floor, ranges, confirmations)
