"""The metrics and the table of messages, as functions of the packet DataFrame.

`since` and `until` are seconds from the first packet or, from 10**12 up, nanoseconds since the epoch. Unlike
a filter on `time_ns`, they keep the names of clients and topics that were given outside the window.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Final, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, functions

from pubsub_udp.analysis import results
from pubsub_udp.analysis.grouping import NEVER
from pubsub_udp.analysis.parcels import PARCELS, unpack
from pubsub_udp.analysis.shipping import ship_code
from pubsub_udp.analysis.shuffle import run_round, run_rounds
from pubsub_udp.analysis.spark_types import from_arrow_schema
from pubsub_udp.analysis.steps.evidence import evidence_of
from pubsub_udp.analysis.steps.pipeline import DELIVERY_ROUNDS, LINK_ROUNDS, TOTAL_ROUNDS
from pubsub_udp.analysis.timeline import Interval, Span, Timeline, check_times, plan_timeline

_DELIVERIES: Final = pa.schema([(name, pa.int64()) for name in results.DELIVERIES.dtype.names or ()])


class _Measured(NamedTuple):
    """Both DataFrames are cached, so that further metrics of the same packets decode and shuffle nothing."""

    timeline: Timeline
    passages: DataFrame  # the parcels that the links' steps have made
    totals: DataFrame


_Window = tuple[float | None, float | None, Interval | None]
_measured: Final[WeakKeyDictionary[DataFrame, dict[_Window, _Measured]]] = WeakKeyDictionary()


def links(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """A row for each direction of each connection. Its counts are datagrams."""
    return _open(_measure(packets, since, until), results.LINKS)


def topics(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """A row for each topic. Its counts are messages."""
    return _open(_measure(packets, since, until), results.TOPICS)


def publishers(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """A row for each topic and publisher."""
    return _open(_measure(packets, since, until), results.PUBLISHERS)


def hops(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """A row for each topic, and each step from broker to broker that its messages took."""
    return _open(_measure(packets, since, until), results.HOPS)


def intervals(
    packets: DataFrame, interval: Interval = "auto", *, since: float | None = None, until: float | None = None
) -> DataFrame:
    """A row for each interval, of so many seconds, that has traffic."""
    return _open(_measure(packets, since, until, interval), results.INTERVALS)


def clocks(packets: DataFrame) -> DataFrame:
    """A row for each file whose clock can be compared with another file's."""
    return _open(_measure(packets), results.CLOCKS)


def align_clocks(packets: DataFrame) -> DataFrame:
    """The same packets, with `time_ns` by the clock of each file's reference."""
    offsets = clocks(packets).select(
        "file",
        functions.round(functions.col("offset_ms") * 1e6).cast("long").alias("offset_ns"),
        (functions.col("drift_ppm") / (1e6 + functions.col("drift_ppm"))).alias("drift"),
        functions.col("time_ns").alias("measured_ns"),
    )
    joined = packets.join(functions.broadcast(offsets), "file", "left")
    shifted_ns = functions.col("time_ns") - functions.col("offset_ns")
    drifted_ns = ((shifted_ns - functions.col("measured_ns")) * functions.col("drift")).cast("long")
    time_ns = functions.coalesce(shifted_ns - drifted_ns, functions.col("time_ns"))
    return joined.withColumn("time_ns", time_ns).select(packets.columns)


def messages(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """A row for each message and each subscription that received it, with the latency and its parts."""
    measured = _measure(packets, since, until)
    parcels = run_rounds(measured.passages, DELIVERY_ROUNDS, measured.timeline)
    deliveries = parcels.where(parcels["table"] == results.DELIVERIES.name).mapInArrow(
        _open_deliveries, from_arrow_schema(_DELIVERIES)
    )
    streams = _open(measured, results.STREAMS).withColumnRenamed("publisher", "publisher_name")
    clients = _open(measured, results.LINKS).select("connection", "client").distinct()
    latency_ns = functions.when(functions.col("latency") >= 0, functions.col("latency"))
    return (
        deliveries.withColumn(
            "connection", functions.lower(functions.lpad(functions.hex("connection"), 16, "0"))
        )
        .join(functions.broadcast(streams), "stream")
        .join(functions.broadcast(clients), "connection", "left")
        .select(
            "topic",
            functions.col("publisher_name").alias("publisher"),
            "stream",
            functions.explode(functions.sequence("first", "last")).alias("index"),
            functions.col("client").alias("subscriber"),
            "connection",
            (functions.col("received_ns") - latency_ns).alias("published_ns"),
            "received_ns",
            *map(_milliseconds, results.DURATIONS),
        )
    )


def _milliseconds(name: str) -> Column:
    ns = functions.col(name)
    return functions.when(ns == int(NEVER), float("inf")).when(ns >= 0, ns / 1e6).alias(f"{name}_ms")


def _open_deliveries(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        rows = np.frombuffer(b"".join(batch["content"].to_pylist()), results.DELIVERIES.dtype)
        yield pa.RecordBatch.from_arrays([rows[name] for name in _DELIVERIES.names], schema=_DELIVERIES)


def _measure(
    packets: DataFrame,
    since: float | None = None,
    until: float | None = None,
    interval: Interval | None = None,
) -> _Measured:
    def find_span() -> Span:
        ((first_ns, last_ns),) = packets.agg(functions.min("time_ns"), functions.max("time_ns")).collect()
        return first_ns or 0, last_ns or 0

    check_times(since, until, interval)
    known = _measured.setdefault(packets, {})
    for (its_since, its_until, its_interval), measured in known.items():
        if (its_since, its_until) == (since, until) and interval in (None, its_interval):
            return measured
    timeline = plan_timeline(since, until, interval, find_span, {})
    ship_code(packets.sparkSession)
    passages = packets.mapInArrow(partial(evidence_of, timeline), from_arrow_schema(PARCELS))
    for steps in LINK_ROUNDS:
        passages = run_round(passages, steps, timeline)
    passages = passages.cache()
    known[since, until, interval] = _Measured(
        timeline, passages, run_rounds(passages, TOTAL_ROUNDS, timeline).cache()
    )
    return known[since, until, interval]


def _open(measured: _Measured, section: results.Section) -> DataFrame:
    def open_parcels(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            yield pa.RecordBatch.from_pylist(section.rows(unpack([batch])), section.schema)

    return measured.totals.mapInArrow(open_parcels, from_arrow_schema(section.schema))
