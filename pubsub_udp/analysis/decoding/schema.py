"""Defines the packet table, which has a row for each packet.

A column is null where a packet lacks it, or where the capture cut it off."""

from collections.abc import Iterable, Mapping
from typing import Any, Final

import numpy as np
import pyarrow as pa

from pubsub_udp.capture.columns import Column

WINDOWED_DIALECT: Final = "windowed"
CLASSIC_DIALECT: Final = "classic"

ACK_RANGE: Final = pa.struct([("arrived", pa.int64()), ("missing", pa.int64())])
CONFIRMATION: Final = pa.struct([("topic", pa.int64()), ("confirmed", pa.int64())])
BYTE_USES: Final = ("payload", "headers", "acks", "repair", "resends", "keepalives")
DATAGRAM_BYTES: Final = pa.struct([(name, pa.int32()) for name in BYTE_USES])

# Spark has no unsigned types, so 64-bit ids are their bits as a signed number.
PACKETS: Final = pa.schema(
    [
        ("file", pa.string()),
        ("frame", pa.int64()),
        ("offset", pa.int64()),
        ("time_ns", pa.int64()),
        ("src", pa.string()),
        ("dst", pa.string()),
        ("dialect", pa.string()),
        ("kind", pa.int16()),
        ("topic", pa.int64()),
        ("sequence", pa.int64()),
        ("size", pa.int32()),
        ("starts_datagram", pa.bool_()),
        ("hides_packets", pa.bool_()),
        ("hides_datagrams", pa.bool_()),
        ("connection", pa.string()),
        ("from_listener", pa.bool_()),
        ("number", pa.int64()),
        ("retransmission", pa.bool_()),
        ("sealed", pa.bool_()),
        ("age_us", pa.int64()),
        ("record_start", pa.int64()),
        ("record_end", pa.int64()),
        ("record_size", pa.int64()),
        ("ack_largest", pa.int64()),
        ("ack_received", pa.int64()),
        ("ack_duplicated", pa.int64()),
        ("ack_held_us", pa.int64()),
        ("ack_ranges", pa.list_(ACK_RANGE)),
        ("stream", pa.int64()),
        ("first_index", pa.int64()),
        ("last_index", pa.int64()),
        ("previous_index", pa.int64()),
        ("missed", pa.int64()),
        ("reason", pa.int64()),
        ("publisher", pa.string()),
        ("delays_us", pa.list_(pa.int64())),
        ("name", pa.string()),
        ("subscription", pa.int64()),
        ("instance", pa.int64()),
        ("verdict", pa.int16()),
        ("routing", pa.int16()),
        ("text", pa.binary()),
        ("ip_id", pa.int32()),
        ("compact", pa.bool_()),
        ("stamp", pa.int64()),
        ("ack_later", pa.bool_()),
        ("binding", pa.int64()),
        ("redundant", pa.bool_()),
        ("distance", pa.int64()),
        ("covered", pa.int64()),
        ("ack_confirmations", pa.list_(CONFIRMATION)),
        ("credit_limit", pa.int64()),
        ("datagram_bytes", DATAGRAM_BYTES),
        ("kind_name", pa.string()),
        ("incarnation", pa.int64()),
        ("keepalive_ms", pa.int64()),
    ]
)

Columns = dict[str, pa.Array]


def packet_batch(columns: Mapping[str, pa.Array]) -> pa.RecordBatch:
    """Return a batch with nulls for the absent columns.

    Strings may stay dictionary-encoded until it is cast."""
    size = len(columns["kind"])
    arrays = [
        columns[field.name] if field.name in columns else pa.nulls(size, field.type) for field in PACKETS
    ]
    return pa.RecordBatch.from_arrays(arrays, PACKETS.names)


def labels(codes: Column | pa.Array, texts: Iterable[str | None]) -> pa.Array:
    indices = pa.array(codes).cast(pa.int32(), safe=False)
    return pa.DictionaryArray.from_arrays(indices, pa.array(texts, pa.string()), safe=False)


def bitmap(flags: Column) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def flagged(flags: Column) -> pa.Array:
    """Return a boolean column. Arrow's own conversion goes bit by bit, and is many times slower."""
    return pa.Array.from_buffers(pa.bool_(), len(flags), [None, bitmap(flags)])


def masked(values: Column, is_present: Column) -> pa.Array:
    """Return a column of integers that is null where they are not present."""
    buffers = [bitmap(is_present), pa.py_buffer(np.ascontiguousarray(values, np.int64))]
    return pa.Array.from_buffers(pa.int64(), len(values), buffers)


class Subset:
    """Makes columns that have values in some rows, given in ascending order, and are null in all others."""

    def __init__(self, rows: Column, size: int) -> None:
        self.rows = rows
        self._present = np.zeros(size, bool)
        self._present[rows] = True
        self._validity = bitmap(self._present)

    def integers(self, values: Any) -> pa.Array:
        spread = np.zeros(len(self._present), np.int64)
        spread[self.rows] = values
        return pa.Array.from_buffers(pa.int64(), len(spread), [self._validity, pa.py_buffer(spread)])

    def lists(self, counts: Column, items: pa.Array) -> pa.Array:
        offsets = np.zeros(len(self._present) + 1, np.int32)
        offsets[self.rows + 1] = counts
        buffers = [self._validity, pa.py_buffer(np.cumsum(offsets, dtype=np.int32))]
        return pa.Array.from_buffers(pa.list_(items.type), len(self._present), buffers, children=[items])

    def objects(self, values: list[Any], kind: pa.DataType) -> pa.Array:
        if not values:
            return pa.nulls(len(self._present), kind)
        return pa.array(values, kind).take(self.integers(np.arange(len(values))))
