"""Stores rows column by column, for the tables that have about a row for each packet."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from pubsub_udp.capture.columns import Column


class Rows:
    """Holds rows that are indexed like numpy's structured arrays, but stored as separate columns.

    A structured array's strided columns are several times slower. Rows that are taken from this class are
    gathered a column at a time, when that column is first used. So a column is never changed in place, but
    replaced."""

    def __init__(self, size: int, columns: dict[str, Column]) -> None:
        self._size = size
        self._columns = columns
        self._pending: dict[str, tuple[Column, Column]] = {}  # a whole column, and the rows to take from it

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(filled := [part for part in parts if len(part)] or parts[:1]) == 1:
            return filled[0].copy()
        names = [*filled[0]._columns, *filled[0]._pending]
        columns = {name: np.concatenate([part[name] for part in filled]) for name in names}
        return cls(sum(map(len, filled)), columns)

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, which: str) -> Column: ...
    @overload
    def __getitem__(self, which: Column) -> "Rows": ...
    def __getitem__(self, which: str | Column) -> "Column | Rows":
        """Return a column by its name, or the rows that a mask or their positions choose."""
        if not isinstance(which, str):
            if which.dtype != bool:
                return self.take(which)
            return self.copy() if which.all() else self.take(np.flatnonzero(which))
        if which in self._pending:
            whole, rows = self._pending.pop(which)
            self._columns[which] = whole.take(rows)
        return self._columns[which]

    def __setitem__(self, name: str, values: Any) -> None:
        self._pending.pop(name, None)
        self._columns[name] = np.broadcast_to(values, self._size) if np.isscalar(values) else values

    def copy(self) -> "Rows":
        same = Rows(self._size, dict(self._columns))
        same._pending = dict(self._pending)
        return same

    def take(self, rows: Column) -> "Rows":
        earlier = {id(its_rows): its_rows for _, its_rows in self._pending.values()}
        combined = {key: its_rows.take(rows) for key, its_rows in earlier.items()}
        taken = Rows(len(rows), {})
        taken._pending = {name: (column, rows) for name, column in self._columns.items()}
        for name, (whole, its_rows) in self._pending.items():
            taken._pending[name] = whole, combined[id(its_rows)]
        return taken

    def sorted_by(self, *names: str) -> "Rows":
        """Sort by the first column, then by the next. Rows that are alike keep their order."""
        return self.take(np.lexsort([self[name] for name in reversed(names)]))
