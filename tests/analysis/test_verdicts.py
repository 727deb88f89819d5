"""Incidents on the simulator get their true cause, party, period and count of messages."""

from functools import cache
from itertools import product

import numpy as np
import pytest

from pubsub_udp.analysis.diagnosis.losses import find_losses
from pubsub_udp.analysis.output.verdicts import all_clear
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.stages.client_tables import BIN_NS
from pubsub_udp.sim.faults import Faults
from tests.analysis.staged import Stage, judge, random_capture
from tests.analysis.without_spark import report_of, use_small_blocks
from tests.capture.building import write_pcap

pytestmark = pytest.mark.xdist_group("verdicts")

NEAR = {"pub": 0.01, "sub": 0.01, "sub2": 0.01}
UP, DOWN, BOTH = (False,), (True,), (False, True)
# Each has what is staged, and the verdict's cause, client, direction, start, length and messages.
INCIDENTS = {
    "queue from the publisher": (
        lambda stage: stage.queue("pub", 2, 3, False, delay=0.4),
        ("queue", "pub", "to broker", 2.2, 3.2, 300),
    ),
    "queue to a subscriber": (
        lambda stage: stage.queue("sub", 2, 3, True, delay=0.4),
        ("queue", "sub", "to client", 2.2, 3, 300),
    ),
    "subscriber out": (lambda stage: stage.outage("sub", 2, 5), ("outage", "sub", "both", 2, 5, 500)),
    "publisher out": (lambda stage: stage.outage("pub", 2, 5), ("outage", "pub", "both", 2, 5, 500)),
    "one way out": (lambda stage: stage.outage("sub", 2, 4, DOWN), ("outage", "sub", "to client", 2, 4, 400)),
    "frozen subscriber": (lambda stage: stage.stall("sub", 2, 2), ("outage", "sub", "both", 2, 2, 200)),
    "frozen broker": (lambda stage: stage.stall("a", 2, 1.5), ("broker stall", None, None, 2, 1.5, 150)),
    "long frozen broker": (lambda stage: stage.stall("a", 2, 5), ("broker stall", None, None, 2, 5, 500)),
    "lost ACKs": (lambda stage: stage.loss("sub", 2, 4, UP, 0.3), ("loss", "sub", "to broker", 2, 4, 0)),
}


def analysed(folder, stage, places=None, rest=3):
    capture = stage.play(rest)
    return capture, report_of(*capture.files(folder, places))


def said(capture, report):
    return [(each["cause"], capture.party(each), each["direction"]) for each in report["verdicts"]]


def seconds(capture, verdict):
    return (verdict["start_ns"] - capture.start_ns) / 1e9, (verdict["end_ns"] - verdict["start_ns"]) / 1e9


def subscriber(report, name):
    (row,) = (row for row in report["subscribers"] if row["client"] == name)
    return row


@pytest.mark.parametrize("name", INCIDENTS)
def test_an_incident_gets_one_verdict_with_its_period_and_its_messages(tmp_path, name):
    stage_it, (*party, start, length, messages) = INCIDENTS[name]
    is_odd = bool(list(INCIDENTS).index(name) % 2)
    stage_it(stage := Stage(NEAR, seconds=8, is_sealed=is_odd, is_tcpdump=not is_odd))
    capture, report = analysed(tmp_path, stage)
    assert said(capture, report) == [tuple(party)]
    (verdict,) = report["verdicts"]
    assert seconds(capture, verdict) == pytest.approx((start, length), abs=0.6)
    assert verdict["messages"] == pytest.approx(messages, abs=60)
    assert verdict["evidence"] and all(each["frame"] > 0 for each in verdict["evidence"])


def test_a_healthy_capture_says_so_in_one_line(tmp_path):
    _, report = analysed(tmp_path, Stage(NEAR, seconds=4, jitter=0.2, loss=0.003), rest=0)
    assert report["verdicts"] == [] and all_clear(report)[0]
    assert [(row["undelivered"], row["under_way"] > 0) for row in report["subscribers"]] == [(0, True)] * 2


