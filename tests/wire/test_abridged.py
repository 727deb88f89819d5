from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.abridged import ABRIDGED_BATCH, BINDS, LARGEST_ABRIDGED, Abridger, expand
from pubsub_udp.wire.batch import Contents, DeliveryOptions, encode_batch
from pubsub_udp.wire.envelope import Envelope, wrap
from tests.wire.compact_samples import bits

HANDLINGS = [
    DeliveryOptions(),
    DeliveryOptions(5),
    DeliveryOptions(None, "sink"),
    DeliveryOptions(2**64 - 1, "ü"),
    DeliveryOptions(qos=1),
    DeliveryOptions(5, "sink", qos=0, retain=True, is_retained_copy=True),
]
# A batch may be followed by nothing, an envelope, or a durable subscription's log and offset.
TRAILERS = [b"", wrap(b"", Envelope(1, 2, 0, -3, b"bloom")), bytes(range(16))]


def reading(stream, first=1, publisher=b"probe", payload=b"21.5"):
    return encode_batch(stream, first, first - 1, publisher, Contents([payload]))


@given(
    st.tuples(bits(64), bits(64), st.none() | bits(64), st.text("aü", max_size=9)),
    st.binary(max_size=150),
    st.none() | st.binary(max_size=130),
    st.sampled_from(HANDLINGS),
    st.sampled_from(TRAILERS),
    st.sampled_from([0, 1, 200]),
)
def test_an_abridged_batch_agrees_with_construct(head, payload, attributes, handling, trailer, binding):
    stream, first, previous, publisher = head
    previous = max(0, first - 1) if previous is None else previous
    contents = Contents([payload], () if attributes is None else [attributes])
    bare = encode_batch(stream, first, previous, publisher.encode(), contents)
    batch = encode_batch(stream, first, previous, publisher.encode(), contents, handling) + trailer
    unflagged = DeliveryOptions(handling.ttl_us, handling.recipient)
    after_payload = (
        encode_batch(stream, first, previous, publisher.encode(), contents, unflagged)[len(bare) :] + trailer
    )
    abridger, bindings = Abridger(256), {}
    for other in range(binding):
        abridger.abridge(reading(other))
    for binds in (True, False):
        body = abridger.abridge(batch)
        parsed = ABRIDGED_BATCH.parse(body)
        assert ABRIDGED_BATCH.build(parsed) == body
        assert (parsed.stream, parsed.publisher) == ((stream, publisher) if binds else (None, None))
        assert (parsed.binding, parsed.first, parsed.attributes) == (binding or None, first, attributes)
        assert parsed.previous == (None if previous == first - 1 else previous)
        assert (parsed.payload, parsed.rest) == (
            (payload, after_payload) if after_payload else (None, payload)
        )
        assert expand(body, bindings, 256) == batch


@pytest.mark.parametrize("capacity", [1, 2, 16])
def test_batches_of_more_streams_than_there_are_bindings_come_back_byte_for_byte(capacity):
    random, abridger, bindings, binds = Random(capacity), Abridger(capacity), {}, []
    for first in range(1, 2000):
        # Two publishers share each stream id, and the sources in use drift.
        source = first // 100 + random.randrange(capacity + 2)
        contents = Contents(
            [random.randbytes(random.randrange(40))], random.choice([(), [b""], [b'{"c":1}']])
        )
        previous, handling = random.choice([0, first - 1]), random.choice(HANDLINGS)
        batch = encode_batch(source // 2, first, previous, b"p%d" % source, contents, handling)
        batch += random.choice(TRAILERS)
        if random.random() < 0.02:
            abridger.repeat_bindings()
        body = abridger.abridge(batch)
        binds.append(bool(body[0] & BINDS))
        assert expand(body, bindings, capacity) == batch
        assert len(bindings) <= capacity
    assert 100 < sum(binds) < 1700


def test_a_bound_reading_has_two_bytes_before_its_payload_until_the_binding_is_repeated():
    abridger = Abridger(4)
    binding = abridger.abridge(reading(7, 1))
    assert abridger.abridge(reading(7, 2)) == b"\0\x0221.5"
    assert len(binding) == len(b"\0\x0221.5") + abridger.size_of_names
    abridger.repeat_bindings()
    assert expand(abridger.abridge(reading(7, 3)), {}, 4) == reading(7, 3)


def test_delivery_flags_cost_a_reading_one_byte():
    abridger = Abridger(4)
    abridger.abridge(reading(7, 1))
    batch = encode_batch(7, 2, 1, b"probe", Contents([b"21.5"]), DeliveryOptions(qos=1))
    assert abridger.abridge(batch) == b"\1\2\x0121.5"
    assert abridger.abridge(batch[:-1]) is None


@pytest.mark.parametrize(
    "batch",
    [
        encode_batch(7, 1, 0, b"p", Contents([b"a", b"b"])),
        encode_batch(7, 1, 0, b"p", Contents([b"a"], (), [5])),
        reading(7, payload=bytes(LARGEST_ABRIDGED)),
        reading(7)[:20],
        reading(7)[:35],
    ],
    ids=["two messages", "delays", "large", "no head", "no sizes"],
)
def test_any_other_batch_stays_as_it_is_and_takes_no_binding(batch):
    abridger = Abridger(4)
    assert (abridger.abridge(batch), abridger.size_of_names) == (None, 0)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"", "inside its head"),
        (b"\x10" + bytes(8) + b"\1", "inside its head"),
        (b"\x20\1\1x", "unknown binding"),
        (b"\0\0x", "its index"),
        (b"\2\1\5abc", "its sizes"),
        (b"\x80\1\x80\x80\x80\x80\x10", "its sizes"),
    ],
)
def test_a_malformed_abridged_batch_is_refused_with_its_reason(body, reason):
    with pytest.raises(MalformedPacket, match=reason):
        expand(body, {0: (7, b"p")}, 4)
