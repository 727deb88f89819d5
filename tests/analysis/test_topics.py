import pytest

from pubsub_udp.analysis.stages.blocks import BLOCK
from pubsub_udp.wire.header import RETRANSMISSION, Kind
from tests.analysis.scripted import Script, batch, gap
from tests.analysis.without_spark import COUNTS, figures, report_of
from tests.capture.building import write_pcap


def subscriber(connection=2, instance=7, name="stock"):
    """Captured at the broker, with a round trip of 10 ms. Its datagrams from 3 on are the test's to write."""
    script = Script(connection, port=40000 + connection).shake_hands("subscriber", instance)
    script.client.plain(0, 1)
    script.broker.ack(0, 1, [1])
    script.broker.name(0, 2, name)
    script.client.ack(10, 2, [1, 2])
    return script


def publisher(count):
    script = Script(1).shake_hands("publisher")
    script.client.name(0, 1, "stock")
    script.client.record(0, 2, 1, batch(1, count))
    script.client.record(5, 3, 1, batch(1, count), flags=RETRANSMISSION)
    return script


def topic_of(tmp_path, *scripts):
    frames = sorted((frame for script in scripts for frame in script.frames), key=lambda frame: frame[0])
    (topic,) = report_of(write_pcap(tmp_path / "a", frames))["topics"]
    return topic


def served(first, count, **who):
    script = subscriber(**who)
    script.broker.record(20, 3, 1, batch(first, count), age_ms=2)
    script.client.ack(30, 3, [1, 2, 3])
    return script


def test_messages_are_published_once_and_delivered_to_each_subscriber(tmp_path):
    scripts = publisher(9), served(1, 9, connection=2, instance=1), served(1, 9, connection=3, instance=2)
    assert topic_of(tmp_path, *scripts) == {
        "name": "stock",
        "published": 9,
        "delivered": 18,
        "undelivered": 0,
        "latency_ms": {"p50": 7.0, "p90": 7.0, "p99": 7.0, "max": 7.0},
        "latency_parts_ms": None,  # the publisher's link shows no ACK
        "queue_ms": None,
        "latency_histogram": [{"from_ms": 6.31, "to_ms": 7.94, "count": 18}],
    }


def test_a_capture_without_subscribers_cannot_tell_deliveries(tmp_path):
    assert figures(topic_of(tmp_path, publisher(9)), *COUNTS, "latency_ms") == (9, None, None, None)


def test_a_replay_after_reconnecting_is_not_delivered_twice(tmp_path):
    topic = topic_of(tmp_path, served(1, 6, connection=2), served(4, 6, connection=3))
    assert figures(topic, *COUNTS) == (9, 9, 0)


@pytest.mark.parametrize("sequence", [1, BLOCK - 1])
def test_latency_includes_the_wait_for_an_earlier_record(tmp_path, sequence):
    script = subscriber()
    if sequence > 1:
        del script.frames[:6]  # so that the earlier records may be older than the capture
    script.broker.record(20, 3, sequence, batch(1))
    script.broker.record(21, 4, sequence + 1, batch(2, 9))
    script.client.ack(31, 3, [1, 2, 4])
    script.broker.record(32, 5, sequence, batch(1), age_ms=12, flags=RETRANSMISSION)
    script.client.ack(42, 4, [1, 2, 4, 5])
    script.broker.ack(42, 6, [1, 2, 3, 4])
    topic = topic_of(tmp_path, script)
    assert figures(topic, *COUNTS) == (10, 10, 0)
    assert topic["latency_ms"] == {"p50": 16.0, "p90": 16.0, "p99": 17.0, "max": 17.0}


def test_another_topics_loss_adds_no_latency(tmp_path):
    script = subscriber()
    script.broker.name(20, 3, "other", topic=2)
    script.broker.record(21, 4, 1, batch(1))
    script.client.ack(31, 3, [1, 2, 4])
    assert topic_of(tmp_path, script)["latency_ms"]["max"] == 5.0


def test_later_messages_of_a_batch_are_younger(tmp_path):
    script = subscriber()
    script.broker.record(20, 3, 1, batch(1, 10, delays_us=[0] + [3000] * 4 + [4000] * 5), age_ms=4)
    script.client.ack(30, 3, [1, 2, 3])
    assert topic_of(tmp_path, script)["latency_ms"] == {"p50": 5.0, "p90": 6.0, "p99": 9.0, "max": 9.0}


def test_a_batch_is_delivered_with_its_last_byte_even_when_cut_anew(tmp_path):
    body = batch(1, 4, size=1000)
    script = subscriber()
    script.broker.run(20, 3, 1, body)
    script.client.ack(30, 3, [1, 2, 3, 5])
    script.broker.run(40, 6, 1, body, start=1355, end=2710, piece_size=1155, age_ms=20)
    script.client.ack(50, 4, [1, 2, 3, 5, 7])
    assert figures(topic_of(tmp_path, script), *COUNTS) == (4, 0, 4)

    script.broker.run(60, 8, 1, body, start=1200, end=2555, age_ms=40)
    script.client.ack(70, 5, [1, 2, 3, 5, 7, 8])
    topic = topic_of(tmp_path, script)
    assert (*figures(topic, *COUNTS), topic["latency_ms"]["max"]) == (4, 4, 0, 45.0)


def test_what_waits_behind_a_record_that_never_came_is_undelivered(tmp_path):
    script = served(1, 1)
    script.broker.record(40, 4, 2, batch(2, 2))
    script.broker.record(41, 5, 3, batch(4, 4))
    script.client.ack(51, 4, [1, 2, 3, 5])
    assert figures(topic_of(tmp_path, script), *COUNTS) == (7, 1, 6)


def test_a_record_that_only_the_capture_missed_was_delivered(tmp_path):
    script = served(1, 1)
    script.broker.record(41, 5, 3, batch(4, 4))
    script.client.ack(51, 4, [1, 2, 3, 4, 5])
    assert figures(topic_of(tmp_path, script), *COUNTS) == (7, 7, 0)


def test_a_delivery_that_a_snap_length_hides_is_unknown(tmp_path):
    script = subscriber()
    script.broker.run(20, 3, 1, batch(1, size=4000))
    script.client.ack(30, 3, range(1, 6))
    (topic,) = report_of(script.write(tmp_path / "a", snap_length=128))["topics"]
    assert figures(topic, *COUNTS) == (1, None, None)


def test_a_gap_is_undelivered_and_a_mere_hole_in_the_indices_is_not(tmp_path):
    script = served(1, 2)
    script.broker.record(40, 4, 2, gap(3, 7), Kind.GAP)
    script.broker.record(41, 5, 3, batch(20, 1))
    script.client.ack(51, 4, range(1, 6))
    assert figures(topic_of(tmp_path, script), *COUNTS) == (20, 3, 5)


def test_a_topic_is_named_by_any_link_of_its_stream_or_else_by_number(tmp_path):
    script = Script(0xAB)
    script.broker.record(0, 900, 50, batch(5), topic=3)
    assert topic_of(tmp_path, script)["name"] == "#3@00000000000000ab"
    assert topic_of(tmp_path, script, publisher(9))["name"] == "stock"
