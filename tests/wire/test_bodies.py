from contextlib import suppress

import pytest
from construct import Array, Struct, this
from hypothesis import given
from hypothesis import strategies as st

from pubsub_udp.errors import InvalidArgument, MalformedPacket
from pubsub_udp.wire import ack, batch, classic, compact, control, handshake
from pubsub_udp.wire.abridged import expand
from pubsub_udp.wire.attributes import decode_attributes, encode_attributes
from pubsub_udp.wire.datagram import PLAIN_HEAD, decode_datagram, encode_plain, encode_record
from pubsub_udp.wire.describe import describe_packet
from pubsub_udp.wire.layout import fields
from pubsub_udp.wire.repair import SymbolDecoder, decode_repair
from pubsub_udp.wire.runs import find_runs
from pubsub_udp.wire.sealing import seal, unseal
from tests.wire.compact_samples import datagram
from tests.wire.sealing_samples import ACK, CIPHER, EVERYTHING, PACKETS, READING, stamped

RTS = handshake.Rts("sonde ü", 1, 2, 3, 4, 1200, True, 5, 0, bytes(range(24)))
CTS = handshake.Cts(1, 0, 2, 3, 4, 5, 6, bytes(range(24)), "b1")
TERMS = {"capabilities": 7, "repair": 3, "metered": True}
# Each row has a value as the first release has it, the fields that were added to its end, and their size.
HANDSHAKES = [
    (handshake.RTS, RTS, TERMS, 6),
    (handshake.CTS, CTS, TERMS | {"datagram_limit": 900, "grace_s": 30}, 12),
]
VALUES = [
    (control.SETTLEMENT, control.Settlement(1, 2, 3, [control.MessageRange(4, 5, 6, 1)])),
    (control.UNSUBSCRIPTION, control.Unsubscribe(1, 2)),
    (control.GAP, control.GapNotice(1, 2, 3, 4, 2, "p")),
    (control.ADVERTISEMENT, control.Advertise(1, "t", ["", "p = *"], True, -5)),
    (control.SERVICE, control.Service(1, "a.b", False)),
    (control.WILL, control.Will(1, "t", b"\xff")),
    (control.CLOSE, control.Close(7, "why")),
]
SUBSCRIBE = control.Subscribe(
    1, 2, ["a", "b/#"], 1, 9, [control.Cursor(5, 6)], 3, "p > 1", since_us=4, retained=2
)
SUBSCRIPTIONS = [
    (control.SUBSCRIPTION, SUBSCRIBE),
    (control.JOIN, control.Join(SUBSCRIBE, "g", True, 2, 3, 4, "d", 5)),
]
SPOOLED = control.Creation("a b/ü", 7, 8, spooled=1)
SAMPLE_BATCH = batch.encode_batch(
    1, 2, 1, b"p", batch.Contents([b"a", b"bc"], [b"{}", b""], [0, 9]), batch.DeliveryOptions(5, "s", True, 7)
)
SAMPLE_ACK = ack.encode_ack(ack.Ack(5, 1, 2, 1, [(2, 4), (6, 9)]))
DECODERS = [
    *((codec.decode, codec.encode(value)) for codec, value in VALUES),
    (control.OUTCOME.decode, control.OUTCOME.encode(control.Outcome(1, 2, b"no"))),
    (control.CREDIT.decode, control.CREDIT.encode(5)),
    (ack.decode_ack, SAMPLE_ACK),
    (batch.decode_batch, SAMPLE_BATCH),
]
DATAGRAM = encode_plain(0, 0, 1, 2, 0, SAMPLE_ACK) + encode_record(5, 1, 0, 1, 2, 0, 0, SAMPLE_BATCH)
COMMAND = control.Command(1, "$drop", b"\xff", ttl_us=5)
SMALL_PACKETS = [PACKETS[name][0] for name in ("repair", "copy", "credit")]
ALL_DECODERS = [
    (control.COMMAND.decode, control.COMMAND.encode(COMMAND)),
    (control.CREATION.decode, control.CREATION.encode(SPOOLED)),
    *DECODERS,
    *((codec.decode, codec.encode(value)) for codec, value in SUBSCRIPTIONS),
    *((codec.decode, codec.encode(value)) for codec, value, _, _ in HANDSHAKES),
    (decode_datagram, DATAGRAM),
    (decode_datagram, EVERYTHING),
    (decode_datagram, stamped(SAMPLE_BATCH)),
    (lambda data: list(map(describe_packet, decode_datagram(data).packets)), datagram(ACK, *SMALL_PACKETS)),
    (lambda data: list(compact.bodies(data)), EVERYTHING),
    (lambda data: unseal(data, CIPHER), seal(EVERYTHING, CIPHER)),
    (lambda data: unseal(data, CIPHER), seal(stamped(SAMPLE_BATCH), CIPHER)),
    (lambda data: expand(data, {0: (1, b"p")}, 1), READING),
    (lambda data: SymbolDecoder().add(9, *decode_repair(9, data), {8: b"known"}), b"\3\0\5symbol"),
    (control.decode_idle_probe, control.encode_idle_probe(25)),
    (lambda data: list(find_runs(data.ljust(60), 50)), stamped(b"x") * 3),
    (lambda data: list(find_runs(data.ljust(60), 50)), DATAGRAM),
    (classic.decode_classic, b"\5\0\0\0\0\0text"),
    (decode_attributes, b'{"a":1}'),
]


