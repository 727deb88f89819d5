import pytest

from pubsub_udp.analysis.stages.blocks import BLOCK
from pubsub_udp.wire.handshake import Verdict
from pubsub_udp.wire.header import RETRANSMISSION
from tests.analysis.scripted import BROKER, CLIENT, Script, batch
from tests.analysis.without_spark import figures, link_from, report_of, without_frames
from tests.capture.building import EPOCH_NS, write_pcap

LOSS = ("sent", "lost", "lost_before", "lost_after", "missed_by_capture", "undecided")


def sending(numbers, script=None):
    script = script or Script()
    for place, number in enumerate(numbers):
        script.client.plain(place, number)
    return script


def upstream(script, tmp_path, **options):
    return link_from(report_of(script.write(tmp_path / "a", **options)), CLIENT)


def test_each_fate_of_a_datagram_is_told_apart(tmp_path):
    script = sending([1, 3, 4, 6, 7, 8, 9], Script().shake_hands())
    script.client.plain(20, 10, flags=RETRANSMISSION)
    script.broker.ack(30, 1, [1, 3, 5, 6, 8], duplicated=3)
    link = upstream(script, tmp_path)
    assert [figures(example, "event", "frame") for example in link.pop("examples")] == [
        ("lost_before", 6),
        ("lost_after", 7),
        ("lost_after", 9),
        ("retransmitted", 12),
    ]
    assert link == {
        "src": "10.0.0.2:40000",
        "dst": "10.0.0.1:50003",
        "connection": "9f3c5a7e11d2b804",
        "client": "probe",
        "src_broker": None,
        "dst_broker": None,
        "between_brokers": False,
        "sealed": False,
        "dialect": "windowed",
        "sent": 12,  # with two RTS
        "lost": 3,
        "lost_before": 1,  # 2
        "lost_after": 2,  # 4 and 7
        "undecided": 2,  # 9 and 10
        "missed_by_capture": 1,  # 5
        "retransmitted": 1,
        "duplicated": 3,
        "reordered": 0,
        "retransmitted_needlessly": 0,
        "loss_bursts": {"count": 0, "longest": 0},
        "outages": {"count": 0, "total_ms": 0, "longest_ms": 0, "longest_at_ns": None},
        "rtt_ms": None,
        "one_way_ms": None,
        "jitter_ms": None,
        "goodput_bps": 0,
        "first_ns": EPOCH_NS - 8 * 10**6,
        "last_ns": EPOCH_NS + 30 * 10**6,
        "repaired": 0,
        "stamped": False,
        "bytes": {"payload": 0, "headers": 258, "acks": 0, "repair": 0, "resends": 57, "keepalives": 7 * 57},
    }


def test_totals_give_the_loss_where_no_range_reaches(tmp_path):
    script = sending([1, 2, 4, 5, 6, 9, 10])
    script.broker.ack(30, 1, [1, 2, 5, 9, 10], floor=9)
    assert figures(upstream(script, tmp_path), *LOSS) == (10, 5, 3, 2, 0, 0)


def test_without_acks_loss_is_unknown(tmp_path):
    assert figures(upstream(sending([1, 2, 5]), tmp_path), *LOSS) == (5, None, None, None, None, 5)


def test_acks_alone_give_the_loss_but_not_its_place(tmp_path):
    script = Script().shake_hands()
    script.broker.ack(30, 1, [1, 2, 5])
    assert figures(upstream(script, tmp_path), *LOSS) == (7, 2, None, None, 3, 0)


@pytest.mark.parametrize("start", [1000, BLOCK - 4, 5 * BLOCK - 1, 5 * BLOCK])
def test_a_capture_that_starts_late_counts_only_its_own_time(tmp_path, start):
    script = sending(range(start, start + 10))
    script.broker.ack(0.5, 500, [start - 5], floor=start - 5, received=start - 105, duplicated=40)
    script.broker.ack(1.5, 501, [start], floor=start, received=start - 101, duplicated=41)
    arrived = set(range(start, start + 10)) - {start + 6}
    script.broker.ack(11, 502, arrived, floor=start, received=start - 93, duplicated=43)
    link = upstream(script, tmp_path)
    assert figures(link, *LOSS, "duplicated", "client") == (10, 1, 0, 1, 0, 0, 2, None)


@pytest.mark.parametrize("start", [1, BLOCK - 2])
def test_reordering_shows_before_the_capture_point_and_after_it(tmp_path, start):
    script = sending(start + n for n in [0, 2, 1, 3, 4])
    script.broker.ack(0.5, 1, [start], floor=start, received=start)
    script.broker.ack(10, 2, [start + n for n in (0, 1, 2, 4)], floor=start, received=start + 3)
    script.broker.ack(11, 3, range(start, start + 5), floor=start, received=start + 4)
    assert figures(upstream(script, tmp_path), "reordered", "lost") == (2, 0)


