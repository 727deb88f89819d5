"""Runs the streaming query that feeds a `Follower`."""

import os
import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Final

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql.streaming.query import StreamingQuery

from pubsub_udp.analysis.data_source import register
from pubsub_udp.analysis.deployment import is_connect
from pubsub_udp.analysis.following.extraction import SCHEMA, extract_micro_batch
from pubsub_udp.analysis.following.follower import Follower, OnVerdict
from pubsub_udp.analysis.following.state import State
from pubsub_udp.analysis.session import spark_session
from pubsub_udp.analysis.spark_types import from_arrow_schema
from pubsub_udp.analysis.stages.extract import UNUSED_COLUMNS
from pubsub_udp.analysis.timeline import Timeline
from pubsub_udp.capture.storage import identity, is_url, without_secrets
from pubsub_udp.errors import CaptureError, InvalidArgument

_TRIGGER_SECONDS: Final = 2
_MOST_FRAMES: Final = 500_000  # This limit on a micro-batch bounds the driver's memory while it catches up.
_FOR_A_STREAM: Final = {
    # Spark otherwise keeps the details of its last thousand jobs and queries, which looks like a leak.
    **dict.fromkeys(
        ("spark.ui.retainedJobs", "spark.ui.retainedStages", "spark.sql.ui.retainedExecutions"), "10"
    ),
    "spark.sql.streaming.minBatchesToRetain": "10",
}


def follow(
    folder: str,
    checkpoint: str | None,
    out: Path | None,
    interval: float,
    ports: Sequence[int],
    master: str | None,
    conf: Mapping[str, str],
    on_start: Callable[[], None],
    on_verdict: OnVerdict,
    stop: threading.Event,
) -> dict[str, Any]:
    """Follow the folder until `stop` is set, read what is there by then, and return the JSON document."""
    if not is_url(folder) and not os.path.isdir(folder):
        raise InvalidArgument(f"--follow needs a folder, and {folder} is none")
    timeline = Timeline(interval_ns=round(interval * 1e9))
    settings = {"folder": without_secrets(identity(folder)), "--port": sorted(ports), "--interval": interval}
    with ExitStack() as stack:
        home = Path(
            checkpoint or stack.enter_context(tempfile.TemporaryDirectory(prefix="pubsub-udp-"))
        ).absolute()
        for each in filter(None, (home, out)):
            if each.resolve().is_relative_to(identity(folder)):
                raise InvalidArgument(f"{each} lies in the folder of captures, where it would be read as one")
        stack.enter_context(_state_errors(home))
        home.mkdir(parents=True, exist_ok=True)
        state = State(home / "state.sqlite", settings)
        stack.enter_context(closing(state.db))
        if state.get("micro-batch", -1) < 0 < len(list(home.glob("spark/commits/*"))) or (
            state.get("micro-batch", -1) >= 0 and not any(home.glob("spark/offsets/*"))
        ):
            raise CaptureError(f"a part of the checkpoint {home} is missing; use a new one")
        follower = Follower(state, timeline, out, on_verdict)
        spark = stack.enter_context(spark_session(master, _FOR_A_STREAM | dict(conf), 0, for_rows=True))
        if is_connect(spark):
            raise InvalidArgument("--follow keeps its state in this process, which Spark Connect cannot feed")
        register(spark)
        options = {"ports": ",".join(map(str, ports)), "max_frames_per_trigger": str(_MOST_FRAMES)}
        packets = spark.readStream.format("pubsub_udp").options(**options).load(folder).drop(*UNUSED_COLUMNS)
        failures: list[Exception] = []

        def take(batch: DataFrame, number: int) -> None:
            extracted = batch.mapInArrow(partial(extract_micro_batch, timeline), from_arrow_schema(SCHEMA))
            batches = extracted.toArrow().to_batches()
            try:
                follower.add(number, batches)
            except Exception as error:
                failures.append(error)  # Spark would turn it into text.
                raise

        writer = packets.writeStream.foreachBatch(take).option("checkpointLocation", f"file://{home}/spark")
        query = writer.trigger(processingTime=f"{_TRIGGER_SECONDS} seconds").start()
        stack.callback(query.stop)
        on_start()
        while query.isActive and not stop.wait(_TRIGGER_SECONDS / 4):
            follower.refresh(time.monotonic())
        _catch_up(query)
        if failure := next(iter(failures), None) or query.exception():
            raise failure
        query.stop()
        follower.refresh(None)
        return follower.report()


def _catch_up(query: StreamingQuery) -> None:
    """Wait until the query has read what is there now. A folder that still grows would never be done."""
    waiter = threading.Thread(target=_process_all, args=(query,), daemon=True)
    waiter.start()
    first: int | None = None  # It need not be 0, since the numbers go on from the checkpoint's.
    while waiter.is_alive():
        if last := query.lastProgress:
            first = last.batchId if first is None else first
            if last.batchId > first + 1 and last.numInputRows < _MOST_FRAMES // 2:
                return
        waiter.join(_TRIGGER_SECONDS / 10)


def _process_all(query: StreamingQuery) -> None:
    with suppress(PySparkException, Py4JError):  # The caller asks the query for its failure.
        query.processAllAvailable()


@contextmanager
def _state_errors(home: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        is_taken = error.sqlite_errorcode == sqlite3.SQLITE_BUSY
        raise CaptureError(
            f"cannot use the checkpoint {home}: {'another process has it' if is_taken else error}"
        ) from error
