"""Message rate through the public API, beside NATS with nats-py. Needs `nats-server` on the PATH.

Publisher, broker and subscriber are three processes on loopback. Each message takes one `publish` call and
one step of the subscriber, which checks it. The time runs from the first `publish` to the last
message's arrival. Runs take turns: ours, ours sealed with a key, and NATS.
"""

import asyncio
import os
import platform
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path

import click
import nats
import trio
from nats.aio.msg import Msg

import pubsub_udp
from pubsub_udp.runtime.key_files import new_key, write_key

TOPIC = "benchmark"
PATIENCE = 300
LEAST_SEALED_SHARE = 0.7  # of the unsealed rate, at 64 bytes
# So that NATS, which drops for a slow consumer, never has to.
NATS_CONFIG = "max_pending: 2000000000\nwrite_deadline: 60s\n"


def make_payloads(count: int, size: int) -> list[bytes]:
    return [number.to_bytes(8).ljust(size, b".") for number in range(count)]


def check(got: bytes, expected: bytes) -> None:
    if got != expected:
        raise AssertionError(
            f"expected message {int.from_bytes(expected[:8])}, got {int.from_bytes(got[:8])}"
        )


async def our_publisher(address: str, payloads: list[bytes], pipe: Connection, key: Path | None) -> None:
    async with pubsub_udp.connect(address, key_file=key) as client:
        pipe.send(time.monotonic())
        for payload in payloads:
            await client.publish(TOPIC, payload)


async def our_subscriber(address: str, payloads: list[bytes], pipe: Connection, key: Path | None) -> None:
    async with pubsub_udp.connect(address, key_file=key) as client:
        subscription = await client.subscribe(TOPIC)
        pipe.send("ready")
        for payload in payloads:
            check((await anext(subscription)).payload, payload)
        pipe.send(time.monotonic())


async def nats_publisher(address: str, payloads: list[bytes], pipe: Connection) -> None:
    client = await nats.connect(address)
    pipe.send(time.monotonic())
    for payload in payloads:
        await client.publish(TOPIC, payload)
    await client.flush(PATIENCE)
    await client.close()


async def nats_subscriber(address: str, payloads: list[bytes], pipe: Connection) -> None:
    expected, last = iter(payloads), payloads[-1]
    done = asyncio.get_running_loop().create_future()

    # A callback is nats-py's fastest way to receive: its iterator starts a task for each message.
    async def on_message(message: Msg) -> None:
        payload = next(expected)
        check(message.data, payload)
        if payload is last:
            done.set_result(time.monotonic())

    async def on_error(error: Exception) -> None:
        done.set_exception(error)

    client = await nats.connect(address, error_cb=on_error)
    await client.subscribe(
        TOPIC, cb=on_message, pending_msgs_limit=len(payloads), pending_bytes_limit=1 << 40
    )
    await client.flush()
    pipe.send("ready")
    pipe.send(await done)
    await client.close()


def play(role: str, address: str, count: int, size: int, key: Path | None, pipe: Connection) -> None:
    arguments = address, make_payloads(count, size), pipe
    if role.startswith("our"):
        trio.run(globals()[role], *arguments, key)
    else:
        asyncio.run(globals()[role](*arguments))


@contextmanager
def server(command: list[str], ready_text: str) -> Iterator[None]:
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            if not any(ready_text in line for line in process.stderr or ()):
                raise click.ClickException(f"{command[0]} did not start")
            yield
        finally:
            process.terminate()


@contextmanager
def broker_of(system: str, key: Path | None) -> Iterator[str]:
    with socket.socket(type=socket.SOCK_DGRAM if system == "our" else socket.SOCK_STREAM) as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = f"127.0.0.1:{port}"
    if system == "our":
        flags = ["--listen", address, *([f"--key-file={key}"] if key else [])]
        with server([sys.executable, "-m", "pubsub_udp", "broker", *flags], "listening on"):
            yield address
        return
    with tempfile.NamedTemporaryFile("w", suffix=".conf") as config:
        config.write(f"listen: {address}\n{NATS_CONFIG}")
        config.flush()
        with server([find_nats_server(), "-c", config.name], "Server is ready"):
            yield f"nats://{address}"


def find_nats_server() -> str:
    found = shutil.which("nats-server", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
    if found is None:
        raise click.ClickException("nats-server is missing; on Debian: apt-get install nats-server")
    return found


@contextmanager
def client(role: str, address: str, count: int, size: int, key: Path | None) -> Iterator[Connection]:
    context = get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=play, args=(role, address, count, size, key, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
        process.join(PATIENCE)
    finally:
        process.kill()


def answer(pipe: Connection) -> float:
    if not pipe.poll(PATIENCE):
        raise click.ClickException(f"a client said nothing for {PATIENCE} s")
    return pipe.recv()


def measure(system: str, count: int, size: int, key: Path | None) -> float:
    with (
        broker_of(system, key) as address,
        client(f"{system}_subscriber", address, count, size, key) as subscriber,
    ):
        answer(subscriber)
        with client(f"{system}_publisher", address, count, size, key) as publisher:
            started = answer(publisher)
            return count / (answer(subscriber) - started)


@click.command(help=__doc__)
@click.option("--messages", type=click.IntRange(1), default=1_000_000, show_default=True)
@click.option("--size", type=click.IntRange(8), default=64, show_default=True)
@click.option("--runs", type=click.IntRange(1), default=5, show_default=True)
def main(messages: int, size: int, runs: int) -> None:
    rates: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        key = Path(folder, "benchmark.key")
        write_key(key, new_key("benchmark", publish=(TOPIC,), subscribe=(TOPIC,)))
        turns = [("pubsub-udp", "our", None), ("sealed", "our", key), ("NATS", "nats", None)]
        for title, system, its_key in turns * runs:
            rates.setdefault(title, []).append(measure(system, messages, size, its_key))
    click.echo(f"{messages:,} messages of {size} bytes, {runs} runs, {os.cpu_count()} cores,", nl=False)
    click.echo(f" Python {platform.python_version()}")
    for title, measured in rates.items():
        spread = f"{min(measured):,.0f} to {max(measured):,.0f}"
        click.echo(f"{title:<12}median {statistics.median(measured):>10,.0f} msg/s   ({spread})")
    unsealed, sealed, of_nats = map(statistics.median, rates.values())
    click.echo(f"ratio to NATS {unsealed / of_nats:.2f}; sealed to unsealed {sealed / unsealed:.2f}")
    if unsealed < of_nats:
        raise click.ClickException("pubsub-udp is slower than NATS")
    if size == 64 and sealed < LEAST_SEALED_SHARE * unsealed:
        raise click.ClickException(f"sealing keeps less than {LEAST_SEALED_SHARE:.0%} of the rate")


if __name__ == "__main__":
    main()
