"""Runs: consecutive fragments of one record, in consecutive datagrams of one size.

That is the shape that the kernel sends and receives in a single call (UDP_SEGMENT, UDP_GRO).
Coding a run as one unit spares everything above this module the work for each datagram.
"""

import struct
from functools import lru_cache
from typing import Final

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.datagram import FRAGMENT_HEAD, PLAIN_HEAD, Datagram, Packet, decode_datagram
from pubsub_udp.wire.header import (
    AGE,
    EXTENSION,
    FRAGMENT,
    FRAGMENT_PLACE,
    HEADER,
    SEALED,
    SEQUENCED,
    TAG_SIZE,
    TAGGED,
    WINDOWED,
)
from pubsub_udp.wire.layout import fields
from pubsub_udp.wire.sealing import Cipher, seal, unseal

MAX_RUN: Final = 46  # full datagrams in the 65,507 bytes that one send may hold

_FIELDS: Final = fields(HEADER, EXTENSION, AGE, FRAGMENT_PLACE)
_NUMBER: Final = _FIELDS["number"]
_OFFSET: Final = _FIELDS["offset"]
_LENGTH_OVER_PIECE: Final = FRAGMENT_HEAD.size - PLAIN_HEAD.size


def encode_run(
    connection: int, number: int, fragment: Packet, piece_size: int, cipher: Cipher | None = None
) -> bytes:
    """Cuts `fragment` into datagrams with `piece_size` bytes of the record each, numbered from `number`."""
    kind, topic, sequence, flags, age_us, offset, total, body = fragment
    kind |= WINDOWED
    flags |= SEQUENCED | FRAGMENT
    low, high = sequence & 0xFF, sequence >> 8
    pack = FRAGMENT_HEAD.pack
    parts: list[bytes] = []
    sealed_flags = flags | SEALED | TAGGED
    for start in range(0, len(body), piece_size):
        piece = body[start : start + piece_size]
        length = len(piece) + _LENGTH_OVER_PIECE
        if cipher and offset + start:  # only a record's start has anything readable
            length += TAG_SIZE
            head = pack(
                kind,
                low,
                topic,
                connection,
                number,
                high,
                sealed_flags,
                length,
                age_us,
                offset + start,
                total,
            )
            parts += head, cipher.encrypt(number, piece, head)
        else:
            head = pack(
                kind, low, topic, connection, number, high, flags, length, age_us, offset + start, total
            )
            parts += [seal(head + piece, cipher)] if cipher else (head, piece)
        number += 1
    return b"".join(parts)


@lru_cache(maxsize=16)
def _columns(piece_size: int) -> struct.Struct:
    """A fragment's datagram as: same, number, same, offset, same, piece."""
    between = _OFFSET.offset - _NUMBER.offset - _NUMBER.size
    after = FRAGMENT_HEAD.size - _OFFSET.offset - _OFFSET.size
    return struct.Struct(f">{_NUMBER.offset}s{_NUMBER.code}{between}s{_OFFSET.code}{after}s{piece_size}s")


def decode_run(data: bytes, segment_size: int, cipher: Cipher | None = None) -> Datagram | None:
    """The datagrams in `data` as one large fragment, or None if they are not a well-formed run."""
    try:
        return _decode_run(data, segment_size, cipher)
    except MalformedPacket:
        return None


def _decode_one(data: bytes, cipher: Cipher | None) -> Datagram:
    return decode_datagram(unseal(data, cipher) if cipher else data)


def _decode_run(data: bytes, segment_size: int, cipher: Cipher | None) -> Datagram | None:
    full, tail_size = divmod(len(data), segment_size)
    tag_size = TAG_SIZE if cipher else 0
    head = _decode_one(data[:segment_size], cipher)
    first = head.packets[0]
    piece_size = len(first.body)
    if not first.flags & FRAGMENT or len(head.packets) > 1:
        return None

    rows = _columns(piece_size + tag_size).iter_unpack(memoryview(data)[: full * segment_size])
    before, numbers, between, offsets, after, pieces = zip(*rows, strict=True)
    end = first.offset + full * piece_size
    if (
        end > first.total
        or any(column.count(column[0]) != full for column in (before, between, after))
        or numbers != tuple(range(head.number, head.number + full))
        or offsets != tuple(range(first.offset, end, piece_size))
    ):
        return None
    if cipher:
        heads = [
            data[start : start + FRAGMENT_HEAD.size]
            for start in range(segment_size, full * segment_size, segment_size)
        ]
        pieces = (first.body, *map(cipher.decrypt, numbers[1:], pieces[1:], heads))
    if tail_size:
        tail = _decode_one(data[-tail_size:], cipher)
        last = tail.packets[0]
        expected = head._replace(number=head.number + full, size=tail_size - tag_size)
        if tail != expected._replace(packets=[first._replace(offset=end, body=last.body)]):
            return None
        pieces += (last.body,)
    joined = first._replace(body=b"".join(pieces))
    return Datagram(head.connection, head.number, head.from_listener, [joined], len(data), len(pieces))
