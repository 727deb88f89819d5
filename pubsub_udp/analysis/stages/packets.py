"""Presents a batch of the packet table, as the numpy columns that the first tables are extracted from."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pubsub_udp.analysis.keys import fingerprint, mix, signed, stable_order
from pubsub_udp.analysis.stages.link_tables import ADDRESS_BITS
from pubsub_udp.capture.columns import Column
from pubsub_udp.wire.header import CONTROL_CHANNEL, UNNUMBERED

_IS_NUMBERED = ~np.isin(np.arange(256), list(UNNUMBERED))


class Packets:
    """Gives the columns of windowed packets as numpy arrays, with 0 for null."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch
        self._columns: dict[str, Column] = {}
        connections = pc.dictionary_encode(batch["connection"])
        self.connection = map_texts(connections, lambda text: signed(int(text, 16)))
        link = connections.indices.to_numpy() * 2 + self["from_listener"]
        self._by_link = stable_order(link, 2 * len(connections.dictionary))
        file, src, dst = (map_texts(batch[name], fingerprint) for name in ("file", "src", "dst"))
        # The sum is the same in both directions.
        self.flow = file << ADDRESS_BITS | (src + dst) & (1 << ADDRESS_BITS) - 1
        self.is_numbered = _IS_NUMBERED[self["kind"]]
        self.is_chunk = self.has("record_size") & self.is_numbered
        self.on_topic = self.is_chunk & (self["topic"] != CONTROL_CHANNEL)
        self.channel_id = self["topic"] * 2 + self["from_listener"]

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = _with_zeros(self.batch[name])
        return self._columns[name]

    def where(self, is_chosen: Column) -> Column:
        """Return the chosen rows link by link, so that each table gets long runs of one key."""
        return self._by_link.compress(is_chosen.take(self._by_link))

    @cached_property
    def provisional_stream(self) -> Column:
        """Return a stream id made from each packet's binding, which is never reused on its channel."""
        return mix(self["binding"], self.channel_id, self.connection, self["binding"])

    @cached_property
    def is_provisional(self) -> Column:
        is_bound: Column = self.on_topic & self.has("binding") & self.has("first_index")
        return is_bound & ~self.has("stream")

    @cached_property
    def stream(self) -> Column:
        """Return the stream that a packet on a topic names, or else its provisional one, or else 0."""
        named = self["stream"] * self.on_topic
        return (
            np.where(self.is_provisional, self.provisional_stream, named)
            if self.is_provisional.any()
            else named
        )

    def members(self, name: str, rows: Column) -> dict[str, Column]:
        """Return the integer members of a struct in these rows."""
        column = self.batch[name]
        present = self.has(name).take(rows)
        return {each.name: _with_zeros(column.field(each.name)).take(rows) * present for each in column.type}

    def addresses(self, name: str, rows: Column) -> Column:
        """Return the fingerprints of these rows' `src` or `dst`."""
        return map_texts(self.batch[name].take(rows), fingerprint)

    def has(self, name: str) -> Column:
        return _flags(self.batch[name].is_valid())

    def lists(self, name: str, rows: Column) -> tuple[Column, pa.Array]:
        """Return how many items each of the rows has, and all those items."""
        lists = self.batch[name].take(rows)
        return lists.value_lengths().fill_null(0).to_numpy(), lists.flatten()

    def objects(self, rows: Column, *names: str) -> list[tuple[Any, ...]]:
        """Return a tuple for each row: its connection, followed by the named columns."""
        columns = [_plain(self.batch[name].take(rows)).to_pylist() for name in names]
        return list(zip(self.connection[rows].tolist(), *columns, strict=True))


def map_texts(column: pa.Array, convert: Callable[[str], int]) -> Column:
    encoded = pc.dictionary_encode(column)
    values = np.array([convert(text) for text in encoded.dictionary.to_pylist()], np.int64)
    return np.full(len(column), values[0]) if len(values) == 1 else values.take(encoded.indices.to_numpy())


def _with_zeros(column: pa.Array) -> Column:
    """Return booleans or integers, with 0 for null. Arrow's own conversions take several times as long."""
    if pa.types.is_boolean(column.type):
        values = _flags(column)
    else:
        dtype = np.dtype(column.type.to_pandas_dtype())
        values = np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * dtype.itemsize)
    return values * _flags(column.is_valid()) if column.null_count else values


def _flags(column: pa.Array) -> Column:
    bits = np.frombuffer(column.buffers()[1], np.uint8)
    return np.unpackbits(bits, count=column.offset + len(column), bitorder="little")[column.offset :].view(
        bool
    )


def _plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
