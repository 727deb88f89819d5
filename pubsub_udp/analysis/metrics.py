"""The metrics, as functions from the packet DataFrame to a small one."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Final

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_schema

from pubsub_udp.analysis.parcels import ADDRESS, PARCELS, Notes, Outbox, read_notes, run_steps, unpack
from pubsub_udp.analysis.shipping import ship_code
from pubsub_udp.analysis.steps import tables
from pubsub_udp.analysis.steps.evidence import gather_evidence
from pubsub_udp.analysis.steps.loss import Counts
from pubsub_udp.analysis.steps.pipeline import ALL_ROUNDS, LINK_ROUNDS, Rounds

_PERCENTILES: Final = pa.struct([(name, pa.float64()) for name in ("p50", "p90", "p99", "max")])
LINKS: Final = pa.schema(
    [
        *((name, pa.string()) for name in ("src", "dst", "connection", "client", "dialect")),
        *((name, pa.int64()) for name in Counts.__annotations__),
        ("rtt_ms", _PERCENTILES),
    ]
)
TOPICS: Final = pa.schema(
    [
        ("name", pa.string()),
        *((name, pa.int64()) for name in ("published", "delivered", "undelivered")),
        ("latency_ms", _PERCENTILES),
    ]
)


def links(packets: DataFrame) -> DataFrame:
    """A row for each direction of each connection. Its counts are datagrams."""
    return _results(run_rounds(_evidence(packets), LINK_ROUNDS), tables.LINK_RESULTS, LINKS)


def topics(packets: DataFrame) -> DataFrame:
    """A row for each topic. Its counts are messages."""
    return _results(run_rounds(_evidence(packets), ALL_ROUNDS), tables.TOPIC_RESULTS, TOPICS)


def evidence_of(packets: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    outbox = Outbox()
    for batch in packets:
        gather_evidence(batch, outbox)
        yield from outbox.drain()


def run_rounds(parcels: DataFrame, rounds: Rounds) -> DataFrame:
    """Takes the evidence through the steps, and returns the parcels of results."""
    for steps in rounds:
        gathered = parcels.repartition(*ADDRESS).sortWithinPartitions(*ADDRESS)
        parcels = gathered.mapInArrow(partial(run_steps, steps), from_arrow_schema(PARCELS))
    return parcels.where(parcels["step"] == tables.RESULTS)


def _evidence(packets: DataFrame) -> DataFrame:
    ship_code(packets.sparkSession)
    return packets.mapInArrow(evidence_of, from_arrow_schema(PARCELS))


def _results(parcels: DataFrame, table: Notes[dict[str, Any]], schema: pa.Schema) -> DataFrame:
    def open_parcels(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            yield pa.RecordBatch.from_pylist(list(read_notes(table, unpack([batch]))), schema)

    return parcels.mapInArrow(open_parcels, from_arrow_schema(schema))
