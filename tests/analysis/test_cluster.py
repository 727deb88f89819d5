"""A standalone master and two workers on loopback, whose Python has nothing of ours."""

import json
import os
import re
import subprocess
import sys
import venv
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

import pyspark

from tests.analysis.test_simulated import run
from tests.analysis.without_spark import report_of
from tests.capture.building import write_pcap

SPARK_HOME = Path(pyspark.__file__).parent
PATIENCE = 300
DRIVER = """
import json, sys
from pubsub_udp import analysis
print(json.dumps(analysis.analyze(sys.argv[1], interval=1, split_size=200_000)))
"""


def bare_python(folder):
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for spec in filter(None, map(find_spec, ("numpy", "pyarrow", "pandas", "dateutil", "pytz", "six"))):
        origin = Path(spec.origin)
        top = origin.parent if origin.stem == "__init__" else origin
        for path in (top, *top.parent.glob(f"{spec.name}.libs")):
            (packages / path.name).symlink_to(path)
    return folder / "bin" / "python"


@contextmanager
def daemon(name, *arguments, ready, **options):
    """Yields the match of `ready` in its log."""
    command = [SPARK_HOME / "bin" / "spark-class", f"org.apache.spark.deploy.{name}", "--host", "127.0.0.1"]
    command += ["--port", "0", "--webui-port", "0", *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    ) as process:
        try:
            yield next(filter(None, (re.search(ready, line) for line in process.stdout)))[0]
        finally:
            process.terminate()


def test_spark_submit_on_a_cluster_gives_the_same_report(tmp_path):
    capture = write_pcap(tmp_path / "a.pcap", run(0.05)[1]["broker"])
    python = bare_python(tmp_path / "python")
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYSPARK"))
    }
    quick = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
    environment |= {"SPARK_HOME": str(SPARK_HOME), "SPARK_LOCAL_IP": "127.0.0.1", "JAVA_TOOL_OPTIONS": quick}
    environment["SPARK_MASTER_OPTS"] = "-Dspark.master.rest.enabled=false"
    options = {"env": environment, "cwd": tmp_path}
    assert subprocess.run([python, "-c", "import pubsub_udp"], capture_output=True, **options).returncode
    (tmp_path / "job.py").write_text(DRIVER)

    with ExitStack() as stack:
        master = stack.enter_context(daemon("master.Master", ready=r"spark://127\.0\.0\.1:\d+", **options))
        for name in ("one", "two"):
            arguments = ("--cores", "1", "--memory", "1g", "--work-dir", tmp_path / name, master)
            stack.enter_context(
                daemon("worker.Worker", *arguments, ready="Successfully registered", **options)
            )
        command = [SPARK_HOME / "bin" / "spark-submit", "--master", master]
        for setting in (
            f"spark.pyspark.python={python}",
            f"spark.pyspark.driver.python={sys.executable}",
            "spark.scheduler.minRegisteredResourcesRatio=1",
            "spark.cores.max=2",
            "spark.sql.shuffle.partitions=2",
        ):
            command += ["--conf", setting]
        job = subprocess.run(
            [*command, "job.py", capture], capture_output=True, text=True, timeout=PATIENCE, **options
        )

    assert job.returncode == 0, job.stdout + job.stderr[-4000:]
    assert json.loads(job.stdout.splitlines()[-1]) == report_of(capture, interval=1)
    for name in ("one", "two"):
        (log,) = (tmp_path / name).glob("app-*/*/stderr")
        assert "Finished task" in log.read_text()
