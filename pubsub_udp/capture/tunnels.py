"""Decode the headers of tunnels: GRE, ERSPAN, MPLS, IP-in-IP, VXLAN, Geneve and GTP-U."""

from functools import partial
from typing import Final

import numpy as np

from pubsub_udp.capture import protocols
from pubsub_udp.capture.columns import Column, gather, integers
from pubsub_udp.capture.link import fixed_header
from pubsub_udp.capture.protocols import ETHERNET, IPV4, IPV6, MALFORMED, RAW_IP, Decoder, Payloads

_MAX_EXTENSIONS: Final = 16

_GRE_CHECKSUM, _GRE_ROUTING, _GRE_KEY, _GRE_SEQUENCE = 0x8000, 0x4000, 0x2000, 0x1000
_GRE_ACKNOWLEDGEMENT: Final = 0x0080  # Only version 1, which PPTP uses, has this field.
_GRE_VERSION: Final = 0x0007

_ERSPAN_SUBHEADER: Final = 0x0001
_ERSPAN_ETHERNET, _ERSPAN_IP = 0, 2

_BOTTOM_OF_STACK: Final = 0x01
_PSEUDOWIRE_ETHERTYPES: Final = (IPV4, IPV6, 0x0806, 0x8100, 0x88A8, protocols.MPLS, protocols.PPPOE)

_VXLAN_HAS_VNI: Final = 0x08

_GTP_VERSION_AND_TYPE, _GTP_VERSION_1 = 0xF0, 0x30
_GTP_OPTIONS, _GTP_EXTENSION = 0x07, 0x04
_G_PDU: Final = 0xFF


def _gre(data: Column, start: Column, end: Column) -> Payloads:
    flags, protocol = gather(data, start, ">u2"), integers(data, start + 2, ">u2")
    version = flags & _GRE_VERSION
    payload = start + 4 + 4 * ((version == 1) & (flags & _GRE_ACKNOWLEDGEMENT != 0))
    for field in (_GRE_CHECKSUM | _GRE_ROUTING, _GRE_KEY, _GRE_SEQUENCE):
        payload += 4 * (flags & field != 0)
    # RFC 1701's source route is a list of entries, which ends with an empty one.
    rows = np.flatnonzero(flags & _GRE_ROUTING)
    for _ in range(_MAX_EXTENSIONS):
        rows = rows[payload[rows] <= end[rows]]
        size = integers(data, payload[rows] + 3, "u1")
        payload[rows] += 4 + size
        rows = rows[size > 0]
    # ERSPAN type I has no header, and only the lack of a sequence number tells it from type II.
    protocol[(protocol == protocols.ERSPAN_II) & (flags & _GRE_SEQUENCE == 0)] = ETHERNET
    protocol[rows] = protocols.TOO_DEEP
    protocol[version > 1] = MALFORMED
    return protocol, payload


def _erspan_iii(data: Column, start: Column, end: Column) -> Payloads:
    flags = gather(data, start + 10, ">u2")
    frame_type = flags >> 10 & 0x1F
    is_known = [frame_type == _ERSPAN_ETHERNET, frame_type == _ERSPAN_IP]
    protocol = np.select(is_known, [ETHERNET, RAW_IP], protocols.OTHER_ERSPAN)
    return protocol, start + 12 + 8 * (flags & _ERSPAN_SUBHEADER)


def _mpls(data: Column, start: Column, end: Column) -> Payloads:
    """Skip one label. The last does not name its payload, so the payload's first four bits have to tell."""
    payload = start + 4
    first = data[payload] >> 4
    is_ethernet, is_ethernet_later = (
        np.isin(gather(data, payload + at, ">u2"), _PSEUDOWIRE_ETHERTYPES) for at in (12, 16)
    )
    has_more = data[start + 2] & _BOTTOM_OF_STACK == 0
    has_control_word = ~has_more & (first == 0) & is_ethernet_later
    protocol = np.select(
        [has_more, first == 4, first == 6, has_control_word | is_ethernet],
        [protocols.MPLS, IPV4, IPV6, ETHERNET],
        protocols.OTHER_MPLS,
    )
    return protocol, payload + 4 * has_control_word


def _vxlan(data: Column, start: Column, end: Column) -> Payloads:
    return np.where(data[start] & _VXLAN_HAS_VNI, ETHERNET, MALFORMED), start + 8


def _geneve(data: Column, start: Column, end: Column) -> Payloads:
    first, protocol = integers(data, start, "u1"), integers(data, start + 2, ">u2")
    is_sound = (first >> 6 == 0) & np.isin(protocol, (ETHERNET, IPV4, IPV6))
    return np.where(is_sound, protocol, MALFORMED), start + 8 + 4 * (first & 0x3F)


def _gtp_u(data: Column, start: Column, end: Column) -> Payloads:
    flags = data[start]
    is_sound = (flags & _GTP_VERSION_AND_TYPE == _GTP_VERSION_1) & (data[start + 1] == _G_PDU)
    payload = start + np.where(flags & _GTP_OPTIONS, 12, 8)
    # An extension header starts with its size in words. The byte before it gives its type, or 0 for none.
    rows = np.flatnonzero(flags & _GTP_EXTENSION)
    for _ in range(_MAX_EXTENSIONS + 1):
        rows = rows[payload[rows] <= end[rows]]
        rows = rows[data[payload[rows] - 1] != 0]
        payload[rows] += 4 * integers(data, payload[rows], "u1")
    is_sound[rows] = False
    return np.where(is_sound, RAW_IP, MALFORMED), payload


DECODERS: Final[dict[int, Decoder]] = {
    protocols.IP_PROTOCOL + 4: partial(fixed_header, 0, IPV4),
    protocols.IP_PROTOCOL + 41: partial(fixed_header, 0, IPV6),
    protocols.IP_PROTOCOL + 137: _mpls,
    protocols.GRE: _gre,
    protocols.ERSPAN_II: partial(fixed_header, 8, ETHERNET),
    protocols.ERSPAN_III: _erspan_iii,
    protocols.MPLS: _mpls,
    0x8848: _mpls,  # multicast
    protocols.VXLAN: _vxlan,
    protocols.GENEVE: _geneve,
    protocols.GTP_U: _gtp_u,
}
