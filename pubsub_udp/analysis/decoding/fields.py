"""Reads a construct layout with varints and optional fields at many places in a buffer at once."""

from collections.abc import Iterable, Mapping
from typing import Final

import numpy as np
from construct import Bytes, IfThenElse, VarInt

from pubsub_udp.capture.columns import Column, gather, integers
from pubsub_udp.wire.layout import Layout

LARGEST_VARINT: Final = 1 << 62  # a larger one reads as this, which leaves room for sums in signed columns
_MORE: Final = 0x80
_BITS: Final = 7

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
        if len(rows := np.flatnonzero(field.condfunc(fields))):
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
        return data[position].astype(np.int64), position + size
    return (gather(data, position, ">u8") >> np.uint64(64 - 8 * size)).view(np.int64), position + size


def varints(data: Column, position: Column) -> tuple[Column, Column]:
    """Return the varint at each position, and the positions after them."""
    value, after = integers(data, position, "u1"), position + 1
    rows = np.flatnonzero(value >= _MORE)
    value &= _MORE - 1
    for shift in range(_BITS, 63, _BITS):
        if not len(rows):
            return value, after
        byte = integers(data, after[rows], "u1")
        value[rows] |= (byte & _MORE - 1) << shift
        after[rows] += 1
        rows = rows[byte >= _MORE]
    value[rows] = LARGEST_VARINT
    after[rows] += 1
    return np.minimum(value, LARGEST_VARINT), after


def all_varints(data: Column, start: Column, end: Column) -> tuple[Column, Column]:
    """Return how many whole varints lie in each range of bytes, and all their values in order."""
    sizes = np.maximum(end - start, 0)
    bounds = np.append(0, np.cumsum(sizes))
    joined = data[np.repeat(start - bounds[:-1], sizes) + np.arange(bounds[-1])]
    last_bytes = np.flatnonzero(joined < _MORE)
    first_varint = np.searchsorted(last_bytes, bounds)
    counts, first_bytes = np.diff(first_varint), np.roll(last_bytes, 1) + 1
    first_bytes[first_varint[:-1][counts > 0]] = bounds[:-1][counts > 0]
    return counts, varints(joined, first_bytes)[0]
