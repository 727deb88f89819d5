"""Measure spooled publishes a second, each of which is on the disk when its call returns.

Without a broker, the time runs from the first call to the last. With one, it runs to the last confirmation.
The target holds for the rows that do not sync. With --spool-sync, the rate is that of the disk's syncs.
"""

import os
import platform
import socket
import sqlite3
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Final

import click
import trio

import pubsub_udp
from pubsub_udp.spool.summary import summarize
from tools.broker_processes import clean_up_on_signals, lone_broker

TARGET: Final = 20_000
SYNCED_SHARE: Final = 50  # A run that syncs has this many times fewer messages.


async def publish(address: str, folder: Path, count: int, size: int, has_broker: bool, syncs: bool) -> float:
    payload = os.urandom(size)
    async with pubsub_udp.connect(address, spool=folder, spool_size="100G", spool_sync=syncs) as client:
        started = time.monotonic()
        for _ in range(count):
            await client.publish("benchmark", payload)
        if has_broker:
            await client.flush()
        took = time.monotonic() - started
        if (waiting := summarize(folder).waiting) != (0 if has_broker else count):
            raise click.ClickException(f"the spool holds {waiting:,} of {count:,} messages")
    return count / took


def measure(parent: str, count: int, size: int, has_broker: bool, syncs: bool) -> float:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-", dir=parent)))
        if has_broker:
            address = stack.enter_context(lone_broker(folder, has_store=False)).address
        else:
            silent = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            silent.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{silent.getsockname()[1]}"
        return trio.run(publish, address, folder / "spool", count, size, has_broker, syncs)


@click.command(help=__doc__)
@click.option("--messages", type=click.IntRange(SYNCED_SHARE), default=100_000, show_default=True)
@click.option("--size", type=click.IntRange(0), default=100, show_default=True)
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True)
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False),
    default=".",
    show_default=True,
    help="On the disk to measure.",
)
def main(messages: int, size: int, runs: int, folder: str) -> None:
    clean_up_on_signals()
    versions = f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}"
    click.echo(f"{messages:,} messages of {size} bytes, {os.cpu_count()} cores, {versions}")
    slowest = float("inf")
    for title, has_broker, syncs in (
        ("no broker", False, False),
        ("with a broker", True, False),
        ("with a broker, --spool-sync", True, True),
    ):
        count = messages // SYNCED_SHARE if syncs else messages
        rates = [measure(folder, count, size, has_broker, syncs) for _ in range(runs)]
        median, spread = statistics.median(rates), f"{min(rates):,.0f} to {max(rates):,.0f}, {runs} runs"
        click.echo(f"{title:<30}median {median:>7,.0f} msg/s   ({spread})")
        slowest = slowest if syncs else min(slowest, median)
    if slowest < TARGET:
        raise click.ClickException(f"the target is {TARGET:,} messages a second")


if __name__ == "__main__":
    main()
