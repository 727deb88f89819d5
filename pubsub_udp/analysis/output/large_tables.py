"""Writes the tables that have a row for each packet, datagram, message or event, which Spark does."""

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Final

from pyspark.sql import DataFrame

from pubsub_udp.analysis.cached import measured
from pubsub_udp.analysis.corrected_times import with_corrected_time
from pubsub_udp.analysis.dataframes import datagrams, events, messages
from pubsub_udp.analysis.session import spark_session
from pubsub_udp.analysis.source import Paths, input_size, inspect_files, packets_of
from pubsub_udp.errors import CaptureError


def _packets(packets: DataFrame, *, since: float | None, until: float | None) -> DataFrame:
    """Return the packets in the window, which goes by corrected clocks. They keep their files' own times."""
    if since is None and until is None:
        return packets
    timeline = measured(packets, since, until).pipeline.timeline
    rows = with_corrected_time(packets, timeline.clocks)
    if timeline.since_ns is not None:
        rows = rows.where(rows["corrected_ns"] >= timeline.since_ns)
    if timeline.until_ns is not None:
        rows = rows.where(rows["corrected_ns"] < timeline.until_ns)
    return rows.drop("corrected_ns")


_TABLES: Final[dict[str, Callable[..., DataFrame]]] = {
    "packets": _packets,
    "datagrams": datagrams,
    "messages": messages,
    "events": events,
}


def write_large_tables(
    paths: Paths,
    folder: Path,
    names: Sequence[str],
    since: float | None,
    until: float | None,
    ports: Sequence[int],
    master: str | None,
    conf: Mapping[str, str],
) -> None:
    """Each becomes a folder of Parquet files, and replaces an earlier one once it is whole."""
    files = [file for file in inspect_files(paths) if not file.problem]
    try:
        with (
            spark_session(master, conf, input_size(files), for_rows=True) as spark,
            tempfile.TemporaryDirectory(prefix=".", dir=folder.resolve()) as drafts,
        ):
            packets = packets_of(spark, files, ports)
            for name in dict.fromkeys(names):
                draft, target = Path(drafts, name), folder / f"{name}.parquet"
                table = _TABLES[name](packets, since=since, until=until)
                table.write.parquet(f"file://{draft}")
                if not any(draft.glob("*.parquet")):
                    raise CaptureError(f"cannot write {target}: Spark's executors do not share that folder")
                if target.exists():
                    shutil.move(target, Path(drafts, f"earlier {name}"))
                draft.replace(target)
    except OSError as error:
        raise CaptureError(f"cannot write to {folder}: {error.strerror or error}") from error
