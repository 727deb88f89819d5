"""Start Spark's Python workers on the local machine, about a second sooner than Spark does.

Spark puts its own zip files first on their path. Python then compiles pyspark anew in every run, and reads
those files' directories again for every task, although the same pyspark is installed and compiled.
The workers are forks of this process, so what it imports is imported once. Frozen, those modules are
also left out of the garbage collection that follows every task.

This module is outside `analysis` because it must run before anything imports pyspark.
"""

import gc
import importlib
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    bundled = [
        entry for entry in sys.path if Path(entry).name.startswith(("pyspark.zip", "py4j-", "spark-core"))
    ]
    for entry in bundled:
        sys.path.remove(entry)
        sys.path_importer_cache.pop(entry, None)
    for module in ("pandas", "pyspark.worker", "pubsub_udp.analysis"):
        importlib.import_module(module)
    gc.freeze()
    runpy.run_module("pyspark.daemon", run_name="__main__")
