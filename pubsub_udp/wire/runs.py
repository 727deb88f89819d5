"""Runs: consecutive fragments of one record, in consecutive datagrams of one size.

That is the shape that the kernel sends and receives in a single call (UDP_SEGMENT, UDP_GRO).
Coding a run as one unit spares everything above this module the work for each datagram.
"""

import struct
from functools import lru_cache
from itertools import count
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
_HEAD_SIZE: Final = FRAGMENT_HEAD.size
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
    pieces = [body[start : start + piece_size] for start in range(0, len(body), piece_size)]
    first = b""
    if cipher and not offset:  # only a record's start has anything readable
        length = len(pieces[0]) + _LENGTH_OVER_PIECE
        head = pack(kind, low, topic, connection, number, high, flags, length, age_us, 0, total)
        first, number, offset = seal(head + pieces.pop(0), cipher), number + 1, piece_size
    flags, more = (
        (flags | SEALED | TAGGED, _LENGTH_OVER_PIECE + TAG_SIZE) if cipher else (flags, _LENGTH_OVER_PIECE)
    )
    numbers = range(number, number + len(pieces))
    heads = [
        pack(kind, low, topic, connection, each, high, flags, len(piece) + more, age_us, start, total)
        for each, start, piece in zip(numbers, count(offset, piece_size), pieces, strict=False)
    ]
    parts = [first] * (2 * len(pieces) + 1)
    parts[1::2], parts[2::2] = heads, cipher.encrypt_all(numbers, pieces, heads) if cipher else pieces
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
        starts = range(segment_size, full * segment_size, segment_size)
        heads = [data[start : start + _HEAD_SIZE] for start in starts]
        pieces = (
            first.body,
            *cipher.decrypt_all(range(head.number + 1, head.number + full), pieces[1:], heads),
        )
    if tail_size:
        tail = _decode_one(data[-tail_size:], cipher)
        last = tail.packets[0]
        expected = head._replace(number=head.number + full, size=tail_size - tag_size)
        if tail != expected._replace(packets=[first._replace(offset=end, body=last.body)]):
            return None
        pieces += (last.body,)
    joined = first._replace(body=b"".join(pieces))
    return Datagram(head.connection, head.number, head.from_listener, [joined], len(data), len(pieces))