def test_a_round_trip_is_both_halves_without_the_time_held(tmp_path):
    script = Script()
    for n in range(1, 101):
        script.client.plain(1000 * n, 2 * n - 1)
        script.broker.ack(1000 * n + 5 + n, n, range(1, 2 * n), held_us=5000)
        script.client.ack(1000 * n + 5 + n + 0.5, 2 * n, range(1, n + 1), held_us=250)
    report = report_of(script.write(tmp_path / "a"))
    expected = {"p50": 50.25, "p90": 90.25, "p99": 99.25, "max": 100.25}
    assert [link["rtt_ms"] for link in report["links"]] == [expected, expected]


def lossy_talk(port=40000, passed=range(1, 11), shift_ms=0):
    script = Script(port=port)
    for number in passed:
        script.client.plain(number + shift_ms, number)
    script.broker.ack(20 - shift_ms, 1, set(range(1, 11)) - {3, 7})
    return script


def test_both_sides_of_a_relay_are_one_link(tmp_path):
    script = lossy_talk()
    script.frames += lossy_talk(41000, [1, 2, 4, 5, 6, 8, 9, 10], shift_ms=2.5).frames
    link = upstream(script, tmp_path)
    assert figures(link, *LOSS, "duplicated", "reordered") == (10, 2, 0, 2, 0, 0, 0, 0)
    assert link["src"] == "10.0.0.2:40000"


def test_the_same_datagrams_twice_in_a_file_or_in_two_files_count_once(tmp_path):
    script = lossy_talk()
    once = without_frames(report_of(script.write(tmp_path / "a"))["links"])
    script.frames += [(time_ns + 5000, frame) for time_ns, frame in script.frames]
    assert without_frames(report_of(script.write(tmp_path / "b"))["links"]) == once
    assert without_frames(report_of(tmp_path / "a", tmp_path / "b")["links"]) == once


def test_rotated_files_are_one_capture(tmp_path):
    frames = lossy_talk().frames
    report = report_of(write_pcap(tmp_path / "x0", frames[:5]), write_pcap(tmp_path / "x1", frames[5:]))
    assert figures(link_from(report, CLIENT), *LOSS) == (10, 2, 0, 2, 0, 0)


def test_a_client_that_changes_its_address_keeps_its_link(tmp_path):
    script = sending([1, 2, 3])
    script.client_address = (CLIENT, 45000)
    script.client.plain(10, 4)
    script.broker.ack(11, 1, [1, 2, 3, 4])
    assert figures(upstream(script, tmp_path), *LOSS) == (4, 0, 0, 0, 0, 0)


def test_datagrams_hidden_by_a_snap_length_are_not_loss(tmp_path):
    script = Script()
    script.client.run(0, 1, 0, batch(1, size=13000))
    script.broker.ack(1, 1, set(range(1, 11)) - {4})
    assert figures(upstream(script, tmp_path), *LOSS) == (10, 1, 0, 1, 0, 0)
    assert figures(upstream(script, tmp_path, snap_length=128), *LOSS) == (10, 1, None, None, 8, 0)


@pytest.mark.parametrize(("round_trip_ms", "lost", "undecided"), [(1, 1, 0), (150, 0, 1)])
def test_an_answer_that_is_asked_for_again_was_lost_unless_the_path_is_that_slow(
    tmp_path, round_trip_ms, lost, undecided
):
    script = Script()
    for attempt, verdict in [(2, Verdict.RETRY), (3, Verdict.RETRY), (5, Verdict.ACCEPT)]:
        script.rts(100 * attempt, attempt)
        script.cts(100 * attempt, attempt, verdict)
    script.client.plain(1000, 1)
    script.broker.ack(1000, 1, [1])
    script.client.ack(1000 + round_trip_ms, 2, [1])
    report = report_of(script.write(tmp_path / "a"))
    assert figures(link_from(report, CLIENT), *LOSS) == (7, 2, 2, 0, 0, 1)
    assert figures(link_from(report, BROKER), *LOSS) == (4, lost, 0, lost, 0, undecided)


def test_an_unanswered_client_has_one_link_with_nothing_decided(tmp_path):
    script = Script()
    script.rts(0, 1)
    script.rts(100, 2)
    (link,) = report_of(script.write(tmp_path / "a"))["links"]
    assert figures(link, "client", "sent", "undecided") == ("probe", 2, 2)
