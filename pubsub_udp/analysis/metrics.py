"""The metrics, as functions from the packet DataFrame to a small one.

`since` and `until` are seconds from the first packet or, from 10**12 up, nanoseconds since the epoch. Unlike
a filter on `time_ns`, they keep the names of clients and topics that were given outside the window.
"""

from collections.abc import Iterable, Iterator
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame, functions

from pubsub_udp.analysis import results
from pubsub_udp.analysis.parcels import PARCELS, unpack
from pubsub_udp.analysis.shipping import ship_code
from pubsub_udp.analysis.shuffle import run_rounds
from pubsub_udp.analysis.spark_types import from_arrow_schema
from pubsub_udp.analysis.steps.evidence import evidence_of
from pubsub_udp.analysis.steps.pipeline import ALL_ROUNDS, CLOCK_ROUNDS, LINK_ROUNDS, Rounds
from pubsub_udp.analysis.timeline import Interval, Span, plan_timeline


def links(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """A row for each direction of each connection. Its counts are datagrams."""
    return _open(_measure(packets, LINK_ROUNDS, since, until), results.LINKS)


def topics(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """A row for each topic. Its counts are messages."""
    return _open(_measure(packets, ALL_ROUNDS, since, until), results.TOPICS)


def publishers(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """A row for each topic and publisher."""
    return _open(_measure(packets, ALL_ROUNDS, since, until), results.PUBLISHERS)


def hops(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """A row for each topic, and each step from broker to broker that its messages took."""
    return _open(_measure(packets, ALL_ROUNDS, since, until), results.HOPS)


def intervals(
    packets: DataFrame, interval: Interval = "auto", *, since: float | None = None, until: float | None = None
) -> DataFrame:
    """A row for each interval, of so many seconds, that has traffic."""
    parcels = _measure(packets, ALL_ROUNDS, since, until, interval)
    return _open(parcels, results.INTERVALS)


def clocks(packets: DataFrame) -> DataFrame:
    """A row for each file whose clock can be compared with another file's."""
    return _open(_measure(packets, CLOCK_ROUNDS), results.CLOCKS)


def align_clocks(packets: DataFrame) -> DataFrame:
    """The same packets, with `time_ns` by the clock of each file's reference."""
    offset_ns = functions.round(functions.col("offset_ms") * 1e6).cast("long")
    offsets = clocks(packets).select("file", offset_ns.alias("offset_ns"))
    joined = packets.join(functions.broadcast(offsets), "file", "left")
    time_ns = functions.col("time_ns") - functions.coalesce("offset_ns", functions.lit(0))
    return joined.withColumn("time_ns", time_ns).select(packets.columns)


def _measure(
    packets: DataFrame,
    rounds: Rounds,
    since: float | None = None,
    until: float | None = None,
    interval: Interval | None = None,
) -> DataFrame:
    def find_span() -> Span:
        ((first_ns, last_ns),) = packets.agg(functions.min("time_ns"), functions.max("time_ns")).collect()
        return first_ns or 0, last_ns or 0

    timeline = plan_timeline(since, until, interval, find_span, {})
    ship_code(packets.sparkSession)
    evidence = packets.mapInArrow(partial(evidence_of, timeline), from_arrow_schema(PARCELS))
    return run_rounds(evidence, rounds, timeline)


def _open(parcels: DataFrame, section: results.Section) -> DataFrame:
    def open_parcels(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            yield pa.RecordBatch.from_pylist(section.rows(unpack([batch])), section.schema)

    return parcels.mapInArrow(open_parcels, from_arrow_schema(section.schema))
