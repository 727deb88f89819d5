"""Sends our code to a cluster's executors, which then need only numpy and pyarrow."""

import atexit
import operator
import shutil
import site
import tempfile
import zipfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Final
from weakref import WeakSet

import construct
from pyspark.sql import SparkSession

from pubsub_udp.analysis.deployment import is_connect, is_local

# Spark Connect cannot list a session's artifacts, so this remembers the sessions that have the code.
_shipped_to: Final[WeakSet[SparkSession]] = WeakSet()


def ship_code(spark: SparkSession) -> None:
    if is_connect(spark):
        if spark not in _shipped_to:
            spark.addArtifacts(str(_archive()), pyfile=True)
            _shipped_to.add(spark)
        return
    context = spark.sparkContext
    if is_local(str(context.master)):
        return
    archive = _archive()
    if not any(name.endswith(archive.name) for name in context.listFiles):
        context.addPyFile(str(archive))


def reduce_with_code(function: Callable[..., object], *arguments: object) -> tuple[Any, ...]:
    """Return a value for `__reduce__` that first puts the shipped archive on the path, if we run from it.

    Spark starts the process that plans a stream without the session's Python files. It runs on the same
    machine as the process that pickles the data source, so it can use that one's copy.
    """
    root = Path(__file__).parents[2]
    if not root.is_file():
        return function, arguments
    return operator.getitem, ([_Call(site.addsitedir, str(root)), _Call(function, *arguments)], 1)


class _Call:
    """Unpickling this calls the function, and gives its result."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


@cache
def _archive() -> Path:
    # Spark serves the file from where it lies, for as long as the session runs.
    folder = Path(tempfile.mkdtemp(prefix="pubsub-udp-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = folder / "pubsub_udp_code.zip"
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        for root in (Path(__file__).parents[1], Path(construct.__file__).parent):
            for file in root.rglob("*.py"):
                archive.write(file, file.relative_to(root.parent))
    return path
