"""Puts a Noise handshake inside RTS and CTS. Each carries a whole copy of itself as its payload."""

import hashlib
from random import Random
from typing import TYPE_CHECKING, Final, NamedTuple

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.handshake import CTS, RTS, Cts, Rts
from pubsub_udp.wire.sealing import Cipher

if TYPE_CHECKING:
    from pubsub_udp.transport.noise import NoiseHandshake

SECRET_SIZE: Final = 32
_PROLOGUE: Final = b"pubsub-udp 1"
_PADDED_TO: Final = 336  # so that a name's length does not show


class Ciphers(NamedTuple):
    sending: Cipher
    receiving: Cipher


def key_id_of(secret: bytes) -> int:
    """Return the id that tells a broker which of its keys to try. It is never 0, which stands for no key."""
    return int.from_bytes(hashlib.sha256(b"pubsub-udp key id" + secret).digest()[:4]) or 1


def _begin(is_initiator: bool, secret: bytes, connection: int, random: Random) -> "NoiseHandshake":
    from pubsub_udp.transport.noise import NoiseHandshake  # a node without keys starts faster

    return NoiseHandshake(
        is_initiator, secret, _PROLOGUE + connection.to_bytes(8), random.randbytes(SECRET_SIZE)
    )


class SealedInitiator:
    """Runs the dialer's side of the Noise handshake, for one cookie."""

    def __init__(self, rts: Rts, secret: bytes, connection: int, random: Random) -> None:
        self._noise = _begin(True, secret, connection, random)
        self.rts = rts._replace(name="", noise=self._noise.write(RTS.encode(rts).ljust(_PADDED_TO, b"\0")))

    def read_answer(self, outer: Cts) -> tuple[Cts, Ciphers]:
        cts = CTS.decode(self._noise.read(outer.noise))
        return cts, Ciphers(*self._noise.split())


class SealedResponder:
    """Runs the listener's side. It raises MalformedPacket if the RTS was not made with this secret."""

    def __init__(self, outer: Rts, secret: bytes, connection: int, random: Random) -> None:
        self._noise = _begin(False, secret, connection, random)
        self.rts = RTS.decode(self._noise.read(outer.noise))
        if self.rts.cookie != outer.cookie:
            raise MalformedPacket("an RTS was replayed with another cookie")

    def answer(self, cts: Cts) -> tuple[Cts, Ciphers]:
        noise = self._noise.write(CTS.encode(cts).ljust(_PADDED_TO, b"\0"))
        return Cts(cts.verdict, noise=noise), Ciphers(*self._noise.split())
