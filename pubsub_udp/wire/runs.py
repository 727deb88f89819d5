"""Encodes runs. A run is consecutive fragments of one record, in consecutive datagrams of one size.

That is the shape that the kernel sends and receives in a single call (UDP_SEGMENT, UDP_GRO).
Coding a run as one unit spares everything above this module the work for each datagram.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import compress, count, islice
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
        int.from_bytes(b"".join([step.to_bytes(head_size) for step in steps])),
    )


def _step(head_size: int, piece_size: int) -> int:
    after_number, after_offset = (
        head_size - _NUMBER.offset - _NUMBER.size,
        head_size - _OFFSET.offset - _OFFSET.size,
    )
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
    start: int = 0,
    end: int | None = None,
) -> bytes:
    """Cut `fragment` into datagrams with `piece_size` bytes of the record each, numbered from `number`.

    `start` and `end` select a part of its body, which saves the caller a copy.
    """
    body, end = fragment.body, len(fragment.body) if end is None else end
    full, tail_size = (end - start) // piece_size, (end - start) % piece_size
    kind, topic, age_us, offset = fragment.kind | WINDOWED, fragment.topic, fragment.age_us, fragment.offset
    flags = fragment.flags | SEQUENCED | FRAGMENT | (0 if stamp is None else STAMPED)
    layout, ending = (
        (FRAGMENT_HEAD, [fragment.total]) if stamp is None else (STAMPED_HEAD, [fragment.total, stamp])
    )
    pieces, tail = _cutter(piece_size, full).unpack_from(body, start), body[end - tail_size : end]
    if cipher:
        fragment = Packet(kind, topic, fragment.sequence, flags, age_us, offset, fragment.total, b"")
        return _seal_run(
            connection, number, fragment, [*pieces, tail] if tail else [*pieces], cipher, layout, ending
        )
    pack, head_size = layout.pack, layout.size
    low, high, over_piece = fragment.sequence & 0xFF, fragment.sequence >> 8, head_size - PLAIN_HEAD.size
    head = pack(
        kind, low, topic, connection, number, high, flags, piece_size + over_piece, age_us, offset, *ending
    )
    if end - start == piece_size:  # Most retransmissions are of one datagram.
        return b"".join([head, pieces[0]])
    heads = int.from_bytes(head * full) + _table(head_size, piece_size, piece_size, full).rise
    parts = [b""] * (2 * full)
    parts[::2], parts[1::2] = _cutter(head_size, full).unpack(heads.to_bytes(head_size * full)), pieces
    if tail:
        length, offset = tail_size + over_piece, offset + full * piece_size
        head = pack(kind, low, topic, connection, number + full, high, flags, length, age_us, offset, *ending)
        parts += head, tail
    return b"".join(parts)


def _seal_run(
    connection: int,
    number: int,
    fragment: Packet,
    pieces: list[bytes],
    cipher: Cipher,
    layout: struct.Struct,
    ending: list[int],
) -> bytes:
    """Return the sealed datagrams of a run. `ending` has the fields of the head that follow the offset."""
    kind, topic, flags, age_us = fragment.kind, fragment.topic, fragment.flags, fragment.age_us
    low, high, offset = fragment.sequence & 0xFF, fragment.sequence >> 8, fragment.offset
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
        start, stop = row * segment_size, len(data) if end == full else end * segment_size
        if stop - start > segment_size and not is_compact(first := data[start : start + segment_size]):
            try:
                run = _join(data, start, stop, first, pieces[row:end], piece_size, cipher_for(first))
            except MalformedPacket:  # Its datagrams are then judged one by one.
                run = None
            if run:
                start += run.size
                yield run
        if start < stop:
            yield from segments(data[start:stop], segment_size)
        row = end


def _ends_of_runs(heads: Sequence[bytes], piece_size: int, rise: int) -> Iterable[int]:
    """Return the rows before which the heads stop rising in equal steps."""
    step, rows = _step(len(heads[0]), piece_size), len(heads)
    may_be_one = int.from_bytes(heads[-1]) - int.from_bytes(heads[0]) == step * (rows - 1)
    if may_be_one and int.from_bytes(b"".join(heads)) == int.from_bytes(heads[0] * rows) + rise:
        return (rows,)
    numbers = list(map(int.from_bytes, heads))
    return [*compress(count(1), map(step.__ne__, map(sub, numbers[1:], numbers))), rows]


def _decode_one(data: bytes, cipher: Cipher | None) -> Datagram:
    return decode_datagram(unseal(data, cipher) if cipher else data)


def _join(
    data: bytes,
    start: int,
    stop: int,
    datagram: bytes,
    pieces: Sequence[bytes],
    piece_size: int,
    cipher: Cipher | None,
) -> Datagram | None:
    """Join the run that begins with `datagram`, at `start` in the data, into one fragment, or return None.

    Include a shorter last datagram before `stop` if that continues it.
    """
    run, segment_size = _decode_one(datagram, cipher), len(datagram)
    first, full = run.packets[0], len(pieces)
    offset, end = first.offset + full * piece_size, start + full * segment_size
    is_fragment = len(run.packets) == 1 and first.flags & FRAGMENT
    if not is_fragment or len(first.body) != piece_size or offset > first.total:
        return None
    if cipher:
        head_size, numbers = segment_size - len(pieces[0]), range(run.number + 1, run.number + full)
        heads = [data[each : each + head_size] for each in range(start + segment_size, end, segment_size)]
        pieces = (first.body, *cipher.decrypt_all(numbers, pieces[1:], heads))
    if stop > end and _continues(tail := _decode_one(data[end:stop], cipher), run, full, offset):
        pieces, end = (*pieces, tail.packets[0].body), stop
    first.body, run.size, run.run_length = b"".join(pieces), end - start, len(pieces)
    return run


def _continues(tail: Datagram, run: Datagram, count: int, offset: int) -> bool:
    """Return whether `tail` is the next fragment of a run that has `count` datagrams and ends at `offset`."""
    first, last = run.packets[0], tail.packets[0]
    return (
        len(tail.packets) == 1
        and (tail.connection, tail.number, tail.from_listener)
        == (run.connection, run.number + count, run.from_listener)
        and (last.kind, last.topic, last.sequence, last.flags)
        == (first.kind, first.topic, first.sequence, first.flags)
        and (last.age_us, last.offset, last.total) == (first.age_us, offset, first.total)
    )
