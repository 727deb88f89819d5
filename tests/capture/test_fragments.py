from random import Random

import pytest
from scapy.layers.inet import IP, UDP, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrDestOpt, IPv6ExtHdrFragment, IPv6ExtHdrHopByHop, fragment6

from pubsub_udp.capture import fragments, pcap
from pubsub_udp.capture.splits import survey
from tests.capture.building import EPOCH_NS, pcap_bytes, pcapng_bytes, udp, write_pcap
from tests.capture.reading import WHOLE, datagrams_of, payloads_of, splits_of

PAYLOAD = Random(0).randbytes(700)


def ipv4_parts(payload=PAYLOAD, identification=1, source="10.0.0.1", size=256):
    packet = IP(src=source, dst="10.0.0.2", id=identification) / UDP(sport=1, dport=2) / payload
    return [bytes(part) for part in fragment(packet, size)]


def ipv6_parts(payload=PAYLOAD, identification=1):
    head = IPv6(src="2001:db8::1", dst="2001:db8::2") / IPv6ExtHdrHopByHop()
    packet = head / IPv6ExtHdrFragment(id=identification) / IPv6ExtHdrDestOpt() / UDP(sport=1, dport=2)
    return [bytes(part) for part in fragment6(packet / payload, 312)]


def timed(frames):
    return list(enumerate(frames, EPOCH_NS))


@pytest.mark.parametrize("split_size", [60, 400, WHOLE])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 1, 2, 0), (0, 0, 1, 1, 2)])
@pytest.mark.parametrize("parts", [ipv4_parts(), ipv6_parts()], ids=["IPv4", "IPv6"])
@pytest.mark.parametrize("encode", [pcap_bytes, pcapng_bytes])
def test_a_datagram_is_at_the_fragment_that_completes_it(tmp_path, encode, parts, order, split_size):
    (tmp_path / "a").write_bytes(encode(timed([*(parts[place] for place in order), udp(b"after")])))
    found = [(seen.frame, seen.time_ns, seen.payload) for seen in datagrams_of(tmp_path / "a", split_size)]
    last = len(order)
    assert found == [(last, EPOCH_NS + last - 1, PAYLOAD), (last + 1, EPOCH_NS + last, b"after")]


def test_datagrams_are_told_apart_by_address_and_identification_and_need_every_part(tmp_path):
    payloads = [bytes([letter]) * 700 for letter in b"abc"]
    trains = [ipv4_parts(payloads[0]), ipv4_parts(payloads[1], 2), ipv4_parts(payloads[2], source="10.0.0.9")]
    frames = [part for parts in zip(*trains, strict=True) for part in parts] + ipv4_parts(identification=3)[
        ::2
    ]
    assert payloads_of(write_pcap(tmp_path / "a", timed(frames))) == payloads


@pytest.mark.parametrize("split_size", [300, 1000, WHOLE])
def test_an_identification_may_be_used_again_at_once(tmp_path, monkeypatch, split_size):
    monkeypatch.setattr(pcap, "CHUNK_SIZE", 500)
    payloads = [bytes([number]) * 700 for number in range(8)]
    frames = [part for payload in payloads for part in ipv4_parts(payload)]
    assert payloads_of(write_pcap(tmp_path / "a", timed(frames)), split_size) == payloads


@pytest.mark.parametrize("parts", [ipv4_parts(), ipv6_parts()], ids=["IPv4", "IPv6"])
def test_under_a_snap_length_the_first_fragment_stands_for_the_datagram(tmp_path, parts):
    (seen,) = datagrams_of(write_pcap(tmp_path / "a", timed(parts), snap_length=128))
    assert (seen.frame, seen.size) == (1, len(PAYLOAD))
    assert PAYLOAD.startswith(seen.payload)


def test_a_stray_fragment_does_not_join_a_much_later_datagram(tmp_path):
    filler = [udp(bytes(60_000))] * (fragments.REACH // 60_000 + 1)
    frames = [ipv4_parts(bytes(700))[2], *filler, *ipv4_parts()]
    assert payloads_of(write_pcap(tmp_path / "a", timed(frames)))[len(filler) :] == [PAYLOAD]


@pytest.mark.parametrize("seed", range(6))
def test_lost_repeated_and_stale_fragments_give_the_same_at_any_split_size(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(fragments, "REACH", 2500)
    random = Random(seed)
    trains = [ipv4_parts(random.randbytes(300), number % 7) for number in range(14)]
    path = write_pcap(tmp_path / "a", timed(random.choice(random.choice(trains)) for _ in range(200)))
    whole = datagrams_of(path)
    assert len(whole) > 20
    for split_size in (700, 3000, 9000):
        assert datagrams_of(path, split_size) == whole


def test_a_survey_reports_only_the_fragments_near_its_edges(tmp_path, monkeypatch):
    monkeypatch.setattr(fragments, "REACH", 1000)
    frames = [part for number in range(40) for part in ipv4_parts(identification=number)]
    (split,) = splits_of(write_pcap(tmp_path / "a", timed(frames[:-1])))
    assert {part.key[0] for part in survey(split).boundary_fragments} == {0, 1, 39}
