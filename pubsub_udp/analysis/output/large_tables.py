"""Has Spark write the tables that have a row for each packet, datagram or message."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pyspark.sql import DataFrame

from pubsub_udp.analysis.corrected_times import with_corrected_time
from pubsub_udp.analysis.dataframes import datagrams_in, messages_in
from pubsub_udp.analysis.on_spark import SparkPipeline
from pubsub_udp.analysis.progress import OnProgress, watched
from pubsub_udp.analysis.report import Analysis
from pubsub_udp.analysis.source import packets_in
from pubsub_udp.analysis.timeline import Timeline
from pubsub_udp.errors import CaptureError


def write_large_tables(
    analysis: Analysis, folder: Path, names: Sequence[str], ports: Sequence[int], on_progress: OnProgress
) -> None:
    """Write each named table as a folder of Parquet files, which replaces an earlier one once it is whole."""
    pipeline = analysis.pipeline
    assert isinstance(pipeline, SparkPipeline)
    tables = {
        "packets": lambda: _in_window(packets_in(pipeline.spark, analysis.splits, ports), pipeline.timeline),
        "datagrams": lambda: datagrams_in(pipeline),
        "messages": lambda: messages_in(pipeline),
    }
    try:
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.resolve()) as drafts:
            for name in dict.fromkeys(names):
                draft, target, table = Path(drafts, name), folder / f"{name}.parquet", tables[name]()
                with watched(pipeline.spark, on_progress, f"writing {name}"):
                    table.write.parquet(f"file://{draft}")
                if not any(draft.glob("*.parquet")):
                    raise CaptureError(f"cannot write {target}: Spark's executors do not share that folder")
                if target.exists():
                    shutil.move(target, Path(drafts, f"earlier {name}"))
                draft.replace(target)
    except OSError as error:
        raise CaptureError(f"cannot write to {folder}: {error.strerror or error}") from error


def _in_window(packets: DataFrame, timeline: Timeline) -> DataFrame:
    """Return the packets in the window, which goes by corrected clocks. They keep their files' own times."""
    rows = with_corrected_time(packets, timeline.clocks)
    if timeline.since_ns is not None:
        rows = rows.where(rows["corrected_ns"] >= timeline.since_ns)
    if timeline.until_ns is not None:
        rows = rows.where(rows["corrected_ns"] < timeline.until_ns)
    return rows.drop("corrected_ns")
