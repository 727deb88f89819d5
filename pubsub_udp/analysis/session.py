"""Opens a Spark session that starts quickly, prints nothing, and fails with one line."""

import logging
import os
import re
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Final

from py4j.protocol import Py4JError
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkException, PySparkRuntimeError
from pyspark.sql import SparkSession

from pubsub_udp.analysis.child_output import children_write_to
from pubsub_udp.analysis.class_archive import archive_option
from pubsub_udp.analysis.connect import connect_session
from pubsub_udp.analysis.deployment import is_local
from pubsub_udp.analysis.java import require_java
from pubsub_udp.errors import CaptureError

_SMALL_INPUT: Final = 32 << 20
_INPUT_PER_PARTITION: Final = 512 << 20  # A partition of this size is sorted in memory.
_HEAP_MIB_PER_TASK: Final = 512
_JAVA_OPTIONS: Final = "spark.driver.defaultJavaOptions"

_EVERYWHERE: Final = {
    "spark.app.name": "pubsub-udp analyze",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.buffer.size": str(1 << 20),
    "spark.sql.execution.arrow.maxBytesPerBatch": str(8 << 20),
}
# Compiling code for few rows costs more than it saves.
_INTERPRETED: Final = {"spark.sql.codegen.wholeStage": "false", "spark.sql.codegen.factoryMode": "NO_CODEGEN"}
_HUGE_PAGES: Final = "-XX:+UseTransparentHugePages" if sys.platform == "linux" else ""
# The heap starts at its largest size, because it would grow by full collections.
_MEMORY: Final = f"-XX:+UseParallelGC -XX:InitialRAMPercentage=100 -XX:MetaspaceSize=256m {_HUGE_PAGES}"
_LOCALLY: Final = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.sql.adaptive.enabled": "false",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    "spark.sql.constraintPropagation.enabled": "false",
    "spark.sql.ui.explainMode": "simple",
    "spark.shuffle.checksum.enabled": "false",
    "spark.shuffle.compress": "false",
    "spark.rdd.compress": "false",
    "spark.buffer.pageSize": "4m",
    # Without these, glibc hands numpy's large arrays back to the kernel, and faults their pages in again for
    # each chunk.
    "spark.executorEnv.MALLOC_MMAP_THRESHOLD_": str(256 << 20),
    "spark.executorEnv.MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    _JAVA_OPTIONS: f"{_MEMORY} -Darrow.enable_unsafe_memory_access=true",
}
# Without many rows, Java mostly copies bytes. Its optimising compiler would take more time than it saves.
_QUICK_COMPILER: Final = "-XX:TieredStopAtLevel=1"


@contextmanager
def spark_session(
    master: str | None, conf: Mapping[str, str], input_size: int, for_rows: bool = False
) -> Iterator[SparkSession]:
    """Yield the running session, and leave it as it is. If there is none, start one and stop it at the end.

    `for_rows` says that Spark will handle a row for each packet or message."""
    logging.root.addFilter(_is_not_from_py4j)
    # Spark wants pandas installed, but the analysis hands it only Arrow data.
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)
    try:
        if running := _running_session():
            yield running
            return
        if master and master.startswith("sc://"):
            with connect_session(master, conf) as remote:
                yield remote
            return
        spark = _start(_settings(master, conf, input_size, for_rows and input_size > _SMALL_INPUT))
        try:
            yield spark
        finally:
            spark.stop()
    except (Py4JError, PySparkException) as error:
        # Some messages only introduce the Java stack trace that holds the cause.
        # That is in py4j's exception, which PySpark was handling when it raised its own.
        detailed = error.__context__ if str(error).endswith(":") else None
        raise CaptureError(f"Spark failed: {_cause(str(detailed or error))}") from error
    finally:
        logging.root.removeFilter(_is_not_from_py4j)


def _is_not_from_py4j(record: logging.LogRecord) -> bool:
    """Filter out py4j's log records.

    It logs a stack trace for every exception that it passes on, even Ctrl-C."""
    return "py4j" not in record.pathname


