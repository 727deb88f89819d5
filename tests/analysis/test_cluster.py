"""A standalone master and two workers on loopback, whose executors have a Python with nothing of ours."""

import json
import os
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

import pyspark
import pytest

from tests.analysis.simulated import run
from tests.analysis.without_spark import report_of
from tests.capture.building import write_pcap
from tests.manual.pages import JOB_EXAMPLE
from tests.processes import SHORT_LIVED_JAVA

SPARK_HOME = Path(pyspark.__file__).parent
PATIENCE = 300


def bare_python(folder):
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for spec in filter(None, map(find_spec, ("numpy", "pyarrow", "pandas", "dateutil", "pytz", "six"))):
        origin = Path(spec.origin)
        top = origin.parent if origin.stem == "__init__" else origin
        for path in (top, *top.parent.glob(f"{spec.name}.libs")):
            (packages / path.name).symlink_to(path)
    return folder / "bin" / "python"


def spark_home(folder):
    """Workers keep their logs in Spark's home, so it gets one that may be written to.

    Its pyspark.zip is a folder with the installed pyspark. Each process would compile a real zip file anew.
    """
    libraries = folder / "python" / "lib"
    (libraries / "pyspark.zip").mkdir(parents=True)
    (libraries / "pyspark.zip" / "pyspark").symlink_to(SPARK_HOME)
    (py4j,) = SPARK_HOME.glob("python/lib/py4j-*.zip")
    (libraries / py4j.name).symlink_to(py4j)
    for name in ("bin", "jars"):
        (folder / name).symlink_to(SPARK_HOME / name)
    return folder


def spark_environment(home):
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYSPARK"))
    }
    java_options = f"{SHORT_LIVED_JAVA['JAVA_TOOL_OPTIONS']} -XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
    return inherited | {
        "SPARK_HOME": str(home),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "JAVA_TOOL_OPTIONS": java_options,
    }


@pytest.mark.slow
@pytest.mark.xdist_group("cluster")  # it has JVMs of its own, so any worker may take it
def test_the_manuals_job_on_a_cluster_gives_the_same_report(tmp_path):
    capture = write_pcap(tmp_path / "a.pcap", run(0.05)[1]["broker"])
    python, home = bare_python(tmp_path / "python"), spark_home(tmp_path / "spark")
    options = {"env": spark_environment(home), "cwd": tmp_path}
    assert subprocess.run([python, "-c", "import pubsub_udp"], capture_output=True, **options).returncode
    (tmp_path / "job.py").write_text(JOB_EXAMPLE.replace('interval="auto"', "interval=1, split_size=200_000"))

    # The master and the workers share the driver's JVM. Each executor has its own.
    command = [home / "bin" / "spark-submit", "--master", "local-cluster[2,1,1024]"]
    for setting in (
        f"spark.pyspark.python={python}",
        f"spark.pyspark.driver.python={sys.executable}",
        "spark.scheduler.minRegisteredResourcesRatio=1",
        f"spark.scheduler.maxRegisteredResourcesWaitingTime={PATIENCE}s",
        "spark.cores.max=2",
        "spark.sql.shuffle.partitions=2",
    ):
        command += ["--conf", setting]
    job = subprocess.run(
        [*command, "job.py", capture], capture_output=True, text=True, timeout=PATIENCE, **options
    )

    assert job.returncode == 0, job.stdout + job.stderr[-4000:]
    assert json.loads(job.stdout.splitlines()[-1]) == report_of(capture, interval=1)
    assert ["Finished task" in log.read_text() for log in home.glob("work/app-*/*/stderr")] == [True, True]
