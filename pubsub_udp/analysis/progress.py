"""Tells a caller how far Spark has got."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Final

from py4j.protocol import Py4JError
from pyspark.sql import SparkSession

from pubsub_udp.analysis.deployment import is_connect

OnProgress = Callable[[str, float], None]

_POLL_SECONDS: Final = 0.5


@contextmanager
def watched(spark: SparkSession, on_progress: OnProgress, stage: str) -> Iterator[None]:
    on_progress(stage, 0.0)
    # Spark Connect has no status tracker, so there a stage reports only its start and its end.
    with nullcontext() if is_connect(spark) else _polled(spark, stage, on_progress):
        yield
    on_progress(stage, 1.0)


@contextmanager
def _polled(spark: SparkSession, stage: str, on_progress: OnProgress) -> Iterator[None]:
    finished = threading.Event()

    def watch() -> None:
        done = 0.0
        with suppress(Py4JError):  # the job's own failure says more
            while not finished.wait(_POLL_SECONDS):
                done = max(done, _part_done(spark))
                on_progress(stage, done)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _part_done(spark: SparkSession) -> float:
    tracker = spark.sparkContext.statusTracker()
    jobs = filter(None, map(tracker.getJobInfo, tracker.getActiveJobsIds()))
    stages = [info for job in jobs for info in map(tracker.getStageInfo, job.stageIds) if info]
    return sum(info.numCompletedTasks for info in stages) / max(1, sum(info.numTasks for info in stages))
