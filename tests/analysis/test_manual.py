"""What the manual shows of the analysis is released: names may be added, but none may go or change."""

import json
import re

import pyarrow as pa

from pubsub_udp import analysis
from pubsub_udp.analysis.decoding.schema import PACKETS
from pubsub_udp.analysis.results import SCHEMAS
from tests.analysis.without_spark import report_of
from tests.manual.pages import ROOT, SESSION_EXAMPLE, blocks, page

MANUAL = page("reference/spark.md")


def columns_under(heading):
    table = (
        page("reference/columns.md")
        .partition(f"## {heading}")[2]
        .partition("| columns | hold |")[2]
        .partition("\n\n")[0]
    )
    return re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE)))


def test_the_example_document_has_every_key_and_every_column_in_its_type():
    (example,) = map(json.loads, blocks(page("reference/json.md"), "json"))
    real = report_of(ROOT / "pcaps" / "lossy.pcap")
    assert (list(example), list(example["window"])) == (list(real), list(real["window"]))
    assert example["version"] == real["version"]
    for name, schema in SCHEMAS.items():
        stored = pa.Table.from_pylist(example[name], schema).to_pylist()
        assert json.dumps(stored, sort_keys=True) == json.dumps(example[name], sort_keys=True)


def test_the_exported_names_are_those_in_the_manual():
    called = re.findall(r"\banalysis\.(\w+)\(", MANUAL)
    listed = re.findall(r"\w+", " ".join(re.findall(r"^\| (`.*?) \|", MANUAL, re.MULTILINE)))
    assert {*called, *listed} == set(analysis.__all__)


def test_the_packet_columns_are_those_in_the_manual():
    assert columns_under("Packets") == PACKETS.names


def test_the_first_example_writes_tables_that_spark_reads(spark, tmp_path, monkeypatch):
    (tmp_path / "pcaps").symlink_to(ROOT / "pcaps")
    monkeypatch.chdir(tmp_path)
    exec(blocks(MANUAL, "python")[0], {})
    links = spark.read.parquet(str(tmp_path / "report" / "links.parquet"))
    assert "probe" in {row.client for row in links.where("lost > 0").select("client", "rtt_ms.p99").collect()}


def test_the_example_for_a_session_gives_tables_with_the_manuals_columns(spark, monkeypatch):
    shown, session = [], {"spark": spark}
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(type(spark.range(0)), "show", lambda table: shown.append(table.columns))
    exec(SESSION_EXAMPLE, session)
    assert shown == [SCHEMAS["intervals"].names, columns_under("Messages"), columns_under("Datagrams")]
    packets = session["packets"]
    for name in ("verdicts", "subscribers", "links", "topics", "publishers", "hops", "clocks"):
        assert getattr(analysis, name)(packets).columns == SCHEMAS[name].names
    assert analysis.events(packets).columns == columns_under("Events")
    assert analysis.publishers(packets, since=10, until=70).columns == SCHEMAS["publishers"].names
    assert analysis.align_clocks(packets).columns == PACKETS.names
