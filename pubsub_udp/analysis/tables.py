"""Defines the typed tables that the stages of the analysis hand to each other.

A table belongs to a `Grouping`, which names the key columns that its reader groups by. One Spark row holds a
key and many of the table's rows, in arrays, because a Spark row for each packet would cost too much."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.arrow_rows import arrow_type, from_arrow
from pubsub_udp.analysis.packing import DELTAS, RUN_LENGTHS
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.capture.columns import Column

Row = TypeVar("Row")
Columns = Mapping[str, Column]
RowRange = tuple[Any, int, int]  # what a stage has written, and a range of its rows
Slice = tuple[Any, int, int]  # an opened Arrow column, and a range of its Spark rows


class Grouping(NamedTuple):
    name: str
    key: tuple[str, ...]  # the names of its 64-bit integer columns


class Table(ABC):
    def __init__(self, grouping: Grouping, name: str, arrow_type: pa.DataType) -> None:
        self.grouping = grouping
        self.name = name
        self.arrow_type = arrow_type

    @abstractmethod
    def to_arrow(self, ranges: Sequence[RowRange], bounds: Column) -> pa.Array:
        """Return the ranges' rows as one Arrow column, with a cell for the rows between each two bounds."""

    @abstractmethod
    def open(self, column: pa.Array) -> Any:
        """Prepare an Arrow column, so that many groups can take their slices of it cheaply."""


class RowTable(Table, Generic[Row]):
    """Stores few rows, as an array of structs. Stages see instances of `row_type`.

    That is a named tuple or a plain type. It may also be `dict`, if a `schema` is given."""

    def __init__(
        self, grouping: Grouping, name: str, row_type: type[Row], schema: pa.Schema | None = None
    ) -> None:
        super().__init__(grouping, name, pa.list_(pa.struct(schema) if schema else arrow_type(row_type)))
        self._row_type = row_type

    def to_arrow(self, ranges: Sequence[RowRange], bounds: Column) -> pa.Array:
        rows = pa.array(
            [row for rows, start, end in ranges for row in rows[start:end]], self.arrow_type.value_type
        )
        return pa.ListArray.from_arrays(bounds, rows)

    def open(self, column: pa.Array) -> tuple[list[int], list[Row]]:
        offsets = column.offsets.to_numpy()
        rows = from_arrow(self._row_type, column.values[offsets[0] : offsets[-1]])
        return (offsets - offsets[0]).tolist(), rows

    def read(self, slices: Sequence[Slice]) -> list[Row]:
        return [row for (offsets, rows), start, end in slices for row in rows[offsets[start] : offsets[end]]]


class ColumnTable(Table):
    """Stores many rows, as a struct with a field for each column. The columns have numpy's types."""

    def __init__(self, grouping: Grouping, name: str, /, **columns: str) -> None:
        self.dtype = np.dtype(list(columns.items()))
        self.columns = tuple(columns)
        super().__init__(grouping, name, pa.struct([(name, self._type_of(name)) for name in columns]))

    def to_arrow(self, ranges: Sequence[RowRange], bounds: Column) -> pa.Array:
        arrays = []
        for name in self.columns:
            parts = [rows[name][start:end] for rows, start, end in ranges]
            values = np.concatenate(parts, dtype=self.dtype[name], casting="unsafe")
            arrays.append(self._encode(name, values, bounds))
        return pa.StructArray.from_arrays(arrays, self.columns)

    @abstractmethod
    def _type_of(self, name: str) -> pa.DataType: ...

    @abstractmethod
    def _encode(self, name: str, values: Column, bounds: Column) -> pa.Array: ...


class ArrayTable(ColumnTable):
    """Stores each column as an Arrow list. Stages see a numpy structured array."""

    def of(self, size: int, /, **columns: Any) -> Column:
        rows = np.empty(size, self.dtype)
        for name in self.columns:
            rows[name] = columns[name]
        return rows

    def open(self, column: pa.Array) -> list[tuple[Column, Column]]:
        fields = map(column.field, self.columns)
        return [(each.offsets.to_numpy(), each.values.to_numpy(zero_copy_only=False)) for each in fields]

    def read(self, slices: Sequence[Slice]) -> Column:
        rows = np.empty(0, self.dtype)
        for place, name in enumerate(self.columns if slices else ()):
            ranges = ((opened[place], start, end) for opened, start, end in slices)
            parts = [values[offsets[start] : offsets[end]] for (offsets, values), start, end in ranges]
            if not place:
                rows = np.empty(sum(map(len, parts)), self.dtype)
            rows[name] = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return rows

    def _type_of(self, name: str) -> pa.DataType:
        return pa.list_(pa.from_numpy_dtype(self.dtype[name]))

    def _encode(self, name: str, values: Column, bounds: Column) -> pa.Array:
        return pa.ListArray.from_arrays(bounds, pa.array(values))


class Runs(str):
    """Marks the numpy type of a column whose value seldom changes."""


class PackedTable(ColumnTable):
    """Stores about a row for each packet. Stages see `Rows`.

    Spark copies an array element by element, which is too slow for these. So each column is packed as bytes,
    as `packing.py` describes."""

    def __init__(self, grouping: Grouping, name: str, /, **columns: str) -> None:
        self._packings = {
            name: RUN_LENGTHS if isinstance(code, Runs) else DELTAS for name, code in columns.items()
        }
        super().__init__(grouping, name, **columns)

    def open(self, column: pa.Array) -> dict[str, Any]:
        return {name: packing.open(column.field(name)) for name, packing in self._packings.items()}

    def read(self, slices: Sequence[Slice]) -> Rows:
        if not slices:
            return Rows(0, {name: np.empty(0, self.dtype[name]) for name in self.columns})
        columns = {
            name: packing.unpack([(each[name], start, end) for each, start, end in slices], self.dtype[name])
            for name, packing in self._packings.items()
        }
        return Rows(len(columns[self.columns[0]]), columns)

    def _type_of(self, name: str) -> pa.DataType:
        return self._packings[name].arrow_type

    def _encode(self, name: str, values: Column, bounds: Column) -> pa.Array:
        return self._packings[name].pack(values, bounds)


class SumTable(ArrayTable):
    """Stores integer sums. Before the shuffle, a task adds up the rows that agree in key and `by`."""

    def __init__(self, grouping: Grouping, name: str, by: tuple[str, ...], summed: tuple[str, ...]) -> None:
        super().__init__(grouping, name, **dict.fromkeys((*by, *summed), "i8"))
        self.by = by
        self.summed = summed
