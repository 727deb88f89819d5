"""Reads capture files as Spark DataFrames. The driver reads only file headers; executors read the splits."""

import os
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Final

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from pubsub_udp.analysis.decoding.reader import SplitReader
from pubsub_udp.analysis.decoding.schema import PACKETS
from pubsub_udp.analysis.deployment import default_parallelism
from pubsub_udp.analysis.shipping import ship_code
from pubsub_udp.analysis.spark_types import from_arrow_schema
from pubsub_udp.capture.files import CaptureFile
from pubsub_udp.capture.inputs import find_captures
from pubsub_udp.capture.splits import Extent, Split, plan_splits, survey
from pubsub_udp.errors import CaptureError, InvalidArgument

MIN_SPLIT: Final = 32 << 20
MAX_SPLIT: Final = 256 << 20
_TASKS_PER_CORE: Final = 4
_COMPRESSION: Final = 10
_MAX_SURVEY_THREADS: Final = 8  # Each holds a chunk of a file in the driver's memory.
_EXTENTS: Final = pa.schema([("split", pa.int64()), ("extent", pa.binary())])

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def read_packets(
    spark: SparkSession,
    paths: Paths,
    *,
    ports: Sequence[int] = (),
    split_size: int | None = None,
) -> DataFrame:
    """Return a row for each packet of either dialect.

    Warns of each file that cannot be read, and raises CaptureError if none can."""
    return packets_in(spark, split_files(spark, readable_files(paths), split_size), ports)


def packets_in(spark: SparkSession, splits: Sequence[Split], ports: Sequence[int]) -> DataFrame:
    return map_splits(spark, splits, lambda _, split: packet_batches(split, ports), PACKETS)


def packet_batches(split: Split, ports: Sequence[int]) -> Iterator[pa.RecordBatch]:
    return (batch.cast(PACKETS) for batch in SplitReader(split, ports))


def readable_files(paths: Paths) -> list[CaptureFile]:
    """Return the files that can be read, and warn of the others. Raise CaptureError if none can."""
    files = inspect_files(paths)
    require_readable(files)
    for problem in _problems(files):
        warnings.warn(problem, stacklevel=3)
    return [file for file in files if not file.problem]


def inspect_files(paths: Paths) -> list[CaptureFile]:
    """Return the files that paths, folders, patterns and URLs stand for. Read only their headers."""
    texts = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not texts:
        raise InvalidArgument("no capture file was given")
    return find_captures(texts)


def input_size(files: Sequence[CaptureFile]) -> int:
    """Return roughly how many bytes the files hold, since a compressed one does not say."""
    return sum(file.size * (_COMPRESSION if file.codec else 1) for file in files)


def require_readable(files: Sequence[CaptureFile]) -> None:
    if all(file.problem for file in files):
        raise CaptureError("; ".join(_problems(files)))


def split_files(spark: SparkSession, files: Sequence[CaptureFile], split_size: int | None) -> list[Split]:
    if split_size is None:
        split_size = default_split_size(files, default_parallelism(spark))
    check_split_size(split_size)
    return plan_splits(files, split_size, partial(_survey_on_executors, spark))


def default_split_size(files: Sequence[CaptureFile], parallelism: int) -> int:
    fair_share = sum(file.size for file in files) // (parallelism * _TASKS_PER_CORE) + 1
    return min(max(fair_share, MIN_SPLIT), MAX_SPLIT)


def check_split_size(split_size: int | None) -> None:
    if split_size is not None and split_size < 1:
        raise InvalidArgument(f"the split size must be at least 1 byte, not {split_size}")


def share_out(splits: Sequence[Split], parallelism: int) -> list[range]:
    """Return the positions of each task's splits. Tiny splits share a task, since starting one costs more."""
    full_splits = sum(split.end - split.start for split in splits) // MIN_SPLIT
    tasks = max(1, min(len(splits), max(full_splits + 1, parallelism)))
    return [range(task * len(splits) // tasks, (task + 1) * len(splits) // tasks) for task in range(tasks)]


def map_splits(
    spark: SparkSession,
    splits: Sequence[Split],
    read: Callable[[int, Split], Iterable[pa.RecordBatch]],
    schema: pa.Schema,
) -> DataFrame:
    """Run `read` on the executors with each split and its position."""
    ship_code(spark)

    def task(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for position in batch["id"].to_pylist():
                yield from read(position, splits[position])

    tasks = len(share_out(splits, default_parallelism(spark)))
    return spark.range(0, len(splits), 1, tasks).mapInArrow(task, from_arrow_schema(schema))


def _problems(files: Sequence[CaptureFile]) -> list[str]:
    return [f"{file.path}: {file.problem}" for file in files if file.problem]


def survey_on_driver(splits: Sequence[Split]) -> list[Extent]:
    """Survey in threads, where there is no Spark, or where it is planning and cannot start a job."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_SURVEY_THREADS)) as pool:
        return list(pool.map(survey, splits))


def _survey_on_executors(spark: SparkSession, splits: Sequence[Split]) -> list[Extent]:
    def report(position: int, split: Split) -> Iterator[pa.RecordBatch]:
        yield pa.RecordBatch.from_pylist(
            [{"split": position, "extent": pickle.dumps(survey(split))}], _EXTENTS
        )

    rows = map_splits(spark, splits, report, _EXTENTS).collect()
    return [pickle.loads(row["extent"]) for row in sorted(rows, key=lambda row: row["split"])]
