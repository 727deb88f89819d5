"""Readings across a long, lossy link with repair. The truth is what the nodes and the network did."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

from pubsub_udp.analysis.output.findings import findings_of
from pubsub_udp.analysis.output.page import html_page
from pubsub_udp.broker.keys import Keyring
from pubsub_udp.cli.analyze_terminal import Terminal
from pubsub_udp.sim.faults import UDP_AND_IP_HEADERS, Faults
from pubsub_udp.sim.world import World
from pubsub_udp.transport.connection import NAME_SHARES, Connection
from pubsub_udp.transport.repair_receiver import RepairReceiver
from pubsub_udp.wire import compact
from pubsub_udp.wire.datagram import decode_datagram
from pubsub_udp.wire.handshake import ALL_CAPABILITIES
from pubsub_udp.wire.header import REDUNDANT
from pubsub_udp.wire.varint import decode_varint
from tests.analysis.without_spark import (
    COUNTS,
    analysed,
    figures,
    link_from,
    packets_of,
    report_of,
    use_small_blocks,
)
from tests.capture.building import write_pcap
from tests.capture.taps import ADDRESSES, tap
from tests.keys import MASTER

READINGS = 400
INTERVAL = 0.05
COPIED, COVERED, FRAGMENTED = 20, 300, 3000  # sizes
RARE_NAMES = 0.001  # of a channel's bytes


class Run(NamedTuple):
    frames: dict
    sent: dict  # by source and destination: the datagrams
    arrived: dict  # by connection and from_listener: the numbers
    repaired: (
        dict  # likewise: each number that a copy named or symbols recovered, with the number that did so
    )
    latencies_ms: np.ndarray


pytestmark = pytest.mark.plain_only  # `run` watches the transport, to learn the truth.


def originals_of_copies(datagram):
    data = datagram.compact
    position = compact.read_first_head(data)[-1]
    for _, flags, _, _, end in compact.bodies(data):
        if flags & REDUNDANT:
            for _ in ("length", "sequence_high", "age", "distance"):
                value, position = decode_varint(data, position)
            yield datagram.number - value
        position = decode_varint(data + bytes(4), end + 3)[1]


@cache
def run(size, is_sealed=False, pub=ALL_CAPABILITIES, sub=ALL_CAPABILITIES, name_share=NAME_SHARES[False]):
    """Both clients are across a link of 100 ms that loses 10%. `pub` and `sub` are their capabilities."""
    sent, arrived, repaired = {}, {}, {}
    receive, recover = Connection.receive, RepairReceiver.receive

    def on_arrival(connection, datagram, now):
        numbers = range(datagram.number, datagram.number + datagram.run_length)
        arrived.setdefault((datagram.connection, datagram.from_listener), set()).update(numbers)
        return receive(connection, datagram, now)

    def on_repair(receiver, datagram):
        found = recover(receiver, datagram)
        numbers = repaired.setdefault((datagram.connection, datagram.from_listener), set())
        originals = [number for each in (datagram, *found) for number in originals_of_copies(each)]
        numbers.update((number, datagram.number) for number in (*originals, *(each.number for each in found)))
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Connection, "receive", on_arrival)
        patch.setattr(RepairReceiver, "receive", on_repair)
        patch.setitem(NAME_SHARES, False, name_share)
        world = World(1, Faults(delay=0.05, loss=0.1), Keyring([MASTER]) if is_sealed else None)
        world.on_send = lambda each: sent.setdefault((each.source[0], each.destination[0]), []).append(each)
        secret = MASTER.secret if is_sealed else None
        publisher = world.client("pub", secret=secret, capabilities=pub)
        subscriber = world.client("sub", secret=secret, capabilities=sub)
        hosts = {"broker": world.broker_host, "pub": publisher.host, "sub": subscriber.host}
        frames = {name: tap(world, host) for name, host in hosts.items()}
        reader = subscriber.subscribe("stock")
        world.run_for(3)
        times = world.now + INTERVAL * np.arange(READINGS)
        for time in times.tolist():
            world.at(time, lambda: publisher.publish("stock", [bytes(size)]))
        world.run_until(lambda: len(reader.messages) == READINGS and publisher.is_flushed, within=600)
        world.run_for(3)
    return Run(frames, sent, arrived, repaired, (np.array(reader.arrival_times) - times) * 1000)


def links_of(tmp_path, frames):
    """Yield each link with its key in the truth, and the first and last `largest` of the ACKs that count."""
    path = write_pcap(tmp_path / "a", frames)
    packets = packets_of(path)
    for link in report_of(path)["links"]:
        lowest = min(
            row["number"] for row in packets if (row["src"], row["dst"]) == (link["src"], link["dst"])
        )
        acks = [
            row["ack_largest"] for row in packets if (row["dst"], row["src"]) == (link["src"], link["dst"])
        ]
        acks = [largest for largest in acks if largest and largest >= lowest - 1]
        yield link, (int(link["connection"], 16), link["src"].endswith(":50003")), min(acks), max(acks)


@pytest.mark.parametrize("place", ["broker", "pub", "sub"])
@pytest.mark.parametrize("is_sealed", [False, True])
@pytest.mark.parametrize("size", [COPIED, COVERED, FRAGMENTED])
def test_a_late_capture_at_either_end_has_the_exact_loss_and_repair(tmp_path, size, is_sealed, place):
    truth = run(size, is_sealed)
    frames, repairs = truth.frames[place], 0
    for link, key, first, last in links_of(tmp_path, frames[len(frames) // 4 : -len(frames) // 4]):
        lost = set(range(first + 1, last + 1)) - truth.arrived[key]
        assert link["lost"] == len(lost) > 0
        assert link["repaired"] == len(
            lost & {number for number, by in truth.repaired.get(key, ()) if by <= last}
        )
        repairs += link["repaired"]
    assert repairs > 10


@pytest.mark.parametrize("places", [["broker"], ["sub"], ["broker", "pub", "sub"]])
@pytest.mark.parametrize("is_sealed", [False, True])
@pytest.mark.parametrize("size", [COPIED, COVERED, FRAGMENTED])
def test_latency_ends_when_the_copy_or_the_symbol_arrives(tmp_path, size, is_sealed, places):
    truth = run(size, is_sealed)
    (topic,) = analysed(tmp_path, truth.frames, places)["topics"]
    assert figures(topic, *COUNTS) == (READINGS, READINGS, 0)
    for percent in (50, 90, 99):
        expected = np.percentile(truth.latencies_ms, percent, method="inverted_cdf")
        assert topic["latency_ms"][f"p{percent}"] == pytest.approx(expected, rel=0.01)
    if "broker" in places:
        means = [part["mean"] for part in topic["latency_parts_ms"].values()]
        assert sum(means) == pytest.approx(truth.latencies_ms.mean(), rel=0.01)


@pytest.mark.parametrize(("pub", "sub"), [(0, ALL_CAPABILITIES), (ALL_CAPABILITIES, 0), (0, 0)])
def test_messages_are_followed_from_one_form_to_the_other(tmp_path, pub, sub):
    truth = run(COPIED, pub=pub, sub=sub)
    report = analysed(tmp_path, truth.frames, ["broker"])
    (row,) = report["publishers"]
    assert figures(row, "topic", "publisher", *COUNTS) == ("stock", "pub", READINGS, READINGS, 0)
    assert row["latency_ms"]["max"] == pytest.approx(truth.latencies_ms.max(), rel=0.01)
    up, down = link_from(report, ADDRESSES["pub"]), link_from(report, ADDRESSES["broker"], ADDRESSES["sub"])
    for link, capabilities in ((up, pub), (down, sub)):
        assert (link["repaired"] > 0, link["bytes"]["repair"] > 0) == (bool(capabilities),) * 2


@pytest.mark.parametrize("places", [["pub"], ["pub", "broker"]])
@pytest.mark.parametrize("capabilities", [0, ALL_CAPABILITIES])
@pytest.mark.parametrize("is_sealed", [False, True])
@pytest.mark.parametrize("size", [COPIED, FRAGMENTED])
def test_the_bytes_add_up_to_what_was_sent(tmp_path, size, is_sealed, capabilities, places):
    truth = run(size, is_sealed, capabilities, capabilities) if not capabilities else run(size, is_sealed)
    link = link_from(analysed(tmp_path, truth.frames, places), ADDRESSES["pub"])
    sizes = link["bytes"]
    assert sum(sizes.values()) == sum(
        len(each.data) + UDP_AND_IP_HEADERS for each in truth.sent["pub", "broker"]
    )
    # Each time that a sealed batch names its binding, the three letters of "pub" count too.
    rows = packets_of(tmp_path / "pub")
    first_sent = (
        row for row in rows if not (row["from_listener"] or row["retransmission"] or row["redundant"])
    )
    namings = sum(row["binding"] is not None and row["stream"] is not None for row in first_sent)
    assert sizes["payload"] == READINGS * size + 3 * namings * is_sealed
    assert all(sizes[use] for use in ("headers", "acks", "resends", "keepalives"))


@pytest.mark.parametrize("size", [COPIED, COVERED])
def test_repair_across_the_border_of_a_block_counts_once(tmp_path, monkeypatch, size):
    path = write_pcap(tmp_path / "a", run(size).frames["broker"])
    whole = report_of(path)["links"]
    use_small_blocks(monkeypatch)
    assert [figures(link, "lost", "repaired", "bytes") for link in report_of(path)["links"]] == [
        figures(link, "lost", "repaired", "bytes") for link in whole
    ]


@pytest.mark.parametrize("is_sealed", [False, True])
def test_a_snap_length_keeps_the_loss_and_leaves_repair_and_bytes_unknown(tmp_path, is_sealed):
    frames = run(COPIED, is_sealed).frames["pub"][40:]
    whole = link_from(report_of(write_pcap(tmp_path / "a", frames)), ADDRESSES["pub"])
    cut = link_from(report_of(write_pcap(tmp_path / "a", frames, snap_length=28 + 54)), ADDRESSES["pub"])
    assert figures(cut, "lost", "repaired", "bytes") == (whole["lost"], None, None)


def test_a_copy_is_no_retransmission(tmp_path):
    truth = run(COPIED)
    link = link_from(analysed(tmp_path, truth.frames, ["pub"]), ADDRESSES["pub"])
    datagrams = [decode_datagram(each.data) for each in truth.sent["pub", "broker"]]
    copies = sum(any(packet.flags & REDUNDANT for packet in each.packets) for each in datagrams)
    assert link["retransmitted"] < link["lost"] < copies


def test_a_capture_that_ends_before_a_recovered_record_is_resent_shows_none_undelivered(tmp_path):
    frames = run(COVERED).frames["sub"]
    rows = packets_of(write_pcap(tmp_path / "a", frames))
    resent = [
        row["frame"] for row in rows if row["retransmission"] and row["from_listener"] and row["binding"] == 0
    ]
    reports = [report_of(write_pcap(tmp_path / "a", frames[: frame - 1])) for frame in resent[5:15]]
    assert [report["topics"][0]["undelivered"] for report in reports] == [0] * 10


def between_namings(tmp_path, frames):
    """Return the frames after the first batch, and the place among them of the next that names its stream."""
    frames = frames[len(frames) // 10 :]
    rows = packets_of(write_pcap(tmp_path / "all", frames))
    return frames, min(row["frame"] for row in rows if row["stream"] and row["binding"] is not None) - 1


@pytest.mark.parametrize("is_sealed", [False, True])
def test_a_binding_holds_backwards_in_time_and_across_splits_and_blocks(tmp_path, monkeypatch, is_sealed):
    frames, naming = between_namings(tmp_path, run(COPIED, is_sealed, name_share=RARE_NAMES).frames["broker"])
    path = write_pcap(tmp_path / "a", frames)
    use_small_blocks(monkeypatch)
    (topic,) = report_of(path, split_size=5000)["topics"]
    assert topic["published"] > 0.85 * READINGS < topic["delivered"]
    assert topic["undelivered"] == 0 and topic["latency_parts_ms"]
    (early,) = report_of(path, until=frames[naming][0])["topics"]
    assert early["delivered"] > 50 and early["latency_parts_ms"]


def test_a_binding_that_is_never_named_leaves_its_stream_unknown(tmp_path):
    frames, naming = between_namings(tmp_path, run(COPIED, name_share=RARE_NAMES).frames["broker"])
    path = write_pcap(tmp_path / "a", frames[: naming - 10])
    report = report_of(path)
    up, down = sorted(report["topics"], key=lambda topic: topic["delivered"] or 0)
    assert up["published"] > 50 and figures(up, "delivered", "undelivered") == (None, None)
    # Some are under way at the end, and might have been delivered on another connection.
    assert down["delivered"] > 50 and figures(down, "undelivered", "latency_parts_ms") == (None, None)
    assert down["latency_ms"]["p50"] == pytest.approx(100, rel=0.01)
    assert "never name their stream" in " ".join(findings_of(report)[-1].details)


def test_both_reports_show_repair_and_bytes(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    report = analysed(tmp_path, run(COPIED).frames, ["pub"])
    link = link_from(report, ADDRESSES["pub"])
    Terminal(all_rows=False).show(report, over_time=False)
    for text in (capsys.readouterr().out, html_page(report)):
        assert all(f"{size:,}" in text and use in text for use, size in link["bytes"].items())
        assert "repaired" in text
