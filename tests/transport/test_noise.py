"""Tests our Noise handshake against `noiseprotocol`, an independent implementation."""

from random import Random

import pytest
from noise.connection import NoiseConnection

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.noise import GENERATION_BITS, PROTOCOL_NAME, NoiseHandshake, TransportCipher

SECRET = bytes(range(32))


def theirs(is_initiator, secret=SECRET):
    noise = NoiseConnection.from_name(PROTOCOL_NAME)
    (noise.set_as_initiator if is_initiator else noise.set_as_responder)()
    noise.set_psks(psk=secret)
    noise.set_prologue(b"prologue")
    noise.start_handshake()
    return noise


def shake_hands(we_initiate, seed=0):
    ours, other = (
        NoiseHandshake(we_initiate, SECRET, b"prologue", Random(seed).randbytes(32)),
        theirs(not we_initiate),
    )
    for we_write in (we_initiate, not we_initiate):
        if we_write:
            assert other.read_message(ours.write(b"ours")) == b"ours"
        else:
            assert ours.read(bytes(other.write_message(b"theirs"))) == b"theirs"
    return *ours.split(), other.noise_protocol


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("we_initiate", [True, False])
def test_either_side_agrees_with_another_implementation(we_initiate, seed):
    sending, receiving, other = shake_hands(we_initiate, seed)
    for number in (0, 1, 300):
        other.cipher_state_decrypt.set_nonce(number), other.cipher_state_encrypt.set_nonce(number)
        assert (
            other.cipher_state_decrypt.decrypt_with_ad(b"head", sending.encrypt(number, b"out", b"head"))
            == b"out"
        )
        assert (
            receiving.decrypt(number, other.cipher_state_encrypt.encrypt_with_ad(b"head", b"in"), b"head")
            == b"in"
        )


def test_keys_are_renewed_as_the_specification_says():
    sending, _, other = shake_hands(True)
    state = other.cipher_state_decrypt
    for generation in (1, 2):
        state.rekey()
        state.k = state.k[:32]
        state.cipher.initialize(state.k)
        state.set_nonce(number := generation << GENERATION_BITS)
        assert state.decrypt_with_ad(b"", sending.encrypt(number, b"text", b"")) == b"text"


def test_a_late_datagram_opens_after_a_renewal_and_a_forged_number_renews_nothing():
    sending, receiving = TransportCipher(SECRET), TransportCipher(SECRET)
    boundary = 1 << GENERATION_BITS
    late, early = sending.encrypt(boundary - 1, b"late", b""), sending.encrypt(boundary, b"early", b"")
    for generation in (1, 2, 3, 1 << 30):
        with pytest.raises(MalformedPacket):
            receiving.decrypt(generation * boundary, bytes(20), b"")
    assert [receiving.decrypt(boundary, early, b""), receiving.decrypt(boundary - 1, late, b"")] == [
        b"early",
        b"late",
    ]


@pytest.mark.parametrize("forged", [b"", bytes(48), bytes(range(48))])
def test_a_forged_answer_does_not_spoil_the_real_one(forged):
    ours, other = NoiseHandshake(True, SECRET, b"prologue", bytes(32)), theirs(False)
    other.read_message(ours.write(b""))
    with pytest.raises(MalformedPacket):
        ours.read(forged)
    assert ours.read(bytes(other.write_message(b"real"))) == b"real"


def test_another_secret_is_refused():
    with pytest.raises(MalformedPacket):
        NoiseHandshake(False, SECRET, b"prologue", bytes(32)).read(
            bytes(theirs(True, bytes(32)).write_message())
        )
