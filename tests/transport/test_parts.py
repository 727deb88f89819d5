import pytest
from hypothesis import given
from hypothesis import strategies as st

from pubsub_udp.errors import ProtocolViolation
from pubsub_udp.transport import cursors
from pubsub_udp.transport.credit import FIRST_CREDIT, POOL_SIZE, CreditPool, CreditWindow
from pubsub_udp.transport.inbound import Inbound
from pubsub_udp.transport.ranges import RangeSet
from pubsub_udp.transport.received import ReceivedDatagrams
from pubsub_udp.transport.records import Chunk, Record, RecordQueue
from pubsub_udp.transport.scheduler import ChannelScheduler
from pubsub_udp.transport.send_channel import SendChannel
from pubsub_udp.transport.sent_packets import SentPacket, SentPackets
from pubsub_udp.wire.ack import MAX_RANGES, decode_ack, encode_ack
from pubsub_udp.wire.datagram import Packet
from pubsub_udp.wire.header import MAX_MESSAGE, Kind

STRETCHES = st.lists(st.tuples(st.integers(1, 300), st.integers(1, 6)), min_size=1, max_size=150)


def members(ranges):
    return {number for start, end in ranges for number in range(start, end)}


@given(STRETCHES)
def test_a_range_set_equals_a_set(stretches):
    ranges, plain = RangeSet(), set()
    for start, count in stretches:
        new = set(range(start, start + count)) - plain
        assert ranges.add(start, start + count) == len(new)
        plain |= new
    assert {number for number in range(310) if number in ranges} == plain
    assert len(ranges) == sum(number - 1 not in plain for number in plain)


@given(STRETCHES, st.integers(1, 100))
def test_an_ack_tells_the_truth_from_its_floor_up(stretches, ack_every):
    received, arrived, copies = ReceivedDatagrams(), set(), 0
    for position, (start, count) in enumerate(stretches):
        received.add(start, count, True, 0)
        arrived |= set(range(start, start + count))
        copies += count
        if position % ack_every == 0:
            ack = decode_ack(encode_ack(received.make_ack(0)[1]))
            assert members(ack.ranges) == {number for number in arrived if number >= ack.floor}
            assert (ack.largest, ack.received, ack.duplicated) == (
                max(arrived),
                len(arrived),
                copies - len(arrived),
            )
            assert len(ack.ranges) <= MAX_RANGES


def test_only_a_fresh_gap_makes_a_nak():
    received, kinds = ReceivedDatagrams(), []
    for number in (1, 3, 4, 2):
        received.add(number, 1, True, 0)
        kinds.append(received.make_ack(0)[0])
    assert kinds == [Kind.ACK, Kind.NAK, Kind.ACK, Kind.ACK]


def test_what_is_older_than_the_remembered_ranges_counts_as_a_duplicate():
    received = ReceivedDatagrams()
    for number in range(1, 5000, 2):
        received.add(number, 1, True, 0)
    assert not received.add(1, 1, True, 0)
    assert received.add(4998, 1, True, 0)


@given(st.sets(st.integers(1, 10), min_size=1))
def test_an_ack_removes_exactly_the_acked_part_of_a_run(numbers):
    sent_packets, record = SentPackets(), Record(5, bytes(950), 0)
    sent_packets.add(SentPacket(1, 10, 950 + 10 * 45, 145, 0, [Chunk(record, 0, 950)], 100))
    acked = sent_packets.take_acked([(number, number + 1) for number in sorted(numbers)])
    assert [(sent.frames[0].start, sent.frames[0].end) for sent in acked] == [
        (100 * n - 100, min(100 * n, 950)) for n in sorted(numbers)
    ]
    assert sent_packets.datagrams_in_flight == 10 - len(numbers)
    assert sent_packets.bytes_in_flight == 1400 - sum(sent.size for sent in acked)


def piece(body, offset=0, total=None, sequence=0, topic=1, kind=Kind.PUBLICATION):
    return Packet(kind, topic, sequence, 0, 0, offset, len(body) if total is None else total, body)


def accept_all(pieces):
    inbound, ready = Inbound(lambda channel, limit: None), []
    for each in pieces:
        inbound.accept(each, 0, 0, ready)
    return [record.body for record in ready]


@given(st.permutations([(offset, size) for size in (7, 10) for offset in range(0, 100, size)]))
def test_fragments_of_two_sizes_make_one_record_in_any_order(cuts):
    body = bytes(range(100))
    assert accept_all(piece(body[offset : offset + size], offset, 100) for offset, size in cuts) == [body]


def test_a_late_record_does_not_reopen_an_ended_channel():
    assert accept_all([piece(b"a"), piece(b"", sequence=1, kind=Kind.END), piece(b"a")]) == [b"a", b""]


@pytest.mark.parametrize(
    ("pieces", "reason"),
    [
        ([piece(b"x", 0, MAX_MESSAGE, topic=topic) for topic in range(1, 5)], "reassembly"),
        ([piece(bytes(1000), sequence=sequence) for sequence in range(70)], "credit"),
        ([piece(b"x", 0, 10), piece(b"x", 1, 20)], "disagree"),
    ],
)
def test_a_sender_that_breaks_a_limit_is_caught(pieces, reason):
    with pytest.raises(ProtocolViolation, match=reason):
        accept_all(pieces)


def test_the_credit_of_many_busy_channels_stays_within_the_pool():
    pool = CreditPool()
    windows = [CreditWindow(pool, 0) for _ in range(200)]
    for _ in range(10):
        for window in windows:
            amount = window.limit - window.received
            window.spend(amount)
            assert window.release(amount, 0)
    assert sum(window.limit - window.received for window in windows) == 200 * FIRST_CREDIT + POOL_SIZE


@pytest.mark.plain_only
def test_cursors_are_bounded_in_number_and_age(monkeypatch):
    monkeypatch.setattr(cursors, "MAX_CURSORS", 3)
    table = cursors.Cursors(cursors.Position)
    for stream in (1, 2, 3, 1, 4):
        table.of(stream, 0)
    assert [cursor.stream for cursor in table.most_recent(9)] == [4, 1, 3]
    table.of(5, cursors.CURSOR_LIFETIME + 1)
    assert len(table) == 1


def test_the_control_channel_pays_for_what_it_has_sent_though_it_goes_idle_in_between():
    scheduler, turns = ChannelScheduler(), ""
    control, data = (SendChannel(number, RecordQueue(), 0, None, nice) for number, nice in [(0, -20), (1, 0)])
    scheduler.add(data)
    scheduler.add(control, first=True)
    for _ in range(16):
        channel = scheduler.current()
        turns += "C" if channel is control else "d"
        scheduler.on_sent(channel, 60_000 if channel is control else 1400)
        if channel is control:
            scheduler.remove(control)
            scheduler.add(control, first=True)
    assert turns == "CdddddddCddddddC"
