"""This module uses Linux's UDP socket options and control messages. See udp(7), ip(7) and ipv6(7).

Python 3.11's socket module lacks most of these constants.
"""

import socket
import struct
import sys
from contextlib import suppress
from functools import cache, lru_cache
from typing import Final, NamedTuple

from pubsub_udp.transport.node import Address, Path, is_link_local, scope_of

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
PMTUDISC_PROBE: Final = 3  # The kernel never fragments, and leaves it to us to find the path's size.
SO_TIMESTAMPNS: Final = 35
CONTROL_SPACE: Final = 256
HEAP_SLACK: Final = 8 << 20
REMEMBERED_ORIGINS: Final = 8192

ControlMessage = tuple[int, int, bytes]

_IN_PKTINFO: Final = struct.Struct("=i4s4s")  # interface, local address, header's destination
_TIMESPEC: Final = struct.Struct("@ll")
_CONTROL_HEADER: Final = struct.Struct("@Nii")  # the message's size with this header, its level and its type
_TIME_SIZE: Final = _CONTROL_HEADER.size + _TIMESPEC.size
_TIME_HEADER: Final = _CONTROL_HEADER.pack(_TIME_SIZE, socket.SOL_SOCKET, SO_TIMESTAMPNS)
_IN6_PKTINFO: Final = struct.Struct("=16sI")
_EXTENDED_ERROR: Final = struct.Struct("=IBBBxII")  # error number, origin, ICMP type and code, info, data
_ERROR_MESSAGES: Final = ((socket.IPPROTO_IP, IP_RECVERR), (socket.IPPROTO_IPV6, IPV6_RECVERR))
_ORIGIN_ICMP: Final = 2
_ORIGIN_ICMP6: Final = 3
# By origin, type and code: RFC 1812, 5.2.7.1, and RFC 4443, 3.1.
_PROHIBITED: Final = {(_ORIGIN_ICMP, 3, code) for code in (9, 10, 13)} | {
    (_ORIGIN_ICMP6, 1, code) for code in (1, 5, 6)
}
_TIME_EXCEEDED: Final = {(_ORIGIN_ICMP, 11), (_ORIGIN_ICMP6, 3)}


class QueuedError(NamedTuple):
    """This is an entry of a socket's error queue."""

    number: int
    remote: Address  # where the datagram was going
    start_of_datagram: bytes
    reporter: str  # who sent the ICMP error; empty if a send on this machine failed
    mtu: int  # with EMSGSIZE
    is_prohibited: bool
    is_hop_limit: bool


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
    """Keep glibc from returning a free heap top of 128 KiB, which each burst would fault in again.

    Freeing one large block raises that bound to twice the block's size: see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(HEAP_SLACK // 2)


def split_time(control: bytes) -> tuple[bytes, bytes]:
    """Return the control message with a read's time, which the kernel puts first, and all the others."""
    if control.startswith(_TIME_HEADER):
        return control[:_TIME_SIZE], control[_TIME_SIZE:]
    return b"", control


def read_time(message: bytes) -> float:
    """Return the wall-clock time of arrival in the first result of `split_time`, or 0."""
    if not message:
        return 0.0
    time: tuple[int, int] = _TIMESPEC.unpack_from(message, len(_TIME_HEADER))
    return time[0] + time[1] / 1e9


@lru_cache(maxsize=REMEMBERED_ORIGINS)
def read_origin(address: bytes, control: bytes) -> tuple[Path, int]:
    """Return a read's path, and its segment size or 0, from its socket address and its control messages."""
    segment_size, local, start = 0, "", 0
    while start < len(control):
        size, level, kind = _CONTROL_HEADER.unpack_from(control, start)
        data = control[start + _CONTROL_HEADER.size : start + size]
        if level == socket.IPPROTO_UDP and kind == UDP_GRO:
            segment_size = int.from_bytes(data, sys.byteorder)
        elif level == socket.IPPROTO_IP and kind == IP_PKTINFO:
            local = socket.inet_ntoa(_IN_PKTINFO.unpack(data)[1])
        elif level == socket.IPPROTO_IPV6 and kind == IPV6_PKTINFO:
            local = _local_ipv6_address(data)
        start += socket.CMSG_SPACE(len(data))
    return Path(_read_address(address), local), segment_size


