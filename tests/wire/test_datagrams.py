from dataclasses import replace

import pytest
from construct import Struct
from hypothesis import given
from hypothesis import strategies as st

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire import header
from pubsub_udp.wire.datagram import (
    STAMPED_HEAD,
    Packet,
    decode_datagram,
    encode_plain,
    encode_record,
    segments,
)
from pubsub_udp.wire.header import FRAGMENT, MAX_RECORD, SEALED, SEQUENCED, STAMPED, TAG_SIZE, Kind
from pubsub_udp.wire.layout import fields
from pubsub_udp.wire.runs import encode_run, find_runs
from pubsub_udp.wire.sealing import seal
from tests.wire.compact_samples import bits, datagram, notice
from tests.wire.sealing_samples import BATCH, CIPHER

FULL_HEAD = Struct(
    *header.HEADER.subcons, *header.EXTENSION.subcons, *header.AGE.subcons, *header.FRAGMENT_POSITION.subcons
)


def fragment(body, offset=0, total=None):
    total = offset + len(body) if total is None else total
    return Packet(Kind.PUBLICATION, 3, 77, SEQUENCED | FRAGMENT, 5, offset, total, body)


def test_a_datagram_starts_with_the_fixed_header():
    data = encode_record(Kind.PUBLICATION, 0x01020304, 0x0A0B0C0D0E, 0x11, 0x22, 0, 0x33, b"hi")
    assert data.hex(" ") == (
        "85 0e 01 02 03 04 00 00 00 00 00 00 00 11 00 00 00 00 00 00 00 22"
        " 0a 0b 0c 0d 08 00 0a 00 00 00 00 00 00 00 33 68 69"
    )


@given(bits(32), bits(40), bits(64), bits(63), bits(64), bits(20), st.binary(min_size=1, max_size=50))
def test_the_fast_codec_agrees_with_construct(topic, sequence, connection, number, age, offset, body):
    packet = Packet(Kind.GAP, topic, sequence, SEQUENCED | FRAGMENT, age, offset, MAX_RECORD, body)
    data = encode_run(connection, number, packet, 100)
    parsed = FULL_HEAD.parse(data)
    assert (parsed.type, parsed.topic, parsed.sequence_high << 8 | parsed.sequence) == (0x89, topic, sequence)
    assert (parsed.connection, parsed.number, parsed.age_us) == (connection, number, age)
    assert (parsed.offset, parsed.total, parsed.length) == (offset, MAX_RECORD, 16 + len(body))
    for name, field in fields(FULL_HEAD).items():
        assert int.from_bytes(data[field.offset : field.offset + field.size]) == parsed[name]
    assert decode_datagram(data).packets == [packet]


def test_packets_of_several_topics_share_a_datagram():
    data = encode_plain(Kind.CREDIT, 1, 9, 4, 0, b"12345678") + encode_record(5, 2, 0, 9, 4, 0, 0, b"x")
    assert [(packet.topic, packet.body) for packet in decode_datagram(data).packets] == [
        (1, b"12345678"),
        (2, b"x"),
    ]


HEARTBEAT = encode_plain(Kind.HEARTBEAT, 0, 9, 4, 0)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "inside a packet header"),
        (HEARTBEAT[:-1], "inside a packet header"),
        (HEARTBEAT + b"\0", "inside a packet header"),
        (encode_plain(Kind.HEARTBEAT, 0, 9, 4, 0, b"abc")[:-1], "longer than its datagram"),
        (encode_plain(Kind.HEARTBEAT, 0, 9, 4, 0, bytes(1372)), "1401 bytes"),
        (HEARTBEAT + encode_plain(Kind.HEARTBEAT, 0, 9, 5, 0), "disagree"),
        (HEARTBEAT + encode_plain(Kind.ACK, 0, 9, 4, 0), "not first"),
        (HEARTBEAT + encode_plain(Kind.RESET, 0, 9, 4, 0), "shares its datagram"),
        (HEARTBEAT + bytes(29), "classic"),
        (encode_plain(Kind.HEARTBEAT, 0, 9, 4, SEALED), "sealed"),
        (encode_plain(Kind.GAP, 0, 9, 4, FRAGMENT), "not sequenced"),
        (encode_plain(Kind.GAP, 0, 9, 4, SEQUENCED, b"short"), "too short"),
        (encode_record(Kind.ACK, 0, 0, 9, 4, 0, 0, b""), "cannot be sequenced"),
        (encode_run(9, 4, fragment(b"abc", offset=8, total=10), 100), "outside its record"),
        (encode_run(9, 4, fragment(b"abc", total=MAX_RECORD + 1), 100), "too large"),
    ],
)
def test_a_malformed_datagram_is_refused_with_its_reason(data, reason):
    with pytest.raises(MalformedPacket, match=reason):
        decode_datagram(data)


