"""What the fuzzer feeds, and inputs to start from. A target raises only if it has found a fault."""

import gzip
import struct
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from pubsub_udp.analysis.decoding.reader import SplitReader
from pubsub_udp.capture.files import inspect
from pubsub_udp.capture.splits import plan_splits, survey
from pubsub_udp.errors import CaptureError, InvalidArgument, MalformedPacket
from pubsub_udp.matching.filter_syntax import parse_filter, parse_written_filter
from pubsub_udp.sim.applications import SimulatedClient
from pubsub_udp.sim.network import Sent
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.transport.noise import TransportCipher
from pubsub_udp.transport.records import Record, RecordQueue
from pubsub_udp.wire.classic import decode_classic
from pubsub_udp.wire.control import CREATION, Creation
from pubsub_udp.wire.datagram import decode_datagram, may_be_sequenced, segments
from pubsub_udp.wire.describe import describe_packet
from pubsub_udp.wire.header import SEQUENCED
from pubsub_udp.wire.packet import Packet
from pubsub_udp.wire.runs import encode_run, find_runs
from pubsub_udp.wire.sealing import seal, unseal
from tests.capture.building import ETHERNET, SLL, Blocks, ip_packet, pcap_bytes, pcapng_bytes

BROKER = ("b", 50003)
STRANGER, FROM_CLIENT, TO_CLIENT, FROM_PEER = WAYS = range(4)
_RECORD = struct.Struct(">BBH")  # type, whether it is for a topic's channel, length


def _scene() -> tuple[Overlay, SimulatedClient]:
    overlay = Overlay([("a", "b")], stores=True, history=2)
    client = overlay.client("c", "b")
    client.subscribe("t", durable="d"), client.subscribe("#", where="n > 0")
    return overlay, client


def _records(data: bytes) -> Iterator[tuple[int, Record]]:
    position = 0
    while position + _RECORD.size <= len(data):
        kind, on_topic, length = _RECORD.unpack_from(data, position)
        position += _RECORD.size + length
        if may_be_sequenced(kind & 0x7F):
            yield on_topic & 1, Record(kind & 0x7F, data[position - length : position], 0.0)


def datagrams(data: bytes) -> None:
    for parse in (decode_classic, lambda data: unseal(data, TransportCipher(bytes(32)))):
        with suppress(MalformedPacket):
            parse(data)
    with suppress(MalformedPacket):
        datagram = decode_datagram(data)
        if len(data) <= 1384:
            again = decode_datagram(unseal(seal(data, _NoRenewal()), _NoRenewal()))
            assert [each.body for each in again.packets] == [each.body for each in datagram.packets]
        for packet in datagram.packets:
            describe_packet(packet)
    for size in (64, 512):
        singles = segments(data, size)
        for found in find_runs(data, size):
            if isinstance(found, bytes):
                assert found == next(singles)
                continue
            bodies = [decode_datagram(next(singles)).packets[0].body for _ in range(found.run_length)]
            assert found.packets[0].body == b"".join(bodies)


class _NoRenewal(TransportCipher):
    def __init__(self) -> None:
        super().__init__(bytes(32))

    def encrypt(self, number: int, text: bytes, readable: bytes) -> bytes:
        return super().encrypt(number % 1000, text, readable)

    def decrypt(self, number: int, text: bytes, readable: bytes) -> bytes:
        return super().decrypt(number % 1000, text, readable)


def nodes(data: bytes) -> None:
    """Datagrams and records, into a running broker or client. The first byte says from whom."""
    way, data = WAYS[sum(data[:1]) % len(WAYS)], data[1:]
    overlay, client = _scene()
    ours = client.node.legs.first.connection
    if way == STRANGER:
        in_connection = data[:6] + ours.id.to_bytes(8) + data[14:]
        for datagram in (data, in_connection):
            overlay.inject(datagram, client.host.address, BROKER)
            overlay.inject(datagram, BROKER, client.host.address)
    else:
        theirs = overlay.brokers["b"].listener.peers[ours.id].connection
        sender = {
            FROM_CLIENT: ours,
            TO_CLIENT: theirs,
            FROM_PEER: next(iter(overlay.brokers["a"].links.up)).connection,
        }[way]
        queue = RecordQueue()
        for on_topic, record in _records(data):
            (queue if on_topic else sender.outbound.control_queue).put(record)
        sender.outbound.wake(sender.outbound.control)
        sender.outbound.open_channel(queue, CREATION.encode(Creation("t", subscription=1)))
    overlay.run_for(0.02)
    overlay.status("b")


