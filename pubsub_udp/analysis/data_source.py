"""The `pubsub_udp` format of `spark.read` and `spark.readStream`, as a Python data source."""

import os
from collections.abc import Iterator
from typing import Any, ClassVar

import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql.datasource import DataSource, DataSourceReader, InputPartition
from pyspark.sql.types import StructType

from pubsub_udp.analysis.decoding.schema import PACKETS
from pubsub_udp.analysis.deployment import default_parallelism
from pubsub_udp.analysis.shipping import reduce_with_code, ship_code
from pubsub_udp.analysis.source import (
    default_split_size,
    packet_batches,
    readable_files,
    share_out,
    survey_on_driver,
)
from pubsub_udp.analysis.source_options import Registration, SourceOptions
from pubsub_udp.analysis.spark_types import from_arrow_schema
from pubsub_udp.analysis.streaming.reader import PacketStreamReader
from pubsub_udp.capture.splits import plan_splits
from pubsub_udp.errors import InvalidArgument


def register(spark: SparkSession) -> None:
    """Add the format `pubsub_udp` to the session. It gives the rows of `read_packets`."""
    ship_code(spark)

    # Spark pickles a local class with its attributes, which is how they reach the planning process.
    class RegisteredSource(PacketSource):
        registration = Registration(os.getcwd(), default_parallelism(spark))

    spark.dataSource.register(RegisteredSource)


class PacketSource(DataSource):
    registration: ClassVar[Registration]

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_with_code(type(self), self.options)

    @classmethod
    def name(cls) -> str:
        return "pubsub_udp"

    def schema(self) -> StructType:
        SourceOptions.parse(self.options)  # A wrong option then fails in load(), and not in the first action.
        return from_arrow_schema(PACKETS)

    def reader(self, schema: StructType) -> "PacketReader":
        self._check_schema(schema)
        return PacketReader(SourceOptions.parse(self.options), self.registration)

    def streamReader(self, schema: StructType) -> PacketStreamReader:
        self._check_schema(schema)
        return PacketStreamReader(SourceOptions.parse(self.options), self.registration)

    def _check_schema(self, schema: StructType) -> None:
        if schema.simpleString() != self.schema().simpleString():
            raise InvalidArgument("the pubsub_udp format has fixed columns: use select(), not schema()")


class PacketReader(DataSourceReader):
    def __init__(self, options: SourceOptions, registration: Registration) -> None:
        self._options = options
        self._registration = registration

    def partitions(self) -> list[InputPartition]:
        with self._registration.in_working_directory():
            files = readable_files(self._options.paths)
        parallelism = self._registration.parallelism
        split_size = self._options.split_size or default_split_size(files, parallelism)
        splits = plan_splits(files, split_size, survey_on_driver)
        return [InputPartition([splits[place] for place in task]) for task in share_out(splits, parallelism)]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        for split in partition.value:
            yield from packet_batches(split, self._options.ports)
