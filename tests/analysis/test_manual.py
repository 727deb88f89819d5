"""What docs/analysis.md shows is released: a name or a column may be added, but none may go or change."""

import json
import re

import pyarrow as pa
import pytest

from pubsub_udp import analysis
from pubsub_udp.analysis.decoding.schema import PACKETS
from pubsub_udp.analysis.results import SCHEMAS
from tests.analysis.manual import REPORT_EXAMPLE, ROOT, SESSION_EXAMPLE, blocks, page
from tests.analysis.without_spark import report_of

MANUAL = page("analysis.md")


def columns_under(heading):
    table = MANUAL.partition(heading)[2].partition("| columns | |")[2].partition("\n\n")[0]
    return re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE)))


def test_the_example_document_has_every_key_and_every_column_in_its_type():
    (example,) = map(json.loads, blocks("json"))
    real = report_of(ROOT / "pcaps" / "lossy.pcap")
    assert (list(example), list(example["window"])) == (list(real), list(real["window"]))
    assert example["version"] == real["version"]
    for name, schema in SCHEMAS.items():
        stored = pa.Table.from_pylist(example[name], schema).to_pylist()
        assert json.dumps(stored, sort_keys=True) == json.dumps(example[name], sort_keys=True)


def test_the_exported_names_are_those_in_the_manual():
    assert set(re.findall(r"\banalysis\.(\w+)\(", MANUAL)) == set(analysis.__all__)


def test_the_packet_columns_are_those_in_the_manual():
    assert columns_under("## In your own Spark session") == PACKETS.names


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "pcaps").symlink_to(ROOT / "pcaps")
    (tmp_path / "a.pcap").symlink_to(ROOT / "pcaps" / "lossy.pcap")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_first_example_writes_the_tables_that_the_reports_example_reads(spark, folder, capsys):
    exec(REPORT_EXAMPLE, {})
    assert "sensors/a/temp" in capsys.readouterr().out
    (reading,) = blocks("py", "report.md")
    exec(reading.replace('"report/', f'"{folder}/report/'), {"spark": spark})  # Java has its own directory
    assert "probe" in capsys.readouterr().out


def test_the_example_for_a_session_gives_tables_with_the_documents_columns(spark, folder, monkeypatch):
    shown = []
    monkeypatch.setattr(type(spark.range(0)), "show", lambda table: shown.append(table.columns))
    exec(SESSION_EXAMPLE, {"spark": spark})
    metrics = [
        SCHEMAS[name].names
        for name in (
            "intervals",
            "verdicts",
            "subscribers",
            "links",
            "topics",
            "publishers",
            "hops",
            "clocks",
        )
    ]
    tables = [columns_under(f"### The table of {name}") for name in ("datagrams", "messages", "events")]
    assert shown == [*metrics, *tables, ["file", "frame"]]
