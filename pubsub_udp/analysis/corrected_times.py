"""Applies the files' clock corrections to a packet DataFrame, as `FileClock.corrected` does to arrays."""

from collections.abc import Mapping
from typing import Final

from pyspark.sql import DataFrame
from pyspark.sql import functions as f

from pubsub_udp.analysis.timeline import FileClock

_CLOCKS: Final = (
    "file string, steps array<struct<frame: long, ns: long>>, offset_ns long, drift double, measured_ns long"
)


def with_corrected_time(packets: DataFrame, clocks: Mapping[str, FileClock]) -> DataFrame:
    """Return the packets with one more column, `corrected_ns`."""
    if not clocks:
        return packets.withColumn("corrected_ns", f.col("time_ns"))
    rows = [
        (file, list(each.steps), each.offset_ns, each.drift / (1 + each.drift), each.time_ns)
        for file, each in clocks.items()
    ]
    joined = packets.join(f.broadcast(packets.sparkSession.createDataFrame(rows, _CLOCKS)), "file", "left")
    passed = f.filter("steps", lambda step: step["frame"] <= f.col("frame"))
    shifted_ns = f.aggregate(passed, f.col("time_ns") - f.col("offset_ns"), lambda ns, step: ns - step["ns"])
    drifted_ns = ((shifted_ns - f.col("measured_ns")) * f.col("drift")).cast("long")
    return joined.select(
        *packets.columns, f.coalesce(shifted_ns - drifted_ns, "time_ns").alias("corrected_ns")
    )
