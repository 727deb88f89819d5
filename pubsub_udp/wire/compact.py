"""Encodes the compact form of a windowed datagram, which two nodes use if both have that capability.

The datagram starts with the fixed header of its first packet, and gives the connection id, the send stamp and
its number only once. Later packets have a shorter head. Most integers are varints, and none is truncated, so
any datagram can be read without the ones before it.
"""

import struct
from collections.abc import Callable, Iterator
from typing import Final

from construct import Bytes, BytesInteger, If, Int8ub, Struct, VarInt, this

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.header import (
    COMPACT,
    FRAGMENT,
    FROM_LISTENER,
    HEADER,
    MAX_RECORD,
    REDUNDANT,
    SEALED,
    SEQUENCED,
    STAMP_BITS,
    STAMP_MASK,
    TAG_SIZE,
    UNNUMBERED,
    WINDOWED,
    Kind,
)
from pubsub_udp.wire.layout import struct_of
from pubsub_udp.wire.packet import IS_COMPACT, LAST_ACK_KIND, Datagram, Packet, may_be_sequenced
from pubsub_udp.wire.varint import decode_varint, encode_varint

CONNECTION_BITS: Final = 40
TIME_UNIT_US: Final = 10  # of an age, and of the time for which an ACK was held
# A later packet's type lacks WINDOWED, so joined datagrams can be told apart.
FIRST_TYPE: Final = WINDOWED | COMPACT

