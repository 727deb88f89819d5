"""Sealed traffic gives the same link figures without the key, and none of its ciphertext is read as data."""

import numpy as np
import pytest

from pubsub_udp.analysis.output.findings import findings_of
from pubsub_udp.broker.keys import Keyring
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.world import World
from pubsub_udp.wire.compact import read_first_head
from pubsub_udp.wire.datagram import PLAIN_HEAD, is_compact
from pubsub_udp.wire.header import MAX_DATAGRAM, TAG_SIZE, TAGGED, WINDOWED
from pubsub_udp.wire.sealing import is_sealed, seal, unseal
from pubsub_udp.wire.varint import decode_varint
from tests.analysis.simulated import (
    DELAY,
    ENDS,
    SEALED_MESSAGES,
    Scrambler,
    checked_links,
    in_both_forms,
    publish_mixed,
    sealed_run,
)
from tests.analysis.without_spark import COUNTS, figures, link_from, packets_of, report_of
from tests.capture.building import ip_packet, write_pcap
from tests.capture.taps import ADDRESSES, tap, tap_everywhere
from tests.keys import MASTER


def sealed_world(faults, **settings):
    world = World(1, faults, Keyring([MASTER]), **settings)
    frames = tap(world, world.broker_host)
    return world, frames, *(world.client(name, secret=MASTER.secret) for name in ("pub", "sub"))


@pytest.mark.parametrize("loss", [0.05, 0.2])
@pytest.mark.parametrize(("place", "client"), ENDS)
@in_both_forms
def test_links_are_what_the_network_did(tmp_path, loss, place, client, capabilities):
    world, frames, _ = sealed_run(loss, capabilities)
    report = report_of(write_pcap(tmp_path / "a", frames[place]))
    for link, _, _ in checked_links(world, report, place, client):
        assert link["sealed"] is True
        assert figures(link, "client", "src_broker", "dst_broker") == (None, None, None)


def datagrams_in(payload):
    start = end = 0
    while end < len(payload):
        if is_compact(payload[end:]):
            tag_at = end + read_first_head(payload[end:])[-1]
            end = sum(decode_varint(payload, tag_at + TAG_SIZE))
            while end < len(payload) and payload[end] < WINDOWED:
                end = sum(decode_varint(payload, decode_varint(payload, end + 3)[1]))
        else:
            *_, flags, length = PLAIN_HEAD.unpack_from(payload, end)
            end += PLAIN_HEAD.size + length
            if not flags & TAGGED:
                continue
        yield payload[start:end]
        start = end


def captured(path, frames, change, **options):
    """The frames with each sealed datagram changed."""
    changed = []
    for time_ns, frame in frames:
        payload = frame[28:]
        if is_sealed(payload):
            payload = b"".join(map(change, datagrams_in(payload)))
        ends = [
            (
                ".".join(map(str, frame[12 + 4 * end : 16 + 4 * end])),
                int.from_bytes(frame[20 + 2 * end :][:2]),
            )
            for end in (0, 1)
        ]
        changed.append((time_ns, ip_packet(*ends, payload)))
    return write_pcap(path, changed, **options)


def opened(datagram):
    return unseal(datagram, Scrambler())


@in_both_forms
def test_every_link_figure_is_that_of_the_same_datagrams_unsealed(tmp_path, capabilities):
    frames = sealed_run(0.2, capabilities)[1]["broker"]
    assert max(len(frame) for _, frame in frames) > 2 * MAX_DATAGRAM  # offload
    sealed = report_of(captured(tmp_path / "a", frames, bytes))["links"]
    unsealed = report_of(captured(tmp_path / "a", frames, opened))["links"]
    assert [link | {"bytes": None} for link in sealed] == [
        link | {"sealed": True, "bytes": None} for link in unsealed
    ]
    assert not any(link["sealed"] for link in unsealed)


@in_both_forms
def test_other_ciphertext_changes_no_packet(tmp_path, capabilities):
    frames = sealed_run(0.2, capabilities)[1]["broker"]
    packets = packets_of(captured(tmp_path / "a", frames, bytes))
    assert packets == packets_of(captured(tmp_path / "a", frames, lambda one: seal(opened(one), Scrambler())))
    assert not any(packet[name] for packet in packets for name in ("name", "publisher"))
    assert any(packet["delays_us"] for packet in packets) == bool(capabilities)


