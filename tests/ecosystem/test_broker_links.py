"""Tests Wireshark and scapy on the packets that brokers exchange."""

import pytest
from scapy.packet import Raw

from pubsub_udp import scapy_layer as layer
from pubsub_udp.wire import copies, peering, ring
from pubsub_udp.wire.batch import Contents, encode_batch
from pubsub_udp.wire.control import (
    CONSUMED,
    GAP,
    JOIN,
    SETTLEMENT,
    Consumed,
    ConsumedOffset,
    GapNotice,
    GapReason,
    Join,
    MessageRange,
    Settlement,
    Subscribe,
)
from pubsub_udp.wire.envelope import DESCENDING, Envelope, wrap
from pubsub_udp.wire.header import Kind
from tests.ecosystem.dissecting import capture_of, needs_tshark, record

BATCH = encode_batch(9, 1, 0, b"probe", Contents([b"ab"]))
MEMBER = ring.RingMember("a", 1, "10.0.0.1", 50003, True)
HOLDING = copies.ReplicaPosition("stock", 1, 2, 3, 4, 5)
ENROLMENT = copies.SubscriptionRecord(1, "archive", "probe", ["stock/#"], "", 0)
HEAD = copies.LogHead(3, True, 0)
CONSUMPTION = CONSUMED.encode(Consumed(1, 2, "archive", [ConsumedOffset("stock", 3, 4)]))
# Each row has a value, and one of its fields as tshark shows it.
CONTROLS = [
    (peering.Links(1, 2, "a", links=[255]), "links.links", "0x00000000000000ff"),
    (peering.Incarnation(1, 2, "a", started_us=7), "incarnation.started_us", "7"),
    (peering.Identity(1, 2, 3, True, False, ["stock/#"]), "identity.patterns", "stock/#"),
    (peering.BacklogQuery(1, 2, 3), "backlog_query.peer", "3"),
    (peering.BacklogInterest(1, 2, 3, "stock/#", "price > 1"), "backlog_interest.where", "price > 1"),
    (peering.GiveUp("edge"), "give_up.name", "edge"),
    (peering.Phase(1, 2), "phase.phase", "2"),
    (peering.Settled(3), "settled.updates", "3"),
    (peering.RemoteSubscription("stock/#", "price > 1", "probe"), "line.where", "price > 1"),
    (peering.Registration("stock/#", "", "probe", 1, 2), "registration.client", "probe"),
    (peering.RemoteAdvertisement("stock", ""), "supply.topic", "stock"),
    (peering.Claim("stock", "probe", -4), "claim.strength", "-4"),
    (peering.Route("probe", 1, 2, 3, -5, False), "route.nice", "-5"),
    (peering.Offer("echo", "probe"), "offer.command", "echo"),
    (peering.TopicUpdate("stock", 1, 7), "topic_body.history", "7"),
    (peering.Call(1, "probe", "caller", 9, "echo", b"x"), "call.hops_left", "9"),
    (peering.Query(1, 2, "probe", ["a/+"], "", 3, 0, []), "query.patterns", "a/+"),
    (peering.Answer(1, True, "stock", BATCH), "answer.topic", "stock"),
    (ring.View(1, 2, 3, [MEMBER], 1, [ring.PastView(1, [MEMBER])]), "redirect.members.port", "50003"),
    (
        ring.MemberStatus(MEMBER, 1, 2, *[False] * 4, 2, [9], ring.FounderCandidate(1, "a", 0)),
        "standing.member.name",
        "a",
    ),
    (ring.Ballot(1, ring.BallotStep.ACCEPT, 7, 4, view=b"view"), "ballot.round", "7"),
    (
        copies.ReplicaReport(1, True, 1, True, [HOLDING], [ENROLMENT]),
        "holdings.enrolments.durable",
        "archive",
    ),
    (copies.Fetch(1, HOLDING), "fetch.holding.topic", "stock"),
    (ring.Capacity(-5, 6, 7, 8), "capacity.room", "-5"),
    (
        copies.Amendment(1, 2, "stock", HEAD, [copies.CommittedOffset(5, 6)], [7], [8]),
        "amendment.places.offset",
        "6",
    ),
    (
        copies.State(
            1, "stock", HEAD, 2, 30, 0, [copies.EpochEntry(1, 0)], [copies.CommittedOffset(5, 6)], []
        ),
        "state.end",
        "30",
    ),
]
RECORDS = [
    *(
        (kind, codec.encode(value), field, shown)
        for value, field, shown in CONTROLS
        for kind, codec in (peering.CODECS | ring.CODECS | copies.CODECS).items()
        if codec.value_type is type(value)
    ),
    (Kind.COPY, copies.COPY.encode(copies.Copy(1, 2, 30, 0, "stock", BATCH)), "copy.start", "30"),
    (Kind.PROBE, copies.PROBE.encode((1, 2)), "probe.version", "2"),
    (Kind.HELD, copies.PROBE.encode((1, 3)), "probe.version", "3"),
    (
        Kind.JOIN,
        JOIN.encode(Join(Subscribe(1, 2, ["stock"], since_us=3), "writers")),
        "join.group",
        "writers",
    ),
    (
        Kind.SETTLEMENT,
        SETTLEMENT.encode(Settlement(1, 2, 3, [MessageRange(4, 5, 6, 1)])),
        "settlement.ranges.first",
        "5",
    ),
    (Kind.JOIN, JOIN.encode(Join(Subscribe(1, 2, ["stock"], retained=2))), "join.subscribe.retained", "2"),
    (Kind.CONSUMED, CONSUMPTION, "consumed.marks.offset", "4"),
    (Kind.RECEIPT, peering.RECEIPT.encode([peering.ChannelReceipt(4, 6, 0)]), "receipt.taken.records", "6"),
    (Kind.PUBLICATION, wrap(BATCH, Envelope(1, 2, DESCENDING, -3, b"\xb1\x00")), "envelope.marks", "b100"),
    (Kind.GAP, wrap(GAP.encode(GapNotice(GapReason.CUT_OFF)), Envelope(1, 2, 0, -3)), "envelope.nice", "-3"),
]


@needs_tshark
def test_tshark_reads_every_byte_of_every_type(tmp_path, tshark):
    assert {kind for kind, *_ in RECORDS} >= {
        kind for kind in Kind if Kind.LINKS <= kind <= Kind.CAPACITY or kind > Kind.IDLE_PROBE
    }
    path = capture_of(tmp_path / "a", [record(kind, body) for kind, body, _, _ in RECORDS])
    frames = tshark(path, "topic", "rest", "malformed", *(field for _, _, field, _ in RECORDS))
    for frame, (_, _, field, shown) in zip(frames, RECORDS, strict=True):
        assert (frame[field], frame["topic"], frame["rest"], frame["malformed"]) == ([shown], ["1"], [], [])


@pytest.mark.parametrize(("kind", "body"), [pytest.param(*each[:2], id=each[0].name) for each in RECORDS])
def test_scapy_reads_every_byte_and_builds_it_again(kind, body):
    datagram = layer.PubSub(record(kind, body))
    assert layer.BODIES[kind] in datagram and Raw not in datagram
    datagram.clear_cache()
    assert bytes(datagram) == record(kind, body)


def test_scapy_fills_in_an_envelope():
    built = bytes(layer.Publication(BATCH) / layer.Envelope(epoch=1, origin=2, marks=b"bloom"))
    assert built == wrap(BATCH, Envelope(1, 2, 0, 0, b"bloom"))
    assert layer.Publication(built)[layer.Envelope].marks == b"bloom"