FIRST_HEAD: Final = Struct(
    *HEADER.subcons,
    "flags" / Int8ub,
    "connection" / BytesInteger(CONNECTION_BITS // 8),
    "stamp" / BytesInteger(STAMP_BITS // 8),
    "number" / VarInt,
    "tag" / If(this.flags & SEALED, Bytes(TAG_SIZE)),
)
LATER_HEAD: Final = Struct("type" / Int8ub, "sequence" / Int8ub, "flags" / Int8ub, "topic" / VarInt)
# This lies between either head and the body.
COMPACT_EXTENSION: Final = Struct(
    "length" / VarInt,  # of all that follows this field in the packet
    "sequence_high" / If(this.flags & SEQUENCED, VarInt),
    "age" / If(this.flags & SEQUENCED, VarInt),
    "distance" / If(this.flags & REDUNDANT, VarInt),  # how many datagram numbers ago the record first left
    "offset" / If(this.flags & FRAGMENT, VarInt),
    "total" / If(this.flags & FRAGMENT, VarInt),
)

# The connection id and the stamp are read as two words, and the id ends in the second one's first byte.
_FIRST: Final = struct.Struct(struct_of(HEADER).format + "BII")
_pack_first: Final = _FIRST.pack
_unpack_first: Final[Callable[[bytes], tuple[int, int, int, int, int, int]]] = _FIRST.unpack_from
NUMBER_AT: Final = _FIRST.size
FLAGS_AT: Final[int] = HEADER.sizeof()
LARGEST_PLAIN_HEAD: Final = 3 + 5 + 2  # of a later packet, with its length
LARGEST_RECORD_HEAD: Final = LARGEST_PLAIN_HEAD + 5 + 9 + 2  # and with the sequence, the age and a distance
LARGEST_FRAGMENT_HEAD: Final = LARGEST_RECORD_HEAD + 4 + 4
_MAX_WORD: Final = 0xFFFF_FFFF
_NEEDS_SEQUENCE: Final = FRAGMENT | REDUNDANT
_LATER: Final = struct_of(Struct(*LATER_HEAD.subcons[:3]))


def encode_first_head(
    kind: int, topic: int, low: int, flags: int, connection: int, stamp: int, number: int
) -> bytes:
    """Return the head of a datagram's first packet. `low` is the fixed header's sequence byte."""
    head = _pack_first(
        kind | FIRST_TYPE, low, topic, flags, connection >> 8, (connection & 0xFF) << STAMP_BITS | stamp
    )
    return head + encode_varint(number)


def encode_later_head(kind: int, topic: int, low: int, flags: int) -> bytes:
    return _LATER.pack(kind | COMPACT, low, flags) + encode_varint(topic)


def plain_tail(body: bytes) -> bytes:
    """Return all that follows the head of an unsequenced packet."""
    return encode_varint(len(body)) + body


def record_tail(sequence: int, age_us: int, body: bytes, *extra: int) -> bytes:
    """Return all that follows a sequenced packet's head. `extra` is a distance, or an offset and a total."""
    fields = encode_varint(sequence >> 8) + encode_varint(age_us // TIME_UNIT_US)
    for each in extra:
        fields += encode_varint(each)
    return encode_varint(len(fields) + len(body)) + fields + body


def read_first_head(data: bytes) -> tuple[int, int, int, int, int]:
    """Return the first packet's type and flags, the connection id, the number, and where that ends."""
    try:
        kind, _, _, flags, upper, lower = _unpack_first(data)
        number, end = decode_varint(data, NUMBER_AT)
        return kind - FIRST_TYPE, flags, upper << 8 | lower >> STAMP_BITS, number, end
    except (struct.error, IndexError):
        raise MalformedPacket("the datagram ends inside a packet header") from None


def bodies(data: bytes) -> Iterator[tuple[int, int, bool, int, int]]:
    """For each packet, yield its type, its flags, whether its body starts a record, and where that body lies.

    The tag has to be taken out first.
    """
    kind, flags, _, _, position = read_first_head(data)
    try:
        while True:
            length, start = decode_varint(data, position)
            end, fields = start + length, [0] * 5
            present = 2 * [flags & SEQUENCED] + [flags & REDUNDANT] + 2 * [flags & FRAGMENT]
            for index, is_present in enumerate(present if flags & SEQUENCED else ()):
                if is_present:
                    fields[index], start = decode_varint(data, start)
            if not start <= end <= len(data):
                raise MalformedPacket("a packet does not fit its datagram")
            yield kind, flags, not fields[3], start, end
            if end == len(data):
                return
            kind, flags, position = data[end] - COMPACT, data[end + 2], decode_varint(data, end + 3)[1]
    except IndexError:
        raise MalformedPacket("the datagram ends inside a packet header") from None


def decode_compact(data: bytes) -> Datagram:
    size = len(data)
    packets: list[Packet] = []
    try:
        kind, low, topic, flags, upper, lower = _unpack_first(data)
        number, position = decode_varint(data, NUMBER_AT)
        kind, direction = kind - FIRST_TYPE, flags & FROM_LISTENER
        if flags & SEALED:
            raise MalformedPacket("the datagram is sealed")
        while True:
            length, start = decode_varint(data, position)
            if (end := start + length) > size:
                raise MalformedPacket("a packet is longer than its datagram")
            if flags & SEQUENCED:
                packets.append(_decode_sequenced(data, start, end, kind, topic, low, flags | IS_COMPACT))
            elif flags & _NEEDS_SEQUENCE:
                raise MalformedPacket("a fragment or a redundant copy is not sequenced")
            elif kind in UNNUMBERED and (packets or end < size):
                raise MalformedPacket(f"{Kind(kind).name} shares its datagram")
            else:
                packets.append(Packet(kind, topic, low, flags | IS_COMPACT, 0, 0, length, data[start:end]))
            if end == size:
                connection, stamp = upper << 8 | lower >> STAMP_BITS, lower & STAMP_MASK
                return Datagram(connection, number, direction != 0, packets, size, 1, stamp, data)
            kind, low, flags = _LATER.unpack_from(data, end)
            topic, position = decode_varint(data, end + _LATER.size)
            kind -= COMPACT
            if not LAST_ACK_KIND < kind < COMPACT or topic > _MAX_WORD:
                raise MalformedPacket(
                    "a later packet is an ACK, is not compact, or has too large a topic number"
                )
    except (struct.error, IndexError):
        raise MalformedPacket("the datagram ends inside a packet header") from None


def _decode_sequenced(
    data: bytes, start: int, end: int, kind: int, topic: int, low: int, flags: int
) -> Packet:
    if not may_be_sequenced(kind):
        raise MalformedPacket(f"{Kind(kind).name} cannot be sequenced")
    high, start = decode_varint(data, start)
    age, start = decode_varint(data, start)
    if flags & REDUNDANT:
        _, start = decode_varint(data, start)
    if flags & FRAGMENT:
        offset, start = decode_varint(data, start)
        total, start = decode_varint(data, start)
        if not offset < offset + end - start <= total <= MAX_RECORD:
            raise MalformedPacket("a fragment is empty, lies outside its record, or the record is too large")
    else:
        offset, total = 0, end - start
    if start > end or high > _MAX_WORD:
        raise MalformedPacket("a sequenced packet is too short for its age, or its sequence is too large")
    return Packet(kind, topic, high << 8 | low, flags, age * TIME_UNIT_US, offset, total, data[start:end])
