"""Messages are followed across simulated brokers, which know what they published, forwarded and delivered."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

from pubsub_udp import analysis
from pubsub_udp.analysis.output.findings import findings_of
from pubsub_udp.analysis.output.page import html_page
from pubsub_udp.analysis.stages import extract, messages, records
from pubsub_udp.cli.analyze_terminal import Terminal
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.overlay import Overlay
from tests.analysis.without_spark import COUNTS, analysed, figures, link_from, report_of
from tests.capture.building import EPOCH_NS, write_pcap
from tests.capture.taps import tap, tap_everywhere

MODELS = ["advertise", "flood", "rendezvous"]
BROKERS = ["a", "b", "c", "d"]
# The publisher is at a. Messages cross a-b from the caller, and b-c from the listener. d is the rendezvous.
FORK = (("a", "b"), ("c", "b"), ("b", "d"))
ADDRESSES = {name: f"10.0.0.{n}" for n, name in enumerate([*BROKERS, "pub", "near", "far", "picky"], 1)}
MESSAGES = 400
PICKED = MESSAGES // 4
DELAY_MS, SLOW_MS = 2, 15


class Run(NamedTuple):
    overlay: Overlay
    frames: dict  # by broker; and of the whole network, as they were sent
    latencies_ms: np.ndarray
    readers: dict


def start(links, routing, **settings):
    if routing == "rendezvous":
        settings["rendezvous"] = "d"
    overlay = Overlay(links, 1, Faults(delay=DELAY_MS / 1000), routing=routing, **settings)
    frames = {name: tap(overlay, host, ADDRESSES) for name, host in overlay.broker_hosts.items()}
    frames["whole"] = tap_everywhere(overlay, ADDRESSES)
    return overlay, frames


@cache
def run(routing, links=FORK, cut=None, repair="off"):
    """The way from b to c is slow and lossy. `picky` has a filter, and nobody else at its broker."""
    overlay, frames = start(links, routing, repair=repair)
    overlay.link("b", "c").faults = Faults(delay=SLOW_MS / 1000, loss=0.1)
    overlay.link("c", "b").faults = Faults(delay=SLOW_MS / 1000)
    overlay.link("c", "far").faults = Faults(delay=DELAY_MS / 1000, loss=0.05)
    overlay.settle()
    clients = {name: overlay.client(name, at) for name, at in zip(list(ADDRESSES)[4:], "aacd", strict=True)}
    readers = {name: clients[name].subscribe("stock") for name in ("near", "far")}
    readers["picky"] = clients["picky"].subscribe("stock", where="quarter = 2")
    overlay.run_for(2)
    times = overlay.now + 0.01 * (np.arange(MESSAGES) // 2)  # in pairs, so that the filter cuts batches
    for index, time in enumerate(times.tolist()):
        payloads, attributes = [bytes(4000 if index % 50 == 0 else 64)], {"quarter": index % 4}
        overlay.at(time, lambda p=payloads, a=attributes: clients["pub"].publish("stock", p, attributes=a))
    if cut:
        overlay.at(times[MESSAGES // 2], lambda: overlay.partition(*cut))
    overlay.run_until(lambda: sum(len(each.messages) for each in readers.values()) == 2 * MESSAGES + PICKED)
    overlay.run_for(2)
    latencies = [
        np.array(reader.arrival_times) - times[[message.index - 1 for message in reader.messages]]
        for reader in readers.values()
    ]
    return Run(overlay, frames, np.concatenate(latencies) * 1000, readers)


def hops_of(report):
    return {(hop["src_broker"], hop["dst_broker"]): hop for hop in report["hops"]}


def crossings(routing):
    if routing == "rendezvous":
        return dict.fromkeys([("a", "b"), ("b", "d"), ("d", "b"), ("b", "c")], MESSAGES)
    return {("a", "b"): MESSAGES, ("b", "d"): PICKED, ("b", "c"): MESSAGES}


def assert_deliveries_are_true(report, truth):
    (topic,) = report["topics"]
    assert figures(topic, "name", *COUNTS) == ("stock", MESSAGES, 2 * MESSAGES + PICKED, 0)
    for percent in (50, 90, 99):
        expected = np.percentile(truth.latencies_ms, percent, method="inverted_cdf")
        assert topic["latency_ms"][f"p{percent}"] == pytest.approx(expected, rel=0.03)
    means = {name: part["mean"] for name, part in topic["latency_parts_ms"].items()}
    assert sum(means.values()) == pytest.approx(truth.latencies_ms.mean(), rel=0.02)
    return means


@pytest.mark.parametrize("routing", MODELS)
@pytest.mark.parametrize("places", [["whole"], BROKERS])
def test_a_whole_network_shows_every_delivery_and_hop(tmp_path, routing, places):
    truth = run(routing)
    report = analysed(tmp_path, truth.frames, places)
    means = assert_deliveries_are_true(report, truth)
    to_far = 3 * DELAY_MS + SLOW_MS + 2 * DELAY_MS * (routing == "rendezvous")
    flights = MESSAGES * (2 * DELAY_MS + to_far) + PICKED * 4 * DELAY_MS
    assert means["network"] == pytest.approx(flights / (2 * MESSAGES + PICKED), rel=0.01)

    hops = hops_of(report)
    assert [(ends, hop["messages"]) for ends, hop in hops.items()] == list(crossings(routing).items())
    assert not any(hop["leaves_capture"] or hop["unacknowledged"] for hop in hops.values())
    slow = hops.pop(("b", "c"))
    assert slow["delay_parts_ms"]["network"]["mean"] == pytest.approx(SLOW_MS, rel=0.01)
    assert slow["delay_parts_ms"]["retransmission"]["mean"] > 5
    assert 0.05 * MESSAGES < slow["resent"] < 0.25 * MESSAGES
    for hop in hops.values():
        assert hop["resent"] == 0
        assert hop["delay_ms"]["p50"] == pytest.approx(DELAY_MS, rel=0.01)

    link = link_from(report, ADDRESSES["b"], ADDRESSES["c"])
    assert figures(link, "between_brokers", "src_broker", "dst_broker", "client") == (True, "b", "c", None)
    assert link["lost"] == pytest.approx(truth.overlay.link("b", "c").counts.dropped, abs=3)
    link = link_from(report, ADDRESSES["far"])
    assert figures(link, "between_brokers", "src_broker", "dst_broker", "client") == (False, None, "c", "far")


@pytest.mark.parametrize("places", [["whole"], BROKERS])
def test_repair_between_brokers_shortens_the_wait_on_its_hop(tmp_path, places):
    truth = run("advertise", repair="auto")
    report = analysed(tmp_path, truth.frames, places)
    assert_deliveries_are_true(report, truth)
    hops, link = hops_of(report), link_from(report, ADDRESSES["b"], ADDRESSES["c"])
    assert {ends: hop["messages"] for ends, hop in hops.items()} == crossings("advertise")
    assert 0 < hops["b", "c"]["delay_parts_ms"]["retransmission"]["mean"] < 5
    assert 0 < link["repaired"] <= link["lost"]


@pytest.mark.parametrize("routing", MODELS)
@pytest.mark.parametrize(
    ("place", "counts", "timed"),
    [
        ("a", (MESSAGES, MESSAGES, None), {("a", "b")}),
        ("b", (None, None, None), {("b", "c"), ("b", "d")}),
        ("c", (None, MESSAGES, 0), set()),
    ],
)
def test_one_broker_shows_its_own_clients_and_links(tmp_path, routing, place, counts, timed):
    report = analysed(tmp_path, run(routing).frames, [place])
    (topic,), hops = report["topics"], hops_of(report)
    assert figures(topic, *COUNTS) == counts
    assert (topic["latency_ms"] is not None, topic["latency_parts_ms"] is not None) == (
        place != "b",
        place == "a",
    )
    expected = {ends: count for ends, count in crossings(routing).items() if place in ends}
    assert {ends: hop["messages"] for ends, hop in hops.items()} == expected
    assert {ends for ends, hop in hops.items() if hop["delay_ms"]} == timed
    assert {ends for ends, hop in hops.items() if hop["leaves_capture"]} == {e for e in hops if e[0] == place}
    if place == "c":  # it never saw the transmissions that were lost
        assert hops["b", "c"]["delay_parts_ms"]["retransmission"] is None


@pytest.mark.parametrize("routing", MODELS)
@pytest.mark.parametrize("ends", [("a", "b"), ("b", "c"), ("b", "d")])
@pytest.mark.parametrize("is_late", [False, True])
def test_one_link_is_neither_publishing_nor_delivery(tmp_path, routing, ends, is_late):
    frames = run(routing).frames["b"]
    hosts = {bytes(map(int, ADDRESSES[name].split("."))) for name in ends}
    frames = [frame for frame in frames if {frame[1][12:16], frame[1][16:20]} == hosts]
    report = report_of(write_pcap(tmp_path / "a", frames[len(frames) // 2 * is_late :]))
    (topic,) = report["topics"]
    assert figures(topic, *COUNTS, "latency_ms", "latency_parts_ms") == (None,) * 5
    assert [link["between_brokers"] for link in report["links"]] == [True, True]
    assert not any(hop["delay_ms"] for hop in report["hops"])
    hop = report["hops"][0]
    assert figures(hop, "src", "dst") == tuple(f"{ADDRESSES[name]}:50003" for name in ends)
    assert figures(hop, "src_broker", "dst_broker") == ((None, None) if is_late else ends)
    assert (hop["messages"] < crossings(routing)[ends]) == is_late


@pytest.mark.parametrize("routing", MODELS)
def test_without_handshakes_addresses_tie_the_hops_together(tmp_path, routing):
    truth = run(routing)
    first_ns = EPOCH_NS + round((truth.readers["near"].arrival_times[0] - 0.5) * 1e9)
    late = {name: [frame for frame in truth.frames[name] if frame[0] > first_ns] for name in BROKERS}
    report = analysed(tmp_path, late, BROKERS)
    assert_deliveries_are_true(report, truth)
    assert [hop["messages"] for hop in report["hops"]] == list(crossings(routing).values())
    assert all(hop["delay_ms"] and hop["src_broker"] is None for hop in report["hops"])


@pytest.mark.parametrize("routing", MODELS)
def test_parallel_connections_are_one_hop(tmp_path, routing):
    truth = run(routing, (*FORK, ("b", "a")))
    report = analysed(tmp_path, truth.frames, BROKERS)
    assert sum(figures(link, "src_broker", "dst_broker") == ("a", "b") for link in report["links"]) == 2
    assert_deliveries_are_true(report, truth)
    assert [hop["messages"] for hop in report["hops"]] == list(crossings(routing).values())


@pytest.mark.parametrize("routing", MODELS)
def test_messages_that_are_sent_again_around_a_cut_link_count_once(tmp_path, routing):
    ring = (*FORK, ("a", "c"))
    used = hops_of(analysed(tmp_path, run(routing, ring).frames, BROKERS))
    cut = next(ends for ends, hop in used.items() if ends[0] == "a" and hop["messages"] == MESSAGES)
    truth = run(routing, ring, cut)
    report = analysed(tmp_path, truth.frames, BROKERS)
    assert_deliveries_are_true(report, truth)
    hops = hops_of(report)
    assert hops[cut]["messages"] == pytest.approx(MESSAGES / 2, abs=6)
    assert hops[cut]["unacknowledged"] > 0
    assert set(hops) > set(used)
    assert all(hop["messages"] <= MESSAGES for hop in hops.values())


@pytest.mark.parametrize("routing", MODELS)
@pytest.mark.parametrize("origin_dies", [False, True])
def test_what_a_cut_off_broker_misses_is_undelivered_or_unknown(tmp_path, routing, origin_dies):
    overlay, frames = start(FORK, routing, queue_bytes=4000)
    overlay.settle()
    publisher, reader = overlay.client("pub", "a"), overlay.client("far", "c").subscribe("stock")
    for stage in range(3):
        overlay.partition("b", "c", cut=stage == 1)
        overlay.run_for(10)
        for _ in range(20):
            publisher.publish("stock", [bytes(500)])
            overlay.run_for(0.01)
        overlay.run_for(1)
        if origin_dies and stage == 1:
            overlay.kill_broker("a")
    overlay.run_until(lambda: reader.gaps, within=600)
    overlay.run_for(1)
    (topic,) = analysed(tmp_path, frames, BROKERS)["topics"]
    assert topic["delivered"] == len(reader.messages) < 60
    assert topic["undelivered"] == (None if origin_dies else reader.missed)


def test_the_clients_of_two_brokers_do_not_show_what_lies_between(tmp_path):
    brokers = {bytes(map(int, ADDRESSES[name].split("."))) for name in ("b", "d", "near")}
    frames = [
        frame for frame in run("flood").frames["whole"] if not {frame[1][12:16], frame[1][16:20]} & brokers
    ]
    (topic,) = report_of(write_pcap(tmp_path / "a", frames))["topics"]
    assert figures(topic, *COUNTS, "latency_parts_ms") == (MESSAGES, MESSAGES, 0, None)


def test_neither_splits_nor_blocks_change_a_hop(tmp_path, monkeypatch):
    frames = run("rendezvous").frames
    whole = analysed(tmp_path, frames, BROKERS)
    assert analysed(tmp_path, frames, BROKERS, split_size=20_011) == whole
    for module in (extract, records, messages):
        monkeypatch.setattr(module, "INDEX_BLOCK", 75)
    for hop, expected in zip(analysed(tmp_path, frames, BROKERS)["hops"], whole["hops"], strict=True):
        assert figures(hop, "messages", "resent") == figures(expected, "messages", "resent")
        assert hop["delay_ms"] == pytest.approx(expected["delay_ms"], rel=0.005)


def test_a_spark_session_finds_the_same_hops(tmp_path, spark):
    path = write_pcap(tmp_path / "a", run("rendezvous").frames["whole"])
    rows = analysis.hops(analysis.read_packets(spark, [str(path)])).orderBy("age_ms.p50").collect()
    assert [row.asDict(recursive=True) for row in rows] == report_of(path)["hops"]


def test_the_reports_name_the_hop_at_fault(tmp_path, capsys):
    report = analysed(tmp_path, run("advertise").frames, BROKERS)
    said = " ".join(finding.headline for finding in findings_of(report))
    assert '(broker "b" to "c") lost' in said
    assert 'slowest hop was from broker "b" to "c"' in said
    assert 'resent from "b" to "c"' in said
    Terminal(all_rows=False).show(report, over_time=False)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["stock", "b", "d", str(PICKED)] in [line[:4] for line in lines]
    page = html_page(report)
    assert "Hops between brokers" in page and "brokers b &gt; c" in page
    limits = findings_of(analysed(tmp_path, run("advertise").frames, ["a"]))[-1]
    assert any('went on to "b"' in sentence for sentence in limits.details)
