from pathlib import Path

import pytest

from tests.analysis.without_spark import report_of
from tools.record_samples import SAMPLES, TOPIC

FOLDER = Path(__file__).parents[2] / "pcaps"


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_shows_what_its_name_says(name):
    report = report_of(FOLDER / f"{name}.pcap")
    (topic,) = report["topics"]
    messages = SAMPLES[name].messages
    assert (topic["name"], topic["published"], topic["delivered"]) == (TOPIC, messages, messages)
    assert {link["dialect"] for link in report["links"]} == {"classic" if name == "classic" else "windowed"}
    assert any(link["lost"] for link in report["links"]) == (name == "lossy")