def is_spark_chosen(master: str | None, conf: Mapping[str, str] | None) -> bool:
    """Return whether the user has a session, or has said anything about one."""
    return bool(master or conf or _is_submitted() or _running_session())


def _is_submitted() -> bool:
    return "PYSPARK_GATEWAY_PORT" in os.environ


def _running_session() -> SparkSession | None:
    try:
        return SparkSession.active()
    except PySparkException:
        return None


def _settings(
    master: str | None, conf: Mapping[str, str], input_size: int, has_many_rows: bool
) -> dict[str, str]:
    settings = _EVERYWHERE | ({} if has_many_rows else _INTERPRETED)
    master = master or conf.get("spark.master")
    if _is_submitted() and master is None:
        return settings | dict(conf)  # spark-submit has chosen where to run
    master = master or "local[*]"
    if is_local(master):
        settings |= _LOCALLY | _sized_for(input_size, os.cpu_count() or 1)
        settings[_JAVA_OPTIONS] += f" {'' if has_many_rows else _QUICK_COMPILER} {archive_option()}"
        if _runs_our_pyspark(conf):
            settings["spark.python.daemon.module"] = "pubsub_udp.spark_daemon"
    return settings | dict(conf) | {"spark.master": master}


def _runs_our_pyspark(conf: Mapping[str, str]) -> bool:
    """Return whether the workers' Python is ours, and Spark is the one that pip installed in it."""
    python = os.environ.get("PYSPARK_PYTHON") or conf.get("spark.pyspark.python", sys.executable)
    return python == sys.executable and "SPARK_HOME" not in os.environ


def _sized_for(input_size: int, cores: int) -> dict[str, str]:
    tasks = 1 if input_size < _SMALL_INPUT else cores
    waves = input_size // (_INPUT_PER_PARTITION * tasks) + 1
    return {
        "spark.sql.shuffle.partitions": str(waves * tasks),
        "spark.driver.memory": f"{_HEAP_MIB_PER_TASK * max(tasks, 2)}m",
    }


def _start(settings: Mapping[str, str]) -> SparkSession:
    conf = SparkConf(loadDefaults=False).setAll(list(settings.items()))
    if not _is_submitted():
        require_java()
    on_interrupt = signal.getsignal(signal.SIGINT)
    # Java keeps this file as its standard output and error, so its logs never mix with our data.
    with tempfile.TemporaryFile() as log:
        try:
            with _workers_python(settings), children_write_to(log):
                context = SparkContext(conf=conf)
        except (PySparkRuntimeError, OSError) as error:
            log.seek(0)
            output = log.read().decode(errors="replace")
            raise CaptureError(f"Spark did not start: {_cause(output or str(error))}") from error
    if signal.getsignal(signal.SIGINT) is not on_interrupt:
        # Spark's own handler would outlive the session, and stopping cancels the jobs anyway.
        signal.signal(signal.SIGINT, on_interrupt)
    try:
        return SparkSession(context)
    except BaseException:
        context.stop()
        raise


@contextmanager
def _workers_python(settings: Mapping[str, str]) -> Iterator[None]:
    """Set PYSPARK_PYTHON for a new SparkContext.

    Its default, `python3`, is not the one of our environment."""
    if "PYSPARK_PYTHON" in os.environ:
        yield
        return
    os.environ["PYSPARK_PYTHON"] = settings.get("spark.pyspark.python", sys.executable)
    try:
        yield
    finally:
        del os.environ["PYSPARK_PYTHON"]


def _cause(text: str) -> str:
    """Return the innermost exception's message in a Java or Python stack trace."""
    messages = re.findall(r"^.*?\w(?:Error|Exception): (.+)$", text, re.MULTILINE)
    lines = [line for line in text.splitlines() if line.strip()]
    return str(messages[-1] if messages else lines[0] if lines else "no reason given").strip()
