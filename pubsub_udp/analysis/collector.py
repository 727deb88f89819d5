"""Collects what a stage writes, and turns it into Arrow batches.

A stage writes rows to a table under a key, which picks the group that will read them. Up to 4,096 rows of one
key make a *cell*, which is one Arrow value. So Spark shuffles a few large values, and not a row for each
packet. The terms of a SumTable are added up before they leave.

Rows are not copied until `drain`, so a stage must not change an array that it has written."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any, Final

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.groups import Key
from pubsub_udp.analysis.keys import factorize, group_order, key_runs
from pubsub_udp.analysis.tables import Columns, ColumnTable, Row, RowRange, RowTable, SumTable, Table
from pubsub_udp.capture.columns import Column

Written = tuple[Table, pa.RecordBatch]  # the batch has the key's columns, and then the table's

_FULL: Final = 64 << 20  # bytes
_LARGEST_CELL: Final = 4096  # rows; Java holds several copies of a cell at once
_BYTES_OF_A_ROW: Final = 200  # roughly, in a RowTable


def _cells(by_key: dict[Key, list[RowRange]]) -> Iterator[tuple[Key, int]]:
    """Yield each cell's key and number of rows. A key with many rows takes several cells."""
    for key, ranges in by_key.items():
        count = sum(end - start for _, start, end in ranges)
        yield from ((key, min(_LARGEST_CELL, count - done)) for done in range(0, count, _LARGEST_CELL))


class Collector:
    def __init__(self) -> None:
        self._ranges: dict[Table, dict[Key, list[RowRange]]] = defaultdict(lambda: defaultdict(list))
        self._terms: dict[SumTable, list[Columns]] = defaultdict(list)
        self._size = 0

    def write(self, table: RowTable[Row], key: Key, *rows: Row) -> None:
        if rows:
            self._ranges[table][key].append((rows, 0, len(rows)))
            self._size += len(rows) * _BYTES_OF_A_ROW

    def write_array(self, table: ColumnTable, key: Key, rows: Column | Columns) -> None:
        if count := len(rows[table.columns[0]]):
            self._ranges[table][key].append((rows, 0, count))
            self._size += count * table.dtype.itemsize

    def scatter(self, table: ColumnTable, rows: Column | Columns, *keys: Column) -> None:
        """Write each row under its own key. Rows that come in long runs of one key are not copied."""
        if not (count := len(keys[0])):
            return
        if (firsts := key_runs(*keys)) is None:
            order, bounds = group_order(*keys)
            rows, firsts = {name: rows[name].take(order) for name in table.columns}, order[bounds[:-1]]
        else:
            bounds = [*firsts.tolist(), count]
        named = zip(*(column[firsts].astype(np.int64).tolist() for column in keys), strict=True)
        for key, (start, end) in zip(named, pairwise(bounds), strict=True):
            self._ranges[table][key].append((rows, start, end))
        self._size += count * table.dtype.itemsize

    def add(self, table: SumTable, size: int, /, **columns: Any) -> None:
        """Add `size` terms to the table's sums. The columns include the key's, and each may be a scalar."""
        if size:
            self._terms[table].append({name: np.full(size, each, np.int64) for name, each in columns.items()})
            self._size += size * table.dtype.itemsize

    def drain_if_full(self) -> Iterator[Written]:
        if self._size > _FULL:
            yield from self.drain()

    def drain(self) -> Iterator[Written]:
        while self._terms:
            self._add_up(*self._terms.popitem())
        while self._ranges:
            table, by_key = self._ranges.popitem()
            keys, counts = zip(*_cells(by_key), strict=True)
            column = table.to_arrow(
                [*chain.from_iterable(by_key.values())], np.cumsum([0, *counts], dtype=np.int32)
            )
            key_columns = np.array(keys, np.int64).T.copy()
            yield table, pa.record_batch([*key_columns, column], [*table.grouping.key, table.name])
        self._size = 0

    def _add_up(self, table: SumTable, terms: list[Columns]) -> None:
        columns = {name: np.concatenate([each[name] for each in terms]) for name in terms[0]}
        codes, examples = factorize(*(columns[name] for name in (*table.grouping.key, *table.by)))
        totals = {name: columns[name][examples] for name in table.by}
        totals |= {name: np.bincount(codes, columns[name]) for name in table.summed}
        self.scatter(table, totals, *(columns[name][examples] for name in table.grouping.key))
