"""The compact form is decoded as the wire's own decoder reads it, and nothing else passes for it."""

from random import Random

import numpy as np
import pytest
from construct import VarInt

from pubsub_udp.analysis.decoding.fields import LARGEST_VARINT, read_fields, varints
from pubsub_udp.analysis.keys import signed
from pubsub_udp.capture.columns import SLACK
from pubsub_udp.wire import compact
from pubsub_udp.wire.abridged import ABRIDGED_HEAD, BINDS, Abridger, read_abridged_head
from pubsub_udp.wire.ack import Ack, ack_in, encode_compact_ack
from pubsub_udp.wire.batch import Contents, DeliveryOptions, encode_batch
from pubsub_udp.wire.compact import encode_first_head, encode_later_head, plain_tail, record_tail
from pubsub_udp.wire.control import CREDIT
from pubsub_udp.wire.datagram import Packet, decode_datagram, segments
from pubsub_udp.wire.header import ABRIDGED, FROM_LISTENER, REDUNDANT, SEQUENCED, Kind
from pubsub_udp.wire.repair import encode_repair
from pubsub_udp.wire.runs import encode_run
from pubsub_udp.wire.sealing import seal
from tests.analysis.scripted import STREAM, Script, batch
from tests.analysis.simulated import Scrambler
from tests.analysis.without_spark import figures, packets_of, report_of
from tests.capture.building import EPOCH_NS, ip_packet, write_pcap
from tests.capture.traffic import broker_traffic

CONNECTION = 0xAB_1234_5678
ELSEWHERE = ("10.0.0.1", 5000), ("10.0.0.2", 443)


def datagram(number, *packets, connection=CONNECTION):
    """Each packet is a kind, a topic, a sequence byte, flags and a tail."""
    (*head, tail), *later = packets
    first = encode_first_head(*head, connection, 4321, number) + tail
    return first + b"".join(encode_later_head(*head) + tail for *head, tail in later)


def record(sequence, body, flags=0, topic=5, distance=()):
    tail = record_tail(sequence, 1230, body, *distance)
    return Kind.PUBLICATION, topic, sequence & 0xFF, SEQUENCED | flags, tail


def acknowledgement(ack):
    topic, count, body = encode_compact_ack(ack)
    return Kind.ACK, topic, count, FROM_LISTENER, plain_tail(body)


def packets_in(tmp_path, *payloads, **options):
    script = Script(CONNECTION)
    for place, payload in enumerate(payloads):
        script.client.send(place, payload)
    packets = packets_of(script.write(tmp_path / "a", **options))
    return sorted(packets, key=lambda packet: packet["offset"])


def crowded():
    ack = Ack(250, 2, 1500, 200, [(200, 210), (213, 300)], [(7, 90), (300, 20_000)])
    abridger = Abridger(4)
    first, second = (abridger.abridge(batch(index)) for index in (200, 201))
    return datagram(
        70_000,
        acknowledgement(ack),
        (Kind.CREDIT, 9, 0, 0, plain_tail(CREDIT.encode(1 << 33))),
        record(0x1234, first, ABRIDGED),
        record(0x1235, second, ABRIDGED | REDUNDANT, distance=[130]),
        record(0x1236, batch(202, 2, delays_us=[0, 1500])),
        (Kind.REPAIR, 0, 0, 0, plain_tail(encode_repair(70_000, {69_999: b"a", 69_990: b"b"}))),
    )


@pytest.mark.parametrize("layout", [compact.FIRST_HEAD, compact.LATER_HEAD, ABRIDGED_HEAD])
def test_numpy_and_construct_read_the_same_varying_fields(layout):
    random = Random(1)
    samples = [
        bytes(random.getrandbits(8 if place % 4 < 3 else 7) for place in range(60)) for _ in range(200)
    ]
    data = np.frombuffer(b"".join(samples) + bytes(SLACK), np.uint8)
    fields, _ = read_fields(layout.subcons, data, np.arange(200) * 60)
    for row, sample in enumerate(samples):
        parsed = layout.parse(sample)
        for name in fields.keys() - {"tag"}:
            assert fields[name][row] == signed(parsed[name] or 0)


def test_a_varint_of_any_size_is_read_or_capped():
    values = [0, *((1 << bits) - less for bits in range(1, 64) for less in (0, 1))]
    encoded = [VarInt.build(value) for value in values]
    ends = np.cumsum([len(each) for each in encoded])
    read, after = varints(np.frombuffer(b"".join(encoded) + bytes(SLACK), np.uint8), np.append(0, ends[:-1]))
    assert (read.tolist(), after.tolist()) == (
        [min(value, LARGEST_VARINT) for value in values],
        ends.tolist(),
    )


