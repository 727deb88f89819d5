"""The dissector and the scapy layer show what a sealed datagram leaves readable, and mark the rest."""

import pytest
from scapy.packet import Raw

from pubsub_udp import scapy_layer as layer
from pubsub_udp.wire import control
from pubsub_udp.wire.ack import Ack, encode_ack
from pubsub_udp.wire.compact import FIRST_HEAD
from pubsub_udp.wire.datagram import encode_plain, encode_record, is_compact
from pubsub_udp.wire.header import TAG_SIZE, Kind
from pubsub_udp.wire.sealing import is_sealed, seal
from tests.analysis.simulated import Scrambler, sealed_run
from tests.analysis.without_spark import packets_of
from tests.ecosystem.dissecting import FIELDS, capture_of, needs_tshark
from tests.wire.sealing_samples import BATCH

pytestmark = pytest.mark.xdist_group("analysis")  # for its cached simulation


@pytest.fixture(scope="module")
def payloads():
    gap = control.GAP.encode(control.GapNotice(1, stream=9, first=3, last=4, missed=2, publisher="probe"))
    sealed_gap = seal(encode_record(Kind.GAP, 1, 0, 7, 1, 0, 0, gap), Scrambler())
    ack = encode_plain(Kind.ACK, 0, 7, 2, 0, encode_ack(Ack(1, 0, 0, 1, [(1, 2)])))
    long_form = seal(ack + encode_record(Kind.PUBLICATION, 1, 1, 7, 2, 0, 0, BATCH), Scrambler())
    return [*(frame[28:] for _, frame in sealed_run(0.05)[1]["broker"][:400]), long_form, sealed_gap]


def tag_of(payload):
    return FIRST_HEAD.parse(payload).tag if is_compact(payload) else payload[-TAG_SIZE:]


@needs_tshark
@pytest.mark.parametrize("snap_length", [262_144, 128])
def test_tshark_reads_the_readable_parts_and_no_more(tmp_path, tshark, payloads, snap_length):
    path = capture_of(tmp_path / "a", payloads, snap_length=snap_length)
    hidden = ["malformed", "creation.name", "publication.publisher", "gap.publisher", "envelope", "rts.name"]
    frames = tshark(path, *FIELDS.values(), *hidden, "tag", "ciphertext", "rts.noise", "gap.missed")
    assert [name for name in hidden if any(frame[name] for frame in frames)] == []
    assert any(frame["ciphertext"] for frame in frames)
    if snap_length == 128:
        return
    packets = sorted(packets_of(path), key=lambda packet: packet["frame"])[:-1]
    for column, name in FIELDS.items():
        theirs = [int(value, 0) for frame in frames[:-1] for value in frame[name]]
        assert theirs == [packet[column] for packet in packets if packet[column] is not None]
    for payload, frame in zip(payloads, frames, strict=True):
        assert frame["tag"][-1:] == ([tag_of(payload).hex()] if is_sealed(payload) else [])
    assert any(frame["rts.noise"] for frame in frames)
    assert frames[-1]["gap.missed"] == ["2"]


def test_scapy_reads_the_readable_parts_and_no_more(payloads):
    shown = set()
    for payload in filter(is_sealed, payloads):
        datagram = layer.PubSub(payload)
        shown |= {each for packet in datagram.packets for each in packet.layers()}
        holder = datagram[layer.Windowed] if is_compact(payload) else datagram.packets[-1][layer.Sealed]
        assert holder.tag == tag_of(payload)
        datagram.clear_cache()
        assert bytes(datagram) == payload
    assert shown - {layer.CompactNak, layer.Credit, layer.RepairHead, layer.Delays} == {
        layer.Windowed,
        layer.Compact,
        layer.CompactLater,
        layer.Ack,
        layer.CompactAck,
        layer.AbridgedHead,
        layer.PublicationHead,
        layer.GapHead,
        layer.Sealed,
    }
    assert (datagram[layer.GapHead].missed, Raw in datagram) == (2, False)
    assert layer.PubSub(payloads[-1][:-20])[layer.Sealed].tag == b""
