"""Where the ciphertext lies in a sealed datagram.

Its packets keep their places. Headers, and the start of some bodies, stay readable and are authenticated; all
the rest is encrypted as one text. The tag ends the last packet, and counts in its length.
"""

from collections.abc import Iterator, Sequence
from typing import Final, Protocol

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.batch import BATCH_HEAD
from pubsub_udp.wire.control import GAP_HEAD
from pubsub_udp.wire.datagram import FRAGMENT_HEAD, PLAIN_HEAD, RECORD_HEAD
from pubsub_udp.wire.header import (
    EXTENSION,
    FRAGMENT,
    HEADER,
    MAX_DATAGRAM,
    SEALED,
    SEQUENCED,
    TAG_SIZE,
    TAGGED,
    WINDOWED,
    Kind,
)
from pubsub_udp.wire.layout import fields

READABLE: Final[dict[int, int]] = {
    Kind.ACK: MAX_DATAGRAM,
    Kind.NAK: MAX_DATAGRAM,
    Kind.PUBLICATION: BATCH_HEAD.sizeof(),
    Kind.GAP: GAP_HEAD.sizeof(),
}
_FIELDS: Final = fields(HEADER, EXTENSION)
_FLAGS: Final = _FIELDS["flags"].offset
_LENGTH: Final = slice(_FIELDS["length"].offset, _FIELDS["length"].offset + _FIELDS["length"].size)


class Cipher(Protocol):
    """For one direction of one connection. The datagram's number is the nonce."""

    def encrypt(self, number: int, text: bytes, readable: bytes) -> bytes: ...

    def decrypt(self, number: int, text: bytes, readable: bytes) -> bytes:
        """Raises MalformedPacket unless it is genuine."""

    def encrypt_all(
        self, numbers: range, texts: Sequence[bytes], readable: Sequence[bytes]
    ) -> list[bytes]: ...

    def decrypt_all(
        self, numbers: range, texts: Sequence[bytes], readable: Sequence[bytes]
    ) -> list[bytes]: ...


def is_sealed(data: bytes) -> bool:
    return len(data) >= PLAIN_HEAD.size and bool(data[_FLAGS] & SEALED)


def _spans(data: bytes, end: int) -> Iterator[tuple[int, int, int]]:
    """For each packet: where it starts, where its secret part does, and where it ends, without the tag."""
    position = 0
    while position < end:
        if position + PLAIN_HEAD.size > end:
            raise MalformedPacket("the datagram ends inside a packet header")
        kind, _, _, _, _, _, flags, length = PLAIN_HEAD.unpack_from(data, position)
        stop = position + PLAIN_HEAD.size + length - (TAG_SIZE if flags & TAGGED else 0)
        head = PLAIN_HEAD if not flags & SEQUENCED else FRAGMENT_HEAD if flags & FRAGMENT else RECORD_HEAD
        if not position + head.size <= stop <= end:
            raise MalformedPacket("a packet does not fit its datagram")
        is_later_fragment = head is FRAGMENT_HEAD and FRAGMENT_HEAD.unpack_from(data, position)[-2]
        readable = 0 if is_later_fragment else READABLE.get(kind - WINDOWED, 0)
        yield position, min(position + head.size + readable, stop), stop
        position = stop


def _apply(data: bytes, spans: list[tuple[int, int, int]], tag: bytes, number: int, cipher: Cipher) -> bytes:
    work = cipher.decrypt if tag else cipher.encrypt
    if len(spans) == 1:
        _, secret, _ = spans[0]
        return data[:secret] + work(number, data[secret:], data[:secret])
    readable = [data[start:secret] for start, secret, _ in spans]
    secrets = b"".join([data[secret:stop] for _, secret, stop in spans])
    result, position = work(number, secrets + tag, b"".join(readable)), 0
    parts: list[bytes] = []
    for part, (_, secret, stop) in zip(readable, spans, strict=True):
        parts += part, result[position : position + stop - secret]
        position += stop - secret
    return b"".join([*parts, result[position:]])


def _mark(data: bytes, spans: list[tuple[int, int, int]], sealed: bool) -> bytes:
    marked, (last, _, end) = bytearray(data), spans[-1]
    for start, _, _ in spans:
        marked[start + _FLAGS] = marked[start + _FLAGS] & ~(SEALED | TAGGED) | (SEALED if sealed else 0)
    marked[last + _FLAGS] |= TAGGED if sealed else 0
    length = end - last - PLAIN_HEAD.size + (TAG_SIZE if sealed else 0)
    marked[last + _LENGTH.start : last + _LENGTH.stop] = length.to_bytes(_LENGTH.stop - _LENGTH.start)
    return bytes(marked)


def seal(data: bytes, cipher: Cipher) -> bytes:
    spans = list(_spans(data, len(data)))
    return _apply(_mark(data, spans, True), spans, b"", PLAIN_HEAD.unpack_from(data)[4], cipher)


def unseal(data: bytes, cipher: Cipher) -> bytes:
    if not PLAIN_HEAD.size + TAG_SIZE <= len(data) <= MAX_DATAGRAM:
        raise MalformedPacket("a sealed datagram is too short for its tag, or too long")
    spans = list(_spans(data, len(data) - TAG_SIZE))
    return _mark(_apply(data, spans, data[-TAG_SIZE:], PLAIN_HEAD.unpack_from(data)[4], cipher), spans, False)
