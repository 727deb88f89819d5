"""Tells where a Spark session runs: in this process's own Java, on a cluster, or behind Spark Connect."""

from pyspark.sql import SparkSession, functions


def is_local(master: str) -> bool:
    return master.partition("[")[0] == "local"


def is_connect(spark: SparkSession) -> bool:
    return not hasattr(spark, "sparkContext")


def runs_locally(spark: SparkSession) -> bool:
    return not is_connect(spark) and is_local(str(spark.sparkContext.master))


def default_parallelism(spark: SparkSession) -> int:
    """Return how many tasks Spark runs at once."""
    if not is_connect(spark):
        return spark.sparkContext.defaultParallelism
    # Spark Connect has no call for this. But a range has that many partitions, and its last is never empty.
    ((last_partition,),) = spark.range(1).select(functions.spark_partition_id()).collect()
    return int(last_partition) + 1
