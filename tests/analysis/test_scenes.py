"""From a simulated fault to the sentence that names it."""

import json
import re

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from pubsub_udp.analysis.output.findings import Level, findings_of
from pubsub_udp.analysis.results import SCHEMAS
from pubsub_udp.cli.analyze import analyze
from tests.analysis.documents import at
from tests.analysis.scenes import OUTAGE, capture
from tests.analysis.without_spark import report_of


def problems(path):
    findings = findings_of(report_of(path, interval="auto"))
    return [" ".join([each.headline, *each.details]) for each in findings if each.level == Level.PROBLEM]


def test_a_clean_run_has_no_problem(tmp_path):
    assert problems(capture(tmp_path, "clean")) == []


@pytest.mark.parametrize("scene", ["lossy", "bursty", "outage"])
@pytest.mark.parametrize(("place", "side"), [("broker", "after"), ("sub", "before")])
def test_the_bad_link_is_named_with_its_side_of_the_capture_point(tmp_path, scene, place, side):
    text = problems(capture(tmp_path, scene, place))[1]
    assert text.startswith('10.0.0.1:50003 to 10.0.0.3:40000 (client "sub") lost ')
    assert f"All were lost {side} the capture point" in text


@pytest.mark.parametrize(("scene", "verdict"), [("lossy", "could explain"), ("bursty", "too long for")])
def test_bursty_loss_is_told_from_independent_loss(tmp_path, scene, verdict):
    assert verdict in problems(capture(tmp_path, scene))[1]


@pytest.mark.parametrize("place", ["broker", "sub"])
def test_an_outage_is_dated_by_its_start_at_either_end(tmp_path, place):
    overall, link, _ = problems(capture(tmp_path, "outage", place))
    starts = re.findall(r"(?:between|from) ([\d.]+) s", overall + link)
    assert [float(start) for start in starts] == pytest.approx([OUTAGE[0]] * 2, abs=0.05)


def test_the_parquet_tables_hold_all_of_the_json_document(spark, tmp_path):
    folder = tmp_path / "new" / "report"
    result = CliRunner().invoke(
        analyze,
        [
            capture(tmp_path, "outage"),
            "--json",
            "--out",
            str(folder),
            "--since",
            "2",
            "--until",
            "2023-11-14T22:13:26Z",
        ],
    )
    report = json.loads(result.stdout)
    assert report["window"]["since_ns"] == report["files"][0]["first_ns"] + 2 * 10**9
    assert report["window"]["until_ns"] == report["intervals"][-1]["end_ns"] == at(6)
    for name in SCHEMAS:
        rows = pq.read_table(folder / f"{name}.parquet").to_pylist()
        is_for_plots = name in ("timelines", "time_sequence")  # which the JSON leaves empty
        assert rows and not report[name] if is_for_plots else rows == report[name]
    assert "were lost" in (folder / "report.html").read_text(encoding="utf-8")
    assert str(folder / "report.html") in result.stderr
    lossy = spark.read.parquet(str(folder / "links.parquet")).where("lost > 0")
    assert {row.client for row in lossy.select("client", "rtt_ms.p99").collect()} == {"sub"}
