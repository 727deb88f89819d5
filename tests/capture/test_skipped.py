from functools import reduce

import pytest

from pubsub_udp.analysis.output.findings.limits import limit_findings
from tests.analysis.without_spark import report_of
from tests.capture.building import ETHERNET, RAW, udp
from tests.capture.reading import WHOLE, skipped_of
from tests.capture.wrapping import (
    PPP,
    RADIOTAP,
    WIFI,
    erspan_iii,
    ethernet,
    fragments,
    gre,
    ipv4,
    ipv6,
    mpls,
    radiotap,
    vxlan,
    wifi,
    write_frames,
)

PACKET, TCP = udp(bytes(100)), ipv4(6, bytes(100))
CASES = [
    ("TCP", RAW, TCP),
    ("TCP", RAW, vxlan(ethernet(TCP))),
    ("TCP", RAW, fragments(TCP, 56, 1)[1]),
    ("ICMP", RAW, ipv4(1, bytes(8) + PACKET)),
    ("ICMPv6", RAW, ipv6(58, bytes(8))),
    ("ESP", RAW, fragments(ipv6(50, bytes(100)), 56, 1)[1]),
    ("IP protocol 253", RAW, ipv4(253, b"")),
    ("ARP", ETHERNET, ethernet(bytes(28), 0x0806)),
    ("ARP", RAW, vxlan(ethernet(bytes(28), 0x0806))),
    ("EtherType 0x88b5", RAW, gre(bytes(28), 0x88B5)),
    ("LLC without an EtherType", ETHERNET, ethernet(b"\x42\x42\3" + bytes(35), 38)),
    ("PPP LCP", PPP, b"\xc0\x21\1\1\0\4"),
    ("PPP protocol 0x00fd", PPP, b"\xfd" + bytes(9)),
    ("unknown MPLS payload", ETHERNET, ethernet(mpls(b"\x10" + bytes(30)), 0x8847)),
    ("unknown ERSPAN frame type", RAW, erspan_iii(PACKET, 9 << 10)),
    ("encrypted 802.11", WIFI, wifi(PACKET, 0x4108)),
    ("802.11 management", WIFI, wifi(PACKET, 0x0080)),
    ("802.11 control", WIFI, b"\xd4" + bytes(9)),
    ("802.11 null data", WIFI, wifi(PACKET, 0x0148)[:24]),
    ("802.11 fragment", WIFI, wifi(PACKET, 0x0508)),
    ("802.11 A-MSDU", WIFI, wifi(PACKET, 0x0188, b"\x80\0")),
    ("802.11 with a bad FCS", RADIOTAP, radiotap(wifi(PACKET), 0x50)),
    ("incomplete IP fragment", RAW, fragments(PACKET, 56, 1)[0]),
    ("truncated IP fragment", RAW, fragments(PACKET, 56, 1)[1][:-1]),
    ("truncated header", RAW, PACKET[:27]),
    ("malformed header", RAW, b"\x44" + PACKET[1:]),
    ("too deep nesting", RAW, reduce(lambda packet, _: gre(packet), range(8), PACKET)),
    ("too deep nesting", ETHERNET, ethernet(mpls(PACKET, 40), 0x8847)),
]


@pytest.mark.parametrize(("what", "link_type", "frame"), CASES, ids=[case[0] for case in CASES])
def test_a_frame_without_a_datagram_is_counted_by_name(tmp_path, what, link_type, frame):
    assert skipped_of(write_frames(tmp_path / "a", [frame] * 2, link_type)) == {what: 2}


@pytest.mark.parametrize("split_size", [100, WHOLE])
def test_the_findings_name_what_was_skipped_but_not_fragments_that_were_read(tmp_path, split_size):
    others = [ipv4(protocol, bytes(8)) for protocol in (6, 6, 6, 1, 1, 2, 50, 89, 252, 253)]
    path = write_frames(tmp_path / "a", [*fragments(PACKET, 56, 1), *others], RAW)
    report = report_of(path, split_size=split_size)
    assert report["files"][0]["skipped"][0] == {"what": "TCP", "frames": 3}
    (finding,) = (finding for finding in limit_findings(report) if "skipped" in finding.headline)
    assert finding.headline.startswith("The analysis skipped 10 of 12 frames")
    assert finding.details[0].startswith("By kind: TCP (3), ICMP (2), ESP (1), ")
    assert finding.details[0].endswith("2 other kinds (2).")
