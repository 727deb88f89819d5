"""Wire version 1 is released. Lines of wire_v1.txt may be added, but never changed or removed."""

from random import Random
from types import SimpleNamespace

import pytest

from pubsub_udp.broker.journal.enrolments import durable_key, passing_key
from pubsub_udp.broker.network.arrivals import EVERY_TOPIC
from pubsub_udp.ring.placement import Placement
from pubsub_udp.routing.bloom import make_bloom
from pubsub_udp.routing.topology import Tree
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.world import BROKER_ADDRESS, World
from pubsub_udp.transport.records import RECORD_OVERHEAD
from pubsub_udp.transport.sealed_handshake import SealedAnswer, SealedCall, key_id_of
from pubsub_udp.wire import control, header
from pubsub_udp.wire.batch import decode_batch, stream_id
from pubsub_udp.wire.classic import ClassicPacket, decode_classic, encode_classic
from pubsub_udp.wire.datagram import decode_datagram, encode_plain, encode_record
from pubsub_udp.wire.handshake import CTS, RTS, Capability, Cts, Repair, Routing, Rts, Verdict
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.peering import Links
from pubsub_udp.wire.ring import BallotStep, RingMember
from pubsub_udp.wire.sealing import seal, unseal
from tests.broker.storing import Storing
from tests.released.wire_samples import (
    AGE_US,
    CHANNEL,
    CONNECTION,
    COOKIE,
    GOLDEN,
    NUMBER,
    PLAIN,
    SEQUENCE,
    SEQUENCED,
)
from tests.traffic import Wiretap, packets

SAMPLES = PLAIN | SEQUENCED
CLASSIC_KINDS = [
    "ACK",
    "NAK",
    "RTS",
    "CTS",
    "CREATION",
    "PUBLICATION",
    "SUBSCRIPTION",
    "UNSUBSCRIPTION",
    "MESSAGE",
]
SECRET = bytes(range(32))
SEALED_RTS = Rts("prøbe", 2, 3, 4, 5, key_id=key_id_of(SECRET), cookie=COOKIE)
SEALED_CTS = Cts(Verdict.ACCEPT, incarnation=6, name="b1")
COOKIE_IN_RTS = slice(61, 85)


def kind_of(name):
    return Kind[name.partition(".")[0]]


def body_of(name):
    return decode_datagram(GOLDEN[name]).packets[0].body


def frame(name, body):
    if name in PLAIN:
        return encode_plain(kind_of(name), CHANNEL, CONNECTION, NUMBER, header.FROM_LISTENER, body)
    return encode_record(
        kind_of(name), CHANNEL, SEQUENCE, CONNECTION, NUMBER, header.RETRANSMISSION, AGE_US, body
    )


def derived():
    """What two nodes work out apart, and must agree on."""
    members = [RingMember(f"b{number}", number, "", 0, False) for number in range(5)]
    holders = [Placement(members, 3).holders(f"tür/{number}") for number in range(20)]
    states = {7: Links(7, 2, "b1", links=[5]), 300: Links(300, 11, "b2", links=[5])}
    return {
        "derived.stream": stream_id(3, "prøbe".encode(), "tür").to_bytes(8),
        "derived.key_id": key_id_of(SECRET).to_bytes(4),
        "derived.bloom": make_bloom([(1, 2), (2, "sink"), *((3, number) for number in range(9))]),
        "derived.epoch": Tree(7, states, {5: [7, 300]}).epoch.to_bytes(8),
        "derived.holders": bytes(member.broker for each in holders for member in each),
        "derived.durable_key": durable_key("archive").to_bytes(8),
        "derived.passing_key": passing_key(SimpleNamespace(instance=12, name="sink"), 3).to_bytes(8),
    }


def test_every_packet_type_has_a_golden_datagram():
    assert {kind_of(name) for name in SAMPLES} == set(Kind)
    assert {name for name in GOLDEN if name[0].isupper()} == set(SAMPLES)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_golden_datagram_decodes(name):
    codec, value = SAMPLES[name]
    datagram = decode_datagram(GOLDEN[name])
    (packet,) = datagram.packets
    assert (datagram.connection, datagram.number, datagram.from_listener) == (
        CONNECTION,
        NUMBER,
        name in PLAIN,
    )
    assert (packet.kind, packet.topic) == (kind_of(name), CHANNEL)
    assert (packet.sequence, packet.age_us) == ((0, 0) if name in PLAIN else (SEQUENCE, AGE_US))
    assert codec.decode(packet.body) == value


@pytest.mark.parametrize("name", SAMPLES)
def test_a_golden_datagram_is_still_what_is_sent(name):
    codec, value = SAMPLES[name]
    body = codec.encode(value)
    assert name in GOLDEN, f"add the line: {name} {frame(name, body).hex()}"
    # Receivers ignore fields after the last one that they know.
    assert frame(name, body[: len(body_of(name))]) == GOLDEN[name]


@pytest.mark.parametrize("name", CLASSIC_KINDS)
def test_a_classic_datagram_decodes_and_is_still_what_is_sent(name):
    packet = ClassicPacket(Kind[name], 7, CHANNEL, b"weather")
    assert decode_classic(GOLDEN[f"classic.{name}"]) == packet
    assert encode_classic(packet, padded=False) == GOLDEN[f"classic.{name}"]


