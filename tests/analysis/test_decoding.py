from random import Random

import numpy as np
import pytest
from scapy.layers.dns import DNS, DNSQR

from pubsub_udp.analysis.decoding import layouts
from pubsub_udp.analysis.keys import signed
from pubsub_udp.wire import ack, batch, control, header
from pubsub_udp.wire.datagram import decode_datagram, encode_plain, encode_record
from pubsub_udp.wire.header import RETRANSMISSION, Kind
from tests.analysis import scripted
from tests.analysis.scripted import CONNECTION, STREAM, Script
from tests.analysis.without_spark import figures, packets_of, report_of
from tests.capture.building import EPOCH_NS, ip_packet, write_pcap


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        (layouts.HEADER, header.HEADER),
        (layouts.HEAD, header.HEADER + header.EXTENSION),
        (layouts.AGE, header.AGE),
        (layouts.FRAGMENT_POSITION, header.FRAGMENT_POSITION),
        (layouts.ACK_HEAD, ack.ACK_HEAD),
        (layouts.ACK_RANGE, ack.ACK_RANGE),
        (layouts.BATCH_HEAD, batch.BATCH_HEAD),
        (layouts.GAP_HEAD, control.GAP.layout),
    ],
)
def test_numpy_and_construct_read_the_same_fields(dtype, layout):
    data = Random(1).randbytes(dtype.itemsize)
    parsed, row = layout.parse(data + bytes(64)), np.frombuffer(data, dtype)[0]
    assert {name: int(row[name]) for name in dtype.names} == {name: parsed[name] for name in dtype.names}


def test_packets_that_share_a_datagram_are_rows_of_their_own(tmp_path):
    acked = ack.encode_ack(ack.Ack(8, 2, 150, 3, [(4, 6), (9, 12)]))
    body = scripted.batch(41, count=3, delays_us=[0, 1500, 4000])
    script = Script()
    script.client.send(
        0,
        encode_plain(Kind.NAK, 0, CONNECTION, 77, 0, acked)
        + encode_record(Kind.PUBLICATION, 5, 0x12_3456_789A, CONNECTION, 77, RETRANSMISSION, 900, body),
    )
    first, second = packets_of(script.write(tmp_path / "a"))

    assert figures(first, "connection", "number", "kind", "frame") == ("9f3c5a7e11d2b804", 77, Kind.NAK, 1)
    assert figures(first, "ack_largest", "ack_received", "ack_duplicated", "ack_held_us") == (11, 8, 2, 150)
    assert first["ack_ranges"] == [{"arrived": 3, "missing": 3}, {"arrived": 2, "missing": 1}]
    assert figures(first, "starts_datagram", "stream", "age_us") == (True, None, None)
    assert figures(second, "topic", "sequence", "age_us", "retransmission") == (5, 0x12_3456_789A, 900, True)
    assert figures(second, "stream", "first_index", "last_index") == (signed(STREAM), 41, 43)
    assert figures(second, "starts_datagram", "delays_us", "ack_ranges") == (False, [0, 1500, 4000], None)


def test_an_offloaded_frame_is_taken_apart_as_the_wire_decoder_would(tmp_path):
    script = Script()
    script.client.run(0, 10, 3, scripted.batch(1, count=60, size=1000))
    payload = script.frames[0][1][28:]
    expected = [decode_datagram(payload[start : start + 1400]) for start in range(0, len(payload), 1400)]
    packets = packets_of(script.write(tmp_path / "a"))

    assert len(packets) == 45
    assert [figures(packet, "number", "record_start", "record_size", "size") for packet in packets] == [
        (datagram.number, datagram.packets[0].offset, datagram.packets[0].total, datagram.size)
        for datagram in expected
    ]
    assert [packet["last_index"] for packet in packets] == [60] + [None] * 44


def test_what_a_snap_length_cuts_off_is_null(tmp_path):
    script = Script()
    script.client.run(0, 1, 0, scripted.batch(1, size=5000))
    script.broker.ack(1, 1, [1, 3])
    data, acked = packets_of(script.write(tmp_path / "a", snap_length=28 + 29 + 25 + 8))
    assert figures(data, "record_size", "stream", "hides_packets") == (5041, None, True)
    assert figures(acked, "ack_received", "ack_ranges") == (2, [{"arrived": 1, "missing": 1}])


def test_other_protocols_are_not_taken_for_ours(tmp_path):
    random = Random(2)
    payloads = [random.randbytes(random.randrange(200)) for _ in range(5000)]
    payloads += [b"\x80\x60" + random.randbytes(170) for _ in range(1000)]  # RTP
    payloads += [bytes(DNS(id=first << 8, qd=DNSQR(qname="example.org"))) for first in range(9)]
    payloads += [bytes(100), b"\x05" + bytes(30)]
    frames = [(EPOCH_NS, ip_packet(("10.0.0.1", 5000), ("10.0.0.2", 53), payload)) for payload in payloads]
    report = report_of(write_pcap(tmp_path / "a", frames))
    assert (report["files"][0]["udp_datagrams"], report["links"], report["topics"]) == (len(frames), [], [])


def test_a_port_leaves_out_all_other_traffic(tmp_path):
    one, other = Script(1, port=1111), Script(2, port=2222)
    one.client.plain(0, 1)
    other.client.plain(0, 1)
    path = write_pcap(tmp_path / "a", one.frames + other.frames)
    assert [packet["src"] for packet in packets_of(path, ports=[2222])] == ["10.0.0.2:2222"]
    assert len(packets_of(path)) == 2


@pytest.mark.parametrize("seed", range(8))
def test_damaged_packets_leave_a_report_that_adds_up(tmp_path, seed):
    script = Script().shake_hands()
    script.broker.name(0, 1, "topic")
    for n in range(1, 30):
        script.broker.record(n, 3 * n - 1, 2 * n - 1, scripted.batch(4 * n, 2, delays_us=[0, 2000]))
        script.broker.run(n, 3 * n, 2 * n, scripted.batch(4 * n + 2, 2, size=20), piece_size=50)
        script.client.ack(n + 0.5, n, range(1, 3 * n + 2))
        script.broker.ack(n + 0.7, 100 + n, range(1, n + 1))
    random = Random(seed)
    for place, (time_ns, frame) in enumerate(script.frames):
        damaged = bytearray(frame)
        damaged[random.randrange(28, len(frame))] = random.choice([0, 1, 0x80, 0xFF])
        script.frames[place] = (time_ns, bytes(damaged))
    report = report_of(script.write(tmp_path / "a"))
    assert report["links"]
    for link in report["links"]:
        assert 0 <= (link["lost"] or 0) + link["undecided"] <= link["sent"]
    for topic in report["topics"]:
        assert (topic["undelivered"] or 0) >= 0
