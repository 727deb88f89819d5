"""These are the fuzzer's targets, and inputs to start from. A target raises only if it has found a fault."""

import gzip
import struct
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple
from functools import cache
from pathlib import Path
from typing import Any

from pubsub_udp.analysis.decoding.reader import SplitReader
from pubsub_udp.capture.files import inspect
from pubsub_udp.capture.splits import plan_splits, survey
from pubsub_udp.errors import CaptureError, InvalidArgument, MalformedPacket
from pubsub_udp.matching.filter_syntax import parse_filter, parse_written_filter
from pubsub_udp.sim.applications import SimulatedClient
from pubsub_udp.sim.network import Sent
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.noise import TransportCipher
from pubsub_udp.transport.records import Record, RecordQueue
from pubsub_udp.transport.repair_receiver import RepairReceiver
from pubsub_udp.wire import compact
from pubsub_udp.wire.abridged import Abridger, Source, expand
from pubsub_udp.wire.batch import Contents, decode_batch, encode_batch
from pubsub_udp.wire.classic import decode_classic
from pubsub_udp.wire.control import CREATION, Creation, decode_idle_probe
from pubsub_udp.wire.datagram import decode_datagram, is_compact, read_head, segments
from pubsub_udp.wire.describe import describe_packet
from pubsub_udp.wire.header import ABRIDGED, FROM_LISTENER, MAX_DATAGRAM, SEQUENCED, TAG_SIZE, TAGGED, Kind
from pubsub_udp.wire.packet import Datagram, Packet, may_be_sequenced
from pubsub_udp.wire.repair import SymbolDecoder, decode_repair, encode_repair
from pubsub_udp.wire.runs import encode_run, find_runs
from pubsub_udp.wire.sealing import seal, unseal
from pubsub_udp.wire.varint import encode_varint
from tests.capture.building import ETHERNET, SLL, Blocks, ip_packet, pcap_bytes, pcapng_bytes
from tests.wire.compact_samples import datagram as compact_datagram
from tests.wire.compact_samples import notice, record
from tools.fuzz.mqtt import mqtt_connections, mqtt_seeds

BROKER = ("b", 50003)
STRANGER, FROM_CLIENT, TO_CLIENT, FROM_PEER, IN_CONNECTION = WAYS = range(5)
# The settings of the client, and of the brokers.
LINKS: list[tuple[dict[str, Any], dict[str, Any]]] = [
    ({}, {}),
    ({"capabilities": 0}, {}),
    ({"link": "metered"}, {}),
    ({"repair": "max"}, {"repair": "max"}),
]
_RECORD = struct.Struct(">BBH")  # type, whether it is for a topic's channel, length
_DATAGRAM = struct.Struct(">BH")  # how many numbers are lost before it, length


def _overlay(link: int) -> Overlay:
    return Overlay([("a", "b")], stores=True, history=2, **LINKS[link][1])


def _subscriber(overlay: Overlay, link: int) -> SimulatedClient:
    client = overlay.client("c", "b", **LINKS[link][0])
    client.subscribe("t", durable="d"), client.subscribe("#", where="n > 0", history=1)
    return client


def _connected_network(link: int) -> tuple[Overlay, SimulatedClient, list[Connection]]:
    """Return the network, its client, and the client's and the broker's end of their connection."""
    client = _subscriber(overlay := _overlay(link), link)
    ours = client.node.pool.first.connection
    return overlay, client, [ours, overlay.brokers["b"].listener.peers[ours.id].connection]


def _records(data: bytes) -> Iterator[tuple[int, Record]]:
    position = 0
    while position + _RECORD.size <= len(data):
        kind, on_topic, length = _RECORD.unpack_from(data, position)
        position += _RECORD.size + length
        if may_be_sequenced(kind & 0x3F):
            yield on_topic & 1, Record(kind & 0x3F, data[position - length : position], 0.0)


def datagrams(data: bytes) -> None:
    for parse in (decode_classic, lambda data: unseal(data, TransportCipher(bytes(32)))):
        with suppress(MalformedPacket):
            parse(data)
    with suppress(MalformedPacket):
        _check_datagram(data, decode_datagram(data))
    _check_symbols(data)
    for size in (64, 512):
        singles = segments(data, size)
        for found in find_runs(data, size):
            if isinstance(found, bytes):
                assert found == next(singles)
                continue
            bodies = [decode_datagram(next(singles)).packets[0].body for _ in range(found.run_length)]
            assert found.packets[0].body == b"".join(bodies)


