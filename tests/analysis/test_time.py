"""Windows, intervals, and the clocks of several hosts."""

import pytest

from pubsub_udp.analysis.timeline import check_times
from pubsub_udp.errors import InvalidArgument
from tests.analysis.simulated import DELAY, MESSAGES, run
from tests.analysis.test_classic import lossy_session
from tests.analysis.without_spark import figures, link_from, report_of
from tests.capture.building import write_pcap
from tests.capture.taps import ADDRESSES


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return write_pcap(tmp_path_factory.mktemp("time") / "broker", run(0.05)[1]["broker"])


def total(rows, name):
    return sum(row[name] or 0 for row in rows)


def test_intervals_add_up_to_the_links_and_topics(capture):
    report = report_of(capture, interval="auto", split_size=100_000)
    intervals, links = report["intervals"], report["links"]
    assert 50 < len(intervals) <= 201
    assert total(intervals, "delivered") == MESSAGES
    assert total(intervals, "retransmitted") == total(links, "retransmitted")
    assert total(intervals, "lost") == pytest.approx(total(links, "lost"), abs=4)
    assert total(intervals, "sent") == pytest.approx(total(links, "sent"), abs=12)  # less the handshakes


def test_a_window_counts_its_own_time_and_keeps_the_names_from_before(capture):
    report = report_of(capture, since=3, until=4)
    (topic,) = report["topics"]
    assert topic["name"] == "stock"
    assert topic["delivered"] == pytest.approx(500, abs=30)
    assert {link["client"] for link in report["links"]} == {"pub", "sub"}
    assert report["window"]["since_ns"] == report["files"][0]["first_ns"] + 3 * 10**9
    assert (
        report_of(capture, since=report["window"]["since_ns"], until=report["window"]["until_ns"]) == report
    )
    assert figures(report_of(capture, since=1000, interval="auto"), "links", "topics") == ([], [])


def test_classic_traffic_has_windows_intervals_and_parts(tmp_path):
    report = report_of(write_pcap(tmp_path / "a", lossy_session()), since=0.005, until=0.045, interval=0.02)
    (row,) = report["publishers"]
    assert figures(row, "topic", "publisher", "published", "delivered") == ("weather", "10.0.0.2:7001", 1, 1)
    assert row["latency_parts_ms"]["retransmission"]["max"] == 29
    assert [figures(row, "sent", "retransmitted", "lost") for row in report["intervals"]] == [
        (5, 1, None),
        (2, 1, None),
    ]


@pytest.mark.parametrize("times", [(-1, None, None), (5, 5, None), (None, None, 0), (None, None, "often")])
def test_senseless_times_are_refused(times):
    with pytest.raises(InvalidArgument):
        check_times(*times)


@pytest.mark.parametrize(("offset_ms", "window"), [(50, {}), (-50, {}), (3_600_000, {"since": 2.5})])
def test_the_offset_between_two_hosts_clocks_is_shown_and_taken_out(tmp_path, capture, offset_ms, window):
    def report_with(offset_ms):
        write_pcap(tmp_path / "sub", [(time_ns + offset_ms * 10**6, frame) for time_ns, frame in frames])
        return report_of(capture, tmp_path / "sub", **window)

    frames = run(0.05)[1]["sub"][:1500]
    report, in_step = report_with(offset_ms), report_with(0)
    (clock,) = report["clocks"]
    sign = 1 if clock["reference"] == capture else -1
    assert sign * clock["offset_ms"] == pytest.approx(offset_ms, abs=0.01)
    assert clock["uncertainty_ms"] == pytest.approx(1000 * DELAY, rel=0.01)
    for ends in (("broker", "sub"), ("sub", "broker")):
        link = link_from(report, *map(ADDRESSES.get, ends))
        assert link["one_way_ms"]["p50"] == pytest.approx(1000 * DELAY, rel=0.01)
    assert report["topics"][0]["latency_ms"] == pytest.approx(in_step["topics"][0]["latency_ms"], rel=0.01)
    assert report["topics"][0]["latency_histogram"][0]["to_ms"] > 1000 * DELAY
