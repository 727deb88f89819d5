"""The fast codecs of the compact form agree with its construct layouts."""

from dataclasses import astuple
from io import BytesIO

import pytest
from construct import Struct, VarInt
from hypothesis import given
from hypothesis import strategies as st

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire import compact
from pubsub_udp.wire.ack import COMPACT_ACK, MAX_RANGES, Ack, ack_in, encode_compact_ack
from pubsub_udp.wire.datagram import decode_datagram, directions, encode_plain, read_head
from pubsub_udp.wire.header import (
    ABRIDGED,
    ACK_LATER,
    FRAGMENT,
    FROM_LISTENER,
    MAX_RECORD,
    REDUNDANT,
    RETRANSMISSION,
    SEALED,
    SEQUENCED,
    Kind,
)
from pubsub_udp.wire.packet import IS_COMPACT, Datagram, Packet
from pubsub_udp.wire.varint import MAX_VARINT, decode_varint, encode_varint
from tests.wire.compact_samples import bits, datagram, notice, record

FIRST = Struct(*compact.FIRST_HEAD.subcons, *compact.COMPACT_EXTENSION.subcons)
LATER = Struct(*compact.LATER_HEAD.subcons, *compact.COMPACT_EXTENSION.subcons)


@given(bits(64), st.binary(max_size=3))
def test_a_varint_agrees_with_construct(value, around):
    encoded = encode_varint(value)
    assert encoded == VarInt.build(value)
    assert decode_varint(around + encoded + around, len(around)) == (value, len(around + encoded))
    with pytest.raises(IndexError):
        decode_varint(encoded[:-1], 0)


@pytest.mark.parametrize("encoded", [VarInt.build(MAX_VARINT + 1), b"\x80" * 10 + b"\0", b"\xff" * 100])
def test_a_varint_of_over_64_bits_is_refused(encoded):
    with pytest.raises(MalformedPacket, match="64 bits"):
        decode_varint(encoded, 0)


@st.composite
def packets(draw):
    """Return a packet as it is decoded, and its distance."""
    kind, topic = draw(st.sampled_from([Kind.PUBLICATION, Kind.REPAIR, 63])), draw(bits(32))
    body = draw(st.binary(min_size=1, max_size=200))
    flags = draw(st.sampled_from([0, RETRANSMISSION, ACK_LATER]))
    if draw(st.booleans()):
        return Packet(kind, topic, 0, flags | IS_COMPACT, 0, 0, len(body), body), None
    flags |= SEQUENCED | draw(st.sampled_from([0, ABRIDGED, REDUNDANT, FRAGMENT, REDUNDANT | FRAGMENT]))
    place = (draw(bits(23)), MAX_RECORD) if flags & FRAGMENT else (0, len(body))
    age_us = draw(bits(59)) * compact.TIME_UNIT_US
    packet = Packet(kind, topic, draw(bits(40)), flags | IS_COMPACT, age_us, *place, body)
    return packet, draw(bits(14)) if flags & REDUNDANT else None


def encoded(packet, distance):
    kind, topic, sequence, flags, age_us, offset, total, body = astuple(packet)
    if not flags & SEQUENCED:
        return notice(kind, body, topic, flags=flags & 0xFF)
    place = [distance] * (distance is not None) + [offset, total] * bool(flags & FRAGMENT)
    return record(kind, body, *place, topic=topic, sequence=sequence, age_us=age_us, flags=flags & 0xFF)


@given(st.lists(packets(), min_size=1, max_size=5), bits(40), bits(24), bits(64))
def test_a_datagram_agrees_with_construct(drawn, connection, stamp, number):
    data = datagram(*(encoded(*each) for each in drawn), connection=connection, stamp=stamp, number=number)
    stream, spans = BytesIO(data), []
    for place, (packet, distance) in enumerate(drawn):
        layout, start = LATER if place else FIRST, stream.tell()
        parsed = layout.parse_stream(stream)
        head_end = stream.tell()
        assert layout.build(parsed) == data[start:head_end]
        assert stream.read(len(packet.body)) == packet.body
        assert parsed.type == packet.kind | (0x40 if place else 0xC0)
        assert (parsed.topic, parsed.flags, parsed.distance) == (packet.topic, packet.flags & 0xFF, distance)
        assert (parsed.sequence_high or 0) << 8 | parsed.sequence == packet.sequence
        assert (parsed.age or 0) * compact.TIME_UNIT_US == packet.age_us
        assert (parsed.offset or 0, parsed.total or len(packet.body)) == (packet.offset, packet.total)
        after_length = [parsed[each.name] for each in compact.COMPACT_EXTENSION.subcons[1:]]
        size = sum(len(VarInt.build(value)) for value in after_length if value is not None)
        assert parsed.length == size + len(packet.body)
        spans.append((packet.kind, parsed.flags, not packet.offset, head_end, stream.tell()))
    first = FIRST.parse(data)
    assert (first.connection, first.stamp, first.number, stream.read()) == (connection, stamp, number, b"")
    assert list(compact.bodies(data)) == spans
    assert read_head(data) == (drawn[0][0].kind, first.flags, connection, number)
    expected = connection, number, False, [packet for packet, _ in drawn], len(data), 1, stamp, data
    assert decode_datagram(data) == Datagram(*expected)


