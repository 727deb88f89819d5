"""Runs the pipeline once for each packet DataFrame and window, however many tables are asked of it."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Final
from weakref import WeakKeyDictionary

import pyarrow as pa
from pyspark.sql import DataFrame, functions

from pubsub_udp.analysis.corrected_times import with_corrected_time
from pubsub_udp.analysis.decoding.schema import PACKETS
from pubsub_udp.analysis.measurement import Clocks, Measurement, measure
from pubsub_udp.analysis.on_spark import SparkPipeline, in_schema, schema_of
from pubsub_udp.analysis.pipeline import EXTRACTED
from pubsub_udp.analysis.shipping import ship_code
from pubsub_udp.analysis.spark_types import from_arrow_schema
from pubsub_udp.analysis.stages.extract import UNUSED_COLUMNS, extract_tables
from pubsub_udp.analysis.timeline import Interval, Span, Timeline, check_times
from pubsub_udp.errors import InvalidArgument

_Window = tuple[float | None, float | None, Interval | None]
_known: Final[WeakKeyDictionary[DataFrame, dict[_Window, Measurement[SparkPipeline]]]] = WeakKeyDictionary()
# The first release's rows end before this column, and users may have stored them.
_FIRST_ADDED: Final = PACKETS.get_field_index("compact")
_BATCHES_AT_ONCE: Final = 12


def measured(
    packets: DataFrame,
    since: float | None = None,
    until: float | None = None,
    interval: Interval | None = None,
) -> Measurement[SparkPipeline]:
    check_times(since, until, interval)
    known = _known.setdefault(packets, {})
    for (its_since, its_until, its_interval), measurement in known.items():
        if (its_since, its_until) == (since, until) and interval in (None, its_interval):
            return measurement
    rows = _needed_columns(packets)
    ship_code(packets.sparkSession)
    known[since, until, interval] = measure(
        partial(_start, rows), partial(_span, rows), since, until, interval
    )
    return known[since, until, interval]


def _needed_columns(packets: DataFrame) -> DataFrame:
    if packets.isStreaming:
        raise InvalidArgument("the metrics need a whole capture: store the stream's rows, and read those")
    present = set(packets.columns)
    is_of_first_release = present.isdisjoint(PACKETS.names[_FIRST_ADDED:])
    needed = PACKETS.names[:_FIRST_ADDED] if is_of_first_release else PACKETS.names
    if missing := [name for name in needed if name not in present | UNUSED_COLUMNS]:
        raise InvalidArgument(f"the packets lack columns of read_packets: {', '.join(missing)}")
    return packets.select(
        [
            functions.col(field.name)
            if field.name in present
            else functions.lit(None).cast(field.dataType).alias(field.name)
            for field in from_arrow_schema(PACKETS).fields
            if field.name not in UNUSED_COLUMNS
        ]
    )


def _start(packets: DataFrame, timeline: Timeline) -> SparkPipeline:
    schema = from_arrow_schema(schema_of(EXTRACTED))
    return SparkPipeline(packets.mapInArrow(partial(_extract, timeline), schema), timeline)


def _extract(timeline: Timeline, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return in_schema(schema_of(EXTRACTED), extract_tables(timeline, enlarged(batches)))


def enlarged(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Join Spark's batches of 10,000 rows, because each costs some work for every connection in it."""
    remaining = iter(batches)
    while some := list(islice(remaining, _BATCHES_AT_ONCE)):
        yield from pa.Table.from_batches(some).combine_chunks().to_batches()


def _span(packets: DataFrame, clocks: Clocks) -> Span:
    ends = functions.min("corrected_ns"), functions.max("corrected_ns")
    ((first_ns, last_ns),) = with_corrected_time(packets, clocks).agg(*ends).collect()
    return first_ns or 0, last_ns or 0
