"""Implements Noise_NNpsk0_25519_AESGCM_SHA256, as in revision 34 of the Noise specification.

-> psk, e
<- e, ee
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Final

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from pubsub_udp.errors import MalformedPacket

PROTOCOL_NAME: Final = b"Noise_NNpsk0_25519_AESGCM_SHA256"
KEY_SIZE: Final = 32
MAX_NONCE: Final = (1 << 64) - 1
# Each key protects so many datagrams, well within the limits for AES-GCM in RFC 9001, appendix B.
GENERATION_BITS: Final = 24


def _derive(chaining_key: bytes, material: bytes, count: int) -> list[bytes]:
    output = HKDF(SHA256(), KEY_SIZE * count, chaining_key, b"").derive(material)
    return [output[start : start + KEY_SIZE] for start in range(0, len(output), KEY_SIZE)]


def _nonces(numbers: range) -> Iterator[bytes]:
    return map(int.to_bytes, numbers, repeat(12))


def _decrypt(key: AESGCM, nonce: int, text: bytes, readable: bytes) -> bytes:
    try:
        return key.decrypt(nonce.to_bytes(12), text, readable)
    except InvalidTag:
        raise MalformedPacket("a datagram was altered, or sealed with another key") from None


class TransportCipher:
    """Holds one direction's keys. The nonce is explicit, as section 11.4 advises for datagrams."""

    def __init__(self, key: bytes) -> None:
        self._generation = 0
        self._keys = {0: AESGCM(key)}

    def encrypt(self, number: int, text: bytes, readable: bytes) -> bytes:
        if number >> GENERATION_BITS != self._generation:
            self._key(number >> GENERATION_BITS)
            self._move_to(number >> GENERATION_BITS)
        return self._keys[self._generation].encrypt(number.to_bytes(12), text, readable)

    def decrypt(self, number: int, text: bytes, readable: bytes) -> bytes:
        generation = number >> GENERATION_BITS
        plain = _decrypt(self._keys.get(generation) or self._key(generation), number, text, readable)
        if generation > self._generation:
            self._move_to(generation)
        return plain

    def encrypt_all(self, numbers: range, texts: Sequence[bytes], readable: Sequence[bytes]) -> list[bytes]:
        if not self._is_current(numbers):
            return list(map(self.encrypt, numbers, texts, readable))
        return list(map(self._keys[self._generation].encrypt, _nonces(numbers), texts, readable))

    def decrypt_all(self, numbers: range, texts: Sequence[bytes], readable: Sequence[bytes]) -> list[bytes]:
        if self._is_current(numbers):
            with suppress(InvalidTag):
                return list(map(self._keys[self._generation].decrypt, _nonces(numbers), texts, readable))
        return list(map(self.decrypt, numbers, texts, readable))

    def _is_current(self, numbers: range) -> bool:
        """Return whether the current key covers all these numbers, so that a run needs no loop in Python."""
        return numbers.start >> GENERATION_BITS == self._generation == numbers.stop >> GENERATION_BITS

    def _key(self, generation: int) -> AESGCM:
        if generation != self._generation + 1:
            raise MalformedPacket("a datagram number is out of range")
        if generation not in self._keys:  # the specification's REKEY
            key = self._keys[self._generation].encrypt(MAX_NONCE.to_bytes(12), bytes(KEY_SIZE), b"")
            self._keys[generation] = AESGCM(key[:KEY_SIZE])
        return self._keys[generation]

    def _move_to(self, generation: int) -> None:
        self._generation = generation
        self._keys.pop(generation - 2, None)


class NoiseHandshake:
    """A message that fails to read leaves the state as it was, so a forged one cannot spoil the real one."""

    def __init__(self, is_initiator: bool, secret: bytes, prologue: bytes, ephemeral: bytes) -> None:
        self._is_initiator = is_initiator
        self._ephemeral = X25519PrivateKey.from_private_bytes(ephemeral)
        self._shared: bytes | None = None
        self._hash = hashlib.sha256(PROTOCOL_NAME + prologue).digest()  # the name is one hash long
        self._chaining_key, mixed, _ = _derive(PROTOCOL_NAME, secret, 3)
        self._hash = hashlib.sha256(self._hash + mixed).digest()

    def write(self, payload: bytes) -> bytes:
        public = self._ephemeral.public_key().public_bytes_raw()
        digest, self._chaining_key, key = self._mix(public, self._shared)
        text = key.encrypt(bytes(12), payload, digest)
        self._hash = hashlib.sha256(digest + text).digest()
        return public + text

    def read(self, message: bytes) -> bytes:
        public, text = message[:KEY_SIZE], message[KEY_SIZE:]
        digest, chaining_key, key = self._mix(public, self._exchange(public) if self._is_initiator else None)
        payload = _decrypt(key, 0, text, digest)
        if not self._is_initiator:  # now, so that the answer cannot fail once the caller has been admitted
            self._shared = self._exchange(public)
        self._hash, self._chaining_key = hashlib.sha256(digest + text).digest(), chaining_key
        return payload

    def split(self) -> tuple[TransportCipher, TransportCipher]:
        """Return the ciphers for sending and for receiving."""
        first, second = map(TransportCipher, _derive(self._chaining_key, b"", 2))
        return (first, second) if self._is_initiator else (second, first)

    def _exchange(self, public: bytes) -> bytes:
        try:
            return self._ephemeral.exchange(X25519PublicKey.from_public_bytes(public))
        except ValueError:
            raise MalformedPacket("a handshake has an invalid public key") from None

    def _mix(self, public: bytes, shared: bytes | None) -> tuple[bytes, bytes, AESGCM]:
        """Process the token e, and with `shared` also ee. Return the new hash, chaining key and cipher."""
        chaining_key, key = _derive(self._chaining_key, public, 2)
        if shared is not None:
            chaining_key, key = _derive(chaining_key, shared, 2)
        return hashlib.sha256(self._hash + public).digest(), chaining_key, AESGCM(key)
