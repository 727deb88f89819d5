"""The typed tables that the stages of the analysis hand to each other.

A table belongs to a `Grouping`, which names the key columns that its reader groups by. One Spark row holds a
key and many of the table's rows, in arrays, because a Spark row for each packet would cost too much.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, Final, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.arrow_rows import arrow_type, from_arrow
from pubsub_udp.analysis.grouping import run_starts
from pubsub_udp.capture.columns import Column

Row = TypeVar("Row")
Columns = Mapping[str, Column]
Slice = tuple[Any, int, int]  # an opened Arrow column, and a range of its Spark rows

_RUNS: Final = pa.struct([("values", pa.binary()), ("lengths", pa.binary())])
_LENGTH: Final = np.dtype(np.int32)


class Grouping(NamedTuple):
    name: str
    key: tuple[str, ...]  # the names of its 64-bit integer columns


class Table(ABC):
    def __init__(self, grouping: Grouping, name: str, arrow_type: pa.DataType) -> None:
        self.grouping = grouping
        self.name = name
        self.arrow_type = arrow_type

    @abstractmethod
    def to_arrow(self, chunks: Sequence[Any], bounds: Column) -> pa.Array:
        """Return the chunks' rows as one Arrow column, with a cell for the rows between each two bounds."""

    @abstractmethod
    def open(self, column: pa.Array) -> Any:
        """Prepare an Arrow column, so that many groups can take their slices of it cheaply."""


class RowTable(Table, Generic[Row]):
    """A table of few rows, as an array of structs. Stages see instances of `row_type`.

    That is a named tuple or a plain type. It may also be `dict`, if a `schema` is given.
    """

    def __init__(
        self, grouping: Grouping, name: str, row_type: type[Row], schema: pa.Schema | None = None
    ) -> None:
        super().__init__(grouping, name, pa.list_(pa.struct(schema) if schema else arrow_type(row_type)))
        self._row_type = row_type

    def to_arrow(self, chunks: Sequence[Sequence[Row]], bounds: Column) -> pa.Array:
        rows = pa.array(list(chain.from_iterable(chunks)), self.arrow_type.value_type)
        return pa.ListArray.from_arrays(bounds, rows)

    def open(self, column: pa.Array) -> tuple[list[int], list[Row]]:
        offsets = column.offsets.to_numpy()
        rows = from_arrow(self._row_type, column.values[offsets[0] : offsets[-1]])
        return (offsets - offsets[0]).tolist(), rows

    def read(self, slices: Sequence[Slice]) -> list[Row]:
        return [row for (offsets, rows), start, end in slices for row in rows[offsets[start] : offsets[end]]]


_Reader = Callable[[int, int], Column]  # gives a column's values in a range of Spark rows


class ArrayTable(Table):
    """A table of many rows, as a struct with an array for each column. Stages see a structured array."""

    def __init__(self, grouping: Grouping, name: str, /, **columns: str) -> None:
        self.dtype = np.dtype(list(columns.items()))
        self.columns = tuple(columns)
        super().__init__(grouping, name, pa.struct([(name, self._type_of(name)) for name in columns]))

    def of(self, size: int, /, **columns: Any) -> Column:
        rows = np.empty(size, self.dtype)
        for name in self.columns:
            rows[name] = columns[name]
        return rows

    def to_arrow(self, chunks: Sequence[Columns], bounds: Column) -> pa.Array:
        arrays = []
        for name in self.columns:
            values = np.concatenate([each[name] for each in chunks], dtype=self.dtype[name], casting="unsafe")
            arrays.append(self._encode(name, values, bounds))
        return pa.StructArray.from_arrays(arrays, self.columns)

    def open(self, column: pa.Array) -> list[_Reader]:
        return [self._reader(name, column.field(name)) for name in self.columns]

    def read(self, slices: Sequence[Slice]) -> Column:
        rows = np.empty(0, self.dtype)
        for place, name in enumerate(self.columns if slices else ()):
            parts = [readers[place](start, end) for readers, start, end in slices]
            if not place:
                rows = np.empty(sum(map(len, parts)), self.dtype)
            rows[name] = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return rows

    def _type_of(self, name: str) -> pa.DataType:
        return pa.list_(pa.from_numpy_dtype(self.dtype[name]))

    def _encode(self, name: str, values: Column, bounds: Column) -> pa.Array:
        return pa.ListArray.from_arrays(bounds, pa.array(values))

    def _reader(self, name: str, column: pa.Array) -> _Reader:
        offsets, values = column.offsets.to_numpy(), column.values.to_numpy(zero_copy_only=False)
        return lambda start, end: values[offsets[start] : offsets[end]]


class Runs(str):
    """Marks the numpy type of a column whose value seldom changes."""


class PackedTable(ArrayTable):
    """A table with about a row for each packet.

    Spark copies an array element by element, which would double the time of the whole analysis. So each
    array is packed as bytes, and a column of `Runs` is run-length encoded as `values` and `lengths`.
    """

    def __init__(self, grouping: Grouping, name: str, /, **columns: str) -> None:
        self._in_runs = {name for name, code in columns.items() if isinstance(code, Runs)}
        super().__init__(grouping, name, **columns)

    def _type_of(self, name: str) -> pa.DataType:
        return _RUNS if name in self._in_runs else pa.binary()

    def _encode(self, name: str, values: Column, bounds: Column) -> pa.Array:
        if name not in self._in_runs:
            return _packed(values, bounds)
        is_start = run_starts(values)
        is_start[bounds[:-1]] = True
        starts = np.flatnonzero(is_start)
        lengths, bounds = np.diff(starts, append=len(values)).astype(_LENGTH), np.searchsorted(starts, bounds)
        arrays = _packed(values[starts], bounds), _packed(lengths, bounds)
        return pa.StructArray.from_arrays(arrays, fields=list(_RUNS))

    def _reader(self, name: str, column: pa.Array) -> _Reader:
        if name not in self._in_runs:
            return _unpacker(column, self.dtype[name])
        values = _unpacker(column.field("values"), self.dtype[name])
        lengths = _unpacker(column.field("lengths"), _LENGTH)
        return lambda start, end: np.repeat(values(start, end), lengths(start, end))


class SumTable(ArrayTable):
    """Its columns are integers. Before the shuffle, a task adds up the rows that agree in key and `by`."""

    def __init__(self, grouping: Grouping, name: str, by: tuple[str, ...], summed: tuple[str, ...]) -> None:
        super().__init__(grouping, name, **dict.fromkeys((*by, *summed), "i8"))
        self.by = by
        self.summed = summed


def _packed(values: Column, bounds: Column) -> pa.Array:
    offsets = (bounds * values.itemsize).astype(np.int32)
    return pa.Array.from_buffers(pa.binary(), len(bounds) - 1, [None, *map(pa.py_buffer, (offsets, values))])


def _unpacker(column: pa.Array, dtype: np.dtype[Any]) -> _Reader:
    _, offsets, data = column.buffers()
    offsets = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset)
    return lambda start, end: np.frombuffer(data[offsets[start] : offsets[end]], dtype)
