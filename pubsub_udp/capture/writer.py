"""Write UDP datagrams as a pcap file: raw IP, nanosecond times, a record for each datagram."""

import struct
from functools import lru_cache
from ipaddress import ip_address
from typing import BinaryIO, Final

_FILE_HEADER: Final = struct.Struct("<IHHiIII")
_RECORD_HEADER: Final = struct.Struct("<IIII")
_IPV4_HEADER: Final = struct.Struct(">BBHHHBBH4s4s")
_IPV6_HEADER: Final = struct.Struct(">IHBB16s16s")
_UDP_HEADER: Final = struct.Struct(">HHHH")

FILE_HEADER_SIZE: Final = _FILE_HEADER.size
_NANOSECOND_MAGIC: Final = 0xA1B23C4D
_SNAP_LENGTH: Final = 262_144
_LINKTYPE_RAW: Final = 101
_UDP: Final = 17
_DONT_FRAGMENT: Final = 0x4000
_HOP_LIMIT: Final = 64

Endpoint = tuple[str, int]


class PcapWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        file.write(_FILE_HEADER.pack(_NANOSECOND_MAGIC, 2, 4, 0, 0, _SNAP_LENGTH, _LINKTYPE_RAW))

    def write(self, time_ns: int, source: Endpoint, destination: Endpoint, payload: bytes) -> None:
        packet = _ip_packet(source, destination, payload)
        self._file.write(_RECORD_HEADER.pack(*divmod(time_ns, 10**9), len(packet), len(packet)) + packet)


def record_size(source: Endpoint, payload: bytes) -> int:
    """Return how many bytes `PcapWriter.write` adds to the file for this datagram."""
    ip_header = _IPV6_HEADER if len(_packed(source[0])) == 16 else _IPV4_HEADER
    return _RECORD_HEADER.size + ip_header.size + _UDP_HEADER.size + len(payload)


def _ip_packet(source: Endpoint, destination: Endpoint, payload: bytes) -> bytes:
    sender, receiver = _packed(source[0]), _packed(destination[0])
    length = _UDP_HEADER.size + len(payload)
    pseudo_header = sender + receiver + struct.pack(">HH", _UDP, length)
    checksum = _checksum(pseudo_header + _UDP_HEADER.pack(source[1], destination[1], length, 0) + payload)
    udp = _UDP_HEADER.pack(source[1], destination[1], length, checksum or 0xFFFF) + payload
    if len(sender) == 16:
        return _IPV6_HEADER.pack(6 << 28, length, _UDP, _HOP_LIMIT, sender, receiver) + udp
    start = (0x45, 0, _IPV4_HEADER.size + length, 0, _DONT_FRAGMENT, _HOP_LIMIT, _UDP)
    checksum = _checksum(_IPV4_HEADER.pack(*start, 0, sender, receiver))
    return _IPV4_HEADER.pack(*start, checksum, sender, receiver) + udp


@lru_cache(maxsize=1024)
def _packed(host: str) -> bytes:
    return ip_address(host).packed


def _checksum(data: bytes) -> int:
    """Return the checksum of RFC 1071. A ones' complement sum of 16-bit words is the number modulo 65,535."""
    return -(int.from_bytes(data) << 8 * (len(data) % 2)) % 0xFFFF
