"""Try a real broker under strain, on loopback. Each proof ends by itself, and fails if it does not hold."""

import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import Process
from pathlib import Path
from random import Random

import click
import trio

import pubsub_udp
from pubsub_udp.runtime.addresses import parse_address
from pubsub_udp.wire.datagram import encode_plain
from pubsub_udp.wire.handshake import RTS, Rts
from pubsub_udp.wire.header import Kind
from tools.broker_processes import MIB, broker_with, clean_up_on_signals, memory_of, require


@click.group(help=__doc__)
def main() -> None:
    clean_up_on_signals()


@main.command()
@click.option("--megabytes", default=300)
def suspended(megabytes: int) -> None:
    """One of three subscribers is suspended while all this is published."""
    count = megabytes * 1000
    with broker_with() as broker, ExitStack() as stack:
        ends = [[f"-C{count}"], [f"-C{count}"], []]
        readers = [stack.enter_context(_subscriber(broker.address, *flags)) for flags in ends]
        readers[-1][0].send_signal(signal.SIGSTOP)
        trio.run(_publish, broker.address, count)
        statuses = [process.wait(120) for process, _ in readers[:2]]
        process, _ = readers[-1]
        process.send_signal(signal.SIGCONT)
        deadline = time.monotonic() + 60
        while any(row["queued_bytes"] for row in broker.status()["clients"]) and time.monotonic() < deadline:
            time.sleep(0.2)
        time.sleep(2)
        process.terminate()
        told = process.communicate()[1].decode()
        missed = sum(int(line.split()[1]) for line in told.splitlines() if line.startswith("missed "))
        got = [output.stat().st_size // 1000 for _, output in readers]
        peak = memory_of(broker.process.pid)
    click.echo(
        f"sent {count:,}; received {got}; the suspended one missed {missed:,}; broker's peak {peak:.0f} MiB"
    )
    require(
        statuses == [0, 0] and got[:2] == [count] * 2, "a subscriber that was not suspended lacks messages"
    )
    require(got[2] + missed == count, "received + missed is not what was sent")
    require(peak < 250, "the broker took 250 MiB or more")


@contextmanager
def _subscriber(address: str, *flags: str) -> Iterator[tuple["subprocess.Popen[bytes]", Path]]:
    command = [sys.executable, "-m", "pubsub_udp", "sub", "t", "-N", "-b", address, *flags]
    with (
        tempfile.NamedTemporaryFile() as output,
        subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE) as process,
    ):
        try:
            assert process.stderr
            require(b"subscribed" in process.stderr.readline(), "a subscriber did not start")
            yield process, Path(output.name)
        finally:
            process.kill()


async def _publish(address: str, count: int) -> None:
    async with pubsub_udp.connect(address) as client:
        for number in range(count):
            await client.publish("t", b"%01000d" % number)


@main.command()
@click.option("--datagrams", default=1_000_000)
def junk(datagrams: int) -> None:
    """Junk and half-open handshakes, as fast as one process sends them, beside a healthy client."""
    with broker_with() as broker:
        flood = Process(target=_send_junk, args=(broker.address, datagrams))
        before, start = memory_of(broker.process.pid), time.monotonic()
        waits = trio.run(_echo_during, broker.address, flood)
        took, status, peak = time.monotonic() - start, broker.status(), memory_of(broker.process.pid)
    waits.sort()
    click.echo(
        f"{datagrams:,} datagrams in {took:.0f} s; the broker counted {status['dropped']};"
        f" its peak went from {before:.0f} to {peak:.0f} MiB. Meanwhile {len(waits):,} messages came back,"
        f" with a median of {1000 * waits[len(waits) // 2]:.1f} ms and at worst {1000 * waits[-1]:.0f} ms"
    )
    require(len(status["clients"]) == 1 and peak - before < 20, "the junk has left state behind")


def _send_junk(address: str, count: int) -> None:
    random, body = Random(1), RTS.encode(Rts("half-open", 1, 1000, 1 << 16, 100)).ljust(512, b"\0")
    noise = [
        bytes([random.randrange(128, 256)]) + random.randbytes(random.randrange(600)) for _ in range(1000)
    ]
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(50)]
        target = parse_address(address)
        for number in range(count):
            kind = (None, Kind.RTS, Kind.RTS, Kind.HEARTBEAT)[number % 4]
            data = (
                random.choice(noise)
                if kind is None
                else encode_plain(kind, 0, random.getrandbits(64), 1, 0, body)
            )
            sockets[number % 50].sendto(data, target)
            if number % 1000 == 0:
                _await_room(target[1])


def _await_room(port: int) -> None:
    """Wait for room in the broker's socket, which stays nearly full, so that the junk reaches the broker."""
    while True:
        rows = (line.split() for line in Path("/proc/net/udp").read_text().splitlines()[1:])
        queued = next(int(row[4].partition(":")[2], 16) for row in rows if row[1].endswith(f":{port:04X}"))
        if queued < 2 * MIB:
            return
        time.sleep(0.002)


async def _echo_during(address: str, flood: Process) -> list[float]:
    waits: list[float] = []
    async with pubsub_udp.connect(address) as client:
        subscription = await client.subscribe("t", on_gap=lambda gap: require(False, str(gap)))
        flood.start()
        try:
            while flood.is_alive():
                start, payload = time.monotonic(), b"%d" % len(waits)
                with trio.fail_after(10):
                    await client.publish("t", payload)
                    require((await anext(subscription)).payload == payload, "a message came out of order")
                waits.append(time.monotonic() - start)
                await trio.sleep(0.01)
        finally:
            flood.kill()
    return waits


if __name__ == "__main__":
    main()
