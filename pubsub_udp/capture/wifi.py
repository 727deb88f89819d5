"""Decode radiotap and IEEE 802.11 headers.

A frame check sequence needs no handling, because the IP and UDP lengths say where a datagram ends.
"""

from typing import Final

import numpy as np

from pubsub_udp.capture import protocols
from pubsub_udp.capture.columns import Column, gather, integers
from pubsub_udp.capture.protocols import Payloads

_RADIOTAP: Final = np.dtype([("version", "u1"), ("padding", "u1"), ("length", "<u2"), ("present", "<u4")])
_HAS_TSFT, _HAS_FLAGS, _HAS_MORE_BITMAPS = 1 << 0, 1 << 1, 1 << 31
_MAX_BITMAPS: Final = 32
_BAD_FCS: Final = 0x40

# These are parts of the frame control field, read as a little-endian number.
_VERSION: Final = 0x0003
_TYPE, _MANAGEMENT, _DATA = 0x000C, 0x0000, 0x0008
_NO_BODY, _QOS = 0x0040, 0x0080
_TO_AND_FROM_DS: Final = 0x0300
_MORE_FRAGMENTS, _PROTECTED, _HT_CONTROL = 0x0400, 0x4000, 0x8000

_SEQUENCE_CONTROL_AT: Final = 22
_FRAGMENT_NUMBER: Final = 0x0F
_THREE_ADDRESS_HEADER: Final = 24
_A_MSDU: Final = 0x80
_LLC_SNAP: Final = 0xAAAA0300


def radiotap(data: Column, start: Column, end: Column) -> Payloads:
    """Skip the header, and read its flags, which follow the presence bitmaps and an aligned TSFT field."""
    header = gather(data, start, _RADIOTAP)
    flags_at = np.full(len(start), _RADIOTAP.itemsize)
    rows = np.arange(len(start))
    for _ in range(_MAX_BITMAPS):
        rows = rows[gather(data, start[rows] + flags_at[rows] - 4, "<u4") & _HAS_MORE_BITMAPS != 0]
        flags_at[rows] += 4
    flags_at += (header["present"] & _HAS_TSFT != 0) * (-flags_at % 8 + 8)
    is_bad = (header["present"] & _HAS_FLAGS != 0) & (data[start + flags_at] & _BAD_FCS != 0)
    is_malformed = (header["version"] != 0) | (header["length"] < _RADIOTAP.itemsize)
    protocol = np.select(
        [is_malformed, is_bad], [protocols.MALFORMED, protocols.WIFI_BAD_FCS], protocols.WIFI
    )
    return protocol, start + header["length"]


def mac_header(data: Column, start: Column, end: Column) -> Payloads:
    """Find a data frame's body. Padding is told by where the SNAP header lies, as only radiotap flags it."""
    control = gather(data, start, "<u2")
    has_qos = control & _QOS != 0
    qos_at = start + _THREE_ADDRESS_HEADER + 6 * (control & _TO_AND_FROM_DS == _TO_AND_FROM_DS)
    body = qos_at + has_qos * np.where(control & _HT_CONTROL, 6, 2)
    padded = body + (start - body) % 4
    body = np.where(integers(data, padded, ">u4") == _LLC_SNAP, padded, body)
    is_later_fragment = data[start + _SEQUENCE_CONTROL_AT] & _FRAGMENT_NUMBER != 0
    reasons = {
        protocols.MALFORMED: control & _VERSION != 0,
        protocols.WIFI_MANAGEMENT: control & _TYPE == _MANAGEMENT,
        protocols.WIFI_CONTROL: control & _TYPE != _DATA,
        protocols.WIFI_NULL: control & _NO_BODY != 0,
        protocols.WIFI_ENCRYPTED: control & _PROTECTED != 0,
        protocols.WIFI_FRAGMENT: (control & _MORE_FRAGMENTS != 0) | is_later_fragment,
        protocols.WIFI_AGGREGATE: has_qos & (data[qos_at] & _A_MSDU != 0),
    }
    protocol = np.select(list(reasons.values()), list(reasons), protocols.LLC)
    return protocol, np.where(control & _TYPE == _DATA, body, start + 2)
