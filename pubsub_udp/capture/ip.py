"""IPv4 and IPv6: where a packet's UDP header lies, or what part of a datagram it is."""

from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.capture.columns import Column, gather, integers
from pubsub_udp.capture.fragments import Fragment
from pubsub_udp.capture.frames import Frames
from pubsub_udp.capture.link import find_ip

UDP: Final = 17
NO_IP_ID: Final = -1

_IPV4: Final = np.dtype(
    {
        "names": ["version_and_size", "length", "identification", "fragment", "protocol", "addresses"],
        "formats": ["u1", ">u2", ">u2", ">u2", "u1", (">u4", 2)],
        "offsets": [0, 2, 4, 6, 9, 12],
    }
)
_IPV4_MORE: Final = 0x2000
_IPV4_PLACE: Final = 0x1FFF  # in units of 8 bytes
_IPV4_MAPPED: Final = 0xFFFF << 32

_IPV6: Final = np.dtype(
    {
        "names": ["length", "next_header", "addresses"],
        "formats": [">u2", "u1", (">u8", 4)],
        "offsets": [4, 6, 8],
    }
)
_IPV6_EXTENSION: Final = np.dtype(
    [("next_header", "u1"), ("size", "u1"), ("fragment", ">u2"), ("identification", ">u4")]
)
_IPV6_MORE: Final = 0x0001
_IPV6_PLACE: Final = 0xFFF8
_FRAGMENT_HEADER: Final = 44
_AUTHENTICATION_HEADER: Final = 51
_HOP_BY_HOP, _ROUTING, _DESTINATION_OPTIONS = 0, 43, 60
_IS_EXTENSION: Final = np.isin(
    np.arange(256), [_HOP_BY_HOP, _ROUTING, _FRAGMENT_HEADER, _AUTHENTICATION_HEADER, _DESTINATION_OPTIONS]
)
_MAX_EXTENSIONS: Final = 16


class _Parts(NamedTuple):
    """Fragments, as columns."""

    frame: Column
    identification: Column
    protocol: Column
    place: Column
    more: Column
    start: Column
    end: Column


