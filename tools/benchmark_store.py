"""Measure confirmed messages a second: with a store, beside NATS JetStream on files; and in a ring of three.

One publisher sends to one topic, with one call for each message. The time runs from the first call to the
last confirmation. A durable subscription, or a stream, keeps every message, and nobody reads meanwhile.
The systems take turns, each on a fresh folder. Needs `nats-server` on the PATH.
"""

import asyncio
import os
import platform
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click
import nats
import trio

import pubsub_udp
from tools.bench.job import PATIENCE, Job
from tools.bench.processes import Child, Host, find_program
from tools.broker_processes import clean_up_on_signals, lone_broker, ring

TOPIC, DURABLE = "benchmark", "keeper"
WINDOW = 8192  # unconfirmed messages; at 1 KiB, the 8 MiB that our publisher allows itself
STORE, JETSTREAM = "pubsub-udp --store", "NATS JetStream, files"
SYNCING = """\
pubsub-udp with a store syncs before it confirms: SQLite's log, once for each group commit.
JetStream confirms once it has written to the operating system, and by default syncs every 2 minutes."""


def check_kept(kept: int, payloads: list[bytes]) -> None:
    if kept != len(payloads):
        raise click.ClickException(f"{kept:,} of {len(payloads):,} confirmed messages were kept")


async def our_publisher(address: str, payloads: list[bytes]) -> float:
    async with pubsub_udp.connect(address, timeout=PATIENCE) as client:
        await (await client.subscribe(TOPIC, durable=DURABLE)).aclose()
        started = time.monotonic()
        for payload in payloads:
            await client.publish(TOPIC, payload)
        await client.flush()
        took = time.monotonic() - started
        check_kept((await client.durables())[0]["unread"], payloads)
    return took


async def jetstream_publisher(address: str, payloads: list[bytes]) -> float:
    """Publish with one callback for all replies.

    nats-py's `publish_async` makes a future for each, and is slower.
    """
    client = await nats.connect(address, pending_size=2 * WINDOW * len(payloads[0]) + (2 << 20))
    stream = client.jetstream()
    await stream.add_stream(name=TOPIC, subjects=[TOPIC], storage="file")
    confirmed, progress = 0, asyncio.Event()

    async def on_confirmation(_: object) -> None:
        nonlocal confirmed
        confirmed += 1
        progress.set()

    async def await_confirmed(count: int) -> None:
        while confirmed < count:
            progress.clear()
            await asyncio.wait_for(progress.wait(), PATIENCE)

    inbox = client.new_inbox()
    await client.subscribe(inbox, cb=on_confirmation)
    started = time.monotonic()
    for number, payload in enumerate(payloads, 1):
        if number - confirmed > WINDOW:
            await await_confirmed(number - WINDOW)
        await client.publish(TOPIC, payload, reply=inbox)
        if number % 256 == 0:
            await asyncio.sleep(0)  # lets nats-py write, so that the server works meanwhile
    await await_confirmed(len(payloads))
    took = time.monotonic() - started
    check_kept((await stream.stream_info(TOPIC)).state.messages, payloads)
    await client.close()
    return took


def time_store(folder: Path, payloads: list[bytes]) -> float:
    with lone_broker(folder) as broker:
        return trio.run(our_publisher, broker.address, payloads)


def time_ring(copies: int, has_stores: bool, folder: Path, payloads: list[bytes]) -> float:
    with ring(3, folder, has_stores, copies) as members:
        return trio.run(our_publisher, members[0].address, payloads)


@contextmanager
def nats_server(folder: Path) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [find_program("nats-server"), "-a", "127.0.0.1", "-p", str(port), "-js", "-sd", str(folder)]
    with Child(Host(), command) as server:
        server.await_line("Server is ready")
        yield f"nats://127.0.0.1:{port}"


def time_jetstream(folder: Path, payloads: list[bytes]) -> float:
    with nats_server(folder) as address:
        return asyncio.run(jetstream_publisher(address, payloads))


ALONE = {STORE: time_store, JETSTREAM: time_jetstream}
RINGS = {
    f"ring, --copies {copies}, {keep}": partial(time_ring, copies, keep == "stores")
    for keep in ("memory", "stores")
    for copies in (1, 3)
}


def compare(
    systems: dict[str, Callable[[Path, list[bytes]], float]],
    runs: int,
    payloads: list[bytes],
    parent: str | None,
) -> dict[str, float]:
    """Print a line for each, and return the medians."""
    rates: dict[str, list[float]] = {title: [] for title in systems}
    for _ in range(runs):
        for title, timed in systems.items():
            with tempfile.TemporaryDirectory(prefix="benchmark-", dir=parent) as folder:
                rates[title].append(len(payloads) / timed(Path(folder), payloads))
    medians = {title: statistics.median(measured) for title, measured in rates.items()}
    for title, measured in rates.items():
        spread = f"{min(measured):,.0f} to {max(measured):,.0f}, {runs} runs"
        click.echo(f"{title:<28}median {medians[title]:>9,.0f} msg/s   ({spread})")
    return medians


@click.command(help=__doc__)
@click.option("--messages", type=click.IntRange(1), default=100_000, show_default=True)
@click.option("--size", type=click.IntRange(8), default=1024, show_default=True)
@click.option("--runs", type=click.IntRange(1), default=5, show_default=True)
@click.option("--ring-runs", type=click.IntRange(0), default=3, show_default=True)
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False),
    help="On the disk to measure.  [default: the temporary folder, which may be in memory]",
)
def main(messages: int, size: int, runs: int, ring_runs: int, folder: str | None) -> None:
    clean_up_on_signals()
    version = subprocess.check_output([find_program("nats-server"), "-v"], text=True).strip()
    click.echo(f"{messages:,} messages of {size} bytes, {os.cpu_count()} cores,", nl=False)
    click.echo(f" Python {platform.python_version()}, {version}\n{SYNCING}")
    payloads = [payload for _, payload in Job(messages, size).messages()]
    medians = compare(ALONE, runs, payloads, folder)
    ratio = medians[STORE] / medians[JETSTREAM]
    click.echo(f"ratio {ratio:.2f}")
    if ring_runs:
        compare(RINGS, ring_runs, payloads, folder)
    if ratio < 1:
        raise click.ClickException("pubsub-udp is slower than JetStream")


if __name__ == "__main__":
    main()
