"""Tests the sealing of compact datagrams and of stamped fragments."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.compact import FIRST_HEAD
from pubsub_udp.wire.datagram import decode_datagram, read_head, segments
from pubsub_udp.wire.header import FRAGMENT, SEALED, TAG_SIZE, Kind
from pubsub_udp.wire.packet import Packet
from pubsub_udp.wire.runs import encode_run
from pubsub_udp.wire.sealing import is_sealed, seal, unseal
from tests.wire.compact_samples import datagram, record
from tests.wire.sealing_samples import (
    ACK,
    ACK_BODY,
    BATCH,
    CIPHER,
    DELAYS,
    EVERYTHING,
    PACKETS,
    SECRET,
    stamped,
)


@given(
    st.booleans(),
    st.lists(st.sampled_from(sorted(PACKETS)), min_size=1, max_size=6),
    st.integers(1, 2**24 - 1),
)
def test_a_compact_datagram_hides_names_and_messages_but_not_what_the_analysis_needs(with_ack, names, number):
    plain = datagram(*[ACK] * with_ack, *(PACKETS[name][0] for name in names), number=number)
    sealed = seal(plain, CIPHER)
    assert unseal(sealed, CIPHER) == plain
    assert len(sealed) == len(plain) + TAG_SIZE and SECRET not in sealed
    assert all(part in sealed for name in names for part in [*PACKETS[name][1], ACK_BODY * with_ack])
    kind, flags, *identity = read_head(plain)
    assert is_sealed(sealed) and read_head(sealed) == (kind, flags | SEALED, *identity)
    assert len(FIRST_HEAD.parse(sealed).tag) == TAG_SIZE


class Inverter:
    """Stands in for a cipher, and changes every byte that it is given to hide."""

    def encrypt(self, number, text, readable):
        return bytes(byte ^ 0xFF for byte in text) + bytes(TAG_SIZE)


@pytest.mark.parametrize("name", PACKETS)
def test_nothing_else_of_a_body_is_readable(name):
    packet, readable = PACKETS[name]
    body = decode_datagram(datagram(packet)).packets[0].body
    sealed = seal(datagram(packet), Inverter())
    kept = bytes(
        one for one, other in zip(body, sealed[len(sealed) - len(body) :], strict=True) if one == other
    )
    assert kept == (body if name == "credit" else b"".join(readable))


def test_a_stamped_fragment_has_readable_delays_only_at_the_start_of_its_record():
    first, later = seal(stamped(BATCH), CIPHER), seal(stamped(BATCH, offset=70), CIPHER)
    assert BATCH[:28] in first and DELAYS in first
    assert BATCH[:8] not in later and DELAYS not in later
    assert SECRET not in first + later


def test_a_batch_may_be_cut_anywhere_in_either_form():
    for size in range(1, len(BATCH)):
        for plain in (stamped(BATCH[:size]), datagram(record(5, BATCH[:size], 0, 999, flags=FRAGMENT), ACK)):
            sealed = seal(plain, CIPHER)
            assert unseal(sealed, CIPHER) == plain and SECRET not in sealed


@pytest.mark.parametrize("piece_size", [20, 30, 43, 100])
def test_a_sealed_run_is_its_datagrams_sealed_one_by_one(piece_size):
    fragment = Packet(Kind.PUBLICATION, 1, 2, 0, 30, 0, len(BATCH), BATCH)
    singles = segments(encode_run(9, 4, fragment, piece_size, stamp=77), len(stamped(bytes(piece_size))))
    assert encode_run(9, 4, fragment, piece_size, CIPHER, 77) == b"".join(
        seal(each, CIPHER) for each in singles
    )


@pytest.mark.parametrize(
    "plain",
    [EVERYTHING, datagram(ACK), stamped(BATCH), stamped(BATCH, 70)],
    ids=["all", "ack", "first", "later"],
)
def test_every_bit_and_the_length_are_authenticated(plain):
    sealed = seal(plain, CIPHER)
    flipped = [(int.from_bytes(sealed) ^ 1 << bit).to_bytes(len(sealed)) for bit in range(8 * len(sealed))]
    cut = [sealed[:size] for size in range(len(sealed))]
    for altered in [*flipped, *cut, sealed + b"\0", sealed + b"\x4a\0\0\0\0"]:
        with pytest.raises(MalformedPacket):
            unseal(altered, CIPHER)
