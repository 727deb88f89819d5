"""The golden datagrams of the compact form and of stamped fragments, which are lines of wire_v1.txt too."""

import pytest

from pubsub_udp.transport.noise import TransportCipher
from pubsub_udp.transport.repair_receiver import RepairReceiver
from pubsub_udp.wire import control, header
from pubsub_udp.wire.abridged import Abridger, expand
from pubsub_udp.wire.ack import Ack, ack_in, encode_compact_ack
from pubsub_udp.wire.batch import Contents, Handling, encode_batch
from pubsub_udp.wire.datagram import decode_datagram
from pubsub_udp.wire.header import (
    ABRIDGED,
    ACK_LATER,
    FRAGMENT,
    FROM_LISTENER,
    REDUNDANT,
    RETRANSMISSION,
    SEQUENCED,
    STAMPED,
    Kind,
)
from pubsub_udp.wire.packet import IS_COMPACT, Packet
from pubsub_udp.wire.repair import encode_repair
from pubsub_udp.wire.runs import encode_run, find_runs
from pubsub_udp.wire.sealing import seal, unseal
from tests.released.wire_samples import CHANNEL, GOLDEN, SEQUENCE
from tests.wire.compact_samples import datagram, notice, record

CONNECTION = 0x0102030405
NUMBER = 0x111213
STAMP = 0x515253
AGE_US = 41_424_340
DISTANCE = 200
KEY = bytes(range(32))

ACKS = {
    "ack": Ack(received=300, duplicated=3, held_us=4000, floor=1, ranges=[(1, 301)]),
    "nak": Ack(200, 3, 4000, floor=2, ranges=[(5, 12), (14, 270)], confirmations=[(CHANNEL, 500), (7, 8)]),
}
NAME = "prøbe".encode()
BATCH = encode_batch(9, 5, 3, NAME, Contents([b"ab", b"\0\xff\n"], [b'{"c":21.5}', b""], (0, 1500)))
# One channel's batches in order. The last has every option, and bytes after its end.
READINGS = {
    "binding": encode_batch(0x6162636465666768, 300, 299, NAME, Contents([b"21.5"])),
    "bound": encode_batch(0x6162636465666768, 301, 300, NAME, Contents([b"21.6"])),
    "options": encode_batch(9, 5, 3, b"other", Contents([b"ab"], [b'{"c":1}']), Handling(70, "sink"))
    + b"more",
}


def plain(kind, body, topic=0, low=0, flags=0):
    return Packet(kind, topic, low, flags | IS_COMPACT, 0, 0, len(body), body)


def sequenced(kind, body, flags=0, offset=0, total=None):
    return Packet(
        kind, CHANNEL, SEQUENCE, flags | SEQUENCED | IS_COMPACT, AGE_US, offset, total or len(body), body
    )


def acknowledgement(kind, flags):
    topic, count, body = encode_compact_ack(ACKS[kind.name.lower()])
    return plain(kind, body, topic, count, flags)


def encoded(packets, number=NUMBER):
    parts = []
    for kind, topic, sequence, flags, age_us, offset, total, body in packets:
        place = [DISTANCE] * bool(flags & REDUNDANT) + [offset, total] * bool(flags & FRAGMENT)
        options = {"topic": topic, "flags": flags & ~IS_COMPACT}
        if flags & SEQUENCED:
            parts.append(record(kind, body, *place, sequence=sequence, age_us=age_us, **options))
        else:
            parts.append(notice(kind, body, low=sequence, **options))
    return datagram(*parts, connection=CONNECTION, stamp=STAMP, number=number)


