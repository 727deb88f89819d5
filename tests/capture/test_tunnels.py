import struct
from random import Random

import pytest

from pubsub_udp.capture import fragments as reassembly
from pubsub_udp.capture import pcap
from tests.analysis.without_spark import report_of, without_frames
from tests.capture.building import RAW, ip_packet, udp, write_pcap
from tests.capture.reading import WHOLE, datagrams_of, payloads_of, skipped_of
from tests.capture.traffic import broker_traffic
from tests.capture.wrapping import TUNNELS, WRAPPINGS, erspan_iii, ethernet, fragments, gre, write_frames

PACKETS = [udp(b"four"), ip_packet(("2001:db8::1", 3), ("2001:db8::2", 4), b"six")]
FRAGMENTED = ["VXLAN", "VXLAN over IPv6 on Linux's port", "GRE", "IP in IPv6", "GTP-U"]


@pytest.mark.parametrize("name", WRAPPINGS)
def test_wrapped_packets_give_the_plain_captures_datagrams(tmp_path, name):
    link_type, wrap = WRAPPINGS[name]
    path = write_frames(tmp_path / "a", map(wrap, PACKETS), link_type)
    assert datagrams_of(path) == datagrams_of(write_frames(tmp_path / "plain", PACKETS, RAW))


@pytest.mark.parametrize("link_type", sorted({link_type for link_type, _ in WRAPPINGS.values()}))
def test_every_cut_or_corrupted_frame_is_accounted_for(tmp_path, link_type):
    random = Random(link_type)
    whole = [wrap(packet) for kind, wrap in WRAPPINGS.values() if kind == link_type for packet in PACKETS]
    frames = [frame[:size] for frame in whole for size in range(len(frame))]
    for frame in map(bytearray, whole * 50):
        frame[random.randrange(len(frame))] = random.choice([0, 255, random.randrange(256)])
        frames.append(bytes(frame))
    assert skipped_of(write_frames(tmp_path / "a", frames, link_type))["truncated header"]


def test_a_mix_of_tunnels_and_fragments_gives_the_plain_captures_figures(tmp_path):
    plain = [(sent.time_ns, ip_packet(*sent[1:])) for sent in broker_traffic()]
    wraps, mixed = [bytes, *TUNNELS.values()], []
    for number, (time_ns, packet) in enumerate(plain):
        for place, inner in enumerate(fragments(packet, 800, number)):
            outer = wraps[number % len(wraps)](inner)
            parts = [outer] if outer is inner else fragments(outer, 600, 2 * number + place)
            mixed += [(time_ns, part) for part in parts]
    expected = report_of(write_pcap(tmp_path / "plain", plain))
    report = report_of(write_pcap(tmp_path / "mixed", mixed), split_size=20_000)
    assert without_frames(report["links"]) == without_frames(expected["links"]) != []
    assert report["topics"] == expected["topics"]
    skipped = [{"what": "reassembled IP fragment", "frames": len(mixed) - len(plain)}]
    changed = {"path": str(tmp_path / "mixed"), "frames": len(mixed), "skipped": skipped}
    assert report["files"] == [expected["files"][0] | changed]


@pytest.mark.parametrize("name", FRAGMENTED)
def test_fragments_within_fragments_are_joined_at_any_split_size(tmp_path, name):
    payload = Random(0).randbytes(500)
    frames = [
        part
        for number, inner in enumerate(fragments(udp(payload), 240, 1))
        for part in fragments(TUNNELS[name](inner), 160, number)
    ]
    for order in (frames, frames[::-1]):
        path = write_frames(tmp_path / "a", order, RAW)
        for split_size in (150, WHOLE):
            found = [(seen.frame, seen.payload) for seen in datagrams_of(path, split_size)]
            assert found == [(len(frames), payload)]
    assert skipped_of(path, 150) == {"reassembled IP fragment": len(frames) - 1}


@pytest.mark.parametrize("seed", range(2))
def test_lost_and_repeated_fragments_of_three_depths_give_the_same_in_any_pieces(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(reassembly, "REACH", 4000)
    random = Random(seed)
    frames = [udp(random.randbytes(400)) for _ in range(15)]
    for size, wrap in ((256, gre), (200, TUNNELS["VXLAN"]), (160, bytes)):
        frames = [wrap(part) for n, packet in enumerate(frames) for part in fragments(packet, size, n % 9)]
    frames = [frame for frame in frames for _ in range(random.choices([0, 1, 2], [1, 30, 1])[0])]
    path = write_frames(tmp_path / "a", frames, RAW)
    whole = datagrams_of(path), skipped_of(path)
    assert len(whole[0]) > 3
    monkeypatch.setattr(pcap, "CHUNK_SIZE", 2000)
    for split_size in (1500, 6000):
        assert (datagrams_of(path, split_size), skipped_of(path, split_size)) == whole


@pytest.mark.parametrize("port", [2152, 4789, 6081, 8472])
def test_our_own_traffic_on_a_tunnels_port_is_read(tmp_path, port):
    payloads = [sent.payload for sent in broker_traffic()]
    # A classic MESSAGE starts as VXLAN does, and a datagram's number lies where the inner EtherType would.
    for kind in range(9):
        for topic in (1, 0x0800_0001, 0x6558_0001):
            for text in (b"", b"x", b"some words that fill an Ethernet header"):
                payloads.append(struct.pack(">BBI", kind, 0, topic) + text + bytes(100))
    for number in (0x0800, 0x0806, 0x86DD, 0x8847):
        payloads.append(struct.pack(">BBIQQIBH", 0x88, 0, 1, 0, number, 0, 0, 60) + bytes(60))
    frames = [ip_packet(("10.0.0.1", port), ("10.0.0.2", port), payload) for payload in payloads]
    assert payloads_of(write_frames(tmp_path / "a", frames, RAW)) == payloads
    assert payloads_of(write_frames(tmp_path / "b", map(TUNNELS["VXLAN"], frames), RAW)) == payloads


@pytest.mark.parametrize("wrap", [erspan_iii, lambda frame: TUNNELS["VXLAN"](frame[14:])])
def test_a_packet_that_the_mirror_cut_keeps_its_size_and_gains_no_trailer(tmp_path, wrap):
    frame = ethernet(wrap(ethernet(udp(b"abcdefgh"))[:-5])) + b"FCS!"
    assert [seen[-2:] for seen in datagrams_of(write_frames(tmp_path / "a", [frame]))] == [(8, b"abc")]
