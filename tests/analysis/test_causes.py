"""Why datagrams were lost or resent, and why messages were late."""

import pytest

from pubsub_udp.analysis.stages.blocks import BLOCK, INDEX_BLOCK
from pubsub_udp.wire.header import RETRANSMISSION, Kind
from tests.analysis.scripted import Script, batch, gap
from tests.analysis.simulated import DELAY, run
from tests.analysis.test_links import sending, upstream
from tests.analysis.test_topics import served, subscriber, topic_of
from tests.analysis.without_spark import COUNTS, figures, report_of
from tests.capture.building import EPOCH_NS, write_pcap
from tools.synthesize_capture import compare, synthesize


def test_a_retransmission_is_needless_if_its_content_had_arrived_and_adds_no_goodput(tmp_path):
    script = Script()
    for number, sequence in enumerate([0, 1, 0, 1], 1):
        script.client.record(
            number - 1, number, sequence, batch(sequence + 1), flags=RETRANSMISSION * (number > 2)
        )
    script.broker.ack(1000, 1, [1, 3, 4])
    link = upstream(script, tmp_path)
    assert figures(link, "retransmitted", "retransmitted_needlessly", "goodput_bps") == (
        2,
        1,
        16 * len(batch(1)),
    )
    assert [e["frame"] for e in link["examples"] if e["event"] == "retransmitted_needlessly"] == [3]


@pytest.mark.parametrize("start", [1, BLOCK - 8])
def test_a_long_burst_is_an_outage_also_across_blocks(tmp_path, start):
    script = Script()
    for n in range(14):
        script.client.plain(100 * n, start + n)
    script.broker.ack(1, 1, [start], floor=start, received=start)
    script.broker.ack(1301, 2, [start + n for n in (0, 3, 5, 11, 12, 13)], floor=start, received=start + 5)
    link = upstream(script, tmp_path)
    assert link["loss_bursts"] == {"count": 2, "longest": 5}
    assert tuple(link["outages"].values()) == (1, 500, 500, EPOCH_NS + 600 * 10**6)


def test_a_link_that_never_answers_again_ends_in_an_outage(tmp_path):
    script = sending([1])
    script.broker.ack(1, 1, [1])
    for number in (2, 3, 4):
        script.client.plain(1000 * number, number)
    assert figures(upstream(script, tmp_path)["outages"], "count", "longest_ms") == (1, 2000)


def test_jitter_is_the_mean_change_of_the_round_trip(tmp_path):
    script = Script()
    for n, trip_ms in enumerate([10, 14, 12], 1):
        script.client.plain(100 * n, 2 * n - 1)
        script.broker.ack(100 * n + trip_ms, n, range(1, 2 * n))
        script.client.ack(100 * n + trip_ms, 2 * n, range(1, n + 1))
    assert upstream(script, tmp_path)["jitter_ms"] == 3


def test_latency_is_split_by_where_the_time_went(tmp_path):
    source = Script(1).shake_hands("publisher")
    source.client.name(0, 1, "stock")
    source.broker.ack(0, 1, [1])
    source.client.ack(4, 2, [1])
    source.client.record(17, 3, 1, batch(1), age_ms=1)
    source.broker.ack(17, 2, [1, 2, 3])
    sink = subscriber()
    sink.broker.record(20, 3, 1, batch(1), age_ms=6)
    sink.broker.record(40, 4, 1, batch(1), age_ms=26, flags=RETRANSMISSION)
    sink.client.ack(50, 3, [1, 2, 4])
    topic = topic_of(tmp_path, source, sink)
    parts = {name: part["mean"] for name, part in topic["latency_parts_ms"].items()}
    assert parts == {"publisher": 1, "network": 7, "retransmission": 20, "broker": 3}
    assert topic["latency_ms"]["max"] == 31


def test_real_nodes_on_a_lossy_network_are_late_by_retransmission(tmp_path):
    _, frames, latencies_ms = run(0.05)
    (row,) = report_of(write_pcap(tmp_path / "a", frames["broker"]))["publishers"]
    means = {name: part["mean"] for name, part in row["latency_parts_ms"].items()}
    assert figures(row, "topic", "publisher") == ("stock", "pub")
    assert sum(means.values()) == pytest.approx(latencies_ms.mean(), rel=0.03)
    assert means["network"] == pytest.approx(2000 * DELAY, rel=0.01)
    assert means["retransmission"] > means["publisher"] + means["broker"]


def test_a_filter_makes_holes_that_are_not_loss_and_a_gap_counts_only_what_was_meant(tmp_path):
    script = served(1, 2)
    script.broker.record(40, 4, 2, batch(INDEX_BLOCK - 1, 3, previous=2))
    script.broker.record(41, 5, 3, gap(INDEX_BLOCK + 5, 9 * INDEX_BLOCK, missed=7), Kind.GAP)
    script.client.ack(51, 4, range(1, 6))
    assert figures(topic_of(tmp_path, script), *COUNTS) == (9 * INDEX_BLOCK, 5, 7)


def test_the_synthetic_capture_gives_its_known_loss_and_delay(tmp_path):
    truth = synthesize(tmp_path / "a", 30_000, topics=6)
    wrong, error = compare(report_of(tmp_path / "a"), truth)
    assert sum(known["lost"] for known in truth["connections"].values()) > 0
    assert wrong == 0
    assert error < 0.01
