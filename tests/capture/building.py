"""Writes capture files byte by byte, independently of the package's own writer."""

import ipaddress
import struct
from collections.abc import Iterable
from functools import cache
from pathlib import Path

ETHERNET, RAW, SLL, SLL2 = 1, 101, 113, 276
EPOCH_NS = 1_700_000_000 * 10**9


def pcap_bytes(
    frames: Iterable[tuple[int, bytes]],
    link_type: int = RAW,
    byte_order: str = "<",
    nanoseconds: bool = True,
    snap_length: int = 262_144,
) -> bytes:
    magic = 0xA1B23C4D if nanoseconds else 0xA1B2C3D4
    parts = [struct.pack(byte_order + "IHHiIII", magic, 2, 4, 0, 0, snap_length, link_type)]
    for time_ns, frame in frames:
        seconds, fraction = divmod(time_ns, 10**9)
        kept = frame[:snap_length]
        fraction = fraction if nanoseconds else fraction // 1000
        parts += [struct.pack(byte_order + "IIII", seconds, fraction, len(kept), len(frame)), kept]
    return b"".join(parts)


def write_pcap(path: Path, frames: Iterable[tuple[int, bytes]], **options) -> str:
    path.write_bytes(pcap_bytes(frames, **options))
    return str(path)


@cache
def _packed(host: str) -> bytes:
    return ipaddress.ip_address(host).packed


def ip_packet(source: tuple[str, int], destination: tuple[str, int], payload: bytes) -> bytes:
    addresses = _packed(source[0]) + _packed(destination[0])
    udp = struct.pack(">HHHH", source[1], destination[1], 8 + len(payload), 0) + payload
    if len(addresses) == 8:
        return struct.pack(">BBHHHBBH", 0x45, 0, 20 + len(udp), 0, 0x4000, 64, 17, 0) + addresses + udp
    return struct.pack(">IHBB", 6 << 28, len(udp), 17, 64) + addresses + udp


class Blocks:
    """pcapng blocks in one byte order."""

    def __init__(self, byte_order: str = "<") -> None:
        self._order = byte_order

    def block(self, kind: int, body: bytes) -> bytes:
        body = _padded(body)
        length = struct.pack(self._order + "I", len(body) + 12)
        return struct.pack(self._order + "I", kind) + length + body + length

    def section(self, version: int = 1, comment: bytes = b"") -> bytes:
        fields = struct.pack(self._order + "IHHq", 0x1A2B3C4D, version, 0, -1)
        return self.block(0x0A0D0D0A, fields + self._option(1, comment) * 2)

    def interface(self, link_type=RAW, resolution: int | None = 9, offset=0, snap_length=0) -> bytes:
        options = self._option(2, b"eth0.")
        if resolution is not None:
            options += self._option(9, bytes([resolution]))
        options += self._option(14, struct.pack(self._order + "q", offset)) + self._option(0, b"")
        return self.block(1, struct.pack(self._order + "HHI", link_type, 0, snap_length) + options)

    def packet(self, ticks: int, frame: bytes, interface: int = 0) -> bytes:
        fields = struct.pack(self._order + "5I", interface, *divmod(ticks, 1 << 32), len(frame), len(frame))
        return self.block(6, fields + _padded(frame) + self._option(1, b"a comment"))

    def obsolete_packet(self, ticks: int, frame: bytes, interface: int = 0) -> bytes:
        fields = struct.pack(self._order + "HH4I", interface, 9, *divmod(ticks, 1 << 32), *[len(frame)] * 2)
        return self.block(2, fields + frame)

    def simple_packet(self, frame: bytes, snap_length: int | None = None) -> bytes:
        return self.block(3, struct.pack(self._order + "I", len(frame)) + frame[:snap_length])

    def _option(self, code: int, value: bytes) -> bytes:
        return struct.pack(self._order + "HH", code, len(value)) + _padded(value)


def pcapng_bytes(frames: Iterable[tuple[int, bytes]], byte_order: str = "<") -> bytes:
    blocks = Blocks(byte_order)
    return blocks.section() + blocks.interface() + b"".join(blocks.packet(*frame) for frame in frames)


def udp(payload: bytes) -> bytes:
    return ip_packet(("10.0.0.1", 1), ("10.0.0.2", 2), payload)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
