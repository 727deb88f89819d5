"""Builds the tables of datagrams, messages and connection events from the packet DataFrame."""

from enum import Enum
from itertools import chain

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as f

from pubsub_udp.analysis import results
from pubsub_udp.analysis.cached import measured
from pubsub_udp.analysis.keys import NEVER
from pubsub_udp.analysis.on_spark import SparkPipeline
from pubsub_udp.analysis.stamps import PERIOD_NS


def datagrams(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """Return a row for each numbered datagram of each link, with its fate and its delay.

    Lost ones have rows too."""
    return datagrams_in(measured(packets, since, until).pipeline)


def datagrams_in(pipeline: SparkPipeline) -> DataFrame:
    links, files = pipeline.table(results.LINK_ENDS), pipeline.table(results.FLOW_FILES).distinct()
    offset_ns = f.col("offset_ns") + (f.col("drift") * (f.col("time_ns") - f.col("offset_at_ns"))).cast(
        "long"
    )
    delay_ns = f.pmod(f.col("raw_delay_ns") - offset_ns + PERIOD_NS // 2, PERIOD_NS) - PERIOD_NS // 2
    is_timed = (
        f.col("captured") & (f.col("fate") == int(results.Fate.ARRIVED)) & (f.col("raw_delay_ns") != NEVER)
    )
    return (
        pipeline.table(results.DATAGRAMS)
        .join(f.broadcast(links), ["connection", "from_listener"])
        .where(f.col("number") >= f.col("lowest"))
        .join(f.broadcast(files), "flow", "left")
        .select(
            _hexadecimal("connection"),
            *("from_listener", "client", "src", "dst", "number"),
            _word("fate", results.Fate),
            *("captured", "retransmission", "reordered", "repaired", "file"),
            f.when(f.col("captured"), f.col("frame")).alias("frame"),
            "time_ns",
            f.when(is_timed & offset_ns.isNotNull(), f.greatest(delay_ns, f.lit(0)) / 1e6).alias("delay_ms"),
        )
    )


def messages(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """Return a row for each message and subscription that received it, with the latency and its parts."""
    return messages_in(measured(packets, since, until).pipeline)


def messages_in(pipeline: SparkPipeline) -> DataFrame:
    classic = pipeline.table(results.CLASSIC_DELIVERIES)
    deliveries = _numbered_deliveries(pipeline).unionByName(classic, allowMissingColumns=True)
    latency_ns = f.when(f.col("latency_ns") >= 0, f.col("latency_ns"))
    return deliveries.select(
        *("topic", "publisher", "stream", "index", "subscriber", "connection"),
        (f.col("received_ns") - latency_ns).alias("published_ns"),
        "received_ns",
        *map(_milliseconds, results.DURATIONS),
    )


def events(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """Return a row for each event of a connection, such as its start, its end, a new address or a gap."""
    return measured(packets, since, until).pipeline.table(results.EVENTS)


def _numbered_deliveries(pipeline: SparkPipeline) -> DataFrame:
    clients = pipeline.table(results.LINK_ENDS).select("connection", f.col("client").alias("subscriber"))
    return (
        pipeline.table(results.DELIVERIES)
        .join(f.broadcast(pipeline.table(results.STREAMS)), "stream")
        .join(f.broadcast(clients.distinct()), "connection", "left")
        .withColumn("connection", _hexadecimal("connection"))
        .withColumn("index", f.explode(f.sequence("first", "last")))
    )


def _hexadecimal(name: str) -> Column:
    return f.lower(f.lpad(f.hex(name), 16, "0")).alias(name)


def _word(name: str, codes: type[Enum]) -> Column:
    words = chain.from_iterable((code.value, code.name.lower()) for code in codes)
    return f.create_map(*map(f.lit, words))[f.col(name).cast("int")].alias(name)


def _milliseconds(name: str) -> Column:
    ns = f.col(name)
    return f.when(ns == NEVER, float("inf")).when(ns >= 0, ns / 1e6).alias(name.removesuffix("_ns") + "_ms")
