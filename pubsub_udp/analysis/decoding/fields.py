"""Reads a construct layout with varints and optional fields at many places in a buffer at once."""

from collections.abc import Iterable, Mapping
from typing import Final

import numpy as np
from construct import Bytes, IfThenElse, VarInt

from pubsub_udp.capture.columns import Column, gather
from pubsub_udp.wire.layout import Layout

# A larger varint reads as this, which leaves room for sums in signed columns.
LARGEST_VARINT: Final = 1 << 62
_MORE: Final = 0x80
_BITS: Final = 7
_DENSE_BITS: Final = 4 * _BITS

Fields = dict[str, Column]


def read_fields(
    members: Iterable[Layout], data: Column, position: Column, known: Mapping[str, Column] | None = None
) -> tuple[Fields, Column]:
    """Return the fields, with 0 for an absent one, and the positions after them.

    `known` are the earlier fields that the conditions need. The caller compares the positions with the end
    of what was captured.
    """
    fields = dict(known or {})
    for member in members:
        field = member.subcon
        if not isinstance(field, IfThenElse):
            fields[member.name], position = _read(field, data, position)
            continue
        fields[member.name] = np.zeros(len(position), np.int64)
        is_present = field.condfunc(fields).astype(bool)
        if is_present.all():
            fields[member.name], position = _read(field.thensubcon, data, position)
        elif len(rows := np.flatnonzero(is_present)):
            position = position.copy()
            fields[member.name][rows], position[rows] = _read(field.thensubcon, data, position[rows])
    return fields, position


def _read(field: Layout, data: Column, position: Column) -> tuple[Column, Column]:
    if field is VarInt:
        return varints(data, position)
    size = field.sizeof()
    if isinstance(field, Bytes):
        return np.zeros(len(position), np.int64), position + size
    if size == 1:
        return data.take(position).astype(np.int64), position + size
    return (gather(data, position, ">u8") >> np.uint64(64 - 8 * size)).view(np.int64), position + size


def varints(data: Column, position: Column) -> tuple[Column, Column]:
    """Return the varint at each position, and the positions after them."""
    byte = data.take(position)
    value, after, goes_on = (byte & _MORE - 1).astype(np.int64), position + 1, byte >= _MORE
    shift = _BITS
    # While many varints continue, it is cheaper to read another byte of all than to pick those out.
    while shift < _DENSE_BITS and np.count_nonzero(goes_on) > len(goes_on) // 4:
        byte = data.take(after, mode="clip") * goes_on
        value |= (byte & _MORE - 1).astype(np.int64) << shift
        after += goes_on
        goes_on, shift = byte >= _MORE, shift + _BITS
    rows = np.flatnonzero(goes_on)
    for later_shift in range(shift, 63, _BITS):
        if not len(rows):
            return value, after
        byte = data.take(after[rows])
        value[rows] |= (byte & _MORE - 1).astype(np.int64) << later_shift
        after[rows] += 1
        rows = rows.compress(byte >= _MORE)
    value[rows] = LARGEST_VARINT
    after[rows] += 1
    return np.minimum(value, LARGEST_VARINT), after


def all_varints(data: Column, start: Column, end: Column) -> tuple[Column, Column]:
    """Return how many whole varints lie in each range of bytes, and all their values in order."""
    sizes = np.maximum(end - start, 0)
    bounds = np.append(0, np.cumsum(sizes))
    places = np.repeat(start - bounds[:-1], sizes)
    places += np.arange(bounds[-1])
    joined = data.take(places)
    last_bytes = np.flatnonzero(joined < _MORE)
    first_varint = np.searchsorted(last_bytes, bounds)
    counts, first_bytes = np.diff(first_varint), np.roll(last_bytes, 1) + 1
    first_bytes[first_varint[:-1][counts > 0]] = bounds[:-1][counts > 0]
    return counts, varints(joined, first_bytes)[0]
