"""Holds what a stage reads: the rows of all its input tables that share one key."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.keys import run_starts
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.tables import ArrayTable, PackedTable, Row, RowTable, Slice, Table
from pubsub_udp.analysis.timeline import Timeline
from pubsub_udp.capture.columns import Column

Key = tuple[int, ...]
KeyedSlice = tuple[Key, Table, Slice]


class Group:
    """Holds the rows of one key.

    They are in no particular order, so a stage must sort wherever that would show."""

    def __init__(self, key: Key, slices: Iterable[KeyedSlice], timeline: Timeline) -> None:
        self.key = key
        self.timeline = timeline
        self._slices: dict[Table, list[Slice]] = defaultdict(list)
        for _, table, part in slices:
            self._slices[table].append(part)

    def __bool__(self) -> bool:
        return any(self._slices.values())

    def array(self, table: ArrayTable) -> Column:
        return table.read(self._slices[table])

    def columns(self, table: PackedTable) -> Rows:
        return table.read(self._slices[table])

    def rows(self, table: RowTable[Row]) -> list[Row]:
        return table.read(self._slices[table])


def groups_in(slices: Iterable[KeyedSlice], timeline: Timeline) -> Iterator[Group]:
    """Return a group for each key. The slices must be in the order of their keys."""
    return (Group(key, of_key, timeline) for key, of_key in groupby(slices, itemgetter(0)))


def rows_in(table: RowTable[Row], batch: pa.RecordBatch) -> list[Row]:
    """Return all of a table's rows in a batch, whatever their keys."""
    return table.read([part for _, _, part in slices_of(batch, (), {table.name: table})])


def slices_of(
    batch: pa.RecordBatch, key: tuple[str, ...], tables: Mapping[str, Table]
) -> Iterator[KeyedSlice]:
    """Cut a batch wherever its key changes. It has the key's columns, and some of the tables'."""
    keys = [batch[name].to_numpy() for name in key]
    is_start = np.arange(len(batch)) == 0
    for column in keys:
        is_start |= run_starts(column)
    starts = np.flatnonzero(is_start)
    found = []
    for name in batch.schema.names:
        if name in tables and (column := batch[name]).null_count < len(batch):
            is_in_run = np.logical_or.reduceat(column.is_valid().to_numpy(zero_copy_only=False), starts)
            found.append((tables[name], tables[name].open(column), is_in_run.tolist()))
    bounds, values = [*starts.tolist(), len(batch)], [column[starts].tolist() for column in keys]
    for run in range(len(starts)):
        its_key = tuple(column[run] for column in values)
        for table, opened, is_in_run in found:
            if is_in_run[run]:
                yield its_key, table, (opened, bounds[run], bounds[run + 1])
