"""Linux's UDP socket options and control messages: see udp(7), ip(7) and ipv6(7).

Python 3.11's socket module lacks most of these constants.
"""

import errno
import socket
import struct
import sys
from contextlib import suppress
from functools import cache, lru_cache
from typing import Final

AVAILABLE: Final = sys.platform == "linux"

UDP_SEGMENT: Final = 103
UDP_GRO: Final = 104
IP_PKTINFO: Final = 8
IP_MTU_DISCOVER: Final = 10
IP_RECVERR: Final = 11
IPV6_MTU_DISCOVER: Final = 23
IPV6_RECVERR: Final = 25
IPV6_RECVPKTINFO: Final = 49
IPV6_PKTINFO: Final = 50
PMTUDISC_PROBE: Final = 3  # never fragment, and leave finding the path's size to us
SO_TIMESTAMPNS: Final = 35
CONTROL_SPACE: Final = 256
HEAP_SLACK: Final = 8 << 20

ControlMessage = tuple[int, int, bytes]

_IN_PKTINFO: Final = struct.Struct("=i4s4s")  # interface, local address, header's destination
_TIMESPEC: Final = struct.Struct("@ll")
_IN6_PKTINFO: Final = struct.Struct("=16sI")


def try_option(sock: socket.socket, level: int, option: int, value: int) -> bool:
    try:
        sock.setsockopt(level, option, value)
    except OSError:
        return False
    return True


def configure(sock: socket.socket, report_local_address: bool) -> None:
    try_option(sock, socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    # An IPv6 socket takes the IPv4 options too, for its IPv4 peers.
    try_option(sock, socket.IPPROTO_IP, IP_MTU_DISCOVER, PMTUDISC_PROBE)
    try_option(sock, socket.IPPROTO_IP, IP_RECVERR, 1)
    if sock.family == socket.AF_INET6:
        try_option(sock, socket.IPPROTO_IPV6, IPV6_MTU_DISCOVER, PMTUDISC_PROBE)
        try_option(sock, socket.IPPROTO_IPV6, IPV6_RECVERR, 1)
        try_option(sock, socket.IPPROTO_IPV6, IPV6_RECVPKTINFO, report_local_address)
    else:
        try_option(sock, socket.IPPROTO_IP, IP_PKTINFO, report_local_address)


@cache
def keep_heap_warm() -> None:
    """glibc gives a free heap top of 128 KiB back, and each burst would fault it in again.

    Freeing one large block raises that bound to twice the block's size: see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(HEAP_SLACK // 2)


def read_control(messages: list[ControlMessage]) -> tuple[int, str, float]:
    """A read's segment size, local address and wall-clock time of arrival; 0 or "" where there is none."""
    segment_size, local, stamp = 0, "", 0.0
    for level, kind, data in messages:
        if level == socket.SOL_SOCKET and kind == SO_TIMESTAMPNS and len(data) == _TIMESPEC.size:
            seconds, nanoseconds = _TIMESPEC.unpack(data)
            stamp = seconds + nanoseconds / 1e9
        elif level == socket.IPPROTO_UDP and kind == UDP_GRO:
            segment_size = int.from_bytes(data, sys.byteorder)
        elif level == socket.IPPROTO_IP and kind == IP_PKTINFO:
            local = socket.inet_ntoa(_IN_PKTINFO.unpack(data)[1])
        elif level == socket.IPPROTO_IPV6 and kind == IPV6_PKTINFO:
            local = socket.inet_ntop(socket.AF_INET6, _IN6_PKTINFO.unpack(data)[0])
    return segment_size, local, stamp


@lru_cache(maxsize=256)
def write_control(segment_size: int, local: str) -> list[ControlMessage]:
    messages: list[ControlMessage] = []
    if segment_size:
        messages.append((socket.IPPROTO_UDP, UDP_SEGMENT, struct.pack("=H", segment_size)))
    if ":" in local:
        packed = socket.inet_pton(socket.AF_INET6, local)
        messages.append((socket.IPPROTO_IPV6, IPV6_PKTINFO, _IN6_PKTINFO.pack(packed, 0)))
    elif local:
        messages.append(
            (socket.IPPROTO_IP, IP_PKTINFO, _IN_PKTINFO.pack(0, socket.inet_aton(local), bytes(4)))
        )
    return messages


def drain_errors(sock: socket.socket) -> list[bytes]:
    """Empties the error queue, and returns the start of each datagram that met a closed port."""
    refused = []
    with suppress(OSError):
        while True:
            data, messages, _, _ = sock.recvmsg(64, CONTROL_SPACE, socket.MSG_ERRQUEUE)
            for level, kind, detail in messages:
                is_error = (level, kind) in (
                    (socket.IPPROTO_IP, IP_RECVERR),
                    (socket.IPPROTO_IPV6, IPV6_RECVERR),
                )
                if is_error and int.from_bytes(detail[:4], sys.byteorder) == errno.ECONNREFUSED:
                    refused.append(data)
    return refused
