import struct
from pathlib import Path

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP, IPOption_NOP
from scapy.layers.inet6 import (
    IPv6,
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
    IPv6ExtHdrHopByHop,
    IPv6ExtHdrRouting,
    PadN,
)
from scapy.layers.ipsec import AH
from scapy.layers.l2 import ARP, CookedLinux, CookedLinuxV2, Dot1Q, Ether

from pubsub_udp.capture.files import inspect
from pubsub_udp.capture.pcap import Pcap
from pubsub_udp.capture.storage import open_file
from tests.capture.building import EPOCH_NS, ETHERNET, RAW, SLL, SLL2, ip_packet, pcap_bytes, write_pcap
from tests.capture.reading import datagrams_of, entry_of, payloads_of

MACS = {"src": "02:00:00:00:00:01", "dst": "02:00:00:00:00:02"}
V4 = IP(src="10.0.0.1", dst="192.168.200.2") / UDP(sport=40000, dport=50003)
V6 = IPv6(src="2001:db8::1", dst="fe80::ffff:2") / UDP(sport=1, dport=65535)
PACKET = ip_packet(("10.0.0.1", 1), ("10.0.0.2", 2), b"payload")


def read(path):
    """(time, source, destination, payload size, captured payload) of each datagram."""
    return [seen[1:] for seen in datagrams_of(path)]


def tagged(*ethertypes):
    def wrap(packet):
        types = [*ethertypes, 0x0800 if IP in packet else 0x86DD]
        frame = Ether(**MACS, type=types[0])
        for inner in types[1:]:
            frame /= Dot1Q(vlan=7, type=inner)
        return frame / packet

    return wrap


def loopback(byte_order, ipv6_family):
    return lambda packet: struct.pack(byte_order + "I", 2 if IP in packet else ipv6_family) + bytes(packet)


@pytest.mark.parametrize(
    ("link_type", "wrap"),
    [
        (RAW, lambda packet: packet),
        (ETHERNET, lambda packet: Ether(**MACS) / packet),
        (12, lambda packet: packet),
        (ETHERNET, tagged(0x8100)),
        (ETHERNET, tagged(0x88A8, 0x8100)),
        (ETHERNET, tagged(0x9100, 0x8100, 0x8100)),
        (SLL, lambda packet: CookedLinux(proto=0x8100) / Dot1Q() / packet),
        (0, loopback("<", 30)),
        (0, loopback(">", 28)),
        (108, loopback(">", 24)),
        (SLL, lambda packet: CookedLinux(proto=0x0800 if IP in packet else 0x86DD) / packet),
        (SLL2, lambda packet: CookedLinuxV2(proto=0x0800 if IP in packet else 0x86DD) / packet),
    ],
)
def test_every_link_type_gives_the_same_datagrams(tmp_path, link_type, wrap):
    frames = [(EPOCH_NS, bytes(wrap(V4 / b"four"))), (EPOCH_NS + 1, bytes(wrap(V6 / b"six")))]
    assert read(write_pcap(tmp_path / "a", frames, link_type=link_type)) == [
        (EPOCH_NS, "10.0.0.1:40000", "192.168.200.2:50003", 4, b"four"),
        (EPOCH_NS + 1, "[2001:db8::1]:1", "[fe80::ffff:2]:65535", 3, b"six"),
    ]


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize(("nanoseconds", "fraction"), [(True, 999_999_901), (False, 999_999_000)])
def test_time_is_integer_nanoseconds_also_after_2038(tmp_path, byte_order, nanoseconds, fraction):
    second = 2_200_000_000 * 10**9
    frames = [(second + 999_999_901, PACKET)]
    path = write_pcap(tmp_path / "a", frames, byte_order=byte_order, nanoseconds=nanoseconds)
    assert read(path)[0][0] == second + fraction


def test_ip_options_and_ethernet_padding_are_not_payload(tmp_path):
    packet = IP(src="10.0.0.1", dst="10.0.0.2", options=[IPOption_NOP()] * 8) / UDP() / b"x"
    frames = [(EPOCH_NS, bytes(Ether(**MACS) / packet) + b"\xff" * 9)]
    assert read(write_pcap(tmp_path / "a", frames, link_type=ETHERNET))[0][3:] == (1, b"x")


@pytest.mark.parametrize(
    "extensions",
    [
        IPv6ExtHdrHopByHop(),
        IPv6ExtHdrDestOpt(options=[PadN(optdata=bytes(250))] * 4),
        IPv6ExtHdrHopByHop() / IPv6ExtHdrRouting(addresses=["2001:db8::3"]) / IPv6ExtHdrDestOpt(),
        IPv6ExtHdrFragment(),
        AH(nh=17, payloadlen=4, icv=bytes(12)),
    ],
    ids=["hop by hop", "long options", "three", "atomic fragment", "authentication"],
)
def test_ipv6_extension_headers_are_skipped_unless_the_frame_ends_in_them(tmp_path, extensions):
    whole = bytes(IPv6(src="2001:db8::1", dst="2001:db8::2") / extensions / UDP() / b"six")
    frames = [(EPOCH_NS, whole)] + [(EPOCH_NS, whole[:size]) for size in range(len(whole) - 3)]
    assert payloads_of(write_pcap(tmp_path / "a", frames)) == [b"six"]


