"""Wraps IP packets in tunnels and link layers, byte by byte."""

import struct
import zlib

from tests.capture.building import EPOCH_NS, ETHERNET, write_pcap

MACS = bytes.fromhex("00000c000001 00000c000002")
PPP, PPP_HDLC, PPP_ETHER, WIFI, RADIOTAP, PPP_WITH_DIRECTION = 9, 50, 51, 105, 127, 204


def write_frames(path, frames, link_type=ETHERNET, **options):
    return write_pcap(path, enumerate(frames, EPOCH_NS), link_type=link_type, **options)


def ethertype(packet):
    return 0x0800 if packet[0] >> 4 == 4 else 0x86DD


def ethernet(payload, kind=None):
    return MACS + struct.pack(">H", kind or ethertype(payload)) + payload


def ipv4(protocol, payload):
    head = struct.pack(">BBHHHBBH", 0x45, 0, 20 + len(payload), 0, 0, 64, protocol, 0)
    return head + bytes([192, 0, 2, 1, 192, 0, 2, 2]) + payload


def ipv6(protocol, payload):
    addresses = b"".join(b"\x20\x01\x0d\xb8" + host.to_bytes(12) for host in (8, 9))
    return struct.pack(">IHBB", 6 << 28, len(payload), protocol, 64) + addresses + payload


