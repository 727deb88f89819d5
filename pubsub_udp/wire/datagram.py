"""Encodes windowed datagrams, whose packets lie end to end and share one connection id and datagram number.

This module has the long form, which every release reads, and the functions that take either form.
"""

from collections.abc import Iterator
from struct import Struct
from typing import Final

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire import compact
from pubsub_udp.wire.compact import FIRST_TYPE, decode_compact
from pubsub_udp.wire.header import (
    ABRIDGED,
    AGE,
    EXTENSION,
    FRAGMENT,
    FRAGMENT_POSITION,
    FROM_LISTENER,
    HEADER,
    MAX_DATAGRAM,
    MAX_RECORD,
    SEALED,
    SEQUENCED,
    STAMP,
    STAMP_MASK,
    STAMPED,
    UNNUMBERED,
    WINDOWED,
    Kind,
)
from pubsub_udp.wire.layout import fields, struct_of
from pubsub_udp.wire.packet import LAST_ACK_KIND, Datagram, Packet, may_be_sequenced

PLAIN_HEAD: Final = struct_of(HEADER, EXTENSION)
RECORD_HEAD: Final = struct_of(HEADER, EXTENSION, AGE)
FRAGMENT_HEAD: Final = struct_of(HEADER, EXTENSION, AGE, FRAGMENT_POSITION)
STAMPED_HEAD: Final = struct_of(HEADER, EXTENSION, AGE, FRAGMENT_POSITION, STAMP)
_PLAIN_HEAD_SIZE: Final = PLAIN_HEAD.size
_STAMP: Final = struct_of(STAMP)
_AGE: Final = struct_of(AGE)
_AGE_AND_POSITION: Final = struct_of(AGE, FRAGMENT_POSITION)
_FLAGS_AT: Final = fields(HEADER, EXTENSION)["flags"].offset
_ONLY_DIRECTION: Final = bytes([flags & FROM_LISTENER for flags in range(256)])


def is_windowed(data: bytes) -> bool:
    return len(data) > 0 and data[0] >= WINDOWED


def is_compact(data: bytes) -> bool:
    return len(data) > 0 and data[0] >= FIRST_TYPE


def read_head(start_of_datagram: bytes) -> tuple[int, int, int, int]:
    """Return the first packet's type and flags, the connection id and the number, which are never sealed."""
    if is_compact(start_of_datagram):
        kind, flags, connection, number, _ = compact.read_first_head(start_of_datagram)
        return kind, flags, connection, number
    if len(start_of_datagram) < PLAIN_HEAD.size:
        raise MalformedPacket("the datagram ends inside a packet header")
    kind, _, _, connection, number, _, flags, _ = PLAIN_HEAD.unpack_from(start_of_datagram)
    return kind - WINDOWED, flags, connection, number


def connection_of(start_of_datagram: bytes) -> int:
    """Return the datagram's connection id, or -1 if that cannot be read."""
    try:
        return read_head(start_of_datagram)[2]
    except MalformedPacket:
        return -1


def flags_of(data: bytes) -> int:
    """Return the flags of a windowed datagram's first packet, or 0 if it is too short for them."""
    position = compact.FLAGS_AT if is_compact(data) else _FLAGS_AT
    return data[position] if position < len(data) else 0


def directions(data: bytes, segment_size: int) -> bytes:
    """Return the FROM_LISTENER flag of each windowed datagram in the buffer."""
    if max(data[:: segment_size or 1], default=0) >= FIRST_TYPE:
        return bytes([flags_of(each) & FROM_LISTENER for each in segments(data, segment_size)])
    return data[_FLAGS_AT :: segment_size or 1].translate(_ONLY_DIRECTION)


def segments(data: bytes, segment_size: int) -> Iterator[bytes]:
    """Yield the datagrams in a buffer that holds several of one size. The last may be shorter."""
    if len(data) <= segment_size:
        yield data
    else:
        for start in range(0, len(data), segment_size):
            yield data[start : start + segment_size]


