"""Provides scapy fields for a varint, and for the lists of varints in a compact ACK."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from scapy.fields import Field, PacketListField
from scapy.packet import Packet

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.varint import decode_varint, encode_varint


class VarintField(Field[int | None, int]):
    def __init__(self, name: str, default: int | None) -> None:
        super().__init__(name, default, "!Q")  # the format only sets the range of random values

    def addfield(self, pkt: Packet, s: bytes, val: int | None) -> bytes:
        if (value := int(val or 0)) < 0:
            raise ValueError(f"a varint cannot hold {value}")
        return s + encode_varint(value)

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, int]:
        value, end = decode_varint(s, 0)
        return s[end:], value


class _Pairs(PacketListField):
    def _read(self, s: bytes, count: int, before: Sequence[int], after: Sequence[int]) -> tuple[bytes, Any]:
        """Read up to `count` varints, between those that are not sent. Half a pair is left unread."""
        values, ends = list(before), [0] * (len(before) + 1)
        with suppress(IndexError, MalformedPacket):
            for _ in range(count):
                value, end = decode_varint(s, ends[-1])
                values.append(value)
                ends.append(end)
            values += after
            ends += ends[-1:] * len(after)
        pair: Any = self.cls
        first, second = (field.name for field in pair.fields_desc)
        pairs = [
            pair(**{first: one, second: other}) for one, other in zip(values[::2], values[1::2], strict=False)
        ]
        return s[ends[2 * len(pairs)] :], pairs


def _flattened(pairs: Sequence[Packet]) -> list[int]:
    return [pair.getfieldval(field.name) for pair in pairs for field in pair.fields_desc]


def _from_head(ack: Packet, name: str) -> int:
    return int(ack.underlayer.getfieldval(name) or 0) if ack.underlayer else 0


def counts_of(ranges: Sequence[Packet]) -> list[int]:
    """Return the counts that a compact ACK sends for these ranges. A last 0 is left out."""
    counts = _flattened(ranges)
    return counts[:-1] if counts[-1:] == [0] else counts


class RangesField(_Pairs):
    def addfield(self, pkt: Packet, s: bytes, val: Any) -> bytes:
        return s + b"".join(map(encode_varint, counts_of(val)))

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, Any]:
        count = _from_head(pkt, "sequence")
        return self._read(s, count, [], [0] * (count % 2))


class ConfirmationsField(_Pairs):
    def addfield(self, pkt: Packet, s: bytes, val: Any) -> bytes:
        return s + b"".join(map(encode_varint, _flattened(val)[1:]))

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, Any]:
        topic = _from_head(pkt, "topic")
        return self._read(s, len(s), [topic], []) if topic and len(pkt.ranges) == pkt.range_count else (s, [])