def test_the_busiest_ports_tell_what_a_file_holds(tmp_path):
    ports = [(40000, 53), (53, 40000), (123, 123), (40001, 53)]
    frames = [(EPOCH_NS, ip_packet(("10.0.0.1", one), ("10.0.0.2", other), b"")) for one, other in ports]
    assert entry_of(write_pcap(tmp_path / "a", frames), split_size=50)["busiest_ports"] == [
        {"port": 53, "udp_datagrams": 3},
        {"port": 123, "udp_datagrams": 1},
    ]


def test_other_traffic_and_runt_frames_are_passed_over(tmp_path):
    ip = IP(src="10.0.0.1", dst="10.0.0.2")
    others = [ip / TCP(), ip / ICMP(type=3) / V4, ARP(hwsrc=MACS["src"], psrc="10.0.0.1"), ip / UDP(len=7)]
    whole = bytes(Ether(**MACS) / V4 / b"ours")
    frames = [bytes(Ether(**MACS) / other) for other in others] + [whole[:size] for size in range(42)]
    path = write_pcap(tmp_path / "a", [(EPOCH_NS, frame) for frame in [*frames, whole]], link_type=ETHERNET)
    assert [datagram[-1] for datagram in read(path)] == [b"ours"]


def test_a_snap_length_keeps_the_size_as_sent(tmp_path):
    frames = [(EPOCH_NS, bytes(V4 / bytes(range(200))))]
    assert read(write_pcap(tmp_path / "a", frames, snap_length=40))[0][3:] == (200, bytes(range(12)))


@pytest.mark.parametrize("kept", [1, 15, 16, 30])
def test_a_cut_off_last_record_is_named_after_all_before_it(tmp_path, kept):
    whole = pcap_bytes([(EPOCH_NS, PACKET)] * 2)
    (tmp_path / "a").write_bytes(pcap_bytes([(EPOCH_NS, PACKET)] * 3)[: len(whole) + kept])
    assert entry_of(tmp_path / "a")["problem"] == f"the last record, at offset {len(whole)}, is cut off"
    assert len(read(tmp_path / "a")) == 2


def test_an_absurd_length_is_refused(tmp_path):
    (tmp_path / "a").write_bytes(pcap_bytes([]) + struct.pack("<IIII", 0, 0, 2**32 - 1, 60) + bytes(60))
    assert "offset 24 claims 4294967295 bytes" in entry_of(tmp_path / "a")["problem"]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "the file is empty"),
        (b"some text, not a capture at all", "not a packet capture"),
        (pcap_bytes([])[:10], "ends inside its pcap header"),
        (pcap_bytes([], link_type=239), "link type 239 (NFLOG) is not supported"),
        (b"BZh91AY&SY", "the bzip2 format is not supported; unpack it first"),
        (b"snoop\0\0\0" + bytes(30), "the snoop format is not supported"),
    ],
)
def test_an_unreadable_file_has_its_cause(tmp_path, content, problem):
    (tmp_path / "a.pcap").write_bytes(content)
    assert problem in inspect(str(tmp_path / "a.pcap")).problem


def test_a_missing_file_and_a_folder_have_their_causes(tmp_path):
    assert inspect(str(tmp_path / "absent")).problem == "no such file"
    assert inspect(str(tmp_path)).problem == "a folder, not a file"


def test_a_url_is_read_like_a_path(tmp_path):
    path = write_pcap(tmp_path / "a", [(EPOCH_NS, PACKET)])
    assert read(Path(path).as_uri()) == read(path) != []


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("first_second", [0, 65_530, 1_700_000_000])
def test_guessing_records_by_their_time_is_fooled_by_no_payload_or_clock(tmp_path, byte_order, first_second):
    times = [(first_second + second) * 10**9 for second in range(20)]
    inner = pcap_bytes([(times[0], b"inner")] * 3, byte_order=byte_order)[24:]
    payloads = [inner, bytes(300), b"x", b"", inner[:-1]] * 4
    data = pcap_bytes(zip(times, payloads, strict=True), byte_order=byte_order)
    (tmp_path / "a").write_bytes(data)
    with open_file(str(tmp_path / "a"), len(data)) as source:
        (frames,) = Pcap.open(source).frames(source, 24, len(data))
    assert [
        frames.data[start:end].tobytes() for start, end in zip(frames.start, frames.end, strict=True)
    ] == payloads
