"""This module numbers and names all that can come next in a frame.

A header names its payload by an EtherType, an IP protocol number, a PPP protocol or a link type. Each of
these registries has its own range here, so one column can say what lies next in every frame.
"""

from collections.abc import Callable
from typing import Final

from pubsub_udp.capture.columns import Column

# A decoder takes the buffer, the start of each header and the end of each frame. It returns the protocol and
# the start of each payload. It may read SLACK bytes past a frame's end, because its caller checks the start.
Payloads = tuple[Column, Column]
Decoder = Callable[[Column, Column, Column], Payloads]

# An EtherType is its own number, and the other registries start at these.
IP_PROTOCOL: Final = 0x1_0000
PPP_PROTOCOL: Final = 0x2_0000
_UNREGISTERED: Final = 0x3_0000
LINK_TYPE: Final = 0x4_0000
PROTOCOL_LIMIT: Final = 0x5_0000

IPV4: Final = 0x0800
IPV6: Final = 0x86DD
ETHERNET: Final = 0x6558
MPLS: Final = 0x8847
PPP: Final = 0x880B
PPPOE: Final = 0x8864
ERSPAN_II: Final = 0x88BE
ERSPAN_III: Final = 0x22EB
UDP: Final = IP_PROTOCOL + 17
GRE: Final = IP_PROTOCOL + 47
RAW_IP: Final = LINK_TYPE + 101
WIFI: Final = LINK_TYPE + 105

_NAMES: Final = {
    0x0806: "ARP",
    0x8035: "RARP",
    0x8808: "Ethernet flow control",
    0x8809: "LACP",
    0x8863: "PPPoE discovery",
    0x888E: "EAPOL",
    0x88CC: "LLDP",
    0x88E5: "MACsec",
    0x88F7: "PTP",
    IP_PROTOCOL + 1: "ICMP",
    IP_PROTOCOL + 2: "IGMP",
    IP_PROTOCOL + 6: "TCP",
    IP_PROTOCOL + 50: "ESP",
    IP_PROTOCOL + 51: "AH",
    IP_PROTOCOL + 58: "ICMPv6",
    IP_PROTOCOL + 89: "OSPF",
    IP_PROTOCOL + 103: "PIM",
    IP_PROTOCOL + 112: "VRRP",
    IP_PROTOCOL + 115: "L2TP",
    IP_PROTOCOL + 132: "SCTP",
    PPP_PROTOCOL + 0x8021: "PPP IPCP",
    PPP_PROTOCOL + 0xC021: "PPP LCP",
    LINK_TYPE - 1: "undescribed interface",
}
_UNREAD_LINKS: Final = {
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


def _unregistered(name: str) -> int:
    number = _UNREGISTERED + len(_NAMES)
    _NAMES[number] = name
    return number


VXLAN: Final = _unregistered("VXLAN")
GENEVE: Final = _unregistered("Geneve")
GTP_U: Final = _unregistered("GTP-U")
LLC: Final = _unregistered("LLC")

# The rest are reasons why a frame gives no datagram.
OTHER_LLC: Final = _unregistered("LLC without an EtherType")
OTHER_FAMILY: Final = _unregistered("loopback frame without IP")
OTHER_MPLS: Final = _unregistered("unknown MPLS payload")
OTHER_ERSPAN: Final = _unregistered("unknown ERSPAN frame type")
WIFI_MANAGEMENT: Final = _unregistered("802.11 management")
WIFI_CONTROL: Final = _unregistered("802.11 control")
WIFI_NULL: Final = _unregistered("802.11 null data")
WIFI_ENCRYPTED: Final = _unregistered("encrypted 802.11")
WIFI_AGGREGATE: Final = _unregistered("802.11 A-MSDU")
WIFI_FRAGMENT: Final = _unregistered("802.11 fragment")
WIFI_BAD_FCS: Final = _unregistered("802.11 with a bad FCS")
REASSEMBLED_FRAGMENT: Final = _unregistered("reassembled IP fragment")
INCOMPLETE_FRAGMENT: Final = _unregistered("incomplete IP fragment")
TRUNCATED_FRAGMENT: Final = _unregistered("truncated IP fragment")
TRUNCATED: Final = _unregistered("truncated header")
MALFORMED: Final = _unregistered("malformed header")
TOO_DEEP: Final = _unregistered("too deep nesting")


def protocol_name(protocol: int) -> str:
    if protocol in _NAMES:
        return _NAMES[protocol]
    if protocol >= LINK_TYPE:
        return link_name(protocol - LINK_TYPE)
    if protocol >= PPP_PROTOCOL:
        return f"PPP protocol 0x{protocol - PPP_PROTOCOL:04x}"
    if protocol >= IP_PROTOCOL:
        return f"IP protocol {protocol - IP_PROTOCOL}"
    return f"EtherType 0x{protocol:04x}"


def link_name(link_type: int) -> str:
    name = _UNREAD_LINKS.get(link_type)
    return f"link type {link_type} ({name})" if name else f"link type {link_type}"
