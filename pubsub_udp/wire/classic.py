"""Encodes the classic dialect, whose packets are the fixed header and then text up to the first NUL."""

from typing import Final, NamedTuple

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.header import HEADER, MAX_DATAGRAM, Kind
from pubsub_udp.wire.layout import struct_of

_HEADER: Final = struct_of(HEADER)
MAX_TEXT: Final = MAX_DATAGRAM - _HEADER.size

# Clients compare these texts, so they are part of the protocol.
CREATED: Final = b"Topic creation successful."
ALREADY_EXISTS: Final = b"This is already a topic."
PUBLISHED: Final = b"Publication successful."
SUBSCRIBED: Final = b"Subscription successful."
UNSUBSCRIBED: Final = b"Unsubscription successful."
NO_SUCH_TOPIC: Final = b"This topic does not exist."


class ClassicPacket(NamedTuple):
    kind: int
    sequence: int
    topic: int
    text: bytes


def fits_classic(text: bytes) -> bool:
    return len(text) <= MAX_TEXT and b"\0" not in text


def next_sequence(sequence: int) -> int:
    """Count from 1 to 255 and start again, because 0 marks a packet as not numbered."""
    return sequence % 255 + 1


def encode_classic(packet: ClassicPacket, padded: bool) -> bytes:
    data = _HEADER.pack(packet.kind, packet.sequence, packet.topic) + packet.text
    return data.ljust(MAX_DATAGRAM, b"\0") if padded else data


def classic_ack(data: bytes) -> bytes:
    return bytes([Kind.ACK]) + data[1:]


def decode_classic(data: bytes) -> ClassicPacket:
    if not _HEADER.size <= len(data) <= MAX_DATAGRAM:
        raise MalformedPacket(
            f"a classic datagram has {_HEADER.size} to {MAX_DATAGRAM} bytes, not {len(data)}"
        )
    if data[0] > Kind.MESSAGE:
        raise MalformedPacket(f"the classic dialect has no type {data[0]}")
    kind, sequence, topic = _HEADER.unpack_from(data)
    return ClassicPacket(kind, sequence, topic, data[_HEADER.size :].partition(b"\0")[0])
