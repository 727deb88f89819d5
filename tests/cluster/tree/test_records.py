"""Tests the records that only brokers exchange."""

import pytest

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire import peering
from pubsub_udp.wire.control import Cursor
from pubsub_udp.wire.envelope import REPLAYED, Envelope, mark_brokers, marked_brokers, unwrap, wrap

BIG = (1 << 64) - 1
SAMPLES = [
    peering.Links(BIG, 2, "bé", "root", True, [1, BIG], [BIG]),
    peering.Identity(BIG, 2, BIG, True, False, ["é/#", "b"]),
    peering.BacklogQuery(BIG, 2, BIG, False),
    peering.BacklogInterest(BIG, 2, BIG, "é/#", "p > 1", False),
    peering.GiveUp("bé"),
    peering.Incarnation(BIG, 2, "bé", True, BIG, True, False, True, BIG, 3),
    peering.Phase(BIG, 2),
    peering.Settled(BIG),
    peering.RemoteSubscription("a/+", 's = "é"', "c", False),
    peering.Registration("#", "p > 1", "c", BIG, 3),
    peering.RemoteAdvertisement("t", "p = *"),
    peering.Claim("t", "c", -(1 << 63)),
    peering.Route("c", BIG, 2, 3, -20, True),
    peering.Offer("math.add", "c"),
    peering.TopicUpdate("t", BIG, 5),
    peering.Call(BIG, "server", "caller", 9, "math.add", b"\0\xff"),
    peering.Query(1, 2, "c", ["a", "b/#"], "p > 1", 5, BIG, [Cursor(BIG, 7)], retained=1),
    peering.Answer(1, False, "t", b"batch"),
]


def assert_every_cut_is_refused(decode, body):
    for length in range(len(body)):
        with pytest.raises(MalformedPacket):
            decode(body[:length])


@pytest.mark.parametrize("kind", peering.CODECS)
def test_a_record_comes_back_whole_skips_later_fields_and_is_refused_when_cut(kind):
    codec = peering.CODECS[kind]
    (value,) = (each for each in SAMPLES if type(each) is codec.value_type)
    body = codec.encode(value)
    assert codec.decode(body) == codec.decode(body + b"later") == value
    if isinstance(value, peering.Query):  # The first release ends it before its last field.
        body = body[:-1]
        assert codec.decode(body) == value._replace(retained=None)
    assert_every_cut_is_refused(codec.decode, body)


def test_a_receipt_comes_back_whole_and_is_refused_when_cut():
    taken = [peering.ChannelReceipt(1, 2, 0), peering.ChannelReceipt((1 << 32) - 1, 1, 9)]
    body = peering.RECEIPT.encode(taken)
    assert peering.RECEIPT.decode(body) == taken
    assert_every_cut_is_refused(peering.RECEIPT.decode, body)


def test_an_envelope_comes_off_as_it_went_on():
    envelope = Envelope(BIG, 1, REPLAYED, -20, b"marks")
    assert unwrap(wrap(b"body", envelope)) == (b"body", envelope)
    for bad in (b"", wrap(b"", envelope)[1:], wrap(b"", envelope._replace(nice=99))):
        with pytest.raises(MalformedPacket):
            unwrap(bad)


def test_marks_hold_whole_brokers_only():
    marks = mark_brokers([1, 2 << 56])
    assert marked_brokers(marks) == marked_brokers(marks + b"\1") == [1, 2 << 56]
