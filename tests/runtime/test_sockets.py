import errno
import socket
import sys

import pytest
import trio
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.utils import RawPcapReader

import pubsub_udp
from pubsub_udp import connect
from pubsub_udp.runtime import linux, offload, udp
from pubsub_udp.runtime.addresses import parse_address
from pubsub_udp.runtime.sockets import open_socket
from pubsub_udp.runtime.trio.ports import TrioUdpSocket
from pubsub_udp.runtime.trio.relay import open_relay
from pubsub_udp.sim.faults import Faults
from pubsub_udp.transport.node import Path, Transmit
from pubsub_udp.wire.datagram import decode_datagram
from pubsub_udp.wire.header import RETRANSMISSION
from tests.inspection import peer_of
from tests.traffic import numbered

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="these socket options are Linux's")
RUN = bytes(range(250)) * 10


async def round_trip(address, payloads, **options):
    async with connect(address, **options) as client:
        subscription = await client.subscribe("t")
        for payload in payloads:
            await client.publish("t", payload)
        assert [(await anext(subscription)).payload for _ in payloads] == payloads


def frames(path):
    with RawPcapReader(str(path)) as reader:
        return [(IP if data[0] >> 4 == 4 else IPv6)(data) for data, _ in reader]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a:1", ("a", 1)),
        ("[::1]:2", ("::1", 2)),
        ("host", ("host", 50003)),
        ("[::1]", ("::1", 50003)),
        (" a:1 ", ("a", 1)),
    ],
)
def test_addresses_are_read(text, expected):
    assert parse_address(text) == expected


@pytest.mark.parametrize(
    "text",
    ["", ":1", "a:", "a:b", "a:65536", "a:-1", "a:²", "::1", "[::1", "[a]:1", "[::1]2", "udp://a:1", "a b:1"],
)
def test_a_bad_address_is_named(text):
    with pytest.raises(pubsub_udp.InvalidArgument, match="bad address"):
        parse_address(text)


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "[::1]:0"])
@pytest.mark.parametrize(
    ("broker_offload", "client_offload"), [(True, True), (True, False), (False, True), (False, False)]
)
async def test_both_families_work_with_and_without_offload(listen, broker_offload, client_offload):
    async with pubsub_udp.Broker(listen, offload=broker_offload) as broker:
        await round_trip(broker.address, numbered(300, 3000), offload=client_offload)
        assert broker.status()["dropped"]["malformed"] == 0


@pytest.mark.plain_only
async def test_the_portable_path_needs_no_sendmsg(monkeypatch):
    monkeypatch.setattr(linux, "AVAILABLE", False)
    monkeypatch.setattr(socket.socket, "sendmsg", None)
    monkeypatch.setattr(socket.socket, "recvmsg", None)
    async with pubsub_udp.Broker("127.0.0.1:0") as broker:
        await round_trip(broker.address, numbered(300, 3000))


async def reads_of(sender, receiver, count):
    sender.send([Transmit(RUN, 1000, Path(receiver.address))])
    reads = []
    while len(reads) < count:
        await receiver.wait_readable()
        reads += [(data, size) for data, size, *_ in receiver.read_burst()]
        sender.send([])
    return reads


@on_linux
async def test_with_offload_a_run_is_one_send_and_one_read():
    with (
        open_socket(TrioUdpSocket, ("127.0.0.1", 0), None) as sender,
        open_socket(TrioUdpSocket, ("127.0.0.1", 0), None) as receiver,
    ):
        assert await reads_of(sender, receiver, 1) == [(RUN, 1000)]


@on_linux
@pytest.mark.parametrize("error", [errno.EIO, errno.EINVAL, errno.EMSGSIZE])
async def test_when_the_kernel_refuses_a_run_its_datagrams_go_singly(monkeypatch, error):
    def refuse(*arguments):
        raise OSError(error, "refused")

    monkeypatch.setattr(socket.socket, "sendmsg", refuse)
    with (
        open_socket(TrioUdpSocket, ("127.0.0.1", 0), None) as sender,
        open_socket(TrioUdpSocket, ("127.0.0.1", 0), None) as receiver,
    ):
        assert await reads_of(sender, receiver, 3) == [
            (RUN[:1000], 1000),
            (RUN[1000:2000], 1000),
            (RUN[2000:], 500),
        ]


