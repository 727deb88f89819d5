"""The whole analysis as one JSON document."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Final

import pyarrow as pa
from pyspark.sql import SparkSession

from pubsub_udp.analysis import results
from pubsub_udp.analysis.parcels import PARCELS, Parcel, read_notes
from pubsub_udp.analysis.progress import OnProgress, watched
from pubsub_udp.analysis.results import ClockFault
from pubsub_udp.analysis.session import spark_session
from pubsub_udp.analysis.shuffle import run_rounds
from pubsub_udp.analysis.source import Paths, inspect_files, map_splits, require_readable, split_files
from pubsub_udp.analysis.steps.clock_faults import describe_fault, merged_faults
from pubsub_udp.analysis.steps.pipeline import ALL_ROUNDS, CLOCK_ROUNDS, Rounds
from pubsub_udp.analysis.steps.reading import split_evidence, split_times
from pubsub_udp.analysis.timeline import FileClock, Interval, Span, Timeline, check_times, plan_timeline
from pubsub_udp.capture.files import CaptureFile
from pubsub_udp.capture.splits import Split
from pubsub_udp.capture.totals import SplitTotals, file_entry

REPORT_VERSION: Final = 1
_FAULTS_NAMED: Final = 3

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
    def measure(clocks: Mapping[str, FileClock]) -> tuple[Timeline, Parcels]:
        timeline = plan_timeline(since, until, interval, partial(_span, run, splits, clocks), clocks)
        read = partial(split_evidence, ports, timeline)
        return timeline, run("analysing", splits, read, ALL_ROUNDS, timeline)

    def compare(clocks: Mapping[str, FileClock]) -> tuple[Timeline, Parcels]:
        timeline = Timeline(clocks=clocks)
        read = partial(split_evidence, ports, timeline)
        return timeline, run("comparing clocks", splits, read, CLOCK_ROUNDS, timeline)

    # Most captures have one sound clock, so one pass is enough. But a window by a wrong clock may hide that.
    first_pass = compare if len(files) > 1 and (since, until) != (None, None) else measure
    timeline, parcels = first_pass({})
    faults = merged_faults(read_notes(results.CLOCK_FAULTS, parcels))
    if stepped := _without_steps(faults):
        timeline, parcels = first_pass(stepped)
    clocks = results.CLOCKS.rows(parcels)
    if (aligned := _without_offsets(stepped, clocks)) != stepped or first_pass is compare:
        timeline, parcels = measure(aligned)

    totals = defaultdict(list)
    for of_split in sorted(read_notes(results.SPLITS, parcels), key=lambda of_split: of_split.start):
        totals[of_split.path].append(of_split)
    return {
        "version": REPORT_VERSION,
        "files": [_file_row(file, totals[file.path], faults) for file in files],
        "window": {
            "since_ns": timeline.since_ns,
            "until_ns": timeline.until_ns,
            "interval_s": timeline.interval_ns and timeline.interval_ns / 1e9,
        },
        **{section.name: section.rows(parcels) for section in results.SECTIONS},
        "clocks": clocks,  # as they were before their offsets were taken out
    }


def _file_row(
    file: CaptureFile, totals: Sequence[SplitTotals], faults: Sequence[ClockFault]
) -> dict[str, Any]:
    row = file_entry(file, totals)
    problems = [describe_fault(fault) for fault in faults if fault.file == file.path]
    if len(problems) > _FAULTS_NAMED:
        problems[_FAULTS_NAMED:] = [f"its clock has {len(problems) - _FAULTS_NAMED:,} more such faults"]
    return row | {"problem": "; ".join(filter(None, [row["problem"], *problems])) or None}


def _without_steps(faults: Sequence[ClockFault]) -> dict[str, FileClock]:
    steps = defaultdict(list)
    for fault in faults:
        if fault.step_ns:
            steps[fault.file].append((fault.last_frame, fault.step_ns))
    return {file: FileClock(tuple(its_steps)) for file, its_steps in steps.items()}


def _without_offsets(known: dict[str, FileClock], rows: Sequence[Mapping[str, Any]]) -> dict[str, FileClock]:
    """Add nothing, unless some clock is off for certain."""
    if all(abs(row["offset_ms"]) <= row["uncertainty_ms"] and not row["drift_ppm"] for row in rows):
        return known
    return known | {
        row["file"]: replace(
            known.get(row["file"], FileClock()),
            offset_ns=round(row["offset_ms"] * 1e6),
            drift=row["drift_ppm"] / 1e6,
            time_ns=row["time_ns"],
        )
        for row in rows
    }


def _span(run: Run, splits: Sequence[Split], clocks: Mapping[str, FileClock]) -> Span:
    outer = list(_outer_splits(splits))
    parcels = run("finding the time span", outer, partial(split_times, clocks), [], Timeline())
    times_ns = list(read_notes(results.TIMES, parcels))
    return min(times_ns, default=0), max(times_ns, default=0)


def _outer_splits(splits: Sequence[Split]) -> Iterator[Split]:
    paths = [None, *(split.file.path for split in splits), None]
    return (split for place, split in enumerate(splits) if len(set(paths[place : place + 3])) > 1)
