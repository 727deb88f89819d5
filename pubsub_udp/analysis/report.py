"""Runs the whole analysis, and returns it as one JSON document."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Final, NamedTuple

from pyspark.sql import SparkSession

from pubsub_udp.analysis import results
from pubsub_udp.analysis.in_process import THREADS, Extract, InProcessPipeline
from pubsub_udp.analysis.measurement import Clocks, Pipeline, measure
from pubsub_udp.analysis.on_spark import SparkPipeline, in_schema, schema_of
from pubsub_udp.analysis.pipeline import EXTRACTED
from pubsub_udp.analysis.progress import OnProgress, watched
from pubsub_udp.analysis.results import ClockFault
from pubsub_udp.analysis.session import is_spark_chosen, spark_session
from pubsub_udp.analysis.source import (
    Paths,
    check_split_size,
    default_split_size,
    input_size,
    inspect_files,
    map_splits,
    require_readable,
    split_files,
    survey_on_driver,
)
from pubsub_udp.analysis.stages.clock_faults import describe_fault
from pubsub_udp.analysis.stages.reading import extract_connections, extract_split, split_times
from pubsub_udp.analysis.time_sequence import marks_of, plotted_period
from pubsub_udp.analysis.timeline import Interval, Span, Timeline, check_times
from pubsub_udp.capture.files import CaptureFile
from pubsub_udp.capture.splits import Split, plan_splits
from pubsub_udp.capture.totals import SplitSummary, file_entry

REPORT_VERSION: Final = 1
_FAULTS_NAMED: Final = 3
# Up to this many bytes, this process is done sooner than Spark, and its tables fit in memory.
_WITHOUT_SPARK: Final = 2 << 30

Start = Callable[[Sequence[Split], Extract, Timeline], Pipeline]


class Analysis(NamedTuple):
    report: dict[str, Any]
    pipeline: Pipeline  # It can make further tables without reading the capture again.
    splits: Sequence[Split]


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
    plots: bool = False,
) -> dict[str, Any]:
    """Return what `analyze --json` prints. Use the running Spark session, or start and stop a quiet one.

    Up to 2 GiB are analysed in this process instead, unless a session, `master` or `conf` asks for Spark.
    With `plots`, it also has what the HTML report draws for each link and for the worst incident. A file that
    cannot be read has its `problem` in the report. If none can be read, raises CaptureError."""
    with open_analysis(
        paths,
        ports=ports,
        since=since,
        until=until,
        interval=interval,
        master=master,
        conf=conf,
        on_progress=on_progress,
        split_size=split_size,
        plots=plots,
    ) as analysis:
        return analysis.report


@contextmanager
def open_analysis(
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
    plots: bool = False,
    for_rows: bool = False,
    message: int | None = None,
) -> Iterator[Analysis]:
    """Do what `analyze` does, and keep the pipeline open. With `for_rows`, it always runs on Spark.

    With `message`, the pipeline can tell the story of the messages with that index, but lists no others.
    """
    check_times(since, until, interval)
    check_split_size(split_size)
    files = inspect_files(paths)
    require_readable(files)
    size = input_size(files)
    on_progress = on_progress or (lambda stage, done: None)
    with ExitStack() as stack:
        start: Start
        on_progress("splitting", 0.0)
        if size <= _WITHOUT_SPARK and not for_rows and not is_spark_chosen(master, conf):
            splits = plan_splits(files, split_size or default_split_size(files, THREADS), survey_on_driver)
            start = partial(InProcessPipeline, on_progress=on_progress)
        else:
            spark = stack.enter_context(spark_session(master, conf or {}, size, for_rows))
            with watched(spark, on_progress, "splitting"):
                splits = split_files(spark, files, split_size)
            start = partial(_start_on_spark, spark, on_progress, stack)
        analysis = run_analysis(start, files, splits, ports, since, until, interval, plots, message)
        on_progress("analysing", 1.0)
        yield analysis


def _start_on_spark(
    spark: SparkSession,
    on_progress: OnProgress,
    stack: ExitStack,
    splits: Sequence[Split],
    extract: Extract,
    timeline: Timeline,
) -> Pipeline:
    schema = schema_of(EXTRACTED)
    extracted = map_splits(spark, splits, lambda _, split: in_schema(schema, extract(split)), schema)
    pipeline = SparkPipeline(extracted, timeline, partial(watched, spark, on_progress))
    stack.callback(pipeline.release)
    return pipeline


def run_analysis(
    start: Start,
    files: Sequence[CaptureFile],
    splits: Sequence[Split],
    ports: Sequence[int],
    since: float | None,
    until: float | None,
    interval: Interval | None,
    plots: bool = False,
    message: int | None = None,
) -> Analysis:
    def start_all(timeline: Timeline) -> Pipeline:
        timeline = replace(timeline, for_plots=plots, message=message)
        return start(splits, partial(extract_split, ports, timeline), timeline)

    # The first and last splits lack the extreme times of a file that was joined out of order. That matters
    # only for a window, so only then are all splits read for their times.
    timed = splits if (since, until) != (None, None) else list(_outer_splits(splits))
    pipeline, _, faults, clocks = measure(
        start_all,
        partial(_span, start, timed),
        since,
        until,
        interval,
    )
    found = pipeline.collect([results.SPLITS, *results.SECTIONS])
    totals, timeline = defaultdict(list), found.timeline
    for of_split in sorted(found.rows(results.SPLITS), key=lambda of_split: of_split.start):
        totals[os.fsdecode(of_split.path)].append(of_split)
    sections = {section.name: sorted(found.rows(section), key=section.order) for section in results.SECTIONS}
    report: dict[str, Any] = {
        "version": REPORT_VERSION,
        **{name: sections.pop(name) for name in ("verdicts", "subscribers")},
        "files": [_file_row(file, totals[file.path], faults) for file in files],
        "window": {
            "since_ns": timeline.since_ns,
            "until_ns": timeline.until_ns,
            "interval_s": timeline.interval_ns and timeline.interval_ns / 1e9,
        },
        **sections,
        "clocks": clocks,
        "time_sequence": [],
    }
    if plots and report["verdicts"]:
        report["time_sequence"] = _time_sequence(
            start, splits, totals, ports, timeline, report["verdicts"][0]
        )
    return Analysis(report, pipeline, splits)


def _time_sequence(
    start: Start,
    splits: Sequence[Split],
    totals: Mapping[str, Sequence[SplitSummary]],
    ports: Sequence[int],
    timeline: Timeline,
    verdict: results.Figures,
) -> list[results.Figures]:
    """Read the splits of an incident's time again, for the datagrams of its connections."""
    since_ns, until_ns = plotted_period(verdict)
    window = Timeline(since_ns, until_ns, clocks=timeline.clocks)
    near = {
        (path, each.start)
        for path, summaries in totals.items()
        for each in summaries
        if path in timeline.clocks
        or ((each.earliest_ns or 0) < until_ns and (each.latest_ns or 0) >= since_ns)
    }
    chosen = [split for split in splits if (split.file.path, split.start) in near]
    pipeline = start(chosen, partial(extract_connections, verdict["connections"], ports, window), window)
    return list(
        marks_of(pipeline.collect([results.DATAGRAMS]).array(results.DATAGRAMS), verdict["direction"])
    )


def _file_row(
    file: CaptureFile, totals: Sequence[SplitSummary], faults: Sequence[ClockFault]
) -> dict[str, Any]:
    row = file_entry(file, totals)
    problems = [describe_fault(fault) for fault in faults if fault.file == file.path]
    if len(problems) > _FAULTS_NAMED:
        problems[_FAULTS_NAMED:] = [f"its clock has {len(problems) - _FAULTS_NAMED:,} more such faults"]
    return row | {"problem": "; ".join(filter(None, [row["problem"], *problems])) or None}


def _span(start: Start, splits: Sequence[Split], clocks: Clocks) -> Span:
    found = start(splits, partial(split_times, clocks), Timeline()).collect([results.TIMES])
    times_ns = found.rows(results.TIMES)
    return min(times_ns, default=0), max(times_ns, default=0)


def _outer_splits(splits: Sequence[Split]) -> Iterator[Split]:
    paths = [None, *(split.file.path for split in splits), None]
    return (split for place, split in enumerate(splits) if len(set(paths[place : place + 3])) > 1)
