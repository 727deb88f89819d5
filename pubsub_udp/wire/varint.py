"""Encodes construct's `VarInt` quickly. Each byte holds seven bits, and the lowest come first (LEB128)."""

from typing import Final

from pubsub_udp.errors import MalformedPacket

MAX_VARINT: Final = (1 << 64) - 1
_ONE_BYTE: Final = [bytes([value]) for value in range(0x100)]


def encode_varint(value: int) -> bytes:
    if value < 0x80:
        return _ONE_BYTE[value]
    if value < 0x4000:
        return (value << 8 & 0x7F00 | 0x8000 | value >> 7).to_bytes(2, "big")
    return _ONE_BYTE[value & 0x7F | 0x80] + encode_varint(value >> 7)


def decode_varint(data: bytes, start: int) -> tuple[int, int]:
    """Return the value at `start` and the position after it. Raise IndexError if `data` ends inside it."""
    value = data[start]
    if value < 0x80:
        return value, start + 1
    value &= 0x7F
    for shift in range(7, 64, 7):
        start += 1
        byte = data[start]
        value |= (byte & 0x7F) << shift
        if byte < 0x80 and (shift < 63 or value <= MAX_VARINT):
            return value, start + 1
    raise MalformedPacket("an integer has more than 64 bits")
