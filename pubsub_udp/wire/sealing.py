"""Seals and unseals datagrams, and so decides which of their bytes are encrypted.

No packet moves. Headers, and the start of some bodies, stay readable and are authenticated; all
the rest is encrypted as one text. In the long form the tag ends the last packet, and counts in its length.
In the compact form it follows the datagram's number.
"""

from collections.abc import Iterator, Sequence
from typing import Final, Protocol

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire import compact
from pubsub_udp.wire.abridged import read_abridged_head
from pubsub_udp.wire.batch import BATCH_HEAD, CELL, HAS_DELAYS
from pubsub_udp.wire.control import GAP_HEAD
from pubsub_udp.wire.datagram import (
    FRAGMENT_HEAD,
    PLAIN_HEAD,
    STAMPED_HEAD,
    flags_of,
    head_of_record,
    is_compact,
)
from pubsub_udp.wire.header import (
    ABRIDGED,
    EXTENSION,
    HEADER,
    MAX_DATAGRAM,
    SEALED,
    SEQUENCED,
    TAG_SIZE,
    TAGGED,
    WINDOWED,
    Kind,
)
from pubsub_udp.wire.layout import fields, struct_of
from pubsub_udp.wire.varint import decode_varint

READABLE: Final[dict[int, int]] = {
    Kind.ACK: MAX_DATAGRAM,
    Kind.NAK: MAX_DATAGRAM,
    Kind.PUBLICATION: BATCH_HEAD.sizeof(),
    Kind.GAP: GAP_HEAD.sizeof(),
}
READABLE_IF_COMPACT: Final = READABLE | {Kind.CREDIT: MAX_DATAGRAM}
_BATCH_HEAD: Final = struct_of(BATCH_HEAD)
_CELL_SIZE: Final[int] = CELL.sizeof()
_FIELDS: Final = fields(HEADER, EXTENSION)
_FLAGS: Final = _FIELDS["flags"].offset
_LENGTH: Final = slice(_FIELDS["length"].offset, _FIELDS["length"].offset + _FIELDS["length"].size)

_Span = tuple[int, int, int]  # where a readable part starts, where a secret one follows, and where that ends


class Cipher(Protocol):
    """A cipher protects one direction of one connection. The datagram's number is the nonce."""

    def encrypt(self, number: int, text: bytes, readable: bytes) -> bytes: ...

    def decrypt(self, number: int, text: bytes, readable: bytes) -> bytes:
        """Return the plain text. Raise MalformedPacket if it is not authentic."""

    def encrypt_all(
        self, numbers: range, texts: Sequence[bytes], readable: Sequence[bytes]
    ) -> list[bytes]: ...

    def decrypt_all(
        self, numbers: range, texts: Sequence[bytes], readable: Sequence[bytes]
    ) -> list[bytes]: ...


def is_sealed(data: bytes) -> bool:
    return bool(flags_of(data) & SEALED)


def _spans(data: bytes, end: int) -> Iterator[_Span]:
    """Yield the spans of a datagram in the long form, without the tag."""
    position = 0
    while position < end:
        if position + PLAIN_HEAD.size > end:
            raise MalformedPacket("the datagram ends inside a packet header")
        kind, _, _, _, _, _, flags, length = PLAIN_HEAD.unpack_from(data, position)
        stop = position + PLAIN_HEAD.size + length - (TAG_SIZE if flags & TAGGED else 0)
        head = head_of_record(flags) if flags & SEQUENCED else PLAIN_HEAD
        if not position + head.size <= stop <= end:
            raise MalformedPacket("a packet does not fit its datagram")
        is_later_fragment = head.size >= FRAGMENT_HEAD.size and FRAGMENT_HEAD.unpack_from(data, position)[-2]
        readable = 0 if is_later_fragment else READABLE.get(kind - WINDOWED, 0)
        yield position, min(position + head.size + readable, stop), stop
        position = stop


