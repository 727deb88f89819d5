"""What goes wrong with captures in the field, on files that scapy writes."""

import gzip
import tracemalloc
from decimal import Decimal
from functools import cache
from pathlib import Path

import pytest
from scapy.layers.inet import IP, UDP, fragment
from scapy.layers.l2 import CookedLinux, CookedLinuxV2, Ether
from scapy.utils import PcapNgWriter, RawPcapWriter

from pubsub_udp.analysis.decoding.reader import SplitReader
from pubsub_udp.analysis.source import read_packets
from pubsub_udp.capture import pcap, pcapng
from pubsub_udp.scapy_layer import Classic, Windowed
from pubsub_udp.wire.classic import PUBLISHED
from pubsub_udp.wire.handshake import ALL_CAPABILITIES
from pubsub_udp.wire.header import Kind
from tests.analysis.without_spark import figures, packets_of, report_of
from tests.capture.building import EPOCH_NS, ETHERNET, RAW, SLL, SLL2, pcap_bytes, pcapng_bytes
from tests.capture.reading import splits_of
from tests.capture.traffic import MESSAGES, Sent, broker_traffic

LINK_HEADERS = {
    RAW: b"",
    ETHERNET: bytes(Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02", type=0x0800)),
    SLL: bytes(CookedLinux(proto=0x0800)),
    SLL2: bytes(CookedLinuxV2(proto=0x0800)),
}
COUNTS = ("src", "dst", "sent", "lost", "lost_before", "lost_after", "missed_by_capture", "retransmitted")


@cache
def packets(traffic):
    """Times and IP packets."""
    return [
        (time_ns, bytes(IP(src=src[0], dst=dst[0], id=number) / UDP(sport=src[1], dport=dst[1]) / payload))
        for number, (time_ns, src, dst, payload) in enumerate(traffic, 1)
    ]


def lossy():
    return packets(broker_traffic())


def write(path, frames, link_type=RAW, snap_length=65535, header=None):
    with RawPcapWriter(str(path), linktype=link_type, nano=True, snaplen=snap_length) as writer:
        writer.write_header(None)
        for time_ns, packet in frames:
            frame = (LINK_HEADERS[link_type] if header is None else header) + packet
            writer.write_packet(frame[:snap_length], *divmod(time_ns, 10**9), wirelen=len(frame))
    return str(path)


def write_pcapng(path, frames):
    with PcapNgWriter(str(path)) as writer:
        for time_ns, packet in frames:
            frame = Ether(LINK_HEADERS[ETHERNET] + packet)
            frame.time = Decimal(time_ns) / 10**9
            writer.write(frame)
    return str(path)


def findings(report):
    return report["links"], report["topics"]


def counts(report, names=COUNTS):
    """Without times and frame numbers, which depend on how a capture was taken."""
    links = [figures(link, *names) for link in report["links"]]
    return links, [figures(topic, "name", "published", "delivered") for topic in report["topics"]]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    report = report_of(write(tmp_path_factory.mktemp("plain") / "a", lossy()))
    assert counts(report)[1] == [("stock", MESSAGES, MESSAGES)]
    assert all(link["lost"] for link in report["links"])
    return report


def classic_session():
    """Three publications with the same text, of which the broker's ACK needs no repeat."""
    client, broker = ("10.0.0.2", 40000), ("10.0.0.1", 50003)
    sent = []
    for sequence in (1, 2, 0):
        for kind, text, ends in [
            (Kind.PUBLICATION, b"21", (client, broker)),
            (Kind.MESSAGE, PUBLISHED, (broker, client)),
        ]:
            time_ns = EPOCH_NS + len(sent) * 10**7
            sent.append(Sent(time_ns, *ends, bytes(Classic(type=kind, sequence=sequence, text=text))))
            ack = bytes(Classic(type=Kind.ACK, sequence=sequence, text=text))
            sent.append(Sent(time_ns + 200_000, *ends[::-1], ack))
    return tuple(sent)


@pytest.mark.parametrize("traffic", [broker_traffic, classic_session])
@pytest.mark.parametrize(
    ("link_type", "interfaces"),
    [
        (SLL2, [CookedLinuxV2(proto=0x0800, ifindex=index) for index in (2, 5)]),
        (SLL, [CookedLinux(proto=0x0800)] * 2),
    ],
    ids=["SLL2", "SLL"],
)
def test_a_packet_seen_on_two_interfaces_counts_once(tmp_path, traffic, link_type, interfaces):
    once = packets(traffic())
    headers = [bytes(interface) for interface in interfaces]
    twice = [
        (time_ns + 4000 * place, header + packet)
        for time_ns, packet in once
        for place, header in enumerate(headers)
    ]
    report = report_of(write(tmp_path / "twice", twice, link_type, header=b""))
    names = (*COUNTS, "duplicated", "reordered")
    assert counts(report, names) == counts(report_of(write(tmp_path / "once", once)), names)


def test_a_classic_packet_that_was_sent_twice_at_once_counts_twice(tmp_path):
    publication = classic_session()[-4]
    twice = packets((publication, publication._replace(time_ns=publication.time_ns + 4000)))
    assert [link["sent"] for link in report_of(write(tmp_path / "a", twice, SLL))["links"]] == [2]


def test_an_offloaded_frame_is_taken_apart(tmp_path, plain):
    offloaded = packets(broker_traffic(offload=True))
    assert max(len(packet) for _, packet in offloaded) > 4000
    assert counts(report_of(write(tmp_path / "a", offloaded))) == counts(plain)


@pytest.mark.parametrize("link_type", [ETHERNET, SLL, SLL2])
def test_every_link_type_gives_the_same_figures(tmp_path, link_type):
    expected = findings(report_of(write(tmp_path / "a", lossy())))
    assert findings(report_of(write(tmp_path / "a", lossy(), link_type))) == expected


def test_files_are_recognised_by_content_and_rotated_ones_join_up(tmp_path, plain):
    third = len(lossy()) // 3
    write_pcapng(tmp_path / "x.pcap", lossy()[:third])
    packed = Path(write(tmp_path / "x.pcap2", lossy()[third : 2 * third]))
    packed.write_bytes(gzip.compress(packed.read_bytes()))
    write(tmp_path / "x.pcap10", lossy()[2 * third :])
    report = report_of(tmp_path / "x.pcap*")
    assert [(Path(file["path"]).name, file["format"]) for file in report["files"]] == [
        ("x.pcap", "pcapng"),
        ("x.pcap2", "pcap"),
        ("x.pcap10", "pcap"),
    ]
    assert counts(report) == counts(plain)


@pytest.mark.parametrize("split_size", [9000, 1 << 30])
@pytest.mark.parametrize("writer", [write, write_pcapng])
def test_all_before_a_cut_off_record_is_analysed(tmp_path, writer, split_size):
    path = Path(writer(tmp_path / "a", lossy()[:-1]))
    offset, expected = path.stat().st_size, findings(report_of(path))
    path.write_bytes(Path(writer(path, lossy())).read_bytes()[:-9])
    report = report_of(path, split_size=split_size)
    assert findings(report) == expected
    assert report["files"][0]["problem"] == f"the last record, at offset {offset}, is cut off"


def test_a_snap_length_keeps_the_links_figures_and_leaves_names_unknown(tmp_path, plain):
    report = report_of(write(tmp_path / "a", lossy(), ETHERNET, snap_length=128))
    by_address = {link["src"] + link["dst"]: link for link in plain["links"]}
    assert len(report["links"]) == len(by_address)
    for link in report["links"]:
        whole = by_address[link["src"] + link["dst"]]
        assert figures(link, "sent", "lost", "rtt_ms") == figures(whole, "sent", "lost", "rtt_ms")
        assert link["lost_before"] in (None, whole["lost_before"])
        assert link["client"] is None
    assert report["files"][0]["udp_payload_bytes"] == plain["files"][0]["udp_payload_bytes"]


def test_packets_100_ns_apart_stay_so(tmp_path):
    ends = ("10.0.0.2", 40000), ("10.0.0.1", 50003)
    times = [EPOCH_NS + 1 + 100 * place for place in range(5)]
    heartbeats = (bytes(Windowed(type="HEARTBEAT", connection=7, number=number)) for number in range(1, 6))
    traffic = tuple(Sent(time_ns, *ends, one) for time_ns, one in zip(times, heartbeats, strict=True))
    path = write(tmp_path / "a", packets(traffic))
    assert [packet["time_ns"] for packet in packets_of(path)] == times
    assert figures(report_of(path)["files"][0], "first_ns", "last_ns") == (times[0], times[-1])


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 1)], ids=["plain", "gzip"])
@pytest.mark.parametrize("writer", [write, write_pcapng])
def test_a_capture_is_read_in_a_fraction_of_its_size(tmp_path, monkeypatch, writer, pack):
    for module in (pcap, pcapng):
        monkeypatch.setattr(module, "CHUNK_SIZE", 1 << 20)
    runs = [frame for frame in packets(broker_traffic(offload=True)) if len(frame[1]) > 4000][:5]
    path = Path(writer(tmp_path / "a", runs))
    (split,) = splits_of(path)
    list(SplitReader(split))  # pyarrow imports pandas on first use, which must not be counted
    content = path.read_bytes()
    content += content[split.start :] * 1599
    path.write_bytes(pack(content))

    reader = SplitReader(*splits_of(path))
    tracemalloc.start()
    try:
        rows = sum(batch.num_rows for batch in reader)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert rows >= reader.totals.udp_datagrams == 8000
    assert peak < len(content) / 5


