"""A Spark Connect server on loopback, whose Python has nothing of ours."""

import json
import re
import socket
import subprocess
import sys
import time

import pytest

from pubsub_udp.analysis.connect import connect_session
from pubsub_udp.errors import CaptureError
from tests.analysis.simulated import run
from tests.analysis.test_cluster import PATIENCE, bare_python, spark_environment, spark_home
from tests.analysis.without_spark import packets_of, report_of
from tests.capture.building import write_pcap

# It has a process of its own, because PySpark cannot mix a remote session with the other tests' local one.
CLIENT = """
import json, sys
from pyspark.sql import SparkSession
from pubsub_udp import analysis

url, capture = sys.argv[1:]
progress = []
report = analysis.analyze(capture, master=url, on_progress=lambda *news: progress.append(news))
spark = SparkSession.builder.remote(url).getOrCreate()
analysis.register(spark)
links = analysis.links(spark.read.format("pubsub_udp").load(capture)).toArrow().to_pylist()
count = analysis.read_packets(spark, capture).count()
stream = spark.readStream.format("pubsub_udp").load(capture).writeStream
query = stream.format("memory").queryName("streamed").trigger(availableNow=True).start()
query.awaitTermination()
counts = [count, spark.table("streamed").count()]
print(json.dumps({"report": report, "progress": progress[-1], "links": links, "counts": counts}))
"""


@pytest.fixture
def server(tmp_path):
    home = spark_home(tmp_path / "spark")
    environment = spark_environment(home) | {"PYSPARK_PYTHON": str(bare_python(tmp_path / "python"))}
    command = [home / "bin" / "spark-submit", "--master", "local[1]"]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    for setting in (
        "spark.connect.grpc.binding.address=127.0.0.1",
        "spark.connect.grpc.binding.port=0",
        "spark.ui.enabled=false",
        "spark.sql.shuffle.partitions=1",
        "spark.sql.codegen.wholeStage=false",
        "spark.sql.codegen.factoryMode=NO_CODEGEN",
    ):
        command += ["--conf", setting]
    log = tmp_path / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, cwd=tmp_path, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + PATIENCE
        while not (started := re.search(r"Connect server started at: \S*:(\d+)\s", log.read_text())):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield f"sc://127.0.0.1:{started[1]}"
    finally:
        process.terminate()
        process.wait()


@pytest.mark.slow
@pytest.mark.xdist_group("cluster")  # it has a JVM of its own, so any worker may take it
def test_spark_connect_gives_the_same_results(server, tmp_path):
    capture = write_pcap(tmp_path / "a.pcap", run(0.05)[1]["broker"][:300])
    command = [sys.executable, "-c", CLIENT, server, capture]
    client = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert client.returncode == 0, client.stderr[-4000:]

    found, report = json.loads(client.stdout), report_of(capture)
    assert (found["report"], found["progress"]) == (report, ["analysing", 1])
    assert sorted(map(json.dumps, found["links"])) == sorted(map(json.dumps, report["links"]))
    assert found["counts"] == [len(packets_of(capture))] * 2


def test_a_wrong_address_fails_at_once():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(CaptureError, match=f"no Spark Connect server at {address}"):
            connect_session(f"sc://{address}", {}).__enter__()
    with pytest.raises(CaptureError, match="sc://HOST:PORT"):
        connect_session("sc://127.0.0.1:port", {}).__enter__()
