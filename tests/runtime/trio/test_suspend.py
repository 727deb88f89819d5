"""A suspend moves the boot clock and the wall clock on, while trio's clock stands still."""

import subprocess
import sys
import time

import pytest
import trio
import trio.testing
from scapy.utils import RawPcapReader

from pubsub_udp import Broker, clock, connect
from pubsub_udp.runtime import driver
from pubsub_udp.runtime.sockets import open_socket
from pubsub_udp.runtime.trio.ports import TrioUdpSocket
from pubsub_udp.runtime.trio.relay import open_relay
from pubsub_udp.sim.faults import Faults
from pubsub_udp.transport.node import Path, Transmit
from tests.processes import PATIENCE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a boot clock")


@pytest.fixture
def suspend(monkeypatch):
    """Returns a function that lets so many seconds pass at once."""
    slept = []
    monotonic, monotonic_ns, wall = clock.monotonic, clock.monotonic_ns, time.time
    for module in [each for name, each in sys.modules.items() if name.startswith("pubsub_udp.")]:
        if vars(module).get("monotonic") is monotonic:
            monkeypatch.setattr(module, "monotonic", lambda: monotonic() + sum(slept))
        if vars(module).get("monotonic_ns") is monotonic_ns:
            monkeypatch.setattr(module, "monotonic_ns", lambda: monotonic_ns() + sum(slept) * 10**9)
    monkeypatch.setattr(time, "time", lambda: wall() + sum(slept))
    return slept.append


def test_the_clock_counts_the_time_that_the_kernel_has_spent_suspended():
    in_namespace = ["unshare", "--time", "--fork", "--boottime", "1000000"]
    if subprocess.run(["env", *in_namespace, "true"], capture_output=True).returncode:
        pytest.skip("a time namespace needs root and util-linux")
    program = "from pubsub_udp.clock import *; print(min(monotonic(), monotonic_ns() / 1e9))"
    before = clock.monotonic()
    assert float(subprocess.check_output([*in_namespace, sys.executable, "-c", program])) > before + 1_000_000


async def test_a_message_whose_ttl_ran_out_during_a_suspend_is_not_delivered(suspend, broker):
    async with connect(broker.address, keepalive=600) as client:
        subscription = await client.subscribe("t")
        await client.publish("t", b"stale", ttl=300)
        await client.publish("t", b"lasting", ttl=3000)
        await client.flush()
        suspend(400)
        message = await anext(subscription)
        assert (message.payload, subscription.missed) == (b"lasting", 1)
        assert time.time() - message.time == pytest.approx(400, abs=PATIENCE)


async def test_a_datagram_that_waited_in_the_socket_through_a_suspend_keeps_its_time_of_arrival(suspend):
    with open_socket(TrioUdpSocket, ("127.0.0.1", 0), None) as sock:
        sock.send([Transmit.single(b"x", Path(sock.address))])
        await sock.wait_readable()
        suspend(1000)
        ((*_, arrived),) = sock.read_burst()
        assert clock.monotonic() - arrived == pytest.approx(1000, abs=PATIENCE)


async def test_a_recording_shows_the_suspend(suspend, tmp_path):
    with open_socket(TrioUdpSocket, ("127.0.0.1", 0), tmp_path / "own.pcap") as sock:
        for _ in range(2):
            sock.send([Transmit.single(b"x", Path(sock.address))])
            suspend(1000)
    with RawPcapReader(str(tmp_path / "own.pcap")) as reader:
        before, after = (header.sec for _, header in reader)
    assert after - before == pytest.approx(1000, abs=PATIENCE)


@pytest.mark.plain_only
async def test_a_timer_that_ran_out_during_a_suspend_fires_soon_after_it(suspend, broker, monkeypatch):
    monkeypatch.setattr(driver, "LONGEST_SLEEP", 0.05)
    async with connect(broker.address, keepalive=600) as client:
        await client.create_topic("t")
        connection = client._node.pool.first.connection
        while client._node.deadline() < clock.monotonic() + 500:  # until only the heartbeat is left
            await trio.sleep(0.01)
        await trio.testing.wait_all_tasks_blocked()
        suspend(700)
        while connection.recovery.last_sent_at < clock.monotonic() - 600:
            await trio.sleep(0.01)
        assert client._node.is_connected


async def test_a_suspend_does_not_use_up_the_time_out_of_a_flush(suspend):
    async def sleep_and_wake():
        await trio.testing.wait_all_tasks_blocked()
        suspend(10 * PATIENCE)
        client._node.changed.add(client._node.publisher)
        client._runner.notify_waiters()
        await trio.testing.wait_all_tasks_blocked()
        relay.to_target.cut = False

    async with (
        Broker("127.0.0.1:0") as broker,
        open_relay("127.0.0.1:0", broker.address, Faults()) as relay,
        connect(relay.address, timeout=PATIENCE) as client,
        trio.open_nursery() as nursery,
    ):
        relay.to_target.cut = True
        await client.publish("t", b"x")
        nursery.start_soon(sleep_and_wake)
        await client.flush()
        assert [row["published"] for row in broker.status()["topics"] if row["name"] == "t"] == [1]