def fragmented():
    return [
        (time_ns, bytes(part))
        for time_ns, packet in lossy()
        for part in ([packet] if len(packet) < 576 else fragment(IP(packet), 552))
    ]


@pytest.mark.parametrize("split_size", [2500, 1 << 30])
def test_ip_fragments_are_joined_also_across_splits(tmp_path, plain, split_size):
    parts = fragmented()
    path = write(tmp_path / "a", parts)
    report = report_of(path, split_size=split_size)
    assert counts(report, (*COUNTS, "reordered", "rtt_ms")) == counts(plain, (*COUNTS, "reordered", "rtt_ms"))
    assert figures(report["files"][0], "frames", "udp_datagrams") == (len(parts), len(lossy()))
    assert len(parts) > len(lossy())


def test_spark_hands_fragments_and_interfaces_from_split_to_split(spark, tmp_path):
    parts = fragmented()
    half = len(parts) // 2
    path = tmp_path / "a"
    path.write_bytes(Path(write_pcapng(path, parts[:half])).read_bytes() + pcapng_bytes(parts[half:], ">"))
    (tmp_path / "notes").write_text("taken on Monday")
    with pytest.warns(UserWarning, match="notes: not a packet capture"):
        rows = read_packets(spark, tmp_path, split_size=5000).select("time_ns", "number").collect()
    expected = packets_of(write(path, lossy()))
    assert sorted(map(tuple, rows)) == sorted(figures(packet, "time_ns", "number") for packet in expected)