def test_no_head_is_larger_than_the_room_that_a_sender_leaves_for_it():
    def head_size(packet):
        return len(datagram(HEARTBEAT, packet)) - len(datagram(HEARTBEAT)) - 1000

    largest = {"topic": 2**32 - 1, "sequence": 2**40 - 1, "age_us": 2**63 - 1}
    assert head_size(notice(5, bytes(1000), 2**32 - 1)) <= compact.LARGEST_PLAIN_HEAD
    assert head_size(record(5, bytes(1000), 0x3FFF, **largest)) <= compact.LARGEST_RECORD_HEAD
    assert (
        head_size(record(5, bytes(1000), MAX_RECORD, MAX_RECORD, **largest)) <= compact.LARGEST_FRAGMENT_HEAD
    )


@given(
    st.sets(bits(50).map(lambda value: value + 1), min_size=2, max_size=2 * MAX_RANGES),
    st.booleans(),
    bits(32),
    bits(40),
    st.lists(st.tuples(bits(32).filter(bool), bits(64)), max_size=4),
)
def test_an_ack_agrees_with_construct(edges, starts_with_a_hole, duplicated, held, confirmations):
    edges = sorted(edges)
    ranges = list(zip(edges[::2], edges[1::2], strict=False))
    received, floor = sum(end - start for start, end in ranges), 1 if starts_with_a_hole else edges[0]
    value = Ack(received, duplicated, held * compact.TIME_UNIT_US, floor, ranges, confirmations)
    topic, count, body = encode_compact_ack(value)
    parsed = COMPACT_ACK.parse(body, sequence=count, topic=topic)
    assert COMPACT_ACK.build(parsed, sequence=count, topic=topic) == body
    assert (parsed.largest, parsed.largest - parsed.missing) == (value.largest, received)
    assert (parsed.duplicated, parsed.held) == (duplicated, held)
    assert parsed.counts[::2] == [end - start for start, end in reversed(ranges)]
    assert sum(parsed.counts) == value.largest + 1 - floor and all(parsed.counts)
    others = [(each.topic, each.confirmed) for each in parsed.confirmations]
    assert [(topic, parsed.confirmed)] * bool(topic) + others == confirmations
    assert ack_in(decode_datagram(datagram(notice(Kind.ACK, body, topic, count))).packets[0]) == value


@pytest.mark.parametrize(
    ("topic", "count", "body", "reason"),
    [
        (0, 1, b"\5\0\0\0\x85", "inside an integer"),
        (0, 0, b"\5\0\0\0", "lacks"),
        (0, 2, b"\5\0\0\0\5", "lacks"),
        (1, 1, b"\5\0\0\0\5", "lacks"),
        (0, 1, b"\5\5\0\0\5", "lacks"),
        (0, 1, b"\5\0\0\0\0", "empty range"),
        (0, 1, b"\5\0\0\0\6", "below the first"),
    ],
)
def test_a_malformed_ack_is_refused_with_its_reason(topic, count, body, reason):
    with pytest.raises(MalformedPacket, match=reason):
        ack_in(decode_datagram(datagram(notice(Kind.ACK, body, topic, count))).packets[0])


HEARTBEAT = notice(Kind.HEARTBEAT)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (datagram(HEARTBEAT)[:10], "inside a packet header"),
        (datagram(HEARTBEAT)[:-1], "inside a packet header"),
        (datagram(HEARTBEAT, HEARTBEAT)[:-1], "inside a packet header"),
        (datagram(notice(Kind.HEARTBEAT, b"abc"))[:-1], "longer than its datagram"),
        (datagram(notice(Kind.HEARTBEAT, bytes(1383))), "1401 bytes"),
        (datagram(HEARTBEAT, notice(Kind.ACK)), "is an ACK"),
        (datagram(HEARTBEAT) * 2, "not compact"),
        (datagram(HEARTBEAT) + encode_plain(Kind.HEARTBEAT, 0, 9, 4, 0), "not compact"),
        (encode_plain(Kind.HEARTBEAT, 0, 9, 4, 0) + datagram(notice(10, bytes(20))), "a compact packet"),
        (datagram(HEARTBEAT, notice(Kind.CREDIT, topic=2**32)), "too large a topic"),
        (datagram(HEARTBEAT, notice(Kind.RESET)), "shares its datagram"),
        (datagram(notice(Kind.RESET), HEARTBEAT), "shares its datagram"),
        (datagram(notice(Kind.HEARTBEAT, flags=SEALED)), "sealed"),
        (datagram(notice(Kind.GAP, flags=FRAGMENT)), "not sequenced"),
        (datagram(notice(Kind.GAP, flags=REDUNDANT)), "not sequenced"),
        (datagram(notice(Kind.GAP, b"\0", flags=SEQUENCED), HEARTBEAT), "too short"),
        (datagram(record(Kind.GAP, b"", sequence=2**40)), "sequence is too large"),
        (datagram(record(Kind.ACK, b"")), "cannot be sequenced"),
        (datagram(record(Kind.GAP, b"", 0, 10, flags=FRAGMENT)), "is empty"),
        (datagram(record(Kind.GAP, b"abc", 8, 10, flags=FRAGMENT)), "outside its record"),
        (datagram(record(Kind.GAP, b"abc", 0, MAX_RECORD + 1, flags=FRAGMENT)), "too large"),
    ],
)
def test_a_malformed_datagram_is_refused_with_its_reason(data, reason):
    with pytest.raises(MalformedPacket, match=reason):
        decode_datagram(data)


def test_the_direction_is_found_in_joined_datagrams_of_both_forms():
    joined = [
        datagram(notice(Kind.HEARTBEAT, bytes(12), flags=FROM_LISTENER)),
        encode_plain(Kind.HEARTBEAT, 0, 9, 4, FROM_LISTENER),
        encode_plain(Kind.HEARTBEAT, 0, 9, 4, 0),
        datagram(HEARTBEAT),
    ]
    assert list(directions(b"".join(joined), len(joined[0]))) == [1, 1, 0, 0]