def _read_address(address: bytes) -> Address:
    """Return a sockaddr_in or a sockaddr_in6 as the socket module gives it."""
    family, port = int.from_bytes(address[:2], sys.byteorder), int.from_bytes(address[2:4])
    if family != socket.AF_INET6:
        return socket.inet_ntoa(address[4:8]), port
    flow, scope = int.from_bytes(address[4:8]), int.from_bytes(address[24:28], sys.byteorder)
    return socket.inet_ntop(socket.AF_INET6, address[8:24]), port, flow, scope


def write_address(family: int, address: Address) -> bytes:
    """Return the sockaddr_in or the sockaddr_in6 of a numeric address."""
    start = family.to_bytes(2, sys.byteorder) + int(address[1]).to_bytes(2)
    host = socket.inet_pton(family, address[0].partition("%")[0])
    if family == socket.AF_INET:
        return start + host + bytes(8)
    return start + bytes(4) + host + scope_of(address).to_bytes(4, sys.byteorder)


def _local_ipv6_address(packet_info: bytes) -> str:
    """Return the local address.

    A link-local one keeps its interface's index, which the kernel needs to send from it.
    """
    packed, interface = _IN6_PKTINFO.unpack(packet_info)
    host = socket.inet_ntop(socket.AF_INET6, packed)
    return f"{host}%{interface}" if is_link_local(host) else host


def packed_control(local: str) -> bytes:
    """Return the control message that sends from this local address, in the kernel's form."""
    return b"".join(
        [
            _CONTROL_HEADER.pack(socket.CMSG_LEN(len(data)), level, kind) + data
            for level, kind, data in write_control(0, local)
        ]
    )


@lru_cache(maxsize=256)
def write_control(segment_size: int, local: str) -> list[ControlMessage]:
    messages: list[ControlMessage] = []
    if segment_size:
        messages.append((socket.IPPROTO_UDP, UDP_SEGMENT, struct.pack("=H", segment_size)))
    if ":" in local:
        host, _, interface = local.partition("%")
        packet_info = _IN6_PKTINFO.pack(socket.inet_pton(socket.AF_INET6, host), int(interface or 0))
        messages.append((socket.IPPROTO_IPV6, IPV6_PKTINFO, packet_info))
    elif local:
        messages.append(
            (socket.IPPROTO_IP, IP_PKTINFO, _IN_PKTINFO.pack(0, socket.inet_aton(local), bytes(4)))
        )
    return messages


def drain_errors(sock: socket.socket) -> list[QueuedError]:
    """Empty the error queue."""
    errors = []
    with suppress(OSError):
        while True:
            data, messages, _, remote = sock.recvmsg(64, CONTROL_SPACE, socket.MSG_ERRQUEUE)
            for level, kind, detail in messages:
                if (level, kind) in _ERROR_MESSAGES:
                    errors.append(_decode_error(detail, remote, data))
    return errors


def _decode_error(detail: bytes, remote: Address, data: bytes) -> QueuedError:
    """`detail` is a sock_extended_err, followed by the socket address of whoever sent the ICMP error."""
    number, origin, kind, code, mtu, _ = _EXTENDED_ERROR.unpack_from(detail)
    offender = detail[_EXTENDED_ERROR.size :]
    reporter = _read_address(offender)[0] if origin in (_ORIGIN_ICMP, _ORIGIN_ICMP6) else ""
    is_prohibited, is_hop_limit = (origin, kind, code) in _PROHIBITED, (origin, kind) in _TIME_EXCEEDED
    return QueuedError(number, remote, data, reporter, mtu, is_prohibited, is_hop_limit)
