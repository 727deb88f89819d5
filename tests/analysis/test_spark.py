import json
import zipfile

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from pyspark.sql import functions

from pubsub_udp import analysis
from pubsub_udp.analysis.decoding.schema import PACKETS
from pubsub_udp.analysis.session import spark_session
from pubsub_udp.analysis.shipping import _archive
from pubsub_udp.cli.analyze import analyze
from pubsub_udp.errors import CaptureError, InvalidArgument
from tests.analysis.incidents import run_incident
from tests.analysis.scripted import Script, batch
from tests.analysis.simulated import run
from tests.analysis.test_classic import lossy_session
from tests.analysis.without_spark import figures, packets_of, report_of
from tests.capture.building import write_pcap
from tests.released.listings import check


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return write_pcap(tmp_path_factory.mktemp("spark") / "a.pcap", lossy_session() + run(0.2)[1]["broker"])


def in_any_order(rows):
    return sorted(json.dumps(row) for row in rows)


def test_many_splits_on_spark_give_the_report_of_one(spark, capture):
    progress = []
    report = analysis.analyze(
        [capture], interval="auto", split_size=50_000, on_progress=lambda *news: progress.append(news)
    )
    assert report == report_of(capture, interval="auto")
    assert (progress[0], progress[-1]) == (("splitting", 0), ("analysing", 1))


def test_read_packets_has_every_packet_with_its_frame_number(spark, capture):
    columns = ["offset", "frame", "time_ns", "src", "connection", "number", "stream"]
    rows = analysis.read_packets(spark, [capture], split_size=50_000).select(columns).collect()
    assert sorted(map(tuple, rows)) == sorted(tuple(map(row.get, columns)) for row in packets_of(capture))


@pytest.fixture(scope="module")
def packets(spark, capture):
    return analysis.read_packets(spark, capture).repartition(3)


def test_the_dataframe_metrics_agree_with_the_report_however_the_rows_are_spread(packets, capture):
    report = report_of(capture, interval="auto")
    for section in ("intervals", "links", "topics", "publishers"):
        rows = [row.asDict(recursive=True) for row in getattr(analysis, section)(packets).collect()]
        assert in_any_order(rows) == in_any_order(report[section])


def test_plain_aggregates_of_the_tables_give_the_reports_figures(packets, capture):
    report = report_of(capture)
    by_topic = (
        analysis.messages(packets).groupBy("topic").agg(functions.count("*"), functions.max("latency_ms"))
    )
    expected = {(each["name"], each["delivered"], each["latency_ms"]["max"]) for each in report["topics"]}
    assert set(map(tuple, by_topic.collect())) == expected

    datagrams = analysis.datagrams(packets).groupBy("connection", "src")
    counts = datagrams.agg(*(functions.count_if(name) for name in ("retransmission", "repaired")))
    links = [link for link in report["links"] if link["connection"]]
    expected = {figures(link, "connection", "src", "retransmitted", "repaired") for link in links}
    assert set(map(tuple, counts.collect())) == expected
    assert {"PUBLICATION", "ACK"} <= {name for (name,) in packets.select("kind_name").distinct().collect()}


def test_the_table_of_messages_has_a_row_for_each_with_its_true_latency(spark, tmp_path):
    truth = run_incident(1, "queue", "sub", is_sealed=False)
    packets = analysis.read_packets(spark, truth.files(tmp_path, ["broker"]))
    rows = analysis.messages(packets).orderBy("index").collect()
    assert [row["index"] for row in rows] == list(range(1, len(truth.latencies_ms) + 1))
    assert {(row["topic"], row["publisher"], row["subscriber"]) for row in rows} == {("stock", "pub", "sub")}
    for row, true_ms in zip(rows, truth.latencies_ms, strict=True):
        assert row["latency_low_ms"] <= true_ms <= row["latency_high_ms"]
        assert row["received_ns"] - row["published_ns"] == pytest.approx(row["latency_ms"] * 1e6)
    assert max(row["queue_ms"] for row in rows) > 200
    (tmp_path / "broker").unlink()  # further tables do not read the capture again
    slowest = analysis.datagrams(packets).groupBy("client", "from_listener").max("delay_ms").collect()
    assert {tuple(row[:2]) for row in slowest if row[2] > 200} == {("sub", True)}
    assert {row["kind"] for row in analysis.events(packets).collect()} == {"connected", "closed"}
    assert analysis.topics(packets).first()["delivered"] == len(rows) and analysis.links(packets).count() == 4


