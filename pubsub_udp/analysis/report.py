"""The whole analysis as one JSON document."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Final

import pyarrow as pa
from pyspark.sql import SparkSession

from pubsub_udp.analysis import results
from pubsub_udp.analysis.parcels import PARCELS, Parcel, read_notes
from pubsub_udp.analysis.progress import OnProgress, watched
from pubsub_udp.analysis.session import spark_session
from pubsub_udp.analysis.shuffle import run_rounds
from pubsub_udp.analysis.source import Paths, inspect_files, map_splits, require_readable, split_files
from pubsub_udp.analysis.steps.pipeline import ALL_ROUNDS, CLOCK_ROUNDS, Rounds
from pubsub_udp.analysis.steps.reading import split_evidence, split_times
from pubsub_udp.analysis.timeline import Interval, Span, Timeline, check_times, plan_timeline
from pubsub_udp.capture.files import CaptureFile
from pubsub_udp.capture.splits import Split
from pubsub_udp.capture.totals import file_entry

REPORT_VERSION: Final = 1

Parcels = Sequence[Parcel]
Read = Callable[[int, Split], Iterable[pa.RecordBatch]]
# Takes a stage's name. Reads the splits, sends what that gives through the rounds, and returns the results.
Run = Callable[[str, Sequence[Split], Read, Rounds, Timeline], Parcels]


def analyze(
    paths: Paths,
    *,
    ports: Sequence[int] = (),
    since: float | None = None,
    until: float | None = None,
    interval: Interval | None = None,
    master: str | None = None,
    conf: Mapping[str, str] | None = None,
    on_progress: OnProgress | None = None,
    split_size: int | None = None,
) -> dict[str, Any]:
    """What `analyze --json` prints. Uses the running Spark session, or else starts and stops a quiet one.

    A file that cannot be read has its `problem` in the report. If none can be read, raises CaptureError.
    """
    check_times(since, until, interval)
    files = inspect_files(paths)
    require_readable(files)
    with spark_session(master, conf or {}, sum(file.size for file in files)) as spark:
        with watched(spark, "splitting", on_progress):
            splits = split_files(spark, files, split_size)
        return build_report(partial(_run, spark, on_progress), files, splits, ports, since, until, interval)


def _run(
    spark: SparkSession,
    on_progress: OnProgress | None,
    stage: str,
    splits: Sequence[Split],
    read: Read,
    rounds: Rounds,
    timeline: Timeline,
) -> Parcels:
    with watched(spark, stage, on_progress):
        return run_rounds(map_splits(spark, splits, read, PARCELS), rounds, timeline).collect()


def build_report(
    run: Run,
    files: Sequence[CaptureFile],
    splits: Sequence[Split],
    ports: Sequence[int],
    since: float | None,
    until: float | None,
    interval: Interval | None,
) -> dict[str, Any]:
    def measure(clocks: Sequence[Mapping[str, Any]]) -> tuple[Timeline, Parcels]:
        offsets_ns = _offsets_ns(clocks)
        timeline = plan_timeline(since, until, interval, partial(_span, run, splits, offsets_ns), offsets_ns)
        return timeline, run(
            "analysing", splits, partial(split_evidence, ports, timeline), ALL_ROUNDS, timeline
        )

    # Most sets of files share a clock, so one pass is enough. But a window by the wrong clock may hide that.
    if len(files) > 1 and (since, until) != (None, None):
        read = partial(split_evidence, ports, Timeline())
        clocks = results.CLOCKS.rows(run("comparing clocks", splits, read, CLOCK_ROUNDS, Timeline()))
        timeline, parcels = measure(clocks)
    else:
        timeline, parcels = measure([])
        if _offsets_ns(clocks := results.CLOCKS.rows(parcels)):
            timeline, parcels = measure(clocks)

    totals = defaultdict(list)
    for of_split in sorted(read_notes(results.SPLITS, parcels), key=lambda of_split: of_split.start):
        totals[of_split.path].append(of_split)
    return {
        "version": REPORT_VERSION,
        "files": [file_entry(file, totals[file.path]) for file in files],
        "window": {
            "since_ns": timeline.since_ns,
            "until_ns": timeline.until_ns,
            "interval_s": timeline.interval_ns and timeline.interval_ns / 1e9,
        },
        **{section.name: section.rows(parcels) for section in results.SECTIONS},
        "clocks": clocks,  # as they were before their offsets were taken out
    }


def _offsets_ns(clocks: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    """Nothing, unless some clock is off for certain."""
    if all(abs(clock["offset_ms"]) <= clock["uncertainty_ms"] for clock in clocks):
        return {}
    return {clock["file"]: round(clock["offset_ms"] * 1e6) for clock in clocks}


def _span(run: Run, splits: Sequence[Split], offsets_ns: Mapping[str, int]) -> Span:
    parcels = run("finding the time span", list(_outer_splits(splits)), split_times, [], Timeline())
    times_ns = [time_ns - offsets_ns.get(file, 0) for file, time_ns in read_notes(results.TIMES, parcels)]
    return min(times_ns, default=0), max(times_ns, default=0)


def _outer_splits(splits: Sequence[Split]) -> Iterator[Split]:
    paths = [None, *(split.file.path for split in splits), None]
    return (split for place, split in enumerate(splits) if len(set(paths[place : place + 3])) > 1)
