"""A batch of the packet table, as the numpy columns that the evidence is taken from."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pubsub_udp.analysis.grouping import fingerprint, signed
from pubsub_udp.analysis.steps.link_tables import ADDRESS_BITS
from pubsub_udp.capture.columns import Column
from pubsub_udp.wire.header import CONTROL_CHANNEL, UNNUMBERED

_IS_NUMBERED = ~np.isin(np.arange(256), list(UNNUMBERED))


class Packets:
    """Windowed packets, with 0 for null."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch
        self._columns: dict[str, Column] = {}
        self.connection = map_texts(batch["connection"], lambda text: signed(int(text, 16)))
        file, src, dst = (map_texts(batch[name], fingerprint) for name in ("file", "src", "dst"))
        # The sum is the same in both directions.
        self.view = file << ADDRESS_BITS | (src + dst) & (1 << ADDRESS_BITS) - 1
        self.is_numbered = _IS_NUMBERED[self["kind"]]
        self.is_piece = self.has("record_size") & self.is_numbered
        self.on_topic = self.is_piece & (self["topic"] != CONTROL_CHANNEL)
        self.lane = self["topic"] * 2 + self["from_listener"]

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            column = self.batch[name]
            filled = column.fill_null(pa.scalar(0).cast(column.type)) if column.null_count else column
            self._columns[name] = filled.to_numpy(zero_copy_only=False)
        return self._columns[name]

    def has(self, name: str) -> Column:
        present: Column = self.batch[name].is_valid().to_numpy(zero_copy_only=False)
        return present

    def lists(self, name: str, rows: Column) -> tuple[Column, pa.Array]:
        """How many items each of the rows has, and all those items."""
        lists = self.batch[name].take(rows)
        return lists.value_lengths().fill_null(0).to_numpy(), lists.flatten()

    def objects(self, rows: Column, *names: str) -> list[tuple[Any, ...]]:
        """The rows' connections, followed by the named columns."""
        columns = [_plain(self.batch[name].take(rows)).to_pylist() for name in names]
        return list(zip(self.connection[rows].tolist(), *columns, strict=True))


def map_texts(column: pa.Array, convert: Callable[[str], int]) -> Column:
    encoded = pc.dictionary_encode(column)
    values = np.array([convert(text) for text in encoded.dictionary.to_pylist()], np.int64)
    converted: Column = values[encoded.indices.to_numpy()]
    return converted


def _plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
