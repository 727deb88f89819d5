"""Encodes runs. A run is consecutive fragments of one record, in consecutive datagrams of one size.

That is the shape that the kernel sends and receives in a single call (UDP_SEGMENT, UDP_GRO).
Coding a run as one unit spares everything above this module the work for each datagram.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, count, groupby, islice
from operator import sub
from typing import Final, NamedTuple

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.datagram import (
    FRAGMENT_HEAD,
    PLAIN_HEAD,
    STAMPED_HEAD,
    decode_datagram,
    flags_of,
    is_compact,
    segments,
)
from pubsub_udp.wire.header import (
    AGE,
    EXTENSION,
    FRAGMENT,
    FRAGMENT_POSITION,
    HEADER,
    SEALED,
    SEQUENCED,
    STAMPED,
    TAG_SIZE,
    TAGGED,
    WINDOWED,
)
from pubsub_udp.wire.layout import fields
from pubsub_udp.wire.packet import Datagram, Packet
from pubsub_udp.wire.sealing import Cipher, is_sealed, seal, unseal

MAX_RUN: Final = 46  # full datagrams in the 65,507 bytes that one send may hold

_FIELDS: Final = fields(HEADER, EXTENSION, AGE, FRAGMENT_POSITION)
_NUMBER: Final = _FIELDS["number"]
_OFFSET: Final = _FIELDS["offset"]
_MOST_ROWS: Final = 128  # no kernel joins more


class _Table(NamedTuple):
    """Takes a run apart, or puts it together, in a few calls into C.

    Read as big-endian integers, a run's heads rise in equal steps: by one in the number, and by the size of
    a piece in the offset. So all heads, laid end to end, are the first one repeated, plus a constant.
    """

    heads: struct.Struct  # picks them out of the datagrams
    pieces: struct.Struct  # likewise
    rise: int  # that constant


@lru_cache(maxsize=256)
def _table(head_size: int, piece_size: int, rest_size: int, rows: int) -> _Table:
    """Return the table for one shape of run. `rest_size` counts all after a head, with the tag if sealed."""
    steps = islice(count(0, _step(head_size, piece_size)), rows)
    return _Table(
        struct.Struct(f"{head_size}s{rest_size}x" * rows),
        struct.Struct(f"{head_size}x{rest_size}s" * rows),
        int.from_bytes(b"".join(step.to_bytes(head_size) for step in steps)),
    )


def _step(head_size: int, piece_size: int) -> int:
    after_number, after_offset = (head_size - field.offset - field.size for field in (_NUMBER, _OFFSET))
    return (1 << 8 * after_number) + (piece_size << 8 * after_offset)


@lru_cache(maxsize=256)
def _cutter(size: int, count: int) -> struct.Struct:
    return struct.Struct(f"{size}s" * count)


def encode_run(
    connection: int,
    number: int,
    fragment: Packet,
    piece_size: int,
    cipher: Cipher | None = None,
    stamp: int | None = None,
) -> bytes:
    """Cut `fragment` into datagrams with `piece_size` bytes of the record each, numbered from `number`."""
    kind, topic, sequence, flags, age_us, offset, total, body = fragment
    full, tail_size = divmod(len(body), piece_size)
    layout, ending = (FRAGMENT_HEAD, (total,)) if stamp is None else (STAMPED_HEAD, (total, stamp))
    kind, flags = kind | WINDOWED, flags | SEQUENCED | FRAGMENT | (0 if stamp is None else STAMPED)
    pieces = _cutter(piece_size, full).unpack_from(body)
    if cipher:
        tail = [bytes(body[-tail_size:])] if tail_size else []
        fragment = fragment._replace(kind=kind, flags=flags)
        return _seal_run(connection, number, fragment, [*pieces, *tail], cipher, layout, ending)
    pack, over_piece = layout.pack, layout.size - PLAIN_HEAD.size
    low, high = sequence & 0xFF, sequence >> 8
    length, end = piece_size + over_piece, offset + full * piece_size
    head = pack(kind, low, topic, connection, number, high, flags, length, age_us, offset, *ending)
    heads = int.from_bytes(head * full) + _table(layout.size, piece_size, piece_size, full).rise
    parts = [b""] * (2 * full)
    parts[::2], parts[1::2] = _cutter(layout.size, full).unpack(heads.to_bytes(layout.size * full)), pieces
    if tail_size:
        length = tail_size + over_piece
        head = pack(kind, low, topic, connection, number + full, high, flags, length, age_us, end, *ending)
        parts += head, body[-tail_size:]
    return b"".join(parts)


def _seal_run(
    connection: int,
    number: int,
    fragment: Packet,
    pieces: list[bytes],
    cipher: Cipher,
    layout: struct.Struct,
    ending: tuple[int, ...],
) -> bytes:
    """Return the sealed datagrams of a run. `ending` has the fields of the head that follow the offset."""
    kind, topic, sequence, flags, age_us, offset, *_ = fragment
    low, high = sequence & 0xFF, sequence >> 8
    pack, piece_size, first = layout.pack, len(pieces[0]), b""
    over_piece = layout.size - PLAIN_HEAD.size
    if not offset:  # only a record's start has anything readable
        length = piece_size + over_piece
        head = pack(kind, low, topic, connection, number, high, flags, length, age_us, 0, *ending)
        first, number, offset = seal(head + pieces.pop(0), cipher), number + 1, piece_size
    flags, more = flags | SEALED | TAGGED, over_piece + TAG_SIZE
    numbers = range(number, number + len(pieces))
    heads = [
        pack(kind, low, topic, connection, each, high, flags, len(piece) + more, age_us, start, *ending)
        for each, start, piece in zip(numbers, count(offset, piece_size), pieces, strict=False)
    ]
    parts = [first] * (2 * len(pieces) + 1)
    parts[1::2], parts[2::2] = heads, cipher.encrypt_all(numbers, pieces, heads)
    return b"".join(parts)


def find_runs(
    data: bytes, segment_size: int, cipher_for: Callable[[bytes], Cipher | None] = lambda datagram: None
) -> Iterator[Datagram | bytes]:
    """Yield the datagrams in `data` in order: each well-formed run as one fragment, and the rest as bytes."""
    start = 0
    while start < len(data) and is_compact(data[start : start + 1]):  # an ACK may have joined a run
        yield data[start : (start := start + segment_size)]
    data = data[start:] if start else data
    head_size = (STAMPED_HEAD if flags_of(data) & STAMPED else FRAGMENT_HEAD).size
    piece_size = segment_size - head_size - (TAG_SIZE if is_sealed(data) else 0)
    full = len(data) // segment_size
    if piece_size <= 0 or not 0 < full <= _MOST_ROWS:
        yield from segments(data, segment_size) if data else ()
        return
    table = _table(head_size, piece_size, segment_size - head_size, full)
    pieces, row = table.pieces.unpack_from(data), 0
    for end in _ends_of_runs(table.heads.unpack_from(data), piece_size, table.rise):
        stretch = data[row * segment_size : None if end == full else end * segment_size]
        run = None
        if len(stretch) > segment_size and not is_compact(stretch):
            with suppress(MalformedPacket):
                run = _join(stretch, segment_size, pieces[row:end], piece_size, cipher_for(stretch))
        if run:
            yield run
            stretch = stretch[run.size :]
        if stretch:
            yield from segments(stretch, segment_size)
        row = end


def _ends_of_runs(heads: Sequence[bytes], piece_size: int, rise: int) -> Iterable[int]:
    """Return the rows before which the heads stop rising in equal steps."""
    if int.from_bytes(b"".join(heads)) == int.from_bytes(heads[0] * len(heads)) + rise:
        return (len(heads),)
    origins = map(sub, map(int.from_bytes, heads), count(0, _step(len(heads[0]), piece_size)))
    return accumulate(len(list(alike)) for _, alike in groupby(origins))


def _decode_one(data: bytes, cipher: Cipher | None) -> Datagram:
    return decode_datagram(unseal(data, cipher) if cipher else data)


def _join(
    data: bytes, segment_size: int, pieces: Sequence[bytes], piece_size: int, cipher: Cipher | None
) -> Datagram | None:
    """Join a run into one fragment, or return None. Include a shorter last datagram that continues it."""
    connection, number, from_listener, (first, *others), _, _, stamp, _ = _decode_one(
        data[:segment_size], cipher
    )
    full = len(pieces)
    end, size = first.offset + full * piece_size, full * segment_size
    if others or not first.flags & FRAGMENT or len(first.body) != piece_size or end > first.total:
        return None
    if cipher:
        head_size = segment_size - len(pieces[0])
        heads = [data[start : start + head_size] for start in range(segment_size, size, segment_size)]
        pieces = (first.body, *cipher.decrypt_all(range(number + 1, number + full), pieces[1:], heads))
    if len(data) > size:
        tail = _decode_one(data[size:], cipher)
        body = tail.packets[0].body
        if tail[:4] == (connection, number + full, from_listener, [(*first[:5], end, first.total, body)]):
            pieces, size = (*pieces, body), len(data)
    joined = Packet(*first[:7], b"".join(pieces))
    return Datagram(connection, number, from_listener, [joined], size, len(pieces), stamp)