def test_a_subscriber_that_is_cut_off_lacks_also_what_was_never_sent_to_it(tmp_path):
    stage = Stage(NEAR, seconds=8)
    stage.outage("sub", 2, 99)
    stage.addresses["latecomer"] = "10.0.0.9"
    latecomer = stage.world.client("latecomer", "a")
    stage.at(7, lambda: latecomer.publish("stock", [b"x"] * 5))
    capture, report = analysed(tmp_path, stage)
    lacking = 805 - len(stage.readers["sub"].messages)
    assert said(capture, report) == [("outage", "sub", "both")]
    # The capture cannot tell which of the last two lost only their ACKs.
    assert (
        lacking
        <= report["verdicts"][0]["undelivered"]
        == subscriber(report, "sub")["undelivered"]
        <= lacking + 2
    )


@pytest.mark.parametrize(("overflow", "share"), [("wait", 0.3), ("drop", 0.3), ("wait", 0)])
def test_a_slow_subscriber_is_named_and_not_the_broker_or_the_other_one(tmp_path, overflow, share):
    stage = Stage(NEAR, seconds=8, overflow=overflow, queue_bytes=100_000 if overflow == "drop" else 1 << 26)
    stage.slow_subscriber("sub", 0, 8 if share else 99, share)
    capture, report = analysed(tmp_path, stage)
    assert said(capture, report) == [("slow subscriber", "sub", None)]
    if overflow == "drop":
        assert report["verdicts"][0]["messages"] == stage.readers["sub"].missed > 0
    assert subscriber(report, "sub2")["undelivered"] == 0


def test_a_filter_that_stops_matching_is_no_slow_subscriber(tmp_path):
    stage = Stage(NEAR, seconds=0)
    stage.addresses["picky"] = "10.0.0.9"
    stage.world.client("picky", "a").subscribe("stock", where="n < 150")
    for n in range(500):
        stage.at(
            1 + n / 100, lambda n=n: stage.clients["pub"].publish("stock", [bytes(500)], attributes={"n": n})
        )
    _, report = analysed(tmp_path, stage, rest=8)
    assert (report["verdicts"], subscriber(report, "picky")["undelivered"]) == ([], 0)


def test_a_distant_subscriber_is_named_with_the_range_of_its_flight(tmp_path):
    capture, report = analysed(tmp_path, Stage(NEAR | {"sub": 0.15}, traffic="light", seconds=4))
    assert said(capture, report) == [("distance", "sub", "both")]
    assert "from 0 to 300 ms" in report["verdicts"][0]["capture_next"]


def test_a_restarted_broker_is_blamed_and_not_the_clients_that_reconnect(tmp_path):
    stage = Stage(NEAR, traffic="steady", seconds=8)
    stage.at(2, lambda: stage.world.kill_broker("a"))
    stage.at(5, lambda: stage.start_broker("a"))
    capture, report = analysed(tmp_path, stage)
    assert said(capture, report) == [("broker stall", None, None)]
    assert [each["reason"] for each in report["events"] if each["kind"] == "reconnected"] == [
        "broker restarted"
    ] * 3


def test_the_same_loss_on_all_links_at_once_is_one_verdict_for_the_brokers_own(tmp_path):
    stage = Stage(NEAR, seconds=6)
    for name in NEAR:
        stage.loss(name, 1, 4, BOTH, 0.1)
    assert said(*analysed(tmp_path, stage)) == [("loss", None, "both")]


@cache
def outage_with_a_new_address():
    stage = Stage(NEAR, traffic="steady", seconds=10)
    stage.outage("sub", 3, 5)
    stage.at(5, lambda: stage.world.move(stage.clients["sub"].host, ("sub", 999)))
    return stage.play()


def test_a_client_is_followed_to_its_new_address_and_across_small_blocks(tmp_path, monkeypatch):
    capture = outage_with_a_new_address()
    whole = report_of(*capture.files(tmp_path))
    assert seconds(capture, *whole["verdicts"]) == pytest.approx((3, 5), abs=0.6)
    assert [subscriber(whole, "sub")[name] for name in ("delivered", "connections")] == [250, 2]
    use_small_blocks(monkeypatch)
    (verdict,) = report_of(*capture.files(tmp_path))["verdicts"]
    assert seconds(capture, verdict) == pytest.approx(seconds(capture, *whole["verdicts"]), abs=0.1)


