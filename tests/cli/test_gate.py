import json
from pathlib import Path

import click
import pytest

from pubsub_udp.cli.analyze_gate import parse_condition
from tests.analysis.documents import document, link, percentiles, topic

SAMPLE = Path(__file__).parents[2] / "pcaps" / "lossy.pcap"
REPORT = document(
    links=[link(2, lost=20), link(3)],
    topics=[topic(latency_ms=percentiles(10.0, 150.0), undelivered=4)],
    subscribers=[{"client": "far", "undelivered": 0, "latency_ms": percentiles(90.0, 300.0)}],
)


def failure(text, report=REPORT):
    return parse_condition(text).failure(report)


@pytest.mark.parametrize(
    "text", ["p99 > 200ms", "p99>0.2s", "p50 < 11 ms", "loss > 1%", "loss >= 2%", "delivered < 901"]
)
def test_a_condition_holds_if_it_does_for_any_topic_subscriber_or_link(text):
    assert "holds" in failure(text)


@pytest.mark.parametrize("text", ["p99 > 300ms", "loss > 2%", "undelivered > 0", "verdicts > 0"])
def test_a_condition_that_holds_for_none_passes(text):
    assert failure(text) is None


@pytest.mark.parametrize(
    "text", ["p99 > 1s", "delivered > 0", "loss > 1%", "undelivered > 0", "verdicts > 0"]
)
def test_a_capture_that_cannot_show_the_figure_does_not_pass(text):
    assert "cannot tell" in failure(text, document())


@pytest.mark.parametrize("text", ["p99", "p98 > 1ms", "p99 > 200", "loss > 1", "verdicts > 1%", "p99 = 1ms"])
def test_a_condition_that_could_be_misread_is_refused(text):
    with pytest.raises(click.BadParameter):
        failure(text)


def test_the_gate_sets_the_status_and_leaves_the_output_whole(cli):
    result = cli.run("analyze", SAMPLE, "--json", "--fail-if", "loss > 1%", "--fail-if", "p99 > 99s")
    assert result.returncode == 3 and json.loads(result.stdout)["links"]
    assert result.stderr.count(b"failed: ") == result.stderr.count(b"failed: loss > 1% holds") == 1
    assert cli.run("analyze", SAMPLE, "--fail-if", "p99 > 99s").returncode == 0
