"""Link layers: finds the IP packets in frames."""

from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.capture.columns import Column, gather
from pubsub_udp.capture.frames import NO_LINK_TYPE, Frames


class LinkLayer(NamedTuple):
    header_size: int
    ethertype_at: int | None = None
    has_family: bool = False  # the header is an address family, in the capturing host's byte order


# By the numbers of https://www.tcpdump.org/linktypes.html
LINK_LAYERS: Final = {
    0: LinkLayer(4, has_family=True),  # BSD loopback
    1: LinkLayer(14, 12),  # Ethernet
    12: LinkLayer(0),  # raw IP, as most systems number it internally
    14: LinkLayer(0),  # and as OpenBSD does
    101: LinkLayer(0),  # raw IP
    108: LinkLayer(4, has_family=True),  # OpenBSD loopback
    113: LinkLayer(16, 14),  # Linux SLL
    228: LinkLayer(0),  # raw IPv4
    229: LinkLayer(0),  # raw IPv6
    276: LinkLayer(20, 0),  # Linux SLL2
}
_OTHER_LINKS: Final = {
    9: "PPP",
    105: "802.11",
    127: "802.11 with radiotap",
    187: "Bluetooth",
    189: "USB",
    201: "Bluetooth",
    220: "USB",
    227: "CAN",
    239: "NFLOG",
    249: "USB",
    258: "Apple PKTAP",
    288: "USB",
}

_ETHERTYPE_IPV4: Final = 0x0800
_ETHERTYPE_IPV6: Final = 0x86DD
_ETHERTYPES_VLAN: Final = (0x8100, 0x88A8, 0x9100)
_VLAN_TAG: Final = 4
_MAX_VLAN_TAGS: Final = 8
_FAMILY_IPV4: Final = 2
_FAMILIES_IPV6: Final = (10, 23, 24, 28, 30)  # Linux, Windows, NetBSD and OpenBSD, FreeBSD, macOS


def link_name(link_type: int) -> str:
    name = _OTHER_LINKS.get(link_type)
    return f"link type {link_type} ({name})" if name else f"link type {link_type}"


def link_problems(frames: Frames) -> list[str]:
    """Why some of the frames cannot be looked into."""
    return [
        "packets of an interface that the file does not describe were passed over"
        if link_type == NO_LINK_TYPE
        else f"{link_name(link_type)} is not supported; its frames were passed over"
        for link_type, _ in _by_link_type(frames)
        if link_type not in LINK_LAYERS
    ]


def find_ip(frames: Frames) -> tuple[Column, Column]:
    """Where each frame's IP header starts, and its IP version: 0 if it is not IP."""
    ip_start = frames.start.copy()
    version = np.zeros(len(ip_start), np.uint8)
    for link_type, rows in _by_link_type(frames):
        if layer := LINK_LAYERS.get(link_type):
            ip_start[rows], version[rows] = _unwrap(frames.data, frames.start[rows], layer)
    return ip_start, version


def _by_link_type(frames: Frames) -> list[tuple[int, Column | slice]]:
    types = frames.link_type
    if len(types) and (types == types[0]).all():
        return [(int(types[0]), slice(None))]
    return [(link_type, np.flatnonzero(types == link_type)) for link_type in np.unique(types).tolist()]


def _unwrap(data: Column, start: Column, layer: LinkLayer) -> tuple[Column, Column]:
    ip_start = start + layer.header_size
    if layer.ethertype_at is not None:
        ethertype = gather(data, start + layer.ethertype_at, ">u2").astype(np.uint16)
        tagged = np.flatnonzero(ethertype != _ETHERTYPE_IPV4)
        for _ in range(_MAX_VLAN_TAGS):
            tagged = tagged[np.isin(ethertype[tagged], _ETHERTYPES_VLAN)]
            if not len(tagged):
                break
            ethertype[tagged] = gather(data, ip_start[tagged] + 2, ">u2")
            ip_start[tagged] += _VLAN_TAG
        is_ipv4, is_ipv6 = ethertype == _ETHERTYPE_IPV4, ethertype == _ETHERTYPE_IPV6
    elif layer.has_family:
        family = np.minimum(gather(data, start, "<u4"), gather(data, start, ">u4"))
        is_ipv4, is_ipv6 = family == _FAMILY_IPV4, np.isin(family, _FAMILIES_IPV6)
    else:
        return ip_start, data[ip_start] >> 4
    stated = data[ip_start] >> 4
    return ip_start, stated * ((stated == 4) & is_ipv4 | (stated == 6) & is_ipv6)