def encode_plain(kind: int, topic: int, connection: int, number: int, flags: int, body: bytes = b"") -> bytes:
    """Return an unsequenced packet, which is not part of any channel's order."""
    return PLAIN_HEAD.pack(kind | WINDOWED, 0, topic, connection, number, 0, flags, len(body)) + body


def encode_record(
    kind: int, topic: int, sequence: int, connection: int, number: int, flags: int, age_us: int, body: bytes
) -> bytes:
    """Return a packet that holds a whole record."""
    head = RECORD_HEAD.pack(
        kind | WINDOWED,
        sequence & 0xFF,
        topic,
        connection,
        number,
        sequence >> 8,
        flags | SEQUENCED,
        _AGE.size + len(body),
        age_us,
    )
    return head + body


def decode_datagram(data: bytes) -> Datagram:
    size = len(data)
    if size > MAX_DATAGRAM:
        raise MalformedPacket(f"a datagram of {size} bytes is over the limit of {MAX_DATAGRAM}")
    if size and data[0] >= FIRST_TYPE:
        return decode_compact(data)
    packets: list[Packet] = []
    stamp = None
    identity = (0, 0, 0)
    position = 0
    while position < size or not packets:
        start = position + _PLAIN_HEAD_SIZE
        if start > size:
            raise MalformedPacket("the datagram ends inside a packet header")
        kind, low, topic, connection, number, high, flags, length = PLAIN_HEAD.unpack_from(data, position)
        position = start + length
        if position > size:
            raise MalformedPacket("a packet is longer than its datagram")
        if not WINDOWED <= kind < FIRST_TYPE:
            raise MalformedPacket("a classic or a compact packet is inside a datagram of the long form")
        if flags & SEALED:
            raise MalformedPacket("the datagram is sealed")
        kind, flags = kind - WINDOWED, flags & ~ABRIDGED
        if not packets:
            identity = (connection, number, flags & FROM_LISTENER)
        elif identity != (connection, number, flags & FROM_LISTENER):
            raise MalformedPacket("the packets of one datagram disagree on connection, number or direction")
        elif kind <= LAST_ACK_KIND:
            raise MalformedPacket("an ACK is not first in its datagram")
        if kind in UNNUMBERED and length + PLAIN_HEAD.size != size:
            raise MalformedPacket(f"{Kind(kind).name} shares its datagram")
        if flags & SEQUENCED:
            packets.append(_decode_sequenced(data, start, position, kind, topic, high << 8 | low, flags))
            if head_of_record(flags) is STAMPED_HEAD:
                stamp = _STAMP.unpack_from(data, start + _AGE_AND_POSITION.size)[0] & STAMP_MASK
        elif flags & FRAGMENT:
            raise MalformedPacket("a fragment is not sequenced")
        else:
            packets.append(Packet(kind, topic, 0, flags, 0, 0, length, data[start:position]))
    return Datagram(identity[0], identity[1], bool(identity[2]), packets, size, 1, stamp)


def head_of_record(flags: int) -> Struct:
    """Return the head of a sequenced packet in the long form."""
    return RECORD_HEAD if not flags & FRAGMENT else STAMPED_HEAD if flags & STAMPED else FRAGMENT_HEAD


def _decode_sequenced(
    data: bytes, start: int, end: int, kind: int, topic: int, sequence: int, flags: int
) -> Packet:
    if not may_be_sequenced(kind):
        raise MalformedPacket(f"{Kind(kind).name} cannot be sequenced")
    body_start = start + head_of_record(flags).size - _PLAIN_HEAD_SIZE
    if body_start > end:
        raise MalformedPacket("a sequenced packet is too short for its age and place")
    if flags & FRAGMENT:
        age_us, offset, total = _AGE_AND_POSITION.unpack_from(data, start)
        if not offset < offset + end - body_start <= total <= MAX_RECORD:
            raise MalformedPacket("a fragment is empty, lies outside its record, or the record is too large")
    else:
        (age_us,) = _AGE.unpack_from(data, start)
        offset, total = 0, end - body_start
    return Packet(kind, topic, sequence, flags, age_us, offset, total, data[body_start:end])