@on_linux
async def test_offload_is_off_only_for_the_path_and_size_that_were_refused_and_only_for_a_while(monkeypatch):
    def sendmsg(self, buffers, control, flags, remote):
        offloaded.append(remote)
        if remote == narrow.address and len(buffers[0]) == len(RUN):
            raise OSError(errno.EMSGSIZE, "refused")

    def is_offloaded(receiver, data=RUN, segment_size=1000):
        offloaded.clear()
        sender.send([Transmit(data, segment_size, Path(receiver.address))])
        return bool(offloaded)

    here, offloaded = ("127.0.0.1", 0), []
    monkeypatch.setattr(socket.socket, "sendmsg", sendmsg)
    with (
        open_socket(TrioUdpSocket, here, None) as sender,
        open_socket(TrioUdpSocket, here, None) as narrow,
        open_socket(TrioUdpSocket, here, None) as wide,
    ):
        assert is_offloaded(narrow) and not is_offloaded(narrow)
        assert is_offloaded(wide) and is_offloaded(narrow, RUN[:1600], 800)
        later = udp.monotonic() + offload.RETRY_AFTER
        monkeypatch.setattr(udp, "monotonic", lambda: later)
        assert is_offloaded(narrow)
        assert sender.take_refused() == []


@on_linux
@pytest.mark.parametrize(
    ("bound", "host", "local"),
    [
        ("127.0.0.1", "127.0.0.1", ""),
        ("0.0.0.0", "127.0.0.1", "127.0.0.3"),
        ("::", "::1", "::1"),
        ("::", "::ffff:127.0.0.1", "::ffff:127.0.0.3"),
    ],
)
async def test_without_offload_a_run_needs_no_send_for_each_datagram_and_is_read_as_one(
    monkeypatch, bound, host, local
):
    monkeypatch.setattr(socket.socket, "sendto", None)
    monkeypatch.setattr(socket.socket, "sendmsg", None)
    run = bytes(range(250)) * 250
    with (
        open_socket(TrioUdpSocket, (bound, 0), None, offload=False) as sender,
        open_socket(TrioUdpSocket, (bound, 0), None, offload=False) as receiver,
    ):
        sender.send([Transmit(run, 1400, Path((host, *receiver.address[1:]), local))])
        await receiver.wait_readable()
        ((data, size, path, _),) = receiver.read_burst()
        assert (data, size) == (run, 1400)
        assert path == Path((local or host, *sender.address[1:]), host if local else "")


@on_linux
async def test_a_run_to_a_closed_port_without_offload_reports_that():
    with open_socket(TrioUdpSocket, ("127.0.0.1", 0), None) as closed:
        path = Path(closed.address)
    with open_socket(TrioUdpSocket, ("127.0.0.1", 0), None, offload=False) as sender:
        sender.send([Transmit(RUN, 1000, path)])
        assert sender.read_burst() == []
        assert sender.take_refused() == [RUN[start : start + 64] for start in (0, 1000, 2000)]


def test_refusals_of_offload_take_bounded_memory():
    refusals = offload.OffloadRefusals()
    for port in range(3 * offload.MAX_REFUSALS):
        refusals.add(("10.0.0.1", port), 1400, 0.0)
    assert len(refusals) == offload.MAX_REFUSALS
    assert refusals.holds(("10.0.0.1", port), 1400, 1.0) and not refusals.holds(("10.0.0.1", 0), 1400, 1.0)


@on_linux
async def test_full_datagrams_that_come_singly_are_read_together_but_never_across_senders_or_sizes():
    here = ("127.0.0.1", 0)
    with (
        open_socket(TrioUdpSocket, here, None) as one,
        open_socket(TrioUdpSocket, here, None) as other,
        open_socket(TrioUdpSocket, here, None) as receiver,
    ):
        for sender, sizes in ((one, [1300, 1300, 20, 1300, 1400, 1400]), (other, [1400, 0, 9])):
            sender.send([Transmit.single(bytes(size), Path(receiver.address)) for size in sizes])
        await receiver.wait_readable()
        reads = [
            (len(data), size, path.remote == one.address) for data, size, path, _ in receiver.read_burst()
        ]
    assert reads[:3] == [(2620, 1300, True), (1300, 1300, True), (2800, 1400, True)]
    assert reads[3:] == [(1400, 1400, False), (0, 0, False), (9, 9, False)]


async def test_a_full_send_buffer_delays_datagrams_and_loses_none(monkeypatch):
    def full(*arguments):
        raise BlockingIOError(errno.EAGAIN, "full")

    with (
        open_socket(TrioUdpSocket, ("127.0.0.1", 0), None) as sender,
        open_socket(TrioUdpSocket, ("127.0.0.1", 0), None, offload=False) as receiver,
    ):
        with monkeypatch.context() as patch:
            patch.setattr(socket.socket, "sendto", full)
            sender.send([Transmit.single(data, Path(receiver.address)) for data in (b"1", b"2")])
        assert b"".join(data for data, _ in await reads_of(sender, receiver, 5)) == b"12" + RUN