def _compact_spans(data: bytes) -> Iterator[_Span]:
    """Yield the spans of a compact datagram whose tag has been taken out."""
    position = 0
    for kind, flags, is_start, start, stop in compact.bodies(data):
        try:
            if flags & ABRIDGED:
                secret = read_abridged_head(data, start)[-1]
            elif kind == Kind.REPAIR:
                secret = decode_varint(data, start)[1]
            else:
                secret = start + (READABLE_IF_COMPACT.get(kind, 0) if is_start else 0)
        except IndexError:
            raise MalformedPacket("the datagram ends inside the readable part of a packet") from None
        span = position, min(secret, stop), stop
        is_batch = kind == Kind.PUBLICATION and is_start and not flags & ABRIDGED
        yield from _with_delays(data, start, span) if is_batch else [span]
        position = stop


def _with_delays(data: bytes, start: int, span: _Span) -> list[_Span]:
    """Split the span of the batch at `start`, so that its delays are readable and its name is not."""
    position, secret, stop = span
    if secret < stop:
        _, _, count, _, options, name_length = _BATCH_HEAD.unpack_from(data, start)
        if options & HAS_DELAYS and (delays := secret + name_length) < stop:
            return [(position, secret, delays), (delays, min(delays + count * _CELL_SIZE, stop), stop)]
    return [span]


def _parts(data: bytes, packets: list[_Span]) -> list[_Span]:
    """Return the spans of a datagram in the long form. A stamped fragment is alone in its datagram."""
    kind, _, _, _, _, _, flags, _ = PLAIN_HEAD.unpack_from(data)
    is_stamped_batch = kind == WINDOWED | Kind.PUBLICATION and head_of_record(flags) is STAMPED_HEAD
    if is_stamped_batch and packets[0][1] == STAMPED_HEAD.size + _BATCH_HEAD.size:
        return [*_with_delays(data, STAMPED_HEAD.size, packets[0]), *packets[1:]]
    return packets


def _apply(data: bytes, spans: list[_Span], tag: bytes, number: int, cipher: Cipher) -> bytes:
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


def _mark(data: bytes, spans: list[_Span], sealed: bool) -> bytes:
    marked, (last, _, end) = bytearray(data), spans[-1]
    for start, _, _ in spans:
        marked[start + _FLAGS] = marked[start + _FLAGS] & ~(SEALED | TAGGED) | (SEALED if sealed else 0)
    marked[last + _FLAGS] |= TAGGED if sealed else 0
    length = end - last - PLAIN_HEAD.size + (TAG_SIZE if sealed else 0)
    marked[last + _LENGTH.start : last + _LENGTH.stop] = length.to_bytes(_LENGTH.stop - _LENGTH.start)
    return bytes(marked)


def seal(data: bytes, cipher: Cipher) -> bytes:
    if is_compact(data):
        *_, number, tag_at = compact.read_first_head(data)
        sealed = _apply(_flipped(data), list(_compact_spans(data)), b"", number, cipher)
        return b"".join((sealed[:tag_at], sealed[-TAG_SIZE:], sealed[tag_at:-TAG_SIZE]))
    spans = list(_spans(data, len(data)))
    return _apply(_mark(data, spans, True), _parts(data, spans), b"", PLAIN_HEAD.unpack_from(data)[4], cipher)


def unseal(data: bytes, cipher: Cipher) -> bytes:
    if is_compact(data) and len(data) <= MAX_DATAGRAM:
        *_, number, tag_at = compact.read_first_head(data)
        tag, rest = data[tag_at : tag_at + TAG_SIZE], data[:tag_at] + data[tag_at + TAG_SIZE :]
        return _flipped(_apply(rest + tag, list(_compact_spans(rest)), tag, number, cipher))
    if not PLAIN_HEAD.size + TAG_SIZE <= len(data) <= MAX_DATAGRAM:
        raise MalformedPacket("a sealed datagram is too short for its tag, or too long")
    spans, number = list(_spans(data, len(data) - TAG_SIZE)), PLAIN_HEAD.unpack_from(data)[4]
    return _mark(_apply(data, _parts(data, spans), data[-TAG_SIZE:], number, cipher), spans, False)


def _flipped(data: bytes) -> bytes:
    """Return a compact datagram with its SEALED flag inverted."""
    at = compact.FLAGS_AT
    return b"".join((data[:at], (data[at] ^ SEALED).to_bytes(), data[at + 1 :]))