@given(st.binary(min_size=101, max_size=2000), st.integers(0, 1000))
def test_a_run_decodes_as_one_fragment(body, offset):
    data = encode_run(9, 4, fragment(body, offset), 100)
    (run,) = find_runs(data, 145)
    assert (run.number, run.run_length, run.packets) == (4, -(-len(body) // 100), [fragment(body, offset)])


@given(st.integers(2, len(BATCH) // 2), bits(24), st.sampled_from([0, 500]), st.sampled_from([None, CIPHER]))
def test_a_stamped_run_is_found_again_beside_compact_datagrams(piece_size, stamp, offset, cipher):
    size = STAMPED_HEAD.size + piece_size + (TAG_SIZE if cipher else 0)
    sent = fragment(BATCH, offset)
    data = encode_run(9, 4, sent, piece_size, cipher, stamp)
    assert Struct(*FULL_HEAD.subcons, *header.STAMP.subcons).parse(data).stamp == stamp
    before = datagram(notice(Kind.HEARTBEAT, bytes(size - len(datagram(notice(Kind.HEARTBEAT))))))
    heartbeat = datagram(notice(Kind.HEARTBEAT))
    after = [] if len(data) % size else [seal(heartbeat, cipher) if cipher else heartbeat]
    first, run, *others = find_runs(b"".join([before, data, *after]), size, lambda _: cipher)
    assert (first, others) == (before, after)
    assert (run.number, run.stamp, run.run_length) == (4, stamp, -(-len(BATCH) // piece_size))
    assert run.packets == [replace(sent, flags=sent.flags | STAMPED)]


@pytest.mark.parametrize("stamp", [None, 77])
@pytest.mark.parametrize("size", [30, 34])
def test_a_damaged_run_is_never_read_differently_from_its_datagrams(size, stamp):
    intact = encode_run(9, 4, fragment(bytes(range(size)), total=size), 10, stamp=stamp)
    head = 45 if stamp is None else 49
    for position in range(len(intact)):
        for flip in (0x01, 0x40, 0x80):
            data = intact[:position] + bytes([intact[position] ^ flip]) + intact[position + 1 :]
            found = list(find_runs(data, head + 10))
            assert read_bytewise(found) == read_bytewise(segments(data, head + 10)), position
            # The shorter last datagram is decoded, which drops the top flag. Its stamp is not compared.
            in_last = position - 3 * (head + 10)
            is_ignored = (in_last, flip) == (26, 0x80) or in_last >= 45
            assert (len(found) > 1) == (position % (head + 10) < head and not is_ignored), position


def test_the_runs_between_lost_datagrams_are_each_decoded_as_one():
    sent = list(segments(encode_run(9, 1, fragment(bytes(range(95)), total=95), 10), 55))
    data = b"".join(sent[:3] + sent[4:5] + sent[6:])
    found = list(find_runs(data, 55))
    assert (found[0].run_length, found[1], found[2].run_length) == (3, sent[4], 4)
    assert read_bytewise(found) == read_bytewise(segments(data, 55))


def read_bytewise(datagrams):
    """Return all that a receiver would learn: the numbers, and each byte with its offset."""
    numbers, contents = [], []
    for each in datagrams:
        try:
            read = decode_datagram(each) if isinstance(each, bytes) else each
        except MalformedPacket:
            continue
        numbers += [(read.connection, read.number + step) for step in range(read.run_length)]
        for packet in read.packets:
            head = packet.kind, packet.topic, packet.sequence, packet.flags, packet.age_us, packet.total
            contents += [(*head, *cell) for cell in enumerate(packet.body, packet.offset)]
    return numbers, contents
