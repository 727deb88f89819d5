"""Display filters and scapy programs find in a compact datagram what they find in its long form."""

from collections import defaultdict
from dataclasses import astuple, replace
from functools import cache
from pathlib import Path

import pytest
from scapy.layers.inet import IP, UDP
from scapy.packet import Raw

from pubsub_udp import scapy_layer as layer
from pubsub_udp.wire import control, handshake
from pubsub_udp.wire.abridged import BINDS, Abridger, expand
from pubsub_udp.wire.ack import Ack, ack_in, encode_ack, encode_compact_ack
from pubsub_udp.wire.batch import Contents, DeliveryOptions, encode_batch
from pubsub_udp.wire.compact import FIRST_HEAD
from pubsub_udp.wire.datagram import decode_datagram, encode_plain, encode_record, is_compact, read_head
from pubsub_udp.wire.envelope import Envelope, wrap
from pubsub_udp.wire.header import ABRIDGED, FRAGMENT, REDUNDANT, RETRANSMISSION, SEQUENCED, UNNUMBERED, Kind
from pubsub_udp.wire.repair import decode_repair
from pubsub_udp.wire.runs import encode_run
from pubsub_udp.wire.sealing import is_sealed, seal
from tests.capture.building import ip_packet
from tests.ecosystem.compact_traffic import TOPIC, long_link_traffic
from tests.ecosystem.dissecting import capture_of, needs_tshark
from tests.wire.compact_samples import datagram, notice, record
from tests.wire.sealing_samples import BATCH, CIPHER, EVERYTHING, stamped

PCAP_HEADER = 24
HEAD = ["type", "connection", "number", "sequence", "sequence_high", "topic", "age_us", "offset", "total"]
FLAGS = [f"flags.{name}" for name in ("from_listener", "fragment", "retransmission", "sequenced")]
ACK = ["largest", "received", "duplicated", "held_us", "range_count"]
BATCH_HEAD = ["stream", "first", "count", "previous"]
CONTENTS = ["publisher", "attribute_sizes", "payload_sizes", "attributes", "payloads", "ttl_us", "recipient"]
READABLE = [
    *("kind", "windowed", "credit.limit", "ack.ranges.arrived", "ack.ranges.missing", "malformed"),
    *HEAD,
    *FLAGS,
    *(f"ack.{name}" for name in ACK),
    *(f"publication.{name}" for name in [*BATCH_HEAD, "delays_us"]),
]
HIDDEN = [
    *(
        "creation.name",
        "subscription.patterns",
        "envelope.marks",
        "idle_probe.after_ms",
        "repair.symbol",
        "rest",
    ),
    *(f"publication.{name}" for name in CONTENTS),
]
NEW = [
    *(
        "compact",
        "stamp",
        "distance",
        "flags.ack_later",
        "flags.redundant",
        "flags.abridged",
        "flags.stamped",
    ),
    *("ack.confirmations.topic", "ack.confirmations.confirmed", "repair.numbers", "publication.binding"),
]


@cache
def plain_traffic():
    """Return real datagrams, and some with what that traffic lacks: many streams, envelopes and delays."""
    abridger, extra = Abridger(4), [datagram(record(Kind.PUBLICATION, BATCH)), stamped(BATCH)]
    for index in range(1, 5):
        handling = DeliveryOptions(qos=index % 3, retain=index > 2)
        batch = encode_batch(
            2**64 - 1 - index % 2, 300 + index, 7, b"p%d" % (index % 2), Contents([b"x"]), handling
        )
        body = abridger.abridge(wrap(batch, Envelope(1, 2, 0, 0, b"bloom")))
        extra.append(
            datagram(record(Kind.PUBLICATION, body, sequence=1000, age_us=2**40 * 10, flags=ABRIDGED))
        )
    return (*filter(is_numbered, long_link_traffic()), *extra)


def is_numbered(data):
    return read_head(data)[0] not in UNNUMBERED


