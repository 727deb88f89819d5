"""Extracts the first tables from a micro-batch on the executors, and separates them again on the driver.

All files count as one capture, under one name. A file's id is put into the upper bits of its frame numbers.
So a connection is one flow however many files it spans, and the stages' work does not grow with those."""

from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pubsub_udp.analysis import results
from pubsub_udp.analysis.cached import enlarged
from pubsub_udp.analysis.collector import Collector, Written
from pubsub_udp.analysis.decoding.schema import labels
from pubsub_udp.analysis.keys import fingerprint
from pubsub_udp.analysis.on_spark import in_schema, schema_of
from pubsub_udp.analysis.pipeline import EXTRACTED
from pubsub_udp.analysis.stages.extract import extract_tables
from pubsub_udp.analysis.stages.packets import map_texts
from pubsub_udp.analysis.tables import RowTable
from pubsub_udp.analysis.timeline import Timeline

FRAME_BITS: Final = 32


class FileProgress(NamedTuple):
    path: str
    id: int
    frames: int  # up to its last packet so far
    datagrams: int
    first_ns: int
    # It is the last packet's time, not the greatest, so that one wrong timestamp does no lasting harm.
    last_ns: int


FILE_PROGRESS: Final = RowTable(results.RESULTS, "file_progress", FileProgress)
_TABLES: Final = (*EXTRACTED, FILE_PROGRESS)
SCHEMA: Final = schema_of(_TABLES)


def extract_micro_batch(timeline: Timeline, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    progress = Collector()
    yield from in_schema(
        SCHEMA, extract_tables(timeline, (_as_one_file(b, progress) for b in enlarged(batches)))
    )
    yield from in_schema(SCHEMA, progress.drain())


def written_in(batches: Iterable[pa.RecordBatch]) -> Iterator[Written]:
    """Undo `in_schema`."""
    for batch in batches:
        for table in _TABLES:
            struct = batch[table.grouping.name]
            if struct.null_count < len(batch) and (
                column := pc.struct_field(struct, table.name)
            ).null_count < len(batch):
                keys = [pc.struct_field(struct, name) for name in table.grouping.key]
                own = pa.record_batch([*keys, column], [*table.grouping.key, table.name])
                yield table, own.filter(column.is_valid())


def _file_id(path: str) -> int:
    return fingerprint(path) % (1 << 63 - FRAME_BITS)


def _as_one_file(batch: pa.RecordBatch, progress: Collector) -> pa.RecordBatch:
    aggregates = [("frame", "max"), ("starts_datagram", "sum"), ("time_ns", "min"), ("time_ns", "last")]
    for row in pa.table(batch).group_by("file", use_threads=False).aggregate(aggregates).to_pylist():
        figures = (row[f"{name}_{how}"] for name, how in aggregates)
        progress.write(FILE_PROGRESS, (), FileProgress(row["file"], _file_id(row["file"]), *figures))
    frames = map_texts(batch["file"], _file_id) << FRAME_BITS | batch["frame"].to_numpy()
    for name, column in (("frame", pa.array(frames)), ("file", labels(frames * 0, [""]))):
        batch = batch.set_column(batch.schema.get_field_index(name), name, column)
    return batch