@on_linux
@pytest.mark.parametrize("classic", [False, True])
@pytest.mark.parametrize("wildcard", ["0.0.0.0", "[::]"])
async def test_m5_a_broker_on_a_wildcard_address_replies_from_the_one_it_was_called_on(
    wildcard, classic, tmp_path
):
    async with pubsub_udp.Broker(f"{wildcard}:0", open=True, classic=classic) as broker:
        port = parse_address(broker.address)[1]
        async with connect(f"127.0.0.2:{port}", classic=classic, pcap=tmp_path / "c.pcap") as client:
            await client.publish("t", b"x" * 1000)
    assert {frame.src for frame in frames(tmp_path / "c.pcap") if frame.sport == port} == {"127.0.0.2"}


async def test_an_address_beyond_loopback_must_be_asked_for():
    with pytest.raises(pubsub_udp.InvalidArgument, match="--open"):
        async with pubsub_udp.Broker("0.0.0.0:0"):
            pass


async def test_m1_streams_go_on_when_a_nat_gives_the_client_new_ports(broker):
    async with open_relay("127.0.0.1:0", broker.address, Faults()) as relay, connect(relay.address) as client:
        subscription, addresses = await client.subscribe("t"), set()
        for _ in range(3):
            for position, payload in enumerate(numbered(200, 500)):
                await client.publish("t", payload)
                if position == 100:
                    relay.rebind()
            assert [(await anext(subscription)).payload for _ in range(200)] == numbered(200, 500)
            addresses.add(broker.status()["clients"][0]["address"])
    assert len(addresses) == 3


@pytest.mark.parametrize("offload", [True, False])
async def test_m8_six_megabytes_pass_receive_buffers_of_64_kib_without_a_storm(tmp_path, offload):
    options = {"receive_buffer": 64 << 10, "offload": offload}
    async with pubsub_udp.Broker("127.0.0.1:0", pcap=tmp_path / "b.pcap", **options) as broker:
        await round_trip(broker.address, [RUN * 2400], **options)
    with RawPcapReader(str(tmp_path / "b.pcap")) as reader:
        flags = [decode_datagram(data[28:]).packets[-1].flags for data, _ in reader]
    assert len(flags) > 2 * 6_000_000 / 1400
    assert sum(bool(each & RETRANSMISSION) for each in flags) < 0.03 * len(flags)


async def test_m9_a_path_that_drops_datagrams_over_1232_bytes(broker):
    async with open_relay("127.0.0.1:0", broker.address, Faults(mtu=1232)) as relay:
        await round_trip(relay.address, numbered(100, 5000))


async def test_junk_on_the_brokers_port_is_counted(broker):
    junk = [b"", b"\x85", b"\x85" * 100, b"\x7f" * 6, b"\x05" * 1401, b"\x85" * 60_000]
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        for data in junk:
            sock.sendto(data, parse_address(broker.address))
    await round_trip(broker.address, [b"x"])
    assert broker.status()["dropped"]["malformed"] == len(junk)


@on_linux
async def test_the_broker_learns_of_a_closed_port_from_icmp(broker):
    async with (
        open_relay("127.0.0.1:0", broker.address, Faults()) as relay,
        connect(relay.address, keepalive=600) as far,
    ):
        await far.subscribe("t")
        relay.to_target.cut = True
        relay.rebind()
        async with connect(broker.address) as near:
            while not peer_of(broker._node, far.name).unreachable:
                await near.publish("t", b"x")
                await trio.sleep(0.01)


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "[::1]:0"])
async def test_both_ends_record_the_same_datagrams_with_valid_checksums(listen, tmp_path):
    async with pubsub_udp.Broker(listen, pcap=tmp_path / "b.pcap") as broker:
        await round_trip(broker.address, [b"odd", RUN * 2], pcap=tmp_path / "c.pcap")
    at_broker, at_client = frames(tmp_path / "b.pcap"), frames(tmp_path / "c.pcap")
    assert sorted(map(bytes, at_broker)) == sorted(map(bytes, at_client))
    assert max(len(frame[UDP].payload) for frame in at_broker) == 1400
    for frame in at_broker:
        recomputed = frame.copy()
        del recomputed[UDP].chksum
        if IP in recomputed:
            del recomputed[IP].chksum
        assert bytes(recomputed) == bytes(frame)


@on_linux
async def test_a_full_disk_ends_the_capture_and_not_the_messaging(broker, caplog):
    await round_trip(broker.address, [b"x"], pcap="/dev/full")
    assert caplog.text.count("messaging goes on") == 1
