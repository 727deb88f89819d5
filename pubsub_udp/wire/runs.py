"""Runs: consecutive fragments of one record, in consecutive datagrams of one size.

That is the shape that the kernel sends and receives in a single call (UDP_SEGMENT, UDP_GRO).
Coding a run as one unit spares everything above this module the work for each datagram.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, count, groupby
from operator import sub
from typing import Any, Final, NamedTuple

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
    FRAGMENT_PLACE,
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

_FIELDS: Final = fields(HEADER, EXTENSION, AGE, FRAGMENT_PLACE)
_NUMBER: Final = _FIELDS["number"]
_OFFSET: Final = _FIELDS["offset"]
_BETWEEN: Final = slice(_NUMBER.offset + _NUMBER.size, _OFFSET.offset)
_AFTER: Final = slice(_OFFSET.offset + _OFFSET.size, None)
_CELLS: Final = 6  # for each datagram of a table
_MOST_ROWS: Final = 128  # no kernel joins more


class _Table(NamedTuple):
    """Takes a run apart, or puts it together, in one call into C."""

    pieces: struct.Struct
    datagrams: struct.Struct  # each as: same, number, same, offset, same, piece; then a shorter one, whole


@lru_cache(maxsize=256)
def _table(head_size: int, piece_size: int, rows: int, tail_size: int = 0) -> _Table:
    between, after = _BETWEEN.stop - _BETWEEN.start, head_size - _AFTER.start
    row = f"{_NUMBER.offset}s{_NUMBER.code}{between}s{_OFFSET.code}{after}s{piece_size}s"
    return _Table(struct.Struct(f"{piece_size}s" * rows), struct.Struct(f">{row * rows}{tail_size}s"))


def encode_run(
    connection: int,
    number: int,
    fragment: Packet,
    piece_size: int,
    cipher: Cipher | None = None,
    stamp: int | None = None,
) -> bytes:
    """Cuts `fragment` into datagrams with `piece_size` bytes of the record each, numbered from `number`."""
    kind, topic, sequence, flags, age_us, offset, total, body = fragment
    full, tail_size = divmod(len(body), piece_size)
    layout, ending = (FRAGMENT_HEAD, (total,)) if stamp is None else (STAMPED_HEAD, (total, stamp))
    kind, flags = kind | WINDOWED, flags | SEQUENCED | FRAGMENT | (0 if stamp is None else STAMPED)
    table = _table(layout.size, piece_size, full, tail_size and layout.size + tail_size)
    pieces = table.pieces.unpack_from(body)
    if cipher:
        tail = [body[-tail_size:]] if tail_size else []
        fragment = fragment._replace(kind=kind, flags=flags)
        return _seal_run(connection, number, fragment, [*pieces, *tail], cipher, layout, ending)
    pack, over_piece = layout.pack, layout.size - PLAIN_HEAD.size
    low, high = sequence & 0xFF, sequence >> 8
    length, end = piece_size + over_piece, offset + full * piece_size
    head = pack(kind, low, topic, connection, number, high, flags, length, age_us, offset, *ending)
    cells: list[bytes | int] = [head[: _NUMBER.offset], 0, head[_BETWEEN], 0, head[_AFTER], b""] * full
    cells[1::_CELLS], cells[3::_CELLS] = range(number, number + full), range(offset, end, piece_size)
    cells[5::_CELLS] = pieces
    length = tail_size + over_piece
    head = pack(kind, low, topic, connection, number + full, high, flags, length, age_us, end, *ending)
    cells.append(head + body[-tail_size:] if tail_size else b"")
    return table.datagrams.pack(*cells)


def _seal_run(
    connection: int,
    number: int,
    fragment: Packet,
    pieces: list[bytes],
    cipher: Cipher,
    layout: struct.Struct,
    ending: tuple[int, ...],
) -> bytes:
    """`ending` has the fields of the head that follow the offset."""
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
    """The datagrams in `data`, in order: each well-formed run as one fragment, and the rest as bytes."""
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
    cells = _table(head_size, segment_size - head_size, full).datagrams.unpack_from(data)[:-1]
    row = 0
    for end in _ends_of_runs(cells, piece_size):
        stretch = data[row * segment_size : None if end == full else end * segment_size]
        run = None
        if len(stretch) > segment_size and not is_compact(stretch):
            pieces = cells[row * _CELLS + 5 : end * _CELLS : _CELLS]
            with suppress(MalformedPacket):
                run = _join(stretch, segment_size, pieces, piece_size, cipher_for(stretch))
        if run:
            yield run
            stretch = stretch[run.size :]
        if stretch:
            yield from segments(stretch, segment_size)
        row = end


def _ends_of_runs(cells: tuple[Any, ...], piece_size: int) -> Iterable[int]:
    """A run's rows are alike, but for counting up their numbers and offsets."""
    before, numbers, between, offsets, after = (cells[column::_CELLS] for column in range(5))
    rows = len(numbers)
    if (
        numbers == tuple(range(numbers[0], numbers[0] + rows))
        and offsets == tuple(range(offsets[0], offsets[0] + rows * piece_size, piece_size))
        and before.count(before[0]) == between.count(between[0]) == after.count(after[0]) == rows
    ):
        return (rows,)
    steps = map(sub, numbers, count()), map(sub, offsets, count(0, piece_size))
    return accumulate(
        len(list(alike)) for _, alike in groupby(zip(before, between, after, *steps, strict=True))
    )


def _decode_one(data: bytes, cipher: Cipher | None) -> Datagram:
    return decode_datagram(unseal(data, cipher) if cipher else data)


def _join(
    data: bytes, segment_size: int, pieces: Sequence[bytes], piece_size: int, cipher: Cipher | None
) -> Datagram | None:
    """A shorter datagram that follows the full ones is taken too, if it goes on where they end."""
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
