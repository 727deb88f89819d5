"""Sends our code to a cluster's executors, which then need only numpy and pyarrow."""

import atexit
import shutil
import tempfile
import zipfile
from functools import cache
from pathlib import Path
from typing import Final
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
