"""Writes the tables that have a row for each packet, datagram, message or event, which Spark does."""

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Final

from pyspark.sql import DataFrame

from pubsub_udp.analysis.dataframes import datagrams, events, messages
from pubsub_udp.analysis.session import spark_session
from pubsub_udp.analysis.source import Paths, inspect_files, packets_of
from pubsub_udp.errors import CaptureError


def _packets(packets: DataFrame, *, since: int | None, until: int | None) -> DataFrame:
    packets = packets if since is None else packets.where(packets["time_ns"] >= since)
    return packets if until is None else packets.where(packets["time_ns"] < until)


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
    window: Mapping[str, int | None],
    ports: Sequence[int],
    master: str | None,
    conf: Mapping[str, str],
) -> None:
    """Each becomes a folder of Parquet files, and replaces an earlier one once it is whole."""
    files = [file for file in inspect_files(paths) if not file.problem]
    try:
        with (
            spark_session(master, conf, sum(file.size for file in files), for_rows=True) as spark,
            tempfile.TemporaryDirectory(prefix=".", dir=folder.resolve()) as drafts,
        ):
            packets = packets_of(spark, files, ports)
            for name in dict.fromkeys(names):
                draft, target = Path(drafts, name), folder / f"{name}.parquet"
                table = _TABLES[name](packets, since=window["since_ns"], until=window["until_ns"])
                table.write.parquet(f"file://{draft}")
                if not any(draft.glob("*.parquet")):
                    raise CaptureError(f"cannot write {target}: Spark's executors do not share that folder")
                if target.exists():
                    shutil.move(target, Path(drafts, f"earlier {name}"))
                draft.replace(target)
    except OSError as error:
        raise CaptureError(f"cannot write to {folder}: {error.strerror or error}") from error
