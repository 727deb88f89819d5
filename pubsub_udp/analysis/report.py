"""The whole analysis as one JSON document."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Final, Literal

import pyarrow as pa

from pubsub_udp.analysis.decoding.reader import SplitReader
from pubsub_udp.analysis.metrics import evidence_of, run_rounds
from pubsub_udp.analysis.parcels import PARCELS, Key, Outbox, read_notes
from pubsub_udp.analysis.session import spark_session
from pubsub_udp.analysis.source import inspect_files, map_splits, split_files
from pubsub_udp.analysis.steps import tables
from pubsub_udp.analysis.steps.pipeline import ALL_ROUNDS
from pubsub_udp.capture.files import CaptureFile
from pubsub_udp.capture.splits import Split
from pubsub_udp.capture.totals import file_entry
from pubsub_udp.errors import CaptureError

REPORT_VERSION: Final = 1


def analyze(
    paths: str | Sequence[str],
    *,
    ports: Sequence[int] = (),
    since: float | None = None,
    until: float | None = None,
    interval: float | Literal["auto"] | None = None,
    master: str | None = None,
    conf: Mapping[str, str] | None = None,
    on_progress: Callable[[str, float], None] | None = None,
    split_size: int | None = None,
) -> dict[str, Any]:
    """What `analyze --json` prints. Uses the running Spark session, or else starts and stops a quiet one.

    A file that cannot be read has its `problem` in the report. If none can be read, raises CaptureError.
    """
    files = inspect_files(paths)
    if all(file.problem for file in files):
        raise CaptureError("; ".join(f"{file.path}: {file.problem}" for file in files))
    with spark_session(master, conf or {}, sum(file.size for file in files)) as spark:
        splits = split_files(spark, files, split_size)
        evidence = map_splits(spark, splits, partial(split_evidence, ports), PARCELS)
        results = run_rounds(evidence, ALL_ROUNDS).collect()
    return assemble_report(files, results)


def split_evidence(ports: Sequence[int], position: int, split: Split) -> Iterator[pa.RecordBatch]:
    """Decodes and boils down in one go, so that Spark never sees a row for each packet."""
    reader = SplitReader(split, ports)
    yield from evidence_of(reader)
    outbox = Outbox()
    outbox.note(tables.SPLIT_RESULTS, Key(position), reader.totals)
    yield from outbox.drain()


def assemble_report(files: Sequence[CaptureFile], results: Sequence[tuple[Any, ...]]) -> dict[str, Any]:
    splits = defaultdict(list)
    for totals in sorted(read_notes(tables.SPLIT_RESULTS, results), key=lambda totals: totals.start):
        splits[totals.path].append(totals)
    return {
        "version": REPORT_VERSION,
        "files": [file_entry(file, splits[file.path]) for file in files],
        "links": sorted(read_notes(tables.LINK_RESULTS, results), key=_link_order),
        "topics": sorted(read_notes(tables.TOPIC_RESULTS, results), key=lambda topic: topic["name"]),
    }


def _link_order(link: Mapping[str, Any]) -> tuple[Any, ...]:
    """Keeps a connection's two directions together."""
    return link["client"] or "", sorted([link["src"], link["dst"]]), link["connection"] or "", link["src"]