@pytest.mark.parametrize("snap_length", [114, 200])
def test_a_snap_length_shows_no_false_loss(tmp_path, snap_length):
    frames = sealed_run(0.2)[1]["broker"]
    whole = report_of(write_pcap(tmp_path / "whole", frames))
    cut = report_of(write_pcap(tmp_path / "cut", frames, snap_length=snap_length))
    for link, expected in zip(cut["links"], whole["links"], strict=True):
        assert figures(link, "sent", "duplicated") == figures(expected, "sent", "duplicated")
        # The shorter one hides the handshake's verdicts, sealed or not.
        assert link["lost"] == pytest.approx(expected["lost"], abs=2 if snap_length == 114 else 0)


@pytest.mark.parametrize("loss", [0.05, 0.2])
def test_a_topic_has_a_number_exact_counts_and_a_bound_on_its_latency(tmp_path, loss):
    _, frames, latencies_ms = sealed_run(loss)
    report = report_of(write_pcap(tmp_path / "a", frames["broker"]))
    (topic,) = report["topics"]
    assert topic["name"] == f"#1@{link_from(report, ADDRESSES['sub'])['connection']}"
    assert figures(topic, *COUNTS) == (SEALED_MESSAGES, SEALED_MESSAGES, 0)
    assert [row["publisher"] for row in report["publishers"]] == [None]
    assert topic["latency_ms"]["p50"] >= 0.98 * np.median(latencies_ms)
    assert topic["latency_ms"]["max"] == pytest.approx(latencies_ms.max(), rel=0.05)
    assert "The traffic is sealed on 4 of 4 links." in [each.headline for each in findings_of(report)]


def test_each_subscription_counts_once_across_a_reconnection(tmp_path):
    world, frames, publisher, subscriber = sealed_world(Faults(delay=DELAY))
    readers = [subscriber.subscribe(pattern) for pattern in ("stock", "#")]
    publish_mixed(world, publisher, SEALED_MESSAGES)
    for after, cut in ((0.5, True), (6, False)):  # its ACKs are lost, so the broker repeats what it has
        world.at(world.now + after, lambda cut=cut: setattr(world.link("sub", "broker"), "cut", cut))
    world.run_for(12)
    assert [len(reader.messages) for reader in readers] == [SEALED_MESSAGES] * 2
    report = report_of(write_pcap(tmp_path / "a", frames))
    assert len({link["connection"] for link in report["links"] if link["sealed"]}) == 3
    assert [figures(topic, *COUNTS) for topic in report["topics"]] == [
        (SEALED_MESSAGES, 2 * SEALED_MESSAGES, 0)
    ]


def test_a_gap_is_counted(tmp_path):
    world, frames, publisher, subscriber = sealed_world(Faults(delay=DELAY), queue_bytes=20_000)
    reader = subscriber.subscribe("stock", overflow="drop")
    publisher.publish("stock", [bytes(5000)] * 200)
    world.run_until(lambda: len(reader.messages) + reader.missed == 200)
    world.run_for(1)
    (topic,) = report_of(write_pcap(tmp_path / "a", frames))["topics"]
    assert reader.missed
    assert figures(topic, *COUNTS) == (200, len(reader.messages), reader.missed)


def test_messages_are_followed_between_brokers(tmp_path):
    addresses = {**ADDRESSES, "a": "10.0.1.1", "b": "10.0.1.2"}
    overlay = Overlay([("a", "b")], 1, Faults(delay=DELAY), keys=Keyring([MASTER]))

    frames = tap_everywhere(overlay, addresses)
    overlay.settle()
    reader = overlay.client("sub", "b", secret=MASTER.secret).subscribe("stock")
    publish_mixed(overlay, overlay.client("pub", "a", secret=MASTER.secret), SEALED_MESSAGES)
    overlay.run_until(lambda: len(reader.messages) == SEALED_MESSAGES)
    overlay.run_for(1)
    report = report_of(write_pcap(tmp_path / "a", frames))
    assert [figures(topic, *COUNTS) for topic in report["topics"]] == [(SEALED_MESSAGES, SEALED_MESSAGES, 0)]
    assert [figures(hop, "src_broker", "src", "messages") for hop in report["hops"]] == [
        (None, "10.0.1.1:50003", SEALED_MESSAGES)
    ]
