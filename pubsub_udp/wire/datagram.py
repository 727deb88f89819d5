"""Windowed datagrams: packets laid end to end, all with one connection id and datagram number."""

from collections.abc import Iterator
from typing import Final, NamedTuple

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.header import (
    AGE,
    EXTENSION,
    FRAGMENT,
    FRAGMENT_PLACE,
    FROM_LISTENER,
    HEADER,
    MAX_DATAGRAM,
    MAX_RECORD,
    SEALED,
    SEQUENCED,
    UNNUMBERED,
    WINDOWED,
    Kind,
)
from pubsub_udp.wire.layout import fields, packer

PLAIN_HEAD: Final = packer(HEADER, EXTENSION)
RECORD_HEAD: Final = packer(HEADER, EXTENSION, AGE)
FRAGMENT_HEAD: Final = packer(HEADER, EXTENSION, AGE, FRAGMENT_PLACE)
_AGE: Final = packer(AGE)
_AGE_AND_PLACE: Final = packer(AGE, FRAGMENT_PLACE)
_LAST_ACK_KIND: Final = int(Kind.NAK)
_FLAGS_AT: Final = fields(HEADER, EXTENSION)["flags"].offset
_ONLY_DIRECTION: Final = bytes(flags & FROM_LISTENER for flags in range(256))


class Packet(NamedTuple):
    kind: int
    topic: int
    sequence: int
    flags: int
    age_us: int
    offset: int  # of `body` in its record
    total: int  # the record's size
    body: bytes


class Datagram(NamedTuple):
    connection: int
    number: int
    from_listener: bool
    packets: list[Packet]
    size: int
    run_length: int = 1  # above 1, this stands for that many consecutive datagrams of one record


def is_windowed(data: bytes) -> bool:
    return bool(data) and data[0] >= WINDOWED


def connection_of(start_of_datagram: bytes) -> int:
    """-1 if it cannot be read."""
    readable = len(start_of_datagram) >= PLAIN_HEAD.size
    return int(PLAIN_HEAD.unpack_from(start_of_datagram)[3]) if readable else -1


def directions(data: bytes, segment_size: int) -> bytes:
    """For each windowed datagram in the buffer, its FROM_LISTENER flag."""
    return data[_FLAGS_AT :: segment_size or 1].translate(_ONLY_DIRECTION)


def segments(data: bytes, segment_size: int) -> Iterator[bytes]:
    """The datagrams in a buffer that holds several of one size. The last may be shorter."""
    if len(data) <= segment_size:
        yield data
    else:
        for start in range(0, len(data), segment_size):
            yield data[start : start + segment_size]


def encode_plain(kind: int, topic: int, connection: int, number: int, flags: int, body: bytes = b"") -> bytes:
    """A packet that has no place in a channel's sequence."""
    return PLAIN_HEAD.pack(kind | WINDOWED, 0, topic, connection, number, 0, flags, len(body)) + body


def encode_record(
    kind: int, topic: int, sequence: int, connection: int, number: int, flags: int, age_us: int, body: bytes
) -> bytes:
    """A packet that holds a whole record."""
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
    packets: list[Packet] = []
    identity = (0, 0, 0)
    position = 0
    while position < size or not packets:
        start = position + PLAIN_HEAD.size
        if start > size:
            raise MalformedPacket("the datagram ends inside a packet header")
        kind, low, topic, connection, number, high, flags, length = PLAIN_HEAD.unpack_from(data, position)
        position = start + length
        if position > size:
            raise MalformedPacket("a packet is longer than its datagram")
        if kind < WINDOWED:
            raise MalformedPacket("a classic packet is inside a windowed datagram")
        if flags & SEALED:
            raise MalformedPacket("the datagram is sealed")
        kind -= WINDOWED
        if not packets:
            identity = (connection, number, flags & FROM_LISTENER)
        elif identity != (connection, number, flags & FROM_LISTENER):
            raise MalformedPacket("the packets of one datagram disagree on connection, number or direction")
        elif kind <= _LAST_ACK_KIND:
            raise MalformedPacket("an ACK is not first in its datagram")
        if kind in UNNUMBERED and length + PLAIN_HEAD.size != size:
            raise MalformedPacket(f"{Kind(kind).name} shares its datagram")
        if flags & SEQUENCED:
            packets.append(_decode_sequenced(data, start, position, kind, topic, high << 8 | low, flags))
        elif flags & FRAGMENT:
            raise MalformedPacket("a fragment is not sequenced")
        else:
            packets.append(Packet(kind, topic, 0, flags, 0, 0, length, data[start:position]))
    return Datagram(identity[0], identity[1], bool(identity[2]), packets, size)


def _decode_sequenced(
    data: bytes, start: int, end: int, kind: int, topic: int, sequence: int, flags: int
) -> Packet:
    if not may_be_sequenced(kind):
        raise MalformedPacket(f"{Kind(kind).name} cannot be sequenced")
    body_start = start + (_AGE_AND_PLACE.size if flags & FRAGMENT else _AGE.size)
    if body_start > end:
        raise MalformedPacket("a sequenced packet is too short for its age and place")
    if flags & FRAGMENT:
        age_us, offset, total = _AGE_AND_PLACE.unpack_from(data, start)
        if not offset < offset + end - body_start <= total <= MAX_RECORD:
            raise MalformedPacket("a fragment is empty, lies outside its record, or the record is too large")
    else:
        (age_us,) = _AGE.unpack_from(data, start)
        offset, total = 0, end - body_start
    return Packet(kind, topic, sequence, flags, age_us, offset, total, data[body_start:end])


def may_be_sequenced(kind: int) -> bool:
    return kind > _LAST_ACK_KIND and kind not in UNNUMBERED
