"""Writes capture files byte by byte, independently of the package's own writer."""

import ipaddress
import struct
from collections.abc import Iterable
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


def ip_packet(source: tuple[str, int], destination: tuple[str, int], payload: bytes) -> bytes:
    addresses = ipaddress.ip_address(source[0]).packed + ipaddress.ip_address(destination[0]).packed
    udp = struct.pack(">HHHH", source[1], destination[1], 8 + len(payload), 0) + payload
    if len(addresses) == 8:
        return struct.pack(">BBHHHBBH", 0x45, 0, 20 + len(udp), 0, 0x4000, 64, 17, 0) + addresses + udp
    return struct.pack(">IHBB", 6 << 28, len(udp), 17, 64) + addresses + udp