@cache
def _traffic() -> list[Sent]:
    overlay, sent = Overlay([("a", "b")], stores=True, history=2), []
    overlay.intercept = sent.append
    client, other = overlay.client("c", "b"), overlay.client("o", "a")
    reader = client.subscribe("t", durable="d")
    client.subscribe("#", where="n > 0", history=1)
    client.outcome(client.node.advertiser.advertise("t", "n > 0", 3, overlay.now))
    other.outcome(other.node.server.offer("x", overlay.now))
    client.node.command("x", b"y", overlay.now), client.node.leave_will("t", b"w", overlay.now)
    client.publish("t", [b"a", b"b"], attributes={"n": 1}, ttl=5), other.publish("t", [bytes(3000)], to="c")
    overlay.run_for(0.1)
    client.unsubscribe(reader), client.close()
    return sent


def datagram_seeds() -> Iterator[bytes]:
    yield from (sent.data for sent in _traffic())
    yield encode_run(1, 1, Packet(5, 1, 0, 0, 0, 0, 100, bytes(100)), 19)


def node_seeds() -> Iterator[bytes]:
    for sent in _traffic():
        yield bytes([STRANGER]) + sent.data
        way = (
            FROM_CLIENT if sent.source[0] in "co" else TO_CLIENT if sent.destination[0] in "co" else FROM_PEER
        )
        records = [each for each in decode_datagram(sent.data).packets if each.flags & SEQUENCED]
        yield bytes([way]) + b"".join(
            _RECORD.pack(each.kind, bool(each.topic), len(each.body)) + each.body for each in records
        )
    yield bytes([STRANGER, 4, 0, 0, 0, 0, 0]) + b"topic"


def filters(data: bytes) -> None:
    with suppress(InvalidArgument):
        parsed = parse_filter(data.decode(errors="surrogateescape"))
        try:
            again = parse_written_filter(str(parsed))
        except InvalidArgument as error:
            raise AssertionError("a filter's own spelling cannot be read") from error
        assert str(again) == str(parsed) and parsed.covers(again) and again.covers(parsed)
        assert not parsed.matches({"p": 1, "s": "a"}) or parsed.overlaps(again)


def filter_seeds() -> list[bytes]:
    return [
        b's = "AAPL" and p > 100',
        b"[s,=,AAPL], [t,>, +20][p,=,*]",
        b"a prefix 'x' and \"b c\" != true and p <= -1.5e3",
    ]


def captures(data: bytes) -> None:
    """The last byte picks a split size, and the frames found must not depend on it."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(data[:-1])
        file.flush()
        with suppress(CaptureError):
            counts = {
                _count_packets(file.name, size) for size in (1 << 30, len(data) // 3 + 32 + sum(data[-1:]))
            }
            assert len(counts) == 1


def _count_packets(path: str, split_size: int) -> int:
    described = inspect(path)
    splits = plan_splits([described], split_size, lambda splits: [survey(split) for split in splits])
    return sum(batch.num_rows for split in splits for batch in SplitReader(split))


def _frames() -> Iterator[tuple[int, bytes]]:
    hosts = {"a": "10.0.0.1", "b": "10.0.0.2", "c": "10.0.0.3", "o": "10.0.0.4"}
    small = [each for each in _traffic() if len(each.data) < 200][:60:4]
    for time_ns, sent in enumerate(small):
        ends = [(hosts[host], port) for host, port in (sent.source, sent.destination)]
        yield time_ns, ip_packet(*ends, sent.data)
    yield 99, ip_packet(("::1", 1), ("::2", 50003), b"\4\0\0\0\0\0topic")


def pcap_seeds() -> Iterator[bytes]:
    frames = list(_frames())
    yield pcap_bytes(frames) + b"\0"
    yield gzip.compress(pcap_bytes(frames[:3], byte_order=">", nanoseconds=False, snap_length=60)) + b"\0"
    yield (
        pcap_bytes([(time, bytes(12) + b"\x81\0\0\1\x08\0" + frame) for time, frame in frames[:3]], ETHERNET)
        + b"\1"
    )
    yield pcap_bytes([(time, bytes(14) + b"\x08\0" + frame) for time, frame in frames[:3]], SLL) + b"\2"
    yield Path("pcaps/clean.pcap").read_bytes()[:4000]


def pcapng_seeds() -> Iterator[bytes]:
    frames, blocks = list(_frames()), Blocks(">")
    yield pcapng_bytes(frames) + b"\0"
    yield pcapng_bytes(frames[:2]) + pcapng_bytes(frames[2:4], ">") + b"\1"
    odd = blocks.simple_packet(frames[0][1]) + blocks.obsolete_packet(*frames[1]) + blocks.block(4, bytes(8))
    yield blocks.section(comment=b"x") + blocks.interface(resolution=0x94, offset=7) + odd + b"\2"


TARGETS = {
    "datagrams": (datagrams, datagram_seeds),
    "nodes": (nodes, node_seeds),
    "filters": (filters, filter_seeds),
    "pcap": (captures, pcap_seeds),
    "pcapng": (captures, pcapng_seeds),
}
