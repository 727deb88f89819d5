"""The real nodes on a virtual network, which knows what it did to them."""

import numpy as np
import pytest

from pubsub_udp.wire.header import UNNUMBERED
from tests.analysis.simulated import ENDS, MESSAGES, checked_links, in_both_forms, run
from tests.analysis.without_spark import COUNTS, figures, packets_of, report_of, use_small_blocks
from tests.capture.building import write_pcap


@pytest.mark.parametrize("loss", [0.05, 0.2])
@pytest.mark.parametrize(("place", "client"), ENDS)
@in_both_forms
def test_either_end_measures_both_directions(tmp_path, loss, place, client, capabilities):
    world, frames, _ = run(loss, capabilities=capabilities)
    path = write_pcap(tmp_path / "a", frames[place])
    packets = sorted(packets_of(path), key=lambda packet: packet["offset"])
    for link, truth, _ in checked_links(world, report_of(path), place, client):
        own = [row for row in packets if figures(row, "src", "dst") == figures(link, "src", "dst")]
        numbers = list(dict.fromkeys(row["number"] for row in own if row["kind"] not in UNNUMBERED))
        overtaken = int((np.maximum.accumulate(numbers) > numbers).sum())
        assert overtaken <= link["reordered"] <= truth.reordered


@pytest.mark.parametrize("loss", [0.05, 0.2])
@pytest.mark.parametrize("places", [["broker"], ["sub"], ["broker", "pub", "sub"]])
@in_both_forms
def test_latency_is_what_the_subscriber_had(tmp_path, loss, places, capabilities):
    _, frames, latencies_ms = run(loss, capabilities=capabilities)
    (topic,) = report_of(*(write_pcap(tmp_path / place, frames[place]) for place in places))["topics"]
    assert figures(topic, "name", *COUNTS) == ("stock", MESSAGES, MESSAGES, 0)
    for percent in (50, 90, 99):
        assert topic["latency_ms"][f"p{percent}"] == pytest.approx(
            np.percentile(latencies_ms, percent), rel=0.05
        )


@in_both_forms
def test_the_split_size_changes_nothing(tmp_path, capabilities):
    path = write_pcap(tmp_path / "a", run(0.2, capabilities=capabilities)[1]["broker"])
    assert report_of(path, split_size=20_011) == report_of(path)


@pytest.mark.parametrize("part", [slice(None), slice(900, -500)])
def test_cutting_connections_into_blocks_changes_no_count(tmp_path, monkeypatch, part):
    path = write_pcap(tmp_path / "a", run(0.05, capabilities=0)[1]["broker"][part])
    whole = report_of(path)
    use_small_blocks(monkeypatch)
    cut = report_of(path)
    timings = {
        "links": {"rtt_ms": 0.005, "jitter_ms": 0.1},
        "topics": {"latency_ms": 0.005, "queue_ms": 0.005},
    }
    for section, timing in timings.items():
        for entry, expected in zip(cut[section], whole[section], strict=True):
            close = {name: pytest.approx(expected[name], rel=rel) for name, rel in timing.items()}
            for part, ms in (expected.get("latency_parts_ms") or {}).items():
                close.setdefault("latency_parts_ms", {})[part] = pytest.approx(ms, rel=0.005)
            assert entry == expected | close


@pytest.mark.parametrize("damage", ["dropped frames", "snap length"])
def test_a_poor_capture_shows_no_false_loss(tmp_path, damage):
    frames = run(0.05, capabilities=0)[1]["broker"]
    whole = report_of(write_pcap(tmp_path / "whole", frames))
    if damage == "snap length":
        poor = report_of(write_pcap(tmp_path / "poor", frames, snap_length=114))
    else:
        kept = [frame for n, frame in enumerate(frames) if n % 37 or not 100 < n < len(frames) - 100]
        poor = report_of(write_pcap(tmp_path / "poor", kept))
    for link, expected in zip(poor["links"], whole["links"], strict=True):
        assert figures(link, "sent", "lost", "duplicated") == figures(expected, "sent", "lost", "duplicated")
    assert sum(link["missed_by_capture"] for link in poor["links"]) > 20
    # Only at a stream's ends is there no neighbour to tell what an unseen batch held.
    assert figures(poor["topics"][0], *COUNTS) == pytest.approx((MESSAGES, MESSAGES, 0), abs=2)
    assert poor["topics"][0]["undelivered"] == 0


@pytest.mark.parametrize("part", [slice(None), slice(200, -100)])
def test_blocks_change_no_count_of_compact_datagrams(tmp_path, monkeypatch, part):
    path = write_pcap(tmp_path / "a", run(0.05)[1]["broker"][part])
    whole = report_of(path)
    use_small_blocks(monkeypatch)
    cut = report_of(path)
    assert [link | {"rtt_ms": None, "jitter_ms": None} for link in cut["links"]] == [
        link | {"rtt_ms": None, "jitter_ms": None} for link in whole["links"]
    ]
    for topic, expected in zip(cut["topics"], whole["topics"], strict=True):
        assert figures(topic, "name", *COUNTS) == figures(expected, "name", *COUNTS)
        assert (topic["latency_ms"] or {}) == pytest.approx(expected["latency_ms"] or {}, rel=0.005)


@pytest.mark.parametrize("damage", ["dropped frames", "snap length"])
def test_a_poor_capture_of_compact_datagrams_shows_no_false_loss(tmp_path, damage):
    frames = run(0.05)[1]["broker"]
    whole = report_of(write_pcap(tmp_path / "whole", frames))
    if damage == "snap length":
        poor = report_of(write_pcap(tmp_path / "poor", frames, snap_length=114))
    else:
        kept = [frame for n, frame in enumerate(frames) if n % 37 or not 100 < n < len(frames) - 100]
        poor = report_of(write_pcap(tmp_path / "poor", kept))
    for link, expected in zip(poor["links"], whole["links"], strict=True):
        assert figures(link, "sent", "lost", "duplicated") == figures(expected, "sent", "lost", "duplicated")
        assert link["bytes"] in (None, expected["bytes"]) or damage == "dropped frames"
    published, delivered, undelivered = figures(poor["topics"][0], *COUNTS)
    assert published == MESSAGES
    # A datagram holds more packets than in the long form, so a cut can hide a whole end of the stream.
    assert (delivered, undelivered) == (MESSAGES, 0) or (
        0.99 * MESSAGES < delivered < MESSAGES and undelivered is None
    )
