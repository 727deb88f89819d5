"""Packs a column of integers into few bytes, so that Spark has less to shuffle and cache.

`pack` cuts the column at the given bounds, and makes one Arrow value, a *cell*, of each piece. The two
encodings are those of Parquet: differences between neighbours, and run lengths. `open` exposes the buffers of
an Arrow column, and `unpack` joins ranges of its cells into one numpy array.

Each cell must decode without its neighbours, because a shuffle separates and reorders them. No cell may be
empty."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Final, NamedTuple

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.keys import run_starts
from pubsub_udp.capture.columns import Column

Cells = tuple[Any, int, int]  # an opened column, and a range of its cells

_INTEGERS: Final = {size: np.dtype(f"<i{size}") for size in (1, 2, 4, 8)}
_LARGEST: Final = np.array([np.iinfo(each).max for each in _INTEGERS.values()])
_INT32: Final = _INTEGERS[4]


class Packing(NamedTuple):
    arrow_type: pa.DataType
    pack: Callable[[Column, Column], pa.Array]
    open: Callable[[pa.Array], Any]
    unpack: Callable[[Sequence[Cells], np.dtype[Any]], Column]


def _binary(values: Column, bounds: Column) -> pa.Array:
    offsets = (bounds * values.itemsize).astype(np.int32)
    return pa.Array.from_buffers(pa.binary(), len(bounds) - 1, [None, *map(pa.py_buffer, (offsets, values))])


def _open_binary(column: pa.Array) -> tuple[list[int], Column]:
    _, offsets, data = column.buffers()
    offsets = np.frombuffer(offsets, np.int32, len(column) + 1, _INT32.itemsize * column.offset).tolist()
    return offsets, np.frombuffer(data, np.uint8)


def _pack_deltas(values: Column, bounds: Column) -> pa.Array:
    """Store each cell as its first value and the differences.

    Those may overflow, since their sums wrap back."""
    values = values.astype(np.int64, copy=False)
    deltas = np.empty_like(values)
    np.subtract(values[1:], values[:-1], out=deltas[1:])
    starts = bounds[:-1]
    deltas[starts] = 0
    reach = np.maximum(np.maximum.reduceat(deltas, starts), ~np.minimum.reduceat(deltas, starts))
    widths = 1 << np.searchsorted(_LARGEST, reach)
    cells = zip(widths.tolist(), pairwise(bounds.tolist()), strict=True)
    data = [deltas[start:end].astype(_INTEGERS[width]).view(np.uint8) for width, (start, end) in cells]
    members = [
        pa.array(values[starts]),
        pa.array(widths.astype(np.int8)),
        _binary(np.concatenate(data), np.append(0, np.cumsum(widths * np.diff(bounds)))),
    ]
    return pa.StructArray.from_arrays(members, fields=list(DELTAS.arrow_type))


def _open_deltas(column: pa.Array) -> Any:
    first, width, deltas = column.flatten()
    return first.to_pylist(), width.to_pylist(), *_open_binary(deltas)


def _unpack_deltas(ranges: Sequence[Cells], dtype: np.dtype[Any]) -> Column:
    firsts, parts = [], []
    for (first, width, offsets, data), start, end in ranges:
        for cell in range(start, end):
            if width[cell]:  # Otherwise the Spark row holds another table.
                firsts.append(first[cell])
                parts.append(data[offsets[cell] : offsets[cell + 1]].view(_INTEGERS[width[cell]]))
    values = np.concatenate(parts, dtype=np.int64)
    starts = np.cumsum([0, *map(len, parts[:-1])])
    lasts = np.add.reduceat(values, starts) + firsts
    values[starts] = firsts - np.append(0, lasts[:-1])
    return np.cumsum(values, out=values).astype(dtype, copy=False)


def _pack_runs(values: Column, bounds: Column) -> pa.Array:
    is_start = run_starts(values)
    is_start[bounds[:-1]] = True
    starts = np.flatnonzero(is_start)
    lengths, bounds = np.diff(starts, append=len(values)).astype(np.uint16), np.searchsorted(starts, bounds)
    members = _binary(values[starts], bounds), _binary(lengths, bounds)
    return pa.StructArray.from_arrays(members, fields=list(RUN_LENGTHS.arrow_type))


def _open_runs(column: pa.Array) -> Any:
    return _open_binary(column.field("values")), _open_binary(column.field("lengths"))


def _unpack_runs(ranges: Sequence[Cells], dtype: np.dtype[Any]) -> Column:
    values = np.concatenate([data[at[start] : at[end]] for ((at, data), _), start, end in ranges])
    lengths = np.concatenate([data[at[start] : at[end]] for (_, (at, data)), start, end in ranges])
    return np.repeat(values.view(dtype), lengths.view(np.uint16))


# Each difference takes `width` bytes. The first is 0.
DELTAS: Final = Packing(
    pa.struct([("first", pa.int64()), ("width", pa.int8()), ("deltas", pa.binary())]),
    _pack_deltas,
    _open_deltas,
    _unpack_deltas,
)
# A length takes two bytes, which is enough for the largest cell.
RUN_LENGTHS: Final = Packing(
    pa.struct([("values", pa.binary()), ("lengths", pa.binary())]), _pack_runs, _open_runs, _unpack_runs
)