@pytest.mark.parametrize(("codec", "value"), VALUES)
def test_a_body_survives_encoding(codec, value):
    assert codec.decode(codec.encode(value)) == value


@pytest.mark.parametrize(("decode", "body"), DECODERS)
def test_trailing_fields_are_ignored_and_missing_ones_refused(decode, body):
    assert decode(body + b"from a later release") == decode(body)
    for size in range(len(body)):
        with pytest.raises(MalformedPacket):
            decode(body[:size])


@pytest.mark.parametrize(("codec", "value"), SUBSCRIPTIONS)
def test_only_the_time_to_start_from_and_retained_may_be_missing_from_a_subscription(codec, value):
    body = codec.encode(value)
    assert codec.decode(body) == codec.decode(body + b"from a later release") == value
    for shorter in (body[:-1], body[:-9], body[:-9] + body[-1:]):
        assert codec.encode(codec.decode(shorter)) == shorter
    for size in range(len(body) - 9):
        with pytest.raises(MalformedPacket):
            codec.decode(body[:size])


@pytest.mark.parametrize(("codec", "released", "terms", "size"), HANDSHAKES)
def test_only_the_terms_that_the_first_release_lacks_may_be_missing_from_a_handshake(
    codec, released, terms, size
):
    body = codec.encode(released._replace(**terms))
    assert codec.decode(body) == codec.decode(body + b"from a later release") == released._replace(**terms)
    assert codec.decode(body[:-size]) == codec.decode(body[:-size] + bytes(100)) == released
    for end in range(len(body) - size):
        with pytest.raises(MalformedPacket):
            codec.decode(body[:end])


@pytest.mark.parametrize(("asked", "granted"), [(0, 0), (0.001, 1), (25, 25)])
def test_an_idle_probe_ignores_trailing_fields_and_waits_at_least_a_second(asked, granted):
    body = control.encode_idle_probe(asked)
    assert control.IDLE_PROBE.parse(body).after_ms == asked * 1000
    assert control.decode_idle_probe(body) == control.decode_idle_probe(body + b"later") == granted
    assert control.decode_idle_probe(body[:-1]) == 0


def test_only_the_time_to_live_may_be_missing_from_a_command():
    decode, body = control.COMMAND.decode, control.COMMAND.encode(COMMAND)
    assert decode(body) == decode(body + b"from a later release") == COMMAND
    assert decode(body[:-8]) == COMMAND._replace(ttl_us=None)
    for size in range(len(body) - 8):
        with pytest.raises(MalformedPacket):
            decode(body[:size])


def test_only_the_mark_of_a_spool_may_be_missing_from_a_creation():
    decode, body, plain = (
        control.CREATION.decode,
        control.CREATION.encode(SPOOLED),
        SPOOLED._replace(spooled=None),
    )
    assert decode(body) == decode(body + b"from a later release") == SPOOLED
    assert control.CREATION.encode(plain) == body[:-1] and decode(body[:-1]) == plain
    for size in range(len(body) - 1):
        with pytest.raises(MalformedPacket):
            decode(body[:size])


@pytest.mark.parametrize(("decode", "body"), ALL_DECODERS)
@given(junk=st.binary(max_size=200), changes=st.dictionaries(st.integers(0, 999), st.integers(0, 255)))
def test_a_decoder_raises_nothing_but_malformed_packet(decode, body, junk, changes):
    damaged = bytearray(body)
    for position, byte in changes.items():
        damaged[position % len(body)] = byte
    for data in (junk, bytes(damaged), bytes(damaged[: len(junk)])):
        with suppress(MalformedPacket):
            assert decode(data) == decode(data)