def test_the_subscribers_own_capture_gives_the_outage_and_says_where_else_to_look(tmp_path):
    capture = outage_with_a_new_address()
    report = report_of(*capture.files(tmp_path, ["sub"]))
    assert said(capture, report) == [("outage", "sub", "both")]
    assert seconds(capture, *report["verdicts"]) == pytest.approx((3, 5), abs=0.6)
    assert "capture at the broker" in report["verdicts"][0]["capture_next"]


def test_a_capture_that_starts_late_ties_a_reconnection_to_the_old_connection(tmp_path):
    stage = Stage(NEAR, traffic="steady", seconds=10)
    stage.outage("sub", 3, 5)
    capture = stage.play()
    late = [frame for frame in capture.packets("a") if frame[0] > capture.start_ns + 10**9]
    report = report_of(write_pcap(tmp_path / "late", late))
    assert said(capture, report) == [("outage", "sub", "both")]
    assert seconds(capture, *report["verdicts"]) == pytest.approx((3, 5), abs=0.6)


def test_a_hole_in_the_capture_is_no_incident(tmp_path):
    capture = Stage(NEAR, traffic="steady", seconds=10).play()
    kept = [frame for frame in capture.packets("a") if not 2e9 < frame[0] - capture.start_ns < 7e9]
    assert report_of(write_pcap(tmp_path / "holed", kept))["verdicts"] == []


def test_an_idle_metered_client_is_no_outage(tmp_path):
    stage = Stage(NEAR, traffic="sparse", seconds=100)
    stage.world.link("meter", "a").faults = Faults(delay=0.02)
    stage.addresses["meter"] = "10.0.0.9"
    stage.world.client("meter", "a", link="metered", keepalive=60).publish("stock", [b"once"])
    assert analysed(tmp_path, stage)[1]["verdicts"] == []


def test_a_client_that_is_long_gone_does_not_hide_that_the_others_share_a_fault(tmp_path):
    stage = Stage(NEAR | {"sub3": 0.01}, traffic="steady", seconds=14)
    stage.outage("sub3", 1, 99)
    for name, start in product(NEAR, (4, 10)):
        stage.outage(name, start, 1.5)
    assert said(*analysed(tmp_path, stage)) == [("outage", "sub3", "both"), *[("outage", None, "both")] * 2]


@pytest.mark.parametrize("is_outgoing", [True, False])
def test_a_capture_of_one_direction_gets_no_verdict_and_is_not_called_healthy(tmp_path, is_outgoing):
    capture = Stage(NEAR, traffic="steady", seconds=5).play()
    capture.frames["a"][:] = [each for each in capture.frames["a"] if (each[1][0] == "a") == is_outgoing]
    report = report_of(*capture.files(tmp_path))
    assert report["verdicts"] == [] and "lacks a direction" in all_clear(report)[1]


def test_a_window_that_begins_within_an_outage_shows_it(tmp_path):
    capture = outage_with_a_new_address()
    report = report_of(*capture.files(tmp_path), since=capture.start_ns + 3_500_000_000)
    assert said(capture, report) == [("outage", "sub", "both")]


@pytest.mark.parametrize("cause", ["outage", "slow subscriber"])
def test_what_a_subscriber_lacks_still_counts_when_the_broker_closes_its_connection(tmp_path, cause):
    stage = Stage(NEAR, seconds=2.5)
    stage.outage("sub", 0.5, 99) if cause == "outage" else stage.slow_subscriber("sub", 0, 99, 0)
    stage.at(3, stage.world.brokers["a"].stop_accepting)
    stage.at(3, lambda: stage.world.brokers["a"].close_all(stage.world.now))
    stage.at(3.4, lambda: stage.world.kill_broker("a"))
    _, report = analysed(tmp_path, stage, rest=1)
    (verdict,) = (each for each in report["verdicts"] if each["client"])
    assert (verdict["cause"], verdict["client"]) == (cause, "sub") and "survived" not in verdict["text"]
    assert subscriber(report, "sub")["delivered"] + verdict["undelivered"] == 250