@pytest.mark.parametrize(
    ("numbered", "first", "names"),
    [
        (control.Code, 0, "OK ALREADY_EXISTS NO_SUCH_TOPIC NOT_SUBSCRIBED INVALID UNSUPPORTED LIMIT"),
        (
            control.Code,
            7,
            "REPLACED SHUTTING_DOWN PROTOCOL_VIOLATION NO_SUCH_CLIENT NO_SERVER FAILED EVICTED",
        ),
        (
            control.Code,
            14,
            "OTHER_ROUTING NAME_IN_USE UNAVAILABLE KEY_NEEDED WRONG_KEY KEY_UNEXPECTED DENIED",
        ),
        (control.GapReason, 1, "OVERFLOW TOPIC_DROPPED EXPIRED CUT_OFF RETENTION COPIES_LOST"),
        (control.GapReason, 7, "SUBSCRIPTION_EXPIRED"),
        (control.Overflow, 0, "WAIT DROP"),
        (Verdict, 0, "RETRY ACCEPT REFUSE"),
        (Routing, 0, "NONE ADVERTISE FLOOD RENDEZVOUS RING"),
        (Repair, 0, "UNSPECIFIED AUTO OFF MAX"),
        (Capability, 1, "COMPACT REPAIR"),
        (Capability, 4, "IDLE_PROBE"),
        (BallotStep, 0, "PREPARE PROMISE ACCEPT ACCEPTED REJECT"),
    ],
)
def test_numbers_keep_their_meanings(numbered, first, names):
    assert [numbered[name] for name in names.split()] == list(range(first, first + len(names.split())))


def test_names_and_the_credit_of_a_record_keep_their_values():
    assert (EVERY_TOPIC, control.TRACE_TOPIC, RECORD_OVERHEAD) == ("$all", "$trace", 128)
    lists = control.LIST_TOPICS, control.LIST_DURABLE, control.STATUS, control.READY
    removals = control.DROP_TOPIC, control.DELETE_DURABLE, control.EVICT
    assert lists + removals == ("$topics", "$durables", "$status", "$ready", "$drop", "$delete", "$evict")


@pytest.mark.parametrize(
    ("routing", "names"), [("flood", {"$calls", "$history", "$receipts"}), ("ring", {"$copies"})]
)
def test_a_link_opens_its_channels_under_the_same_names(routing, names):
    overlay = Overlay([("a", "b")], routing=routing)
    tap = Wiretap(overlay)
    overlay.settle()
    here, there = overlay.client("p", "a"), overlay.client("s", "b")
    here.outcome(here.node.create_topic("t", overlay.now, history=1))
    there.subscribe("t", history=1)
    here.publish("t", [b"x"])
    overlay.run_for(1)
    here.outcome(here.node.command(control.EVICT, b"s", overlay.now))
    creations = [each for sent in tap for each in packets(sent) if each.kind == Kind.CREATION]
    assert {control.CREATION.decode(each.body).name for each in creations} >= names


def test_a_durable_subscriber_gets_the_log_and_the_offset_after_each_batch():
    world = Storing()
    world.client("s", "b").subscribe("t", durable="d")
    publisher, tap = world.client("p", "b"), Wiretap(world)
    for payloads in ([b"a", b"b", b"c"], [b"d"]):
        publisher.publish("t", payloads)
        world.run_for(0.5)
    delivered = [each for sent in tap if sent.destination[0] == "s" for each in packets(sent)]
    bodies = [bytes(each.body) for each in delivered if each.kind == Kind.PUBLICATION]
    log = world.journal.logs.by_topic["t"].head.log.to_bytes(8)
    assert [body[-17:] for body in bodies] == [b"c" + log + bytes(8), b"d" + log + (3).to_bytes(8)]


def test_hashes_come_out_the_same():
    assert derived() == {name: data for name, data in GOLDEN.items() if name.startswith("derived.")}


def test_a_broker_opens_a_sealed_handshake_and_the_datagrams_after_it():
    answer = SealedAnswer(RTS.decode(body_of("sealed.RTS")), SECRET, CONNECTION, Random(2))
    assert answer.rts == SEALED_RTS
    _, ciphers = answer.answer(SEALED_CTS)
    for name in ("first_key", "second_key"):
        assert unseal(GOLDEN[f"sealed.{name}"], ciphers.receiving) == GOLDEN[f"opened.{name}"]


def test_a_client_opens_a_sealed_answer_and_seals_as_before():
    call = SealedCall(SEALED_RTS, SECRET, CONNECTION, Random(1))
    cts, ciphers = call.read_answer(CTS.decode(body_of("sealed.CTS")))
    assert cts == SEALED_CTS
    for name in ("first_key", "second_key"):
        assert seal(GOLDEN[f"opened.{name}"], ciphers.sending) == GOLDEN[f"sealed.{name}"]


def test_a_client_that_sends_only_golden_datagrams_subscribes_and_publishes():
    """Its second message is in two fragments, which come in the wrong order."""
    world, address = World(), ("old", 40000)
    reader, tap = world.client("new").subscribe("tür"), Wiretap(world)

    def exchange(data):
        tap.clear()
        world.inject(bytes(data), address, BROKER_ADDRESS)
        world.run_for(0.001)
        return [packet for sent in tap if sent.destination == address for packet in packets(sent)]

    rts = bytearray(GOLDEN["client.RTS"].ljust(1200, b"\0"))
    rts[COOKIE_IN_RTS] = CTS.decode(exchange(rts)[0].body).cookie
    assert CTS.decode(exchange(rts)[0].body).verdict == Verdict.ACCEPT
    answers = [
        each
        for name in ("subscribe", "publish", "tail", "head")
        for each in exchange(GOLDEN[f"client.{name}"])
    ]
    world.run_for(0.01)
    expected = [(b"21.5", {"c": 21.5}), (b"in two fragments", {})]
    assert [(message.payload, message.attributes) for message in reader.messages] == expected
    batches = {each.sequence: decode_batch(each.body)[1] for each in answers if each.kind == Kind.PUBLICATION}
    assert [payload for batch in batches.values() for payload in batch.payloads] == reader.payloads
