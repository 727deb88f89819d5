"""Builds the report's lists from the packet DataFrame.

`since` and `until` are seconds from the first packet or, from 10**12 up, nanoseconds since the epoch. Unlike
a filter on `time_ns`, they keep the names of clients and topics that were given outside the window."""

import pyarrow as pa
from pyspark.sql import DataFrame

from pubsub_udp.analysis import results
from pubsub_udp.analysis.cached import measured
from pubsub_udp.analysis.corrected_times import with_corrected_time
from pubsub_udp.analysis.measurement import without_offsets
from pubsub_udp.analysis.timeline import Interval


def verdicts(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """Return a row for each incident, with its cause. `rank` is 1 for the worst."""
    return measured(packets, since, until).pipeline.table(results.VERDICTS)


def subscribers(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """Return a row for each client that was sent messages, over all its connections."""
    return measured(packets, since, until).pipeline.table(results.SUBSCRIBERS)


def links(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """Return a row for each direction of each connection. Its counts are datagrams."""
    return measured(packets, since, until).pipeline.table(results.LINKS)


def topics(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """Return a row for each topic. Its counts are messages."""
    return measured(packets, since, until).pipeline.table(results.TOPICS)


def publishers(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """Return a row for each topic and publisher."""
    return measured(packets, since, until).pipeline.table(results.PUBLISHERS)


def hops(packets: DataFrame, *, since: float | None = None, until: float | None = None) -> DataFrame:
    """Return a row for each topic, and each step from broker to broker that its messages took."""
    return measured(packets, since, until).pipeline.table(results.HOPS)


def intervals(
    packets: DataFrame, interval: Interval = "auto", *, since: float | None = None, until: float | None = None
) -> DataFrame:
    """Return a row for each interval that has traffic. `interval` is their length in seconds."""
    return measured(packets, since, until, interval).pipeline.table(results.INTERVALS)


def clocks(packets: DataFrame) -> DataFrame:
    """Return a row for each file whose clock can be compared with another file's."""
    rows = measured(packets).clocks
    return packets.sparkSession.createDataFrame(pa.Table.from_pylist(rows, results.SCHEMAS["clocks"]))


def align_clocks(packets: DataFrame) -> DataFrame:
    """Return the packets with `time_ns` by the clock of each file's reference, and without clock steps."""
    found = measured(packets)
    aligned = with_corrected_time(packets, without_offsets(found.corrections, found.clocks))
    return aligned.withColumn("time_ns", aligned["corrected_ns"]).drop("corrected_ns")
