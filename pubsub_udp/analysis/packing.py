"""Packs a column of numbers into few bytes, in one Arrow cell for the values between each two bounds."""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.grouping import run_starts
from pubsub_udp.capture.columns import Column

Reader = Callable[[int, int], Column]  # gives the values in a range of cells

_INT32: Final = np.dtype(np.int32)


class Packing(NamedTuple):
    arrow_type: pa.DataType
    pack: Callable[[Column, Column], pa.Array]
    reader: Callable[[pa.Array, np.dtype[Any]], Reader]


def _pack_plain(values: Column, bounds: Column) -> pa.Array:
    offsets = (bounds * values.itemsize).astype(np.int32)
    return pa.Array.from_buffers(pa.binary(), len(bounds) - 1, [None, *map(pa.py_buffer, (offsets, values))])


def _plain_reader(column: pa.Array, dtype: np.dtype[Any]) -> Reader:
    _, offsets, data = column.buffers()
    offsets = np.frombuffer(offsets, np.int32, len(column) + 1, _INT32.itemsize * column.offset).tolist()
    values = np.frombuffer(data, np.uint8)
    return lambda start, end: values[offsets[start] : offsets[end]].view(dtype)


def _pack_runs(values: Column, bounds: Column) -> pa.Array:
    is_start = run_starts(values)
    is_start[bounds[:-1]] = True
    starts = np.flatnonzero(is_start)
    lengths, bounds = np.diff(starts, append=len(values)).astype(_INT32), np.searchsorted(starts, bounds)
    arrays = _pack_plain(values[starts], bounds), _pack_plain(lengths, bounds)
    return pa.StructArray.from_arrays(arrays, fields=list(RUN_LENGTHS.arrow_type))


def _runs_reader(column: pa.Array, dtype: np.dtype[Any]) -> Reader:
    values, lengths = (
        _plain_reader(column.field("values"), dtype),
        _plain_reader(column.field("lengths"), _INT32),
    )
    return lambda start, end: np.repeat(values(start, end), lengths(start, end))


PLAIN: Final = Packing(pa.binary(), _pack_plain, _plain_reader)
RUN_LENGTHS: Final = Packing(
    pa.struct([("values", pa.binary()), ("lengths", pa.binary())]), _pack_runs, _runs_reader
)