def _check_datagram(data: bytes, datagram: Datagram) -> None:
    bindings: dict[int, Source] = {0: (1, b"p")}
    for packet in datagram.packets:
        decode_idle_probe(packet.body)
        with suppress(MalformedPacket):
            batch = expand(packet.body, bindings, 2) if packet.flags & ABRIDGED else packet.body
            _check_abridging(batch)
            decode_batch(batch)
    if datagram.compact:
        RepairReceiver().receive(datagram)
        assert [data[start:end] for *_, start, end in compact.bodies(data)] == [
            packet.body for packet in datagram.packets
        ]
    for packet in datagram.packets:
        describe_packet(packet)
    is_tagged = not datagram.compact and any(packet.flags & TAGGED for packet in datagram.packets)
    if len(data) + TAG_SIZE <= MAX_DATAGRAM and not is_tagged:
        sealed = seal(data, _NoRenewal())
        with _as_fault("a sealed datagram cannot be opened"):
            assert unseal(sealed, _NoRenewal()) == data


def _check_abridging(batch: bytes) -> None:
    """The first time binds the stream, and the second uses the binding."""
    abridger, bindings = Abridger(1), dict[int, Source]()
    for _ in range(2):
        if (abridged := abridger.abridge(batch)) is not None:
            with _as_fault("an abridged batch cannot be expanded"):
                assert expand(abridged, bindings, 1) == batch


def _check_symbols(data: bytes) -> None:
    """Cut the data into four sources, lose those that its last byte picks, and recover them."""
    sources = {125 + place: data[place * place : 4 * place * place + 1] for place in range(4)}
    known = {number: source for number, source in sources.items() if not sum(data[-1:]) >> number % 4 & 1}
    decoder = SymbolDecoder()
    for number in range(130, 130 + len(sources) - len(known)):
        known |= decoder.add(number, *decode_repair(number, encode_repair(number, sources)), known)
    assert known == sources


@contextmanager
def _as_fault(what: str) -> Iterator[None]:
    try:
        yield
    except MalformedPacket as error:
        raise AssertionError(what) from error


class _NoRenewal(TransportCipher):
    def __init__(self) -> None:
        super().__init__(bytes(32))

    def encrypt(self, number: int, text: bytes, readable: bytes) -> bytes:
        return super().encrypt(number % 1000, text, readable)

    def decrypt(self, number: int, text: bytes, readable: bytes) -> bytes:
        return super().decrypt(number % 1000, text, readable)


def _in_connection(data: bytes, connection: int) -> bytes:
    """Give the first packet this connection id, or as much of it as the compact form holds."""
    if is_compact(data):
        return data[:7] + connection.to_bytes(8)[3:] + data[12:]
    return data[:6] + connection.to_bytes(8) + data[14:]


def _numbered(data: bytes, number: int) -> bytes:
    if is_compact(data):
        return data[: compact.NUMBER_AT] + encode_varint(number) + data[compact.read_first_head(data)[-1] :]
    return data[:14] + number.to_bytes(8) + data[22:]


def _send_in_connection(
    overlay: Overlay, client: SimulatedClient, ends: list[Connection], data: bytes
) -> None:
    """Send each datagram as the next one of the end that its flags name, so that the other takes it."""
    position, addresses = 0, [client.host.address, BROKER]
    while position + _DATAGRAM.size <= len(data):
        lost, length = _DATAGRAM.unpack_from(data, position)
        position += _DATAGRAM.size + length
        with suppress(MalformedPacket):
            sender = read_head(datagram := data[position - length : position])[1] & FROM_LISTENER
            number = ends[1 - sender].received.largest + 1 + lost % 4
            datagram = _numbered(_in_connection(datagram, ends[sender].id), number)
            overlay.inject(datagram, addresses[sender], addresses[1 - sender])
        overlay.run_for(0.001)


def nodes(data: bytes) -> None:
    """Feed datagrams or records to a running node. The first byte says from whom, and on what link."""
    (link, way), data = divmod(sum(data[:1]) % (len(LINKS) * len(WAYS)), len(WAYS)), data[1:]
    overlay, client, (ours, theirs) = _connected_network(link)
    if way == STRANGER:
        for datagram in (data, _in_connection(data, ours.id)):
            overlay.inject(datagram, client.host.address, BROKER)
            overlay.inject(datagram, BROKER, client.host.address)
    elif way == IN_CONNECTION:
        _send_in_connection(overlay, client, [ours, theirs], data)
    else:
        sender = {
            FROM_CLIENT: ours,
            TO_CLIENT: theirs,
            FROM_PEER: next(iter(overlay.brokers["a"].links.up)).connection,
        }[way]
        queue = RecordQueue()
        for on_topic, each in _records(data):
            (queue if on_topic else sender.outbound.control_queue).put(each)
        sender.outbound.wake(sender.outbound.control)
        sender.outbound.open_channel(queue, CREATION.encode(Creation("t", subscription=1)))
    overlay.run_for(0.02)
    overlay.status("b")


