"""Encodes a list of the JSON document as a Parquet table."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pubsub_udp.analysis.figures import Row


def parquet_bytes(rows: Sequence[Row], schema: pa.Schema) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(_encodable(list(rows)), schema), sink)
    return bytes(sink.getvalue())


def _encodable(value: Any) -> Any:
    """Escape lone surrogates, which Arrow refuses. A file name that is not UTF-8 holds them."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {name: _encodable(member) for name, member in value.items()}
    return [_encodable(member) for member in value] if isinstance(value, list) else value
