"""Decode link layers: Ethernet and its tags, Linux cooked captures, loopback, raw IP and PPP."""

from functools import partial
from typing import Final

import numpy as np

from pubsub_udp.capture import protocols, wifi
from pubsub_udp.capture.columns import Column, gather, integers
from pubsub_udp.capture.protocols import IPV4, IPV6, MALFORMED, Decoder, Payloads

_MIN_ETHERTYPE: Final = 0x0600  # A smaller value is the length of an 802.3 frame.
_SNAP_HEADERS: Final = (0xAAAA03_000000, 0xAAAA03_0000F8)  # RFC 1042 and IEEE 802.1H
_FAMILY_IPV4: Final = 2
_FAMILIES_IPV6: Final = (10, 23, 24, 28, 30)  # Linux, Windows, NetBSD and OpenBSD, FreeBSD, macOS
_HDLC_ADDRESS_AND_CONTROL: Final = 0xFF03
_CISCO_HDLC_ADDRESSES: Final = (0x0F, 0x8F)
_PPP_PAYLOADS: Final = {0x0021: IPV4, 0x0057: IPV6, 0x0281: protocols.MPLS, 0x0283: protocols.MPLS}
_PPPOE_SESSION_DATA: Final = 0x1100  # version 1, type 1 and code 0
_BY_IP_VERSION: Final = np.array([{4: IPV4, 6: IPV6}.get(version, MALFORMED) for version in range(16)])


def fixed_header(size: int, protocol: int, data: Column, start: Column, end: Column) -> Payloads:
    return np.full(len(start), protocol), start + size


def _typed_header(size: int, ethertype_at: int, data: Column, start: Column, end: Column) -> Payloads:
    protocol = integers(data, start + ethertype_at, ">u2")
    lengths = np.flatnonzero(protocol < _MIN_ETHERTYPE)
    protocol[lengths] = np.where(protocol[lengths] > 0, protocols.LLC, MALFORMED)
    return protocol, start + size


def _llc(data: Column, start: Column, end: Column) -> Payloads:
    header = gather(data, start, ">u8")
    is_snap = np.isin(header >> 16, _SNAP_HEADERS)
    ethertype = (header & 0xFFFF).astype(np.int64)
    return np.where(is_snap, ethertype, protocols.OTHER_LLC), start + np.where(is_snap, 8, 3)


def _loopback(data: Column, start: Column, end: Column) -> Payloads:
    """Read the address family in both byte orders, because it has that of the capturing host."""
    family = np.minimum(gather(data, start, "<u4"), gather(data, start, ">u4"))
    is_ip = [family == _FAMILY_IPV4, np.isin(family, _FAMILIES_IPV6)]
    return np.select(is_ip, [IPV4, IPV6], protocols.OTHER_FAMILY), start + 4


def _raw_ip(data: Column, start: Column, end: Column) -> Payloads:
    return _BY_IP_VERSION[data[start] >> 4], start


def _ppp(data: Column, start: Column, end: Column) -> Payloads:
    """Read PPP with or without HDLC's address and control. An odd first byte is a compressed protocol."""
    start = start + 2 * (gather(data, start, ">u2") == _HDLC_ADDRESS_AND_CONTROL)
    is_compressed = data[start] & 1 == 1
    number = np.where(is_compressed, data[start], integers(data, start, ">u2"))
    is_known = [number == known for known in _PPP_PAYLOADS]
    protocol = np.select(is_known, list(_PPP_PAYLOADS.values()), protocols.PPP_PROTOCOL + number)
    return protocol, start + 2 - is_compressed


def _serial_ppp(data: Column, start: Column, end: Column) -> Payloads:
    """Tell PPP from Cisco HDLC by the address, because they share a link type."""
    is_cisco = np.isin(data[start], _CISCO_HDLC_ADDRESSES)
    return np.where(is_cisco, integers(data, start + 2, ">u2"), protocols.PPP), start + 4 * is_cisco


def _pppoe(data: Column, start: Column, end: Column) -> Payloads:
    is_data = gather(data, start, ">u2") == _PPPOE_SESSION_DATA
    return np.where(is_data, protocols.PPP, MALFORMED), start + 6


_ethernet: Final = partial(_typed_header, 14, 12)

# By the numbers of https://www.tcpdump.org/linktypes.html
LINK_LAYERS: Final[dict[int, Decoder]] = {
    0: _loopback,  # BSD loopback
    1: _ethernet,
    9: _ppp,
    12: _raw_ip,  # as most systems number it internally
    14: _raw_ip,  # as OpenBSD does
    50: _serial_ppp,
    51: _pppoe,
    101: _raw_ip,
    105: wifi.mac_header,
    108: _loopback,  # OpenBSD loopback
    113: partial(_typed_header, 16, 14),  # Linux SLL
    127: wifi.radiotap,
    204: partial(fixed_header, 1, protocols.PPP),  # PPP after a direction byte
    228: _raw_ip,  # IPv4 only
    229: _raw_ip,  # IPv6 only
    276: partial(_typed_header, 20, 0),  # Linux SLL2
}
DECODERS: Final[dict[int, Decoder]] = {
    **{protocols.LINK_TYPE + link_type: decoder for link_type, decoder in LINK_LAYERS.items()},
    **dict.fromkeys([0x8100, 0x88A8, 0x9100], partial(_typed_header, 4, 2)),  # VLAN and QinQ tags
    protocols.ETHERNET: _ethernet,
    protocols.LLC: _llc,
    protocols.PPP: _ppp,
    protocols.PPPOE: _pppoe,
}