@cache
def _traffic(link: int = 0) -> list[Sent]:
    overlay, sent = _overlay(link), []
    overlay.intercept = sent.append
    client, other = _subscriber(overlay, link), overlay.client("o", "a")
    reader = client.subscribe("u")
    client.outcome(client.node.advertiser.advertise("t", "n > 0", 3, overlay.now))
    other.outcome(other.node.server.offer("x", overlay.now))
    client.node.command("x", b"y", overlay.now), client.node.leave_will("t", b"w", overlay.now)
    client.publish("t", [b"a", b"b"], attributes={"n": 1}, ttl=5), other.publish("t", [bytes(3000)], to="c")
    for payload in (b"1", b"2", bytes(300), bytes(2000)):
        overlay.run_for(0.1)
        client.publish("v", [payload]), other.publish("t", [payload], attributes={"n": 2})
    overlay.run_for(0.1)
    client.unsubscribe(reader), client.close()
    return sent


def datagram_seeds() -> Iterator[bytes]:
    for link in range(len(LINKS)):
        yield from (sent.data for sent in _traffic(link))
    yield from (seal(sent.data, _NoRenewal()) for sent in _traffic(len(LINKS) - 1) if len(sent.data) < 200)
    fragment = Packet(Kind.PUBLICATION, 1, 0, 0, 0, 0, 100, bytes(100))
    yield from (encode_run(1, 1, fragment, 19), encode_run(1, 1, fragment, 15, stamp=7))


def node_seeds() -> Iterator[bytes]:
    for link in range(len(LINKS)):
        yield from (bytes([link * len(WAYS) + way]) + data for way, data in _seeds_of(link))
    yield bytes([STRANGER, 4, 0, 0, 0, 0, 0]) + b"topic"


def _repaired_channel(link: int, sender: int) -> bytes:
    """Return a channel's start in compact datagrams, of which one is lost and a symbol recovers it."""
    ends, abridger = _connected_network(link)[2], Abridger(1)
    number, connection = (
        ends[1 - sender].received.largest + 1,
        ends[sender].id % (1 << compact.CONNECTION_BITS),
    )
    batches = [encode_batch(9, index, index - 1, b"c", Contents([bytes(60 * index)])) for index in (1, 2, 3)]
    packets = [
        record(Kind.CREATION, CREATION.encode(Creation("t", subscription=sender)), topic=9, flags=sender)
    ]
    for sequence, batch in enumerate(batches, 1):
        body = abridger.abridge(batch)
        packets.append(record(Kind.PUBLICATION, body, topic=9, sequence=sequence, flags=ABRIDGED | sender))
    *sent, lost = (
        compact_datagram(each, connection=connection, number=at) for at, each in enumerate(packets, number)
    )
    symbol = encode_repair(number + 4, {number + 3: lost})
    repair = compact_datagram(notice(Kind.REPAIR, symbol, flags=sender))
    return b"".join(_DATAGRAM.pack(data is repair, len(data)) + data for data in [*sent, repair])


def _seeds_of(link: int) -> Iterator[tuple[int, bytes]]:
    """Yield each way with its input."""
    ours = [sent.data for sent in _traffic(link) if "c" in (sent.source[0], sent.destination[0])]
    yield from ((STRANGER, data) for data in ours[::2])
    yield from ((IN_CONNECTION, _repaired_channel(link, sender)) for sender in (0, FROM_LISTENER))
    for start in range(0, len(ours), 8):
        series = (_DATAGRAM.pack(0, len(data)) + data for data in ours[start : start + 12] if len(data) < 500)
        yield IN_CONNECTION, b"".join(series)
    bindings: defaultdict[tuple[int, bool, int], dict[int, Source]] = defaultdict(dict)
    for sent in _traffic(link):
        way = (
            FROM_CLIENT if sent.source[0] in "co" else TO_CLIENT if sent.destination[0] in "co" else FROM_PEER
        )
        datagram, records = decode_datagram(sent.data), b""
        for kind, topic, _, flags, *_, body in map(astuple, datagram.packets):
            known = bindings[datagram.connection, datagram.from_listener, topic]
            whole = expand(body, known, 16) if flags & ABRIDGED else body
            records += _RECORD.pack(kind, bool(topic), len(whole)) + whole if flags & SEQUENCED else b""
        if records:
            yield way, records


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
    small = [each for link in (1, 3) for each in _traffic(link) if len(each.data) < 450][::16]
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
    "mqtt": (mqtt_connections, mqtt_seeds),
    "filters": (filters, filter_seeds),
    "pcap": (captures, pcap_seeds),
    "pcapng": (captures, pcapng_seeds),
}