def in_the_long_form(traffic):
    """Yield each datagram as the wire's decoders read it. An ACK keeps its topic and sequence byte."""
    bindings = defaultdict(dict)
    for data in traffic:
        read = decode_datagram(data)
        connection, number, from_listener, packets = (
            read.connection,
            read.number,
            read.from_listener,
            read.packets,
        )
        parts = []
        for packet in packets:
            kind, topic, sequence, flags, age_us, *_, body = astuple(packet)
            if flags & ABRIDGED:
                body = expand(body, bindings[connection, from_listener, topic], 16)
            flags = flags & (SEQUENCED | FRAGMENT | RETRANSMISSION) | from_listener
            if flags & FRAGMENT:
                parts.append(encode_run(connection, number, replace(packet, flags=flags), len(body)))
            elif flags & SEQUENCED:
                parts.append(encode_record(kind, topic, sequence, connection, number, flags, age_us, body))
            else:
                body = encode_ack(ack_in(packet)) if kind <= Kind.NAK else body
                plain = encode_plain(kind, topic, connection, number, flags, body)
                parts.append(plain[:1] + bytes([sequence]) + plain[2:])
        yield b"".join(parts)


@needs_tshark
def test_tshark_shows_the_fields_of_the_long_form_with_the_same_values_on_any_port(tmp_path, tshark):
    traffic = plain_traffic()
    frames = tshark(capture_of(tmp_path / "a", [*traffic, *in_the_long_form(traffic)]), *READABLE, *HIDDEN)
    assert frames[: len(traffic)] == frames[len(traffic) :]
    assert [name for name in READABLE + HIDDEN if not any(frame[name] for frame in frames)] == ["malformed"]


@needs_tshark
def test_tshark_shows_what_only_the_compact_form_has(tmp_path, tshark):
    traffic = plain_traffic()
    frames = tshark(capture_of(tmp_path / "a", traffic), *NEW, "topic_name", "kind")
    for data, frame in zip(traffic, frames, strict=True):
        decoded = decode_datagram(data)
        packets, shown = decoded.packets, {name: list(map(int, frame[name])) for name in NEW}
        assert shown["compact"] == [is_compact(data)] * len(packets)
        assert shown["stamp"] == [decoded.stamp] * len(packets)
        assert shown["flags.stamped"] == [1] * (not is_compact(data))
        copies = [each for each in packets if is_compact(data) and each.flags & REDUNDANT]
        assert sum(shown["flags.redundant"]) == len(shown["distance"]) == len(copies)
        confirmed = ack_in(packets[0]).confirmations if packets[0].kind <= Kind.NAK else ()
        pairs = zip(shown["ack.confirmations.topic"], shown["ack.confirmations.confirmed"], strict=True)
        assert list(pairs) == list(confirmed)
        covered = [
            decode_repair(decoded.number, each.body)[0] for each in packets if each.kind == Kind.REPAIR
        ]
        assert shown["repair.numbers"] == [number for each in covered for number in sorted(each)]
    assert [name for name in NEW if not any(set(frame[name]) - {"0"} for frame in frames)] == []
    assert {name for frame in frames if frame["kind"] == ["0"] for name in frame["topic_name"]} >= {TOPIC}