@pytest.mark.parametrize("is_sealed", [False, True])
def test_each_packet_of_a_crowded_datagram_has_its_columns(tmp_path, is_sealed):
    data = seal(crowded(), Scrambler()) if is_sealed else crowded()
    packets = ack, credit, binding, copy, whole, symbol = packets_in(tmp_path, data)
    shared = {figures(each, "compact", "number", "stamp", "from_listener", "sealed") for each in packets}
    assert shared == {(True, 70_000, 4321, True, is_sealed)}
    assert sum(each["size"] for each in packets) == len(data) == sum(ack["datagram_bytes"].values()) - 28
    assert figures(ack, "ack_largest", "ack_received", "ack_duplicated", "ack_held_us") == (299, 250, 2, 1500)
    assert ack["ack_ranges"] == [{"arrived": 87, "missing": 3}, {"arrived": 10, "missing": 0}]
    assert ack["ack_confirmations"] == [{"topic": 7, "confirmed": 90}, {"topic": 300, "confirmed": 20_000}]
    assert figures(credit, "topic", "credit_limit", "datagram_bytes") == (9, 1 << 33, None)
    assert figures(binding, "kind", "sequence", "age_us") == (Kind.PUBLICATION, 0x1234, 1230)
    assert figures(binding, "binding", "stream", "first_index") == (0, signed(STREAM), 200)
    assert binding["publisher"] == (None if is_sealed else "publisher")
    assert figures(copy, "redundant", "retransmission", "distance") == (True, False, 130)
    assert figures(copy, "binding", "stream", "last_index", "previous_index") == (0, None, 201, 200)
    assert figures(whole, "binding", "last_index", "delays_us") == (None, 203, [0, 1500])
    assert symbol["covered"] == 1 | 1 << 9
    assert ack["datagram_bytes"]["payload"] == 3 * 8 + len("publisher") * is_sealed
    assert ack["datagram_bytes"]["repair"] == copy["size"] + symbol["size"]


@pytest.mark.parametrize("is_sealed", [False, True])
def test_a_cut_at_any_byte_leaves_each_column_right_or_null(tmp_path, is_sealed):
    data = seal(crowded(), Scrambler()) if is_sealed else crowded()
    whole, counts = packets_in(tmp_path, data), []
    for size in range(1, len(data)):
        packets = packets_in(tmp_path, data, snap_length=28 + size)
        counts.append(len(packets))
        assert any(each["hides_packets"] for each in packets) == (0 < len(packets) < len(whole))
        for packet, expected in zip(packets, whole, strict=False):
            for name in packet.keys() - {"hides_packets", "datagram_bytes"}:
                value = packet[name]
                assert value in (
                    None,
                    expected[name][: len(value)] if type(value) is list else expected[name],
                )
    assert counts == sorted(counts) and counts[-1] == len(whole)


@pytest.mark.parametrize("is_abridged", [False, True])
@pytest.mark.parametrize("handling", [DeliveryOptions(), DeliveryOptions(ttl_us=5)])
@pytest.mark.parametrize("attributes", [(), [b"abc"]])
def test_payload_is_the_payloads_and_the_attributes(tmp_path, is_abridged, handling, attributes):
    body = encode_batch(STREAM, 9, 4, b"probe", Contents([bytes(200)], attributes), handling)
    packet = record(1, Abridger(1).abridge(body), ABRIDGED) if is_abridged else record(1, body)
    (packet,) = packets_in(tmp_path, datagram(1, packet))
    assert (packet["datagram_bytes"]["payload"], packet["previous_index"]) == (200 + 3 * len(attributes), 4)


@pytest.mark.parametrize("is_sealed", [False, True])
def test_offload_may_join_datagrams_of_both_forms(tmp_path, is_sealed):
    body = batch(1, 3, size=100, delays_us=[0, 2000, 3000])
    fragment = Packet(Kind.PUBLICATION, 1, 3, 0, 50, 0, len(body), body)
    run = encode_run(CONNECTION, 11, fragment, 200, None, 777)
    parts = [datagram(10, record(2, batch(1))), *segments(run, 249), *[datagram(13, record(4, batch(4)))] * 2]
    packets = packets_in(tmp_path, b"".join(seal(part, Scrambler()) if is_sealed else part for part in parts))
    assert [figures(packet, "number", "compact", "stamp", "starts_datagram") for packet in packets] == [
        (10, True, 4321, True),
        (11, False, 777, True),
        (12, False, 777, True),
        (13, True, 4321, True),
        (13, True, 4321, True),
    ]
    assert figures(packets[1], "record_end", "last_index", "delays_us") == (200, 3, [0, 2000, 3000])
    assert sum(packet["datagram_bytes"]["payload"] for packet in packets[1:3]) == 300


