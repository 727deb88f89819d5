from pathlib import Path

import pytest

from pubsub_udp.wire import classic
from pubsub_udp.wire.classic import ClassicPacket, classic_ack, encode_classic
from pubsub_udp.wire.header import Kind
from tests.analysis.without_spark import figures, link_from, report_of
from tests.capture.building import EPOCH_NS, ip_packet, write_pcap

JAVA = Path(__file__).parents[3] / "shared" / "captures" / "classic-java.pcap"
BROKER, PUBLISHER, SUBSCRIBER = ("10.0.0.1", 7000), ("10.0.0.2", 7001), ("10.0.0.3", 7002)


def exchange(ms, source, destination, kind, text, sequence=0, acked=True):
    data = encode_classic(ClassicPacket(kind, sequence, 4, text), padded=False)
    frames = [(EPOCH_NS + ms * 10**6, ip_packet(source, destination, data))]
    if acked:
        frames.append((EPOCH_NS + ms * 10**6 + 200_000, ip_packet(destination, source, classic_ack(data))))
    return frames


def lossy_session():
    return [
        *exchange(0, PUBLISHER, BROKER, Kind.CREATION, b"weather", 1),
        *exchange(1, SUBSCRIBER, BROKER, Kind.SUBSCRIPTION, b"weather", 1),
        *exchange(10, PUBLISHER, BROKER, Kind.PUBLICATION, b"rain", 2),
        *exchange(11, BROKER, SUBSCRIBER, Kind.PUBLICATION, b"rain", 1, acked=False),
        *exchange(15, PUBLISHER, BROKER, Kind.PUBLICATION, b"rain", 2),
        *exchange(40, BROKER, SUBSCRIBER, Kind.PUBLICATION, b"rain", 1),
        *exchange(50, PUBLISHER, BROKER, Kind.PUBLICATION, b"sun", 3),
        *exchange(51, BROKER, SUBSCRIBER, Kind.PUBLICATION, b"sun", 2, acked=False),
        *exchange(60, PUBLISHER, BROKER, Kind.PUBLICATION, b"too late", 4),
        *exchange(80, BROKER, PUBLISHER, Kind.MESSAGE, classic.NO_SUCH_TOPIC, 4),
    ]


@pytest.mark.skipif(not JAVA.exists(), reason="the Java programs' capture is not here")
def test_the_java_programs_have_19_packets_with_their_acks_and_three_deliveries():
    report = report_of(JAVA)
    assert [link["sent"] for link in report["links"]] == [10, 10, 9, 9]
    assert {figures(link, "dialect", "lost", "undecided", "retransmitted") for link in report["links"]} == {
        ("classic", 0, 0, 0)
    }
    (topic,) = report["topics"]
    assert figures(topic, "name", "published", "delivered", "undelivered") == ("weather", 3, 3, 0)
    assert 20 < topic["latency_ms"]["p50"] < 22


def test_repeats_and_refusals_are_not_messages(tmp_path):
    (topic,) = report_of(write_pcap(tmp_path / "a", lossy_session()))["topics"]
    assert figures(topic, "name", "published", "delivered", "undelivered") == ("weather", 2, 1, 1)
    assert topic["latency_ms"]["max"] == 30.1


def test_a_repeat_leaves_the_direction_of_the_loss_unknown(tmp_path):
    link = link_from(report_of(write_pcap(tmp_path / "a", lossy_session())), "10.0.0.1", "10.0.0.3")
    assert figures(link, "sent", "retransmitted", "undecided", "lost") == (4, 1, 2, None)
    assert link["rtt_ms"] is None  # each of its packets was repeated or unanswered


def test_sequence_0_is_never_a_repeat(tmp_path):
    frames = exchange(0, PUBLISHER, BROKER, Kind.CREATION, b"weather")
    for ms in (10, 20):
        frames += exchange(ms, PUBLISHER, BROKER, Kind.PUBLICATION, b"rain")
    assert report_of(write_pcap(tmp_path / "a", frames))["topics"][0]["published"] == 2


def test_the_same_session_in_two_files_counts_once(tmp_path):
    one, other = (write_pcap(tmp_path / name, lossy_session()) for name in "ab")
    assert figures(report_of(one, other), "links", "topics") == figures(report_of(one), "links", "topics")
