"""Run short-lived clients by the hundred thousand over a lossy link that is cut now and then. It needs root.

The broker and the clients are in two network namespaces that this makes, and nftables does the damage.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
import trio

import pubsub_udp
from pubsub_udp.runtime.key_files import new_key, write_key
from pubsub_udp.sim.network import Intercepted
from pubsub_udp.transport.node import NEVER
from tools.bench.processes import find_program
from tools.broker_processes import clean_up_on_signals, memory_of, require

BROKER = "10.77.0.1:50003"
GRACE = 20
CUT_EVERY, CUT_FOR = 60, 4
AT_ONCE = 800
RULES = """table inet damage {{ chain in {{ type filter hook input priority 0;
    iifname "veth" numgen random mod 100 < {percent} drop
}}; }}"""


def ip(*arguments: str, **options: object) -> None:
    subprocess.run([find_program("ip"), *arguments], check=True, **options)  # type: ignore[call-overload]


@contextmanager
def two_hosts() -> Iterator[list[str]]:
    names = [f"pubsub-{os.getpid()}-{side}" for side in ("broker", "clients")]
    with ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("link", "add", "veth", "netns", names[0], "type", "veth", "peer", "veth", "netns", names[1])
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "veth")
            ip("-n", name, "link", "set", "veth", "up")
        yield names


def set_loss(hosts: list[str], percent: int) -> None:
    # nftables takes no bound above the modulus, so a cut has a rule of its own.
    rules = RULES.format(percent=percent).replace("numgen random mod 100 < 100", "")
    for host in hosts:
        ip("netns", "exec", host, find_program("nft"), "-f", "-", input=f"flush ruleset\n{rules}\n".encode())


@click.command(help=__doc__)
@click.option("--minutes", default=15.0)
@click.option("--clients", default=100_000)
@click.option("--key-file", hidden=True, help="Given to the process that plays the clients.")
def main(minutes: float, clients: int, key_file: str | None) -> None:
    if key_file:
        trio.run(play_clients, key_file, clients, 60 * minutes)
        return
    clean_up_on_signals()
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        key = Path(folder, "all.key")
        write_key(key, new_key("all", publish=("#",), subscribe=("#",), admin=True))

        def start(host: str, *arguments: str) -> "subprocess.Popen[bytes]":
            command = ["ip", "netns", "exec", host, sys.executable, "-m", *arguments, f"--key-file={key}"]
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(process.kill)
            return process

        broker = start(hosts[0], "pubsub_udp", "broker", f"--listen={BROKER}", f"--grace={GRACE}")
        players = start(hosts[1], "tools.prove_endurance", f"--minutes={minutes}", f"--clients={clients}")
        memory = damage_until_done(hosts, players, broker.pid, 60 * minutes)
    half = memory[len(memory) // 2 :]
    click.echo(f"the broker's resident MiB, each minute: {' '.join(f'{each:.0f}' for each in memory)}")
    require(players.returncode == 0, "the clients failed")
    require(max(half) - min(half) < 0.05 * min(half), "memory still grew in the second half")


def damage_until_done(
    hosts: list[str], players: "subprocess.Popen[bytes]", broker: int, seconds: float
) -> list[float]:
    memory, start = [], time.monotonic()
    while True:
        set_loss(hosts, 2)
        try:
            players.wait(CUT_EVERY - CUT_FOR)
            return [*memory, memory_of(broker, "VmRSS")]
        except subprocess.TimeoutExpired:
            require(time.monotonic() < start + 2 * seconds + 300, "the clients did not finish")
        memory.append(memory_of(broker, "VmRSS"))
        set_loss(hosts, 100)
        time.sleep(CUT_FOR)


async def play_clients(key_file: str, count: int, seconds: float) -> None:
    """Each subscribes, publishes one message, and leaves. One in 50 dies without a word instead."""
    received: Counter[bytes] = Counter()
    gaps: list[object] = []
    room = trio.Semaphore(AT_ONCE)

    async def visit(number: int) -> None:
        async with pubsub_udp.connect(
            BROKER, key_file=key_file, timeout=60, receive_buffer=1 << 16
        ) as client:
            await client.subscribe(f"commands/{number}/#")
            await client.publish(f"readings/{number % 100}", b"%d" % number)
            await client.flush()
            if number % 50 == 0:
                client._driver._node = Intercepted(client._node, poll=lambda now: [], deadline=lambda: NEVER)
        room.release()

    async def listen() -> None:
        async for message in subscription:
            received[message.payload] += 1

    async with pubsub_udp.connect(BROKER, key_file=key_file, timeout=60) as watcher:
        subscription, start = await watcher.subscribe("readings/#", on_gap=gaps.append), trio.current_time()
        async with trio.open_nursery() as listeners:
            listeners.start_soon(listen)
            async with trio.open_nursery() as visitors:
                for number in range(count):
                    await trio.sleep_until(start + seconds * number / count)
                    await room.acquire()
                    visitors.start_soon(visit, number)
            took = trio.current_time() - start
            await trio.sleep(GRACE + 10)
            await subscription.aclose()
        status = await watcher.status()
    tables = {name: len(status[name]) for name in ("clients", "routes", "subscriptions", "advertisements")}
    click.echo(
        f"{count:,} clients in {took:.0f} s; {len(received):,} messages came, {received.total():,} times;"
        f" gaps: {len(gaps)}"
    )
    click.echo(f"rows at the end, with the client that asks: {tables}")
    require(len(received) == received.total() == count and not gaps, "messages were lost or repeated")
    require(list(tables.values()) == [1, 1, 0, 0], "the tables are not empty")


if __name__ == "__main__":
    main()