def test_a_subscriber_that_crashes_and_starts_again_lacks_what_came_in_between(tmp_path):
    stage, readers = Stage(NEAR, traffic="steady", seconds=10), []
    stage.at(2, lambda: stage.world.kill(stage.clients["sub"].host))
    stage.at(7, lambda: readers.append(stage.world.client("sub", "a").subscribe("stock", wait=False)))
    capture, report = analysed(tmp_path, stage)
    lacking = 250 - len(stage.readers["sub"].messages) - len(readers[0].messages)
    assert said(capture, report) == [("outage", "sub", "both")] and "crashed" in report["verdicts"][0]["text"]
    assert report["verdicts"][0]["undelivered"] == pytest.approx(lacking, abs=1)
    assert subscriber(report, "sub")["undelivered"] == pytest.approx(lacking, abs=1)


@pytest.mark.parametrize("name", ["pub", "sub"])
def test_a_client_that_stands_still_until_it_must_reconnect_is_told_from_its_link(tmp_path, name):
    stage = Stage(NEAR, traffic="steady", seconds=8, is_sealed=name == "sub")
    stage.stall(name, 2, 4)
    capture = stage.play()
    for places in (["a"], [name], ["a", name]):
        (verdict,) = report_of(*capture.files(tmp_path, places))["verdicts"]
        assert capture.party(verdict) == name and "stood still" in verdict["text"]


def test_every_burst_of_loss_is_found_however_many_there_are():
    lost = np.tile([20, *[0] * 239], 300)
    times_ns = np.arange(len(lost)) * BIN_NS
    bins = Rows(len(lost), {"lost": lost, "sent": lost * 0 + 25, "first_ns": times_ns, "last_ns": times_ns})
    assert [each.lost for each in find_losses(True, bins)] == [20] * 300


@pytest.mark.parametrize("seed", [4, 6, 10, 13, 15, 18, 38])
def test_random_incidents_get_their_verdicts_and_no_others(tmp_path, seed):
    capture = random_capture(seed)
    judgement = judge(capture, report_of(*capture.files(tmp_path))["verdicts"])
    assert judgement.said and (judgement.missed, judgement.innocent, judgement.further) == ([], [], [])


@pytest.mark.parametrize("places", [["a"], ["a", "b", "c"]])
def test_a_link_that_holds_its_datagrams_back_is_not_blamed_on_a_broker(tmp_path, places):
    stage = Stage({"pub": 0.01, "sub": 0.01, "sub2": 0.01}, topology="network", traffic="light")
    stage.freeze(("b", "a"), 4, 6)
    _, report = analysed(tmp_path, stage, places)
    assert [(each["cause"], each["between_brokers"]) for each in report["verdicts"]] == [("outage", True)]


def test_a_clients_link_that_holds_its_datagrams_back_gets_one_verdict(tmp_path):
    stage = Stage({"pub": 0.01, "sub": 0.02, "sub2": 0.01}, traffic="light")
    stage.freeze("sub", 4, 5)
    assert said(*analysed(tmp_path, stage)) == [("outage", "sub", "both")]


@pytest.mark.parametrize("client", ["pub", "sub"])
def test_a_clients_own_capture_does_not_blame_the_broker_for_a_link_that_holds_datagrams(tmp_path, client):
    stage = Stage({"pub": 0.01, "sub": 0.01, "sub2": 0.01}, traffic="light")
    stage.freeze(client, 3, 4)
    _, report = analysed(tmp_path, stage, [client])
    assert [(each["cause"], each["client"]) for each in report["verdicts"]] == [("outage", client)]


def test_a_broker_that_calls_again_from_another_port_is_seen_to_come_back(tmp_path):
    stage = Stage({"pub": 0.01, "sub": 0.01, "sub2": 0.01}, topology="network", traffic="light", seconds=20)
    stage.outage(("b", "a"), 4, 6)
    capture = stage.play()
    moved_at = stage.start + 9
    capture.frames["a"][:] = [
        (time, *((host, port + (host == "b" and time > moved_at)) for host, port in ends), data)
        for time, *ends, data in capture.frames["a"]
    ]
    (verdict,) = report_of(*capture.files(tmp_path, ["a"]))["verdicts"]
    assert "It then reconnected" in verdict["text"]
    assert seconds(capture, verdict) == pytest.approx((4, 6), abs=1.5)