@given(st.sets(st.integers(1, 10**6), min_size=2, max_size=60), st.booleans())
def test_an_ack_agrees_with_construct(edges, starts_with_a_hole):
    edges = sorted(edges)
    ranges = list(zip(edges[::2], edges[1::2], strict=False))
    value = ack.Ack(10, 2, 30, 1 if starts_with_a_hole else edges[0], ranges)
    body = ack.encode_ack(value)
    parsed = Struct(*ack.ACK_HEAD.subcons, "ranges" / Array(this.range_count, ack.ACK_RANGE)).parse(body)
    assert (parsed.largest, parsed.received, parsed.duplicated, parsed.held_us) == (
        ranges[-1][1] - 1,
        10,
        2,
        30,
    )
    assert [each.arrived for each in parsed.ranges] == [end - start for start, end in reversed(ranges)]
    assert ack.decode_ack(body) == value


def test_sixty_bytes_of_an_ack_hold_its_totals():
    held = fields(ack.ACK_HEAD)["held_us"]
    assert PLAIN_HEAD.size + held.offset + held.size <= 60


@given(
    st.lists(st.tuples(st.binary(), st.binary(), st.integers(0, 2**32 - 1)), min_size=1),
    st.booleans(),
    st.booleans(),
    st.builds(
        batch.DeliveryOptions,
        st.none() | st.integers(0, 2**64 - 1),
        st.none() | st.text("aü", max_size=9),
        st.booleans(),
        st.integers(0, batch.UNKNOWN_COUNT),
        st.integers(0, 2),
        st.booleans(),
        st.booleans(),
    ),
)
def test_a_batch_agrees_with_construct(messages, with_attributes, with_delays, handling):
    payloads, attributes, delays = zip(*messages, strict=True)
    contents = batch.Contents(payloads, attributes if with_attributes else (), delays if with_delays else ())
    body = batch.encode_batch(7, 11, 4, "pü".encode(), contents, handling)
    parsed = batch.BATCH.parse(body)
    is_uncertain = bool(parsed.options & batch.TIME_UNCERTAIN)
    assert (parsed.ttl_us, parsed.recipient, is_uncertain, parsed.dropped or 0) == handling[:4]
    flags = parsed.delivery_flags or 0
    assert (2 - (flags & 3), bool(flags & 4), bool(flags & 8)) == handling[4:]
    assert batch.BATCH.build(parsed) == body
    assert (parsed.payloads, parsed.attributes) == (b"".join(payloads), b"".join(contents.attributes))
    assert list(parsed.payload_sizes) == [len(payload) for payload in payloads]
    head, decoded = batch.decode_batch(body)
    assert head == batch.BatchHead(
        7, 11, 10 + len(messages), 4, "pü", handling, delays[-1] if with_delays else 0
    )
    assert [tuple(column) for column in decoded] == list(contents)


def test_attributes_keep_their_types():
    decoded = decode_attributes(encode_attributes({"s": "1", "i": 2**70, "f": 1.0, "b": True}))
    assert [(value, type(value)) for value in decoded.values()] == [
        ("1", str),
        (2**70, int),
        (1, float),
        (1, bool),
    ]


@pytest.mark.parametrize(
    "attributes", [{"a": None}, {"a": [1]}, {"a": float("nan")}, {1: 2}, {"a": "\ud800"}, {"a": "x" * 70_000}]
)
def test_what_is_no_attribute_is_refused(attributes):
    with pytest.raises(InvalidArgument, match="attribute"):
        encode_attributes(attributes)


@pytest.mark.parametrize("encoded", [b"[1]", b"\xff", b'{"a":NaN,"b":{}}', b"[" * 60_000])
def test_faulty_attributes_read_as_none(encoded):
    assert decode_attributes(encoded) == {}


@pytest.mark.parametrize("tail", [b"", b"\0", b"\0left over", bytes(1390)])
def test_classic_text_ends_at_the_first_nul_or_the_end(tail):
    assert classic.decode_classic(b"\5\1\0\0\1\2rain" + tail) == (5, 1, 258, b"rain")


@pytest.mark.parametrize("data", [b"", b"\5\0\0\0\0", b"\x09\0\0\0\0\0", b"\5" + bytes(1400)])
def test_a_malformed_classic_datagram_is_refused(data):
    with pytest.raises(MalformedPacket):
        classic.decode_classic(data)