class IpPackets:
    """The IP headers of frames. Its columns have a row per frame."""

    def __init__(self, frames: Frames) -> None:
        self._frames = frames
        ip_start, version = find_ip(frames)
        self.udp_start = np.zeros(len(ip_start), np.int64)  # 0 without a UDP header
        self.fragments: list[tuple[int, Fragment]] = []  # each with its row, in file order

        self._ipv4_rows, self._ipv6_rows = np.flatnonzero(version == 4), np.flatnonzero(version == 6)
        self._ipv4 = gather(frames.data, ip_start[self._ipv4_rows], _IPV4)
        self._ipv6 = gather(frames.data, ip_start[self._ipv6_rows], _IPV6)
        self._read_ipv4(ip_start[self._ipv4_rows])
        self._read_ipv6(ip_start[self._ipv6_rows])
        self.fragments.sort(key=lambda found: found[0])

    def addresses(self) -> Column:
        """The halves of the source and of the destination, with IPv4 mapped into IPv6."""
        halves = np.zeros((4, len(self.udp_start)), np.uint64)
        halves[1][self._ipv4_rows] = self._ipv4["addresses"][:, 0].astype(np.uint64) | _IPV4_MAPPED
        halves[3][self._ipv4_rows] = self._ipv4["addresses"][:, 1].astype(np.uint64) | _IPV4_MAPPED
        halves[:, self._ipv6_rows] = self._ipv6["addresses"].T
        return halves

    def identifications(self) -> Column:
        """NO_IP_ID for IPv6."""
        found = np.full(len(self.udp_start), NO_IP_ID, np.int32)
        found[self._ipv4_rows] = self._ipv4["identification"]
        return found

    def _read_ipv4(self, start: Column) -> None:
        rows, heads = self._ipv4_rows, self._ipv4
        header_size = (heads["version_and_size"] & 0x0F) * 4
        is_udp = (heads["protocol"] == UDP) & (header_size >= _IPV4.itemsize)
        self.udp_start[rows] = (start + header_size) * is_udp

        chosen = np.flatnonzero(is_udp & (heads["fragment"] & (_IPV4_MORE | _IPV4_PLACE) != 0))
        heads, start = heads[chosen], start[chosen]
        place, more = (heads["fragment"] & _IPV4_PLACE) * 8, heads["fragment"] & _IPV4_MORE != 0
        span = start + header_size[chosen], start + heads["length"]
        parts = _Parts(rows[chosen], heads["identification"], heads["protocol"], place, more, *span)
        self._add_fragments(parts, heads["addresses"])

    def _read_ipv6(self, start: Column) -> None:
        rows, heads, data = self._ipv6_rows, self._ipv6, self._frames.data
        payload = start + _IPV6.itemsize
        protocol, position = skip_extensions(data, heads["next_header"], payload, self._frames.end[rows])
        self.udp_start[rows] = position * (protocol == UDP)

        chosen = np.flatnonzero((protocol == _FRAGMENT_HEADER) & (position < self._frames.end[rows]))
        rows, heads = rows[chosen], heads[chosen]
        part = gather(data, position[chosen], _IPV6_EXTENSION)
        place, more = part["fragment"] & _IPV6_PLACE, part["fragment"] & _IPV6_MORE != 0
        start, end = position[chosen] + _IPV6_EXTENSION.itemsize, payload[chosen] + heads["length"]
        protocol, position = skip_extensions(data, part["next_header"], start, self._frames.end[rows])
        self.udp_start[rows] = position * (protocol == UDP)
        parts = _Parts(rows, part["identification"], part["next_header"], place, more, start, end)
        self._add_fragments(parts, heads["addresses"])

    def _add_fragments(self, parts: _Parts, addresses: Column) -> None:
        """What a snap length has cut cannot be joined. Its first part then stands for the datagram."""
        is_cut = parts.end > self._frames.end[parts.frame]
        self.udp_start[parts.frame[~is_cut | (parts.place > 0)]] = 0
        whole = ~is_cut & (parts.start < parts.end)
        columns = [column[whole].tolist() for column in (addresses, *parts)]
        for ends, row, identification, protocol, place, more, start, end in zip(*columns, strict=True):
            offset = self._frames.data_offset + start
            fragment = Fragment(offset, (identification, *ends), protocol, place, end - start, not more)
            self.fragments.append((row, fragment))


def fixed_header_sizes(high: Column, low: Column) -> Column:
    """Return the size of the IP header, without options, that goes with each address."""
    is_ipv4 = (high == 0) & (low >> np.uint64(32) == _IPV4_MAPPED >> 32)
    return np.where(is_ipv4, np.uint8(_IPV4.itemsize), np.uint8(_IPV6.itemsize))


def skip_extensions(data: Column, protocol: Column, start: Column, end: Column) -> tuple[Column, Column]:
    """The protocol and position of what follows the IPv6 extension headers. A true fragment stops it."""
    protocol, position = protocol.copy(), start.copy()
    rows = np.arange(len(start))
    for _ in range(_MAX_EXTENSIONS):
        rows = rows[_IS_EXTENSION[protocol[rows]]]
        rows = rows[position[rows] + _IPV6_EXTENSION.itemsize <= end[rows]]
        if not len(rows):
            break
        is_part = integers(data, position[rows] + 2, ">u2") & (_IPV6_PLACE | _IPV6_MORE) != 0
        rows = rows[~(is_part & (protocol[rows] == _FRAGMENT_HEADER))]
        extension = gather(data, position[rows], _IPV6_EXTENSION)
        unit = np.select(
            [protocol[rows] == _FRAGMENT_HEADER, protocol[rows] == _AUTHENTICATION_HEADER], [0, 4], 8
        )
        position[rows] += _IPV6_EXTENSION.itemsize + extension["size"] * unit
        protocol[rows] = extension["next_header"]
    return protocol, position