@needs_tshark
def test_tshark_reads_a_sealed_datagram_as_far_as_it_is_readable(tmp_path, tshark):
    traffic = plain_traffic()
    sealed = [seal(data, CIPHER) for data in traffic]
    names = [*READABLE, *HIDDEN, *NEW, "flags.sealed", "tag", "ciphertext"]
    plain_frames = tshark(capture_of(tmp_path / "a", traffic), *names)
    frames = tshark(capture_of(tmp_path / "b", sealed), *names)
    for data, frame, plain in zip(sealed, frames, plain_frames, strict=True):
        assert [name for name in READABLE + NEW if frame[name] != plain[name]] == []
        assert [name for name in HIDDEN if frame[name]] == []
        assert frame["flags.sealed"] == ["1"] * len(frame["kind"])
        assert frame["tag"] == [(FIRST_HEAD.parse(data).tag if is_compact(data) else data[-16:]).hex()]
    name_length, after_delays = BATCH[27], len(BATCH) - 28 - BATCH[27] - 8
    assert [len(part) // 2 for part in frames[-6]["ciphertext"]] == [name_length, after_delays]


@needs_tshark
def test_tshark_shows_the_start_of_a_datagram_that_is_cut_anywhere(tmp_path, tshark):
    """The frames are as a snap length leaves them: their IP and UDP headers give the whole size."""
    whole = [EVERYTHING, seal(EVERYTHING, CIPHER), seal(stamped(BATCH), CIPHER)]
    path, names = tmp_path / "a", [*READABLE, *NEW]
    cuts = [(data, size) for data in whole for size in range(len(data), 33, -1)]
    files = [Path(capture_of(path, [data], snap_length=28 + size)).read_bytes() for data, size in cuts]
    path.write_bytes(files[0] + b"".join(each[PCAP_HEADER:] for each in files[1:]))
    complete = {}
    for (data, size), frame in zip(cuts, tshark(path, *names), strict=True):
        expected = complete.setdefault(data, frame)
        assert frame["kind"] and not frame["malformed"], size
        assert [name for name in names if frame[name] != expected[name][: len(frame[name])]] == [], size


def joined_by_offload(traffic):
    """Return the numbered datagrams in threes, whatever their forms."""
    ours = [data for data in traffic if is_numbered(data)]
    return [ours[start : start + 3] for start in range(0, len(ours), 3)]


@needs_tshark
@pytest.mark.parametrize("sealed", [False, True])
def test_tshark_takes_joined_datagrams_apart(tmp_path, tshark, sealed):
    groups = joined_by_offload(long_link_traffic(sealed))
    apart = tshark(capture_of(tmp_path / "a", [data for group in groups for data in group]), *READABLE)
    joined = tshark(capture_of(tmp_path / "b", map(b"".join, groups)), *READABLE)
    assert all(frame["kind"] for frame in apart)
    for name in READABLE:
        assert [each for frame in joined for each in frame[name]] == [
            each for frame in apart for each in frame[name]
        ]


RTS = handshake.Rts("probe", 1, 2, 3, 4, capabilities=5, repair=handshake.Repair.MAX, metered=True)
CTS = handshake.Cts(1, capabilities=3, repair=handshake.Repair.OFF, datagram_limit=900, grace_s=30)


@needs_tshark
def test_tshark_shows_the_terms_of_a_handshake(tmp_path, tshark):
    bodies = [(Kind.RTS, handshake.RTS.encode(RTS)), (Kind.CTS, handshake.CTS.encode(CTS))]
    expected = [
        {"rts.capabilities.compact": ["1"], "rts.capabilities.repair": ["0"], "rts.repair": ["3"]}
        | {"rts.metered": ["1"]},
        {"cts.capabilities": ["0x00000003"], "cts.datagram_limit": ["900"], "cts.grace_s": ["30"]},
    ]
    path = capture_of(tmp_path / "a", [encode_plain(kind, 0, 7, 1, 0, body) for kind, body in bodies])
    frames = tshark(path, *expected[0], *expected[1])
    assert [{name: value for name, value in frame.items() if value} for frame in frames] == expected


def test_scapy_reads_and_builds_the_terms_of_a_handshake():
    rts, cts = layer.Rts(handshake.RTS.encode(RTS)), layer.Cts(handshake.CTS.encode(CTS))
    assert (rts.capabilities, rts.sprintf("%repair%"), rts.metered) == (5, "MAX", 1)
    assert (cts.datagram_limit, cts.grace_s) == (900, 30)
    built = handshake.RTS.decode(bytes(layer.Rts(repair="MAX")))
    assert (built.capabilities, built.repair) == (0, handshake.Repair.MAX)


def values_of(packet, names):
    return [getattr(packet, name) for name in names]


def test_scapy_finds_the_layers_of_the_long_form_with_the_same_values():
    traffic = plain_traffic()
    for data, long_form in zip(traffic, in_the_long_form(traffic), strict=True):
        frame, twin = IP(ip_packet(("10.0.0.1", 1), ("10.0.0.2", 50003), data)), layer.PubSub(long_form)
        for kind in (layer.Windowed, layer.Publication, layer.Ack, layer.Nak, layer.Creation, layer.Envelope):
            assert (kind in frame) == (kind in twin)
        for ours, theirs in zip(frame[layer.Datagram].packets, twin.packets, strict=True):
            assert values_of(ours, HEAD) == values_of(theirs, HEAD)
            assert int(ours.flags) & 0x1F == int(theirs.flags)
            assert isinstance(ours.payload, type(theirs.payload))
            if isinstance(ours.payload, layer.Ack | layer.Nak):
                assert values_of(ours, ACK) == values_of(theirs, ACK)
                assert [each.fields for each in ours.ranges] == [each.fields for each in theirs.ranges]
            elif layer.Publication in ours:
                is_bound = ours.options & BINDS or layer.AbridgedPublication not in ours
                names = [
                    name for name in BATCH_HEAD + CONTENTS if is_bound or name not in ("stream", "publisher")
                ]
                assert values_of(ours[layer.Publication], names) == values_of(
                    theirs[layer.Publication], names
                )


@pytest.mark.parametrize("sealed", [False, True])
def test_scapy_takes_joined_datagrams_apart_and_builds_them_again_from_their_fields(sealed):
    extra = [seal(data, CIPHER) if sealed else data for data in (EVERYTHING, *plain_traffic()[-6:])]
    for group in joined_by_offload([*long_link_traffic(sealed), *extra]):
        read = layer.PubSub(b"".join(group))
        numbers = [packet.number for data in group for packet in layer.PubSub(data).packets]
        assert [packet.number for packet in read.packets] == numbers
        for packet in read.packets:
            packet.length = None
        read.clear_cache()
        assert bytes(read) == bytes(read.copy()) == b"".join(group)


def test_scapy_reads_a_sealed_datagram_as_far_as_it_is_readable():
    sealed = seal(EVERYTHING, CIPHER)
    read = layer.PubSub(sealed)
    assert [[each.__name__ for each in packet.layers()[1:]] for packet in read.packets] == [
        ["CompactNak"],
        ["PublicationHead", "Delays", "Sealed"],
        ["AbridgedHead", "Sealed"],
        ["AbridgedHead", "Sealed"],
        ["PublicationHead", "Delays", "Sealed"],
        ["Sealed"],
        ["Sealed"],
        ["GapHead", "Sealed"],
        ["Credit"],
        ["RepairHead", "Sealed"],
        [],
    ]
    assert all(packet.flags.SEALED for packet in read.packets)
    assert read[layer.Windowed].tag == FIRST_HEAD.parse(sealed).tag
    assert [(each.topic, each.confirmed) for each in read[layer.Nak].confirmations] == [(7, 300), (8, 9)]
    assert values_of(read.packets[2][layer.PublicationHead], BATCH_HEAD[1:]) == [5, 1, 2]
    for each in (read, layer.PubSub(seal(stamped(BATCH), CIPHER))):
        assert each[layer.PublicationHead].delays_us == [0, 0x0D0E0F10]


@pytest.mark.parametrize("data", [EVERYTHING, seal(EVERYTHING, CIPHER)], ids=["plain", "sealed"])
def test_scapy_keeps_every_byte_of_a_datagram_that_is_cut(data):
    totals_end = len(datagram(notice(Kind.NAK, bytes(4)), number=300)) + 16 * is_sealed(data)
    for size in [*range(1, 120), *range(120, len(data), 17)]:
        read = layer.PubSub(data[:size])
        assert bytes(read) == data[:size]
        assert size < totals_end or read[layer.Nak].received == 20


def test_scapy_fills_in_lengths_types_and_an_acks_part_of_the_head():
    ack = layer.CompactAck(largest=22, received=20, duplicated=3, held_us=400)
    ack.ranges = [layer.Range(arrived=12, missing=2), layer.Range(arrived=8)]
    ack.confirmations = [layer.Confirmation(topic=7, confirmed=300), layer.Confirmation(topic=8, confirmed=9)]
    reading = layer.AbridgedPublication(
        options=BINDS, stream=9, first=1, publisher="p", payloads=[bytes(200)]
    )
    packets = [
        layer.Compact(connection=9, stamp=77, number=300) / ack,
        layer.CompactLater(topic=200, age_us=1230) / reading,
        layer.CompactLater() / layer.IdleProbe(after_ms=25_000),
    ]
    topic, count, body = encode_compact_ack(Ack(20, 3, 400, 1, [(1, 9), (11, 23)], [(7, 300), (8, 9)]))
    abridged = Abridger(1).abridge(encode_batch(9, 1, 0, b"p", Contents([bytes(200)])))
    assert bytes(layer.Datagram(packets=packets)) == datagram(
        notice(Kind.ACK, body, topic, count),
        record(Kind.PUBLICATION, abridged, topic=200, age_us=1230, flags=ABRIDGED),
        notice(Kind.IDLE_PROBE, control.encode_idle_probe(25)),
        stamp=77,
        number=300,
    )
    built = UDP() / layer.Compact(type="HEARTBEAT", connection=9, number=4) / Raw(b"abc")
    assert (built.dport, bytes(built.payload)) == (50003, datagram(notice(Kind.HEARTBEAT, b"abc")))