@pytest.mark.parametrize("capabilities", [0, ALL_CAPABILITIES])
def test_a_late_start_shows_no_loss_and_topics_by_number(tmp_path, capabilities):
    clean = packets(broker_traffic(loss=0, capabilities=capabilities))
    report = report_of(write(tmp_path / "a", clean[len(clean) // 3 :]))
    assert [link["lost"] for link in report["links"]] == [0] * 4
    assert [topic["name"][:3] for topic in report["topics"]] == ["#1@"]
    assert not any(topic["undelivered"] for topic in report["topics"])


def test_packets_that_the_capture_dropped_are_not_loss(tmp_path):
    clean = packets(broker_traffic(loss=0))
    dropped = range(30, len(clean) - 60, 7)
    report = report_of(
        write(tmp_path / "a", [one for place, one in enumerate(clean) if place not in dropped])
    )
    assert [link["lost"] for link in report["links"]] == [0] * 4
    assert sum(link["missed_by_capture"] for link in report["links"]) == len(dropped)


@pytest.mark.parametrize("encode", [pcap_bytes, pcapng_bytes])
def test_tiny_splits_and_captures_as_payloads_change_nothing(tmp_path, encode):
    inner = Sent(EPOCH_NS, ("10.0.0.8", 69), ("10.0.0.9", 69), encode(lossy()[-12:]))
    frames = [frame for one in lossy()[:60] for frame in (one, *packets((inner,)))]
    (tmp_path / "a").write_bytes(encode(frames))
    report = report_of(tmp_path / "a", split_size=777)
    assert report == report_of(tmp_path / "a")
    assert report["files"][0]["frames"] == len(frames)