def fragments(packet, size, identification):
    """Cut a packet without options into fragments of `size` bytes of payload, if it has more."""
    is_ipv4 = packet[0] >> 4 == 4
    payload = packet[20 if is_ipv4 else 40 :]
    if len(payload) <= size:
        return [packet]
    parts = []
    for place in range(0, len(payload), size):
        piece, more = payload[place : place + size], place + size < len(payload)
        if is_ipv4:
            fields = struct.pack(">HHH", 20 + len(piece), identification, more << 13 | place // 8)
            parts.append(packet[:2] + fields + packet[8:20] + piece)
        else:
            head = packet[:4] + struct.pack(">HB", 8 + len(piece), 44) + packet[7:40]
            parts.append(head + struct.pack(">BxHI", packet[6], place | more, identification) + piece)
    return parts


def over_udp(port, payload, ip=ipv4):
    return ip(17, struct.pack(">HHHH", 55555, port, 8 + len(payload), 0) + payload)


def vxlan(frame, port=4789, flags="08000000", ip=ipv4):
    return over_udp(port, bytes.fromhex(flags + "00002a00") + frame, ip)


def geneve(payload, kind=0x6558, options=b""):
    return over_udp(6081, struct.pack(">BxHI", len(options) // 4, kind, 42 << 8) + options + payload)


def gtp_u(packet, flags=0x30, options=""):
    body = bytes.fromhex(options) + packet
    return over_udp(2152, struct.pack(">BBHI", flags, 0xFF, len(body), 7) + body)


def gre(payload, kind=None, flags=0, fields=b"", ip=ipv4):
    return ip(47, struct.pack(">HH", flags, kind or ethertype(payload)) + fields + payload)


def erspan_iii(payload, flags=0, subheader=b""):
    return gre(struct.pack(">H8xH", 0x2000, flags) + subheader + payload, 0x22EB, 0x1000, bytes(4))


def ip_in(ip, packet):
    return ip(4 if packet[0] >> 4 == 4 else 41, packet)


def mpls(payload, labels=1):
    return bytes.fromhex("00064040" * (labels - 1) + "00065140") + payload


def ppp(packet):
    return (b"\0\x21" if packet[0] >> 4 == 4 else b"\0\x57") + packet


def pppoe(payload):
    return struct.pack(">HHH", 0x1100, 1, len(payload)) + payload


def wifi(packet, control=0x0108, extra=b""):
    """`extra` holds the fourth address, the QoS and HT control fields and the padding."""
    header = struct.pack("<HH", control, 0) + MACS + MACS[:6] + b"\x10\0" + extra
    return header + bytes.fromhex("aaaa03000000") + struct.pack(">H", ethertype(packet)) + packet


def radiotap(frame, flags=0):
    """Put the flags after two presence bitmaps and a TSFT field, which needs alignment."""
    header = struct.pack("<BxHII4x", 0, 25, 0x8000_0003, 0) + b"\xff" * 8 + bytes([flags])
    return header + frame + (struct.pack("<I", zlib.crc32(frame)) if flags & 0x10 else b"")


# Each of these turns an IP packet into another.
TUNNELS = {
    "VXLAN": lambda packet: vxlan(ethernet(packet)),
    "VXLAN over IPv6 on Linux's port": lambda packet: vxlan(ethernet(packet), 8472, ip=ipv6),
    "VXLAN with a group policy": lambda packet: vxlan(ethernet(packet), flags="88000102"),
    "VXLAN with a VLAN": lambda packet: vxlan(ethernet(b"\0\7" + ethernet(packet)[12:], 0x8100)),
    "Geneve": lambda packet: geneve(ethernet(packet)),
    "Geneve with options and IP": lambda packet: geneve(packet, ethertype(packet), b"\1\x08\1\1abcd" * 31),
    "GRE": gre,
    "GRE with all fields": lambda packet: gre(packet, flags=0xB000, fields=bytes(12), ip=ipv6),
    "GRE with a route": lambda packet: gre(packet, None, 0x4000, bytes(4) + b"\x08\0\0\4abcd" + bytes(4)),
    "GRE with Ethernet": lambda packet: gre(ethernet(packet), 0x6558, 0x2000, bytes(4)),
    "PPTP": lambda packet: gre(ppp(packet), 0x880B, 0x3081, struct.pack(">H10x", len(packet) + 2)),
    "ERSPAN I": lambda packet: gre(ethernet(packet), 0x88BE),
    "ERSPAN II": lambda packet: gre(b"\x10" + bytes(7) + ethernet(packet), 0x88BE, 0x1000, bytes(4)),
    "ERSPAN III": lambda packet: erspan_iii(ethernet(packet)),
    "ERSPAN III with a subheader": lambda packet: erspan_iii(ethernet(packet), 1, b"\x0c" + bytes(7)),
    "ERSPAN III with IP": lambda packet: erspan_iii(packet, 2 << 10),
    "IP in IPv4": lambda packet: ip_in(ipv4, packet),
    "IP in IPv6": lambda packet: ip_in(ipv6, packet),
    "MPLS in IP": lambda packet: ipv4(137, mpls(packet)),
    "GTP-U": gtp_u,
    "GTP-U with a sequence number": lambda packet: gtp_u(packet, 0x32, "00010085"),
    "GTP-U with extensions": lambda packet: gtp_u(packet, 0x34, "00000085 01000940 01086800"),
    "nested": lambda packet: vxlan(ethernet(gre(gtp_u(ip_in(ipv6, packet))))),
}
# Each of these turns an IP packet into a frame of a link type.
WRAPPINGS = {
    **{name: (ETHERNET, lambda packet, wrap=wrap: ethernet(wrap(packet))) for name, wrap in TUNNELS.items()},
    "PPPoE": (ETHERNET, lambda packet: ethernet(pppoe(ppp(packet)), 0x8864)),
    "MPLS": (ETHERNET, lambda packet: ethernet(mpls(packet, 3), 0x8847)),
    "pseudowire": (ETHERNET, lambda packet: ethernet(mpls(bytes(4) + ethernet(packet)), 0x8847)),
    "pseudowire without a control word": (ETHERNET, lambda packet: ethernet(mpls(ethernet(packet)), 0x8847)),
    "PPP": (PPP, ppp),
    "PPP with a short protocol": (PPP, lambda packet: ppp(packet)[1:]),
    "PPP with address and control": (PPP, lambda packet: b"\xff\3" + ppp(packet)),
    "PPP in HDLC": (PPP_HDLC, lambda packet: b"\xff\3" + ppp(packet)),
    "Cisco HDLC": (PPP_HDLC, lambda packet: b"\x0f\0" + ethernet(packet)[12:]),
    "PPPoE alone": (PPP_ETHER, lambda packet: pppoe(ppp(packet))),
    "PPP with a direction": (PPP_WITH_DIRECTION, lambda packet: b"\1" + ppp(packet)),
    "802.11": (WIFI, wifi),
    "802.11 with QoS": (WIFI, lambda packet: wifi(packet, 0x0188, bytes(2))),
    "802.11 with HT control": (WIFI, lambda packet: wifi(packet, 0x8188, bytes(6))),
    "802.11 with four addresses": (WIFI, lambda packet: wifi(packet, 0x0388, MACS[:6] + bytes(2))),
    "radiotap without fields": (RADIOTAP, lambda packet: b"\0\0\x08\0\0\0\0\0" + wifi(packet)),
    "radiotap with an FCS": (RADIOTAP, lambda packet: radiotap(wifi(packet), 0x10)),
    "radiotap with padding": (RADIOTAP, lambda packet: radiotap(wifi(packet, 0x0188, bytes(4)), 0x20)),
}
