"""Link, IP and UDP framing: finds the UDP datagrams in frames."""

import ipaddress
from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.capture.columns import Column, gather, integers
from pubsub_udp.capture.frames import Frames


class LinkLayer(NamedTuple):
    header_size: int
    ethertype_at: int | None  # None where the link carries nothing but IP


# By the numbers of https://www.tcpdump.org/linktypes.html
LINK_LAYERS: Final = {
    1: LinkLayer(14, 12),  # Ethernet
    101: LinkLayer(0, None),  # raw IP
    113: LinkLayer(16, 14),  # Linux SLL
    228: LinkLayer(0, None),  # raw IPv4
    229: LinkLayer(0, None),  # raw IPv6
    276: LinkLayer(20, 0),  # Linux SLL2
}

_ETHERTYPE_IPV4: Final = 0x0800
_ETHERTYPE_IPV6: Final = 0x86DD
_PROTOCOL_UDP: Final = 17
_FRAGMENT_BITS: Final = 0x3FFF  # "more fragments", and the offset
_IPV4_MAPPED: Final = 0xFFFF << 32

_IPV4: Final = np.dtype(
    {
        "names": ["version_and_size", "fragment", "protocol", "source", "destination"],
        "formats": ["u1", ">u2", "u1", ">u4", ">u4"],
        "offsets": [0, 6, 9, 12, 16],
    }
)
_IPV6: Final = np.dtype(
    {"names": ["next_header", "addresses"], "formats": ["u1", (">u8", 4)], "offsets": [6, 8]}
)
_UDP: Final = np.dtype([("source", ">u2"), ("destination", ">u2"), ("length", ">u2"), ("checksum", ">u2")])


class Endpoints(NamedTuple):
    """Addresses as the two halves of an IPv6 address, with IPv4 mapped into it."""

    high: Column
    low: Column
    port: Column

    def text(self, row: int) -> str:
        address = ipaddress.IPv6Address(int(self.high[row]) << 64 | int(self.low[row]))
        return f"{address.ipv4_mapped or f'[{address}]'}:{self.port[row]}"


class Datagrams(NamedTuple):
    """A row per UDP header. With segmentation offload, one payload may be several datagrams end to end."""

    frame: Column  # the row in Frames
    source: Endpoints
    destination: Endpoints
    start: Column  # of the payload in Frames.data
    end: Column  # of the payload as it was sent
    captured_end: Column


def find_datagrams(frames: Frames) -> Datagrams:
    ip_start, version = _link_layer(frames)
    udp_start, addresses = _ip_layer(frames.data, ip_start, version)
    frame = np.flatnonzero((udp_start > 0) & (udp_start + _UDP.itemsize <= frames.end))
    udp = gather(frames.data, udp_start[frame], _UDP)
    sound = udp["length"] >= _UDP.itemsize
    if not sound.all():
        frame, udp = frame[sound], udp[sound]
    header = udp_start[frame]
    end = header + udp["length"]
    source_high, source_low, destination_high, destination_low = addresses.take(frame, axis=1)
    return Datagrams(
        frame,
        Endpoints(source_high, source_low, udp["source"].astype(np.uint16)),
        Endpoints(destination_high, destination_low, udp["destination"].astype(np.uint16)),
        header + _UDP.itemsize,
        end,
        np.minimum(end, frames.end[frame]),
    )


def _link_layer(frames: Frames) -> tuple[Column, Column]:
    """Where each frame's IP header starts, and its IP version: 0 if it is not IP."""
    ip_start = frames.start.copy()
    version = np.zeros(len(ip_start), np.uint8)
    for link_type, layer in LINK_LAYERS.items():
        rows = np.flatnonzero(frames.link_type == link_type)
        start = frames.start[rows]
        ip_start[rows] = start + layer.header_size
        stated = frames.data[start + layer.header_size] >> 4
        if layer.ethertype_at is not None:
            ethertype = integers(frames.data, start + layer.ethertype_at, ">u2")
            stated[ethertype != np.where(stated == 4, _ETHERTYPE_IPV4, _ETHERTYPE_IPV6)] = 0
        version[rows] = stated
    return ip_start, version


def _ip_layer(data: Column, ip_start: Column, version: Column) -> tuple[Column, Column]:
    """Where each frame's UDP header starts (0 if it has none), and the four halves of its two addresses."""
    udp_start = np.zeros(len(ip_start), np.int64)
    addresses = np.zeros((4, len(ip_start)), np.uint64)

    rows = np.flatnonzero(version == 4)
    ipv4 = gather(data, ip_start[rows], _IPV4)
    header_size = (ipv4["version_and_size"] & 0x0F) * 4
    whole_udp = (ipv4["protocol"] == _PROTOCOL_UDP) & (ipv4["fragment"] & _FRAGMENT_BITS == 0)
    udp_start[rows] = np.where(whole_udp & (header_size >= _IPV4.itemsize), ip_start[rows] + header_size, 0)
    addresses[1][rows] = ipv4["source"].astype(np.uint64) | _IPV4_MAPPED
    addresses[3][rows] = ipv4["destination"].astype(np.uint64) | _IPV4_MAPPED

    rows = np.flatnonzero(version == 6)
    ipv6 = gather(data, ip_start[rows], _IPV6)
    udp_start[rows] = np.where(ipv6["next_header"] == _PROTOCOL_UDP, ip_start[rows] + _IPV6.itemsize, 0)
    addresses[:, rows] = ipv6["addresses"].T
    return udp_start, addresses
