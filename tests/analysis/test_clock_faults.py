"""Captures whose clocks step, stand still or drift, and files that were joined in the wrong order."""

import pytest

from pubsub_udp.wire.handshake import ALL_CAPABILITIES
from tests.analysis.simulated import DELAY, in_both_forms, run
from tests.analysis.without_spark import COUNTS, figures, link_from, report_of
from tests.capture.building import write_pcap
from tests.capture.taps import ADDRESSES


def counts(report):
    links = [figures(link, "sent", "lost", "retransmitted", "reordered") for link in report["links"]]
    return links, [figures(topic, *COUNTS) for topic in report["topics"]]


def sound(tmp_path, capabilities, place="broker"):
    frames = run(0.05, capabilities=capabilities)[1][place]
    return frames, report_of(write_pcap(tmp_path / "sound", frames), interval="auto")


@in_both_forms
@pytest.mark.parametrize("place", ["broker", "sub"])
@pytest.mark.parametrize("seconds", [-60, -0.5, -86_400])
def test_a_step_back_is_named_and_taken_out(tmp_path, capabilities, place, seconds):
    frames, expected = sound(tmp_path, capabilities, place)
    half = len(frames) // 2
    stepped = frames[:half] + [(time_ns + int(seconds * 1e9), frame) for time_ns, frame in frames[half:]]
    report = report_of(write_pcap(tmp_path / "a", stepped), interval="auto", split_size=100_000)
    assert "its clock steps back by " in report["files"][0]["problem"]
    assert f" s at frame {half + 1:,}," in report["files"][0]["problem"]
    assert counts(report)[1] == counts(expected)[1] and report["window"] == expected["window"]
    assert [link["lost"] for link in report["links"]] == [link["lost"] for link in expected["links"]]
    assert report["topics"][0]["latency_ms"] == pytest.approx(expected["topics"][0]["latency_ms"], abs=2)
    assert report["links"][0]["rtt_ms"]["p99"] == pytest.approx(
        expected["links"][0]["rtt_ms"]["p99"], rel=0.05
    )


def test_a_step_before_a_window_does_not_shift_it(tmp_path):
    frames, _ = sound(tmp_path, ALL_CAPABILITIES)
    stepped = frames[:500] + [(time_ns - 60 * 10**9, frame) for time_ns, frame in frames[500:]]
    since = (frames[len(frames) // 2][0] - frames[0][0]) / 1e9
    expected, report = (
        report_of(path, since=since) for path in (tmp_path / "sound", write_pcap(tmp_path / "a", stepped))
    )
    assert "its clock steps back by " in report["files"][0]["problem"]
    assert report["topics"][0]["delivered"] == pytest.approx(expected["topics"][0]["delivered"], rel=0.02)


def test_a_step_forward_shows_in_the_stamps(tmp_path):
    frames, expected = sound(tmp_path, ALL_CAPABILITIES)
    stepped = frames[:2000] + [(time_ns + 60 * 10**9, frame) for time_ns, frame in frames[2000:]]
    report = report_of(write_pcap(tmp_path / "a", stepped))
    assert "its clock steps forward by 60.0" in report["files"][0]["problem"]
    assert max(link["rtt_ms"]["max"] for link in report["links"]) < 100
    assert report["topics"][0]["latency_ms"] == pytest.approx(expected["topics"][0]["latency_ms"], rel=0.02)


@in_both_forms
@pytest.mark.parametrize("stopped", [slice(None), slice(2000, 4000)])
def test_a_clock_that_stands_still_is_named_and_latency_is_right_or_unknown(tmp_path, capabilities, stopped):
    frames, expected = sound(tmp_path, capabilities)
    frames = list(frames)
    frames[stopped] = [(frames[stopped][0][0], frame) for _, frame in frames[stopped]]
    report = report_of(write_pcap(tmp_path / "a", frames))
    assert "its clock stands still" in report["files"][0]["problem"]
    assert counts(report) == counts(expected) and not any(link["rtt_ms"] for link in report["links"])
    right = pytest.approx(expected["topics"][0]["latency_ms"], rel=0.05)
    assert report["topics"][0]["latency_ms"] == (right if capabilities else None)


@in_both_forms
def test_rotated_files_that_were_joined_out_of_order_go_by_their_times(tmp_path, capabilities):
    frames, expected = sound(tmp_path, capabilities)
    cut = next(place for place in range(4000, len(frames)) if frames[place][0] > frames[place - 1][0])
    report = report_of(write_pcap(tmp_path / "a", frames[cut:] + frames[:cut]), interval="auto")
    assert counts(report) == counts(expected) and report["files"][0]["problem"] is None
    assert figures(report, "topics", "intervals") == figures(expected, "topics", "intervals")


@in_both_forms
@pytest.mark.parametrize("drift_ms", [40, -40, 0])
def test_drift_between_two_hosts_is_shown_and_taken_out(tmp_path, capabilities, drift_ms):
    frames, expected = sound(tmp_path, capabilities)
    at_subscriber = run(0.05, capabilities=capabilities)[1]["sub"]
    start_ns, end_ns = at_subscriber[0][0], at_subscriber[-1][0]
    drift = drift_ms * 1e6 / (end_ns - start_ns)
    drifting = [(time_ns + int((time_ns - start_ns) * drift), frame) for time_ns, frame in at_subscriber]
    report = report_of(write_pcap(tmp_path / "a", frames), write_pcap(tmp_path / "b", drifting))
    assert report["clocks"][0]["drift_ppm"] == pytest.approx(drift * 1e6, rel=0.01)
    for ends in (("broker", "sub"), ("sub", "broker")):
        one_way_ms = link_from(report, *map(ADDRESSES.get, ends))["one_way_ms"]
        assert figures(one_way_ms, "p50", "p90") == pytest.approx([1000 * DELAY] * 2, rel=0.02)
    assert report["topics"][0]["latency_ms"]["p50"] == pytest.approx(
        expected["topics"][0]["latency_ms"]["p50"], rel=0.05
    )
