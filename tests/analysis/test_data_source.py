import pytest
from pyspark.errors import PySparkException
from pyspark.sql.pandas.types import from_arrow_schema as pysparks_conversion

from pubsub_udp import analysis
from pubsub_udp.analysis.data_source import PacketReader, PacketSource
from pubsub_udp.analysis.decoding.schema import PACKETS
from pubsub_udp.analysis.results import SCHEMAS
from pubsub_udp.analysis.source_options import Registration, SourceOptions
from pubsub_udp.analysis.spark_types import from_arrow_schema
from pubsub_udp.errors import CaptureError, InvalidArgument
from tests.analysis.simulated import run
from tests.analysis.without_spark import packets_of
from tests.capture.building import write_pcap
from tests.manual.pages import SOURCE_EXAMPLE


def in_file_order(rows):
    return sorted(rows, key=lambda row: (row["file"], row["offset"]))


def reader_of(folder, **options):
    return PacketReader(SourceOptions.parse(options), Registration(str(folder), parallelism=2))


def rows_of(reader):
    return [row for part in reader.partitions() for batch in reader.read(part) for row in batch.to_pylist()]


@pytest.fixture
def frames():
    return run(0.2)[1]["broker"][:300]


def test_the_format_reads_relative_folders_and_globs_in_parallel(spark, frames, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "captures").mkdir()
    write_pcap(tmp_path / "captures" / "a.pcap", frames)
    write_pcap(tmp_path / "b.pcap", frames[:50])
    shown = []
    monkeypatch.setattr(type(spark.range(0)), "show", lambda table: shown.append(table.columns))
    exec(SOURCE_EXAMPLE, {"spark": spark, "analysis": analysis})  # It registers the format.
    assert shown == [["file", "count"]]
    packets = spark.read.format("pubsub_udp").option("split_size", 5000).load(["captures/", "*.pcap"])

    rows = packets.selectExpr("*", "spark_partition_id() AS task").toArrow().to_pylist()
    assert {row.pop("task") for row in rows} == {0, 1}
    assert in_file_order(rows) == in_file_order(packets_of(["captures/", "*.pcap"]))
    assert packets.schema == analysis.read_packets(spark, "b.pcap").schema
    with pytest.raises(PySparkException, match="`ports` takes numbers"):
        spark.read.format("pubsub_udp").load("b.pcap", ports="http")


def test_ports_select_the_traffic(frames, tmp_path):
    path = write_pcap(tmp_path / "a.pcap", frames)
    assert rows_of(reader_of(tmp_path, path=path, ports="9")) == []
    assert rows_of(reader_of(tmp_path, path=path, ports="[9, 50003]")) == packets_of(path) != []


def test_a_capture_without_frames_has_no_rows(tmp_path):
    assert rows_of(reader_of(tmp_path, path=write_pcap(tmp_path / "a.pcap", []))) == []


def test_a_bad_file_is_a_warning_and_an_error_if_it_is_alone(frames, tmp_path):
    (tmp_path / "notes.txt").write_text("some words")
    with pytest.raises(CaptureError, match=r"notes\.txt: not a packet capture"):
        reader_of(tmp_path, path="notes.txt").partitions()
    path = write_pcap(tmp_path / "a.pcap", frames)
    with pytest.warns(UserWarning, match=r"notes\.txt: not a packet capture"):
        assert rows_of(reader_of(tmp_path, path=str(tmp_path))) == packets_of(path)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "no capture file was given"),
        ({"paths": "a,b"}, "as a list"),
        ({"path": "a", "ports": "70000"}, "from 1 to 65535"),
        ({"path": "a", "split_size": "32m"}, "a number of bytes"),
        ({"path": "a", "split_size": "0"}, "at least 1 byte"),
    ],
)
def test_a_wrong_option_is_named(options, complaint):
    with pytest.raises(InvalidArgument, match=complaint):
        PacketSource(options).schema()


def test_another_schema_is_refused():
    with pytest.raises(InvalidArgument, match="fixed columns"):
        PacketSource({"path": "a"}).reader(from_arrow_schema(PACKETS.remove(0)))


def test_schemas_convert_as_in_pyspark():
    for schema in (PACKETS, *SCHEMAS.values()):
        assert from_arrow_schema(schema) == pysparks_conversion(schema)
