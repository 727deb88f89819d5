"""A Spark session that starts quickly, prints nothing, and fails with one line."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Final

from py4j.protocol import Py4JError
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkException
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession

from pubsub_udp.analysis.shipping import is_local
from pubsub_udp.errors import CaptureError

_SMALL_INPUT: Final = 256 << 20

_EVERYWHERE: Final = {
    "spark.app.name": "pubsub-udp analyze",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    # Spark handles few rows here, so compiling code for them costs more than it saves.
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
}
_LOCALLY: Final = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.sql.adaptive.enabled": "false",
}


@contextmanager
def spark_session(master: str | None, conf: Mapping[str, str], input_size: int) -> Iterator[SparkSession]:
    """The running session, which is left as it is. If there is none, a new one, stopped at the end."""
    try:
        if running := SparkSession.getActiveSession():
            yield running
            return
        spark = _start(_settings(master, conf, input_size))
        try:
            yield spark
        finally:
            spark.stop()
    except (Py4JError, PySparkException) as error:
        raise CaptureError(f"Spark failed: {_cause(str(error))}") from error


def _settings(master: str | None, conf: Mapping[str, str], input_size: int) -> dict[str, str]:
    settings = dict(_EVERYWHERE)
    master = master or conf.get("spark.master")
    if "PYSPARK_GATEWAY_PORT" in os.environ and master is None:
        return settings | dict(conf)  # spark-submit has chosen where to run
    is_small = input_size < _SMALL_INPUT
    master = master or "local[*]"
    if is_local(master):
        settings |= _LOCALLY
        settings["spark.sql.shuffle.partitions"] = "1" if is_small else str(os.cpu_count() or 1)
        if is_small:
            settings["spark.driver.defaultJavaOptions"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
    return settings | dict(conf) | {"spark.master": master}


def _start(settings: Mapping[str, str]) -> SparkSession:
    conf = SparkConf(loadDefaults=False).setAll(list(settings.items()))
    gateway = SparkContext._gateway
    if gateway is None:
        # Java keeps this file as its standard output and error, so its logs never mix with our data.
        with tempfile.TemporaryFile() as log:
            try:
                gateway = launch_gateway(conf, {"stdout": log, "stderr": log})  # type: ignore[no-untyped-call]
            except (PySparkException, OSError) as error:
                log.seek(0)
                output = log.read().decode(errors="replace")
                raise CaptureError(f"Spark did not start: {_cause(output or str(error))}") from error
    with _workers_python(settings):
        return SparkSession(SparkContext(conf=conf, gateway=gateway))


@contextmanager
def _workers_python(settings: Mapping[str, str]) -> Iterator[None]:
    """A new SparkContext reads this variable. Its default, `python3`, is not the one of our environment."""
    if "PYSPARK_PYTHON" in os.environ:
        yield
        return
    os.environ["PYSPARK_PYTHON"] = settings.get("spark.pyspark.python", sys.executable)
    try:
        yield
    finally:
        del os.environ["PYSPARK_PYTHON"]


def _cause(text: str) -> str:
    """The innermost exception's message in a Java or Python stack trace."""
    messages = re.findall(r"^.*?\w(?:Error|Exception): (.+)$", text, re.MULTILINE)
    lines = [line for line in text.splitlines() if line.strip()]
    return str(messages[-1] if messages else lines[0] if lines else "no reason given").strip()