ABRIDGER = Abridger(2)
ABRIDGED_READINGS = {name: ABRIDGER.abridge(batch) for name, batch in READINGS.items()}
# The datagrams that the golden symbols cover, by number.
SOURCES = {
    number: encoded([sequenced(Kind.PUBLICATION, body)], number)
    for number, body in [(NUMBER - 30, BATCH), (NUMBER - 1, READINGS["bound"])]
}
SAMPLES = {
    "ack": [acknowledgement(Kind.ACK, FROM_LISTENER)],
    "nak": [acknowledgement(Kind.NAK, 0)],
    "batch": [sequenced(Kind.PUBLICATION, BATCH, RETRANSMISSION | ACK_LATER)],
    **{
        f"abridged.{name}": [sequenced(Kind.PUBLICATION, body, ABRIDGED)]
        for name, body in ABRIDGED_READINGS.items()
    },
    "first_fragment": [sequenced(Kind.PUBLICATION, BATCH[:50], FRAGMENT, 0, 3000)],
    "later_fragment": [sequenced(Kind.PUBLICATION, BATCH[50:], FRAGMENT, 200, 3000)],
    "repair": [plain(Kind.REPAIR, encode_repair(NUMBER, SOURCES))],
    "reset": [plain(Kind.RESET, b"", flags=FROM_LISTENER)],
    "several": [
        acknowledgement(Kind.NAK, FROM_LISTENER),
        plain(Kind.CREDIT, control.encode_credit(1 << 33), CHANNEL),
        plain(Kind.IDLE_PROBE, control.encode_idle_probe(25.5)),
        plain(Kind.HEARTBEAT, b""),
        sequenced(Kind.CREATION, decode_datagram(GOLDEN["CREATION"]).packets[0].body),
        sequenced(Kind.GAP, decode_datagram(GOLDEN["GAP"]).packets[0].body),
        sequenced(Kind.PUBLICATION, ABRIDGED_READINGS["bound"], ABRIDGED | REDUNDANT),
    ],
}
RUN = Packet(Kind.PUBLICATION, CHANNEL, SEQUENCE, SEQUENCED | FRAGMENT | STAMPED, AGE_US, 0, 3000, BATCH)
PIECE_SIZE = 48


def sent_today():
    for name, packets in SAMPLES.items():
        yield f"compact.{name}", encoded(packets)
        if name != "reset":
            yield f"compact.sealed.{name}", seal(encoded(packets), TransportCipher(KEY))
    second_symbol = [plain(Kind.REPAIR, encode_repair(NUMBER + 1, SOURCES))]
    yield "compact.second_repair", encoded(second_symbol, NUMBER + 1)
    yield "stamped.run", encode_run(CONNECTION, NUMBER, RUN, PIECE_SIZE, None, STAMP)
    yield "stamped.sealed.run", encode_run(CONNECTION, NUMBER, RUN, PIECE_SIZE, TransportCipher(KEY), STAMP)


def test_the_golden_datagrams_are_still_what_is_sent():
    sent = dict(sent_today())
    lacking = [f"{name} {data.hex()}" for name, data in sent.items() if name not in GOLDEN]
    assert not lacking, "\n".join(["add the lines:", *lacking])
    assert sent == {name: data for name, data in GOLDEN.items() if name.startswith(("compact.", "stamped."))}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_golden_datagram_decodes_and_its_sealed_twin_opens(name):
    decoded = decode_datagram(GOLDEN[f"compact.{name}"])
    assert (decoded.connection, decoded.number, decoded.stamp) == (CONNECTION, NUMBER, STAMP)
    assert decoded.packets == SAMPLES[name]
    if name != "reset":
        assert unseal(GOLDEN[f"compact.sealed.{name}"], TransportCipher(KEY)) == GOLDEN[f"compact.{name}"]


def packet_of(name):
    return decode_datagram(GOLDEN[f"compact.{name}"]).packets[0]


def test_the_golden_acks_decode():
    assert {name: ack_in(packet_of(name)) for name in ACKS} == ACKS


def test_the_golden_abridged_batches_expand():
    bindings = {}
    assert {name: expand(packet_of(f"abridged.{name}").body, bindings, 2) for name in READINGS} == READINGS


def test_the_golden_symbols_recover_both_of_their_sources():
    receiver = RepairReceiver()
    found = [
        receiver.receive(decode_datagram(GOLDEN[f"compact.{name}"])) for name in ("repair", "second_repair")
    ]
    assert [{each.number: each.compact for each in lost} for lost in found] == [{}, SOURCES]


@pytest.mark.parametrize(("name", "size"), [("stamped.run", 97), ("stamped.sealed.run", 113)])
def test_a_golden_stamped_run_decodes(name, size):
    (run,) = find_runs(GOLDEN[name], size, lambda _: TransportCipher(KEY) if "sealed" in name else None)
    assert (run.connection, run.number, run.stamp, run.packets) == (CONNECTION, NUMBER, STAMP, [RUN])


def test_a_stamp_keeps_its_unit():
    assert header.STAMPS_PER_SECOND == 8000