def test_out_writes_the_datagrams_with_a_row_for_each_that_was_lost(spark, tmp_path):
    script = Script().shake_hands()
    for sequence in (0, 2, 3):
        script.client.record(10 + sequence, 1 + sequence, sequence, batch(1 + sequence))
    script.broker.ack(20, 1, [1, 3, 4])
    out = tmp_path / "out 100%"
    (out / "datagrams.parquet").mkdir(parents=True)
    (out / "datagrams.parquet" / "earlier.parquet").touch()
    arguments = [
        script.write(tmp_path / "a.pcap"),
        "--out",
        str(out),
        "--table",
        "datagrams",
        "--table",
        "packets",
        "--since",
        "0.015",
    ]
    assert CliRunner().invoke(analyze, arguments, catch_exceptions=False).exit_code == 0
    assert pq.read_table(out / "packets.parquet").num_rows == 4  # all but the handshake
    rows = [row for row in pq.read_table(out / "datagrams.parquet").to_pylist() if not row["from_listener"]]
    assert sorted((row["number"], row["fate"], row["frame"] is None) for row in rows) == [
        (1, "arrived", False),
        (2, "lost", True),
        (3, "arrived", False),
        (4, "arrived", False),
    ]


def test_rows_that_the_first_release_stored_still_give_their_figures(spark, tmp_path):
    truth = run_incident(2, "loss", is_stamped=False, is_sealed=False)
    (path,) = truth.files(tmp_path, ["broker"])
    stored = analysis.read_packets(spark, path).select(PACKETS.names[: PACKETS.names.index("ip_id") + 1])
    rows = [row.asDict(recursive=True) for row in analysis.links(stored).collect()]
    assert in_any_order(rows) == in_any_order(link | {"bytes": None} for link in report_of(path)["links"])
    with pytest.raises(InvalidArgument, match="lack columns of read_packets: frame"):
        analysis.links(stored.drop("frame"))
    with pytest.raises(InvalidArgument, match="lack columns of read_packets: stamp"):
        analysis.links(analysis.read_packets(spark, path).drop("stamp"))


def test_aligning_moves_each_file_to_its_reference_clock_and_takes_steps_out(spark, tmp_path):
    frames = run(0.2)[1]
    late = [(time_ns + 50 * 10**6, frame) for time_ns, frame in frames["sub"]]
    late[500:] = [(time_ns - 60 * 10**9, frame) for time_ns, frame in late[500:]]
    paths = write_pcap(tmp_path / "a", frames["broker"]), write_pcap(tmp_path / "b", late)
    packets = analysis.align_clocks(analysis.read_packets(spark, paths))
    ((first_ns,),) = packets.where(packets["file"] == paths[1]).agg({"time_ns": "min"}).collect()
    assert first_ns == pytest.approx(frames["sub"][0][0], abs=10_000)


def test_read_packets_names_a_file_that_it_cannot_read(spark, tmp_path):
    with pytest.raises(CaptureError, match=r"absent\.pcap: no such file"):
        analysis.read_packets(spark, [str(tmp_path / "absent.pcap")])


def test_bad_files_are_warned_of_while_the_rest_is_analysed(spark, capture, tmp_path):
    cut, text = tmp_path / "cut.pcap", tmp_path / "notes.txt"
    with open(capture, "rb") as whole:
        cut.write_bytes(whole.read()[:-5])
    text.write_text("not a capture")
    result = CliRunner().invoke(analyze, [str(cut), str(text), "--json"])

    report = json.loads(result.stdout)
    assert report["files"][0]["frames"] == report_of(capture)["files"][0]["frames"] - 1
    assert [topic["name"] for topic in report["topics"]] == ["stock", "weather"]
    first, second = (line for line in result.stderr.splitlines() if not line.startswith("progress: "))
    assert first.startswith(f"warning: {cut}: the last record, at offset ")
    assert second == f"warning: {text}: not a packet capture"


def test_a_capture_without_our_traffic_says_so(spark, tmp_path):
    result = CliRunner().invoke(analyze, [write_pcap(tmp_path / "empty.pcap", []), "--port", "9"])
    assert result.exit_code == 0
    assert "no pubsub-udp traffic on port 9 among 0 frames" in result.stderr


def test_a_failure_on_an_executor_is_one_line_with_its_cause(spark):
    def fail(batches):
        raise OSError("the disk is gone")

    expected = "^Spark failed: the disk is gone$"
    with pytest.raises(CaptureError, match=expected), spark_session(None, {}, 0) as session:
        session.range(1).mapInArrow(fail, "id long").collect()


def test_the_code_for_a_cluster_includes_construct():
    with zipfile.ZipFile(_archive()) as archive:
        assert {"pubsub_udp/analysis/pipeline.py", "construct/core.py"} <= set(archive.namelist())


def test_the_columns_of_the_tables_are_those_that_were_released(packets):
    tables = {
        each.__name__: each(packets) for each in (analysis.datagrams, analysis.events, analysis.messages)
    }
    facts = [f"{name}: {column} {kind}" for name, table in tables.items() for column, kind in table.dtypes]
    check("api_dataframes.txt", facts)