def test_real_traffic_is_read_as_the_wire_decoder_reads_it(tmp_path):
    traffic = broker_traffic()
    frames = [(each.time_ns, ip_packet(*each[1:])) for each in traffic]
    rows = sorted(packets_of(write_pcap(tmp_path / "a", frames)), key=lambda row: row["offset"])
    datagrams = [decode_datagram(each.payload) for each in traffic]
    packets = [(each, packet) for each in datagrams for packet in each.packets]
    assert {row["compact"] for row in rows} == {False, True} and any(row["ack_confirmations"] for row in rows)
    for row, (whole, packet) in zip(rows, packets, strict=True):
        assert figures(row, "number", "stamp", "kind", "topic") == (
            whole.number,
            whole.stamp,
            packet.kind,
            packet.topic,
        )
        if packet.flags & SEQUENCED:
            assert figures(row, "sequence", "age_us", "record_start", "record_size") == (
                packet.sequence,
                packet.age_us,
                packet.offset,
                packet.total,
            )
        if packet.kind <= Kind.NAK:
            ack = ack_in(packet)
            assert figures(row, "ack_received", "ack_duplicated", "ack_held_us") == (
                ack.received,
                ack.duplicated,
                ack.held_us,
            )
            assert [each["arrived"] for each in row["ack_ranges"]] == [b - a for a, b in ack.ranges[::-1]]
            assert [tuple(each.values()) for each in row["ack_confirmations"]] == list(ack.confirmations)
        if packet.flags & ABRIDGED:
            options, binding, stream, first, previous, _ = read_abridged_head(packet.body)
            assert figures(row, "binding", "first_index", "previous_index") == (binding, first, previous)
            assert row["stream"] == (signed(stream) if options & BINDS else None)


@pytest.mark.parametrize("snap_length", [68, 128, 65535])
def test_noise_and_quic_are_not_taken_for_compact_datagrams(tmp_path, snap_length):
    random = Random(3)
    starts = [b"", b"\0\0\0\1\x08"]  # QUIC's version, and the length of its connection id
    payloads = [
        bytes([random.randrange(0xC0, 0x100)]) + start + random.randbytes(random.randrange(16, 150))
        for start in starts * 20_000
    ]
    payloads += [b"\xe3" + bytes(47), b"\xff" * 100]  # an SNTP request, and a broadcast to wake a host
    frames = [(EPOCH_NS, ip_packet(*ELSEWHERE, payload)) for payload in payloads]
    assert packets_of(write_pcap(tmp_path / "a", frames, snap_length=snap_length)) == []


def test_a_high_channel_on_another_port_needs_a_second_datagram_or_the_port(tmp_path):
    frames = [
        (EPOCH_NS, ip_packet(*ELSEWHERE, datagram(n, record(n, batch(n), topic=70_000)))) for n in (1, 2)
    ]
    lone = write_pcap(tmp_path / "a", frames[:1])
    assert (len(packets_of(lone)), len(packets_of(lone, ports=[443]))) == (0, 1)
    assert len(packets_of(write_pcap(tmp_path / "b", frames))) == 2


@pytest.mark.parametrize("seed", range(8))
def test_damaged_compact_packets_leave_a_report_that_adds_up(tmp_path, seed):
    random, frames = Random(seed), []
    for each in broker_traffic():
        damaged = bytearray(each.payload)
        if random.random() < 0.5:
            damaged[random.randrange(min(len(damaged), 45))] = random.choice([0, 1, 0x80, 0xFF])
        frames.append((each.time_ns, ip_packet(each.source, each.destination, bytes(damaged))))
    report = report_of(write_pcap(tmp_path / "a", frames))
    assert report["links"]
    for link in report["links"]:
        assert 0 <= (link["repaired"] or 0) <= (link["lost"] or 0)
        assert min(link["bytes"].values()) >= 0


def test_the_payload_of_an_abridged_batch_is_counted_whatever_its_binding(tmp_path):
    abridger = Abridger(4)
    bodies = [abridger.abridge(encode_batch(stream, 1, 0, b"p", Contents([bytes(20)]))) for stream in (1, 2)]
    sent = [datagram(number, record(number, body, ABRIDGED)) for number, body in enumerate(bodies, 1)]
    assert [each["datagram_bytes"]["payload"] for each in packets_in(tmp_path, *sent)] == [20, 20]
