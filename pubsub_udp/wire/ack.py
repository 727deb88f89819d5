"""Encodes the body of ACK and NAK, in the long form and in the compact one."""

from dataclasses import dataclass
from typing import Final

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


@dataclass(init=False, slots=True)
class Ack:
    received: int
    duplicated: int
    held_us: int
    floor: int  # the ACK says nothing of numbers below this
    ranges: list[tuple[int, int]]  # numbers that arrived: ascending, each end excluded, never empty
    confirmations: list[tuple[int, int]]  # channels, each with the index up to which it is confirmed

    def __init__(
        self,
        received: int,
        duplicated: int,
        held_us: int,
        floor: int,
        ranges: list[tuple[int, int]],
        confirmations: list[tuple[int, int]] | None = None,
    ) -> None:
        self.received, self.duplicated, self.held_us = received, duplicated, held_us
        self.floor, self.ranges, self.confirmations = floor, ranges, confirmations or []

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
    counts, below = b"", ack.floor
    count, topic = 2 * len(ack.ranges), 0
    for start, end in ack.ranges:
        if counts or start > below:
            counts = encode_varint(start - below) + counts
        else:
            count -= 1
        counts, below = encode_varint(end - start) + counts, end
    body = encode_varint(below - 1) + encode_varint(below - 1 - ack.received)
    body += encode_varint(ack.duplicated & MAX_COUNT) + encode_varint(max(0, ack.held_us) // TIME_UNIT_US)
    body += counts
    for position, (channel, index) in enumerate(ack.confirmations):
        if position:
            body += encode_varint(channel)
        else:
            topic = channel
        body += encode_varint(index)
    return topic, count, body


def ack_in(packet: Packet) -> Ack:
    """Decode an ACK or NAK of either form."""
    if not packet.flags & IS_COMPACT:
        return decode_ack(packet.body)
    body, count, position = packet.body, packet.sequence, 0
    values: list[int] = []
    try:
        while position < len(body):
            value, position = decode_varint(body, position)
            values.append(value)
    except IndexError:
        raise MalformedPacket("an ACK ends inside an integer") from None
    pairs = [packet.topic, *values[4 + count :]] if packet.topic else values[4 + count :]
    if not count or len(values) < 4 + count or len(pairs) % 2 or values[1] >= values[0]:
        raise MalformedPacket("an ACK lacks its totals, its ranges or a confirmation's index")
    largest, missing, duplicated, held = values[0], values[1], values[2], values[3]
    ranges, floor = [], largest + 1
    for index in range(4, 4 + count, 2):
        arrived = values[index]
        ranges.append((floor - arrived, floor))
        floor -= arrived + (values[index + 1] if index < 3 + count else 0)
        if not arrived or floor < 1:
            raise MalformedPacket("an ACK has an empty range, or one below the first datagram number")
    ranges.reverse()
    confirmations = [(pairs[index], pairs[index + 1]) for index in range(0, len(pairs), 2)]
    return Ack(largest - missing, duplicated, held * TIME_UNIT_US, floor, ranges, confirmations)
