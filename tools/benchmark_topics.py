"""Measure, on Linux, what very many topics or filtered subscriptions cost a broker with a store.

`retained` publishes one message on each topic with a history of 1, and then restarts the broker. All the
while another client sends requests that need no disk. The longest wait for an answer is the longest pause.
The CPU time that the broker's main thread used within one wait is shown too. Other programs affect it less.

`filters` compares 1,000 filtered wildcard subscriptions with 10. Each message matches one of them.
"""

import os
import platform
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from typing import Final
from urllib.request import urlopen

import click
import trio

import pubsub_udp
from pubsub_udp import blocking
from tools.broker_processes import (
    ANY_PORT,
    PATIENCE,
    BrokerProcess,
    clean_up_on_signals,
    lone_broker,
    memory_of,
    require,
)

DURABLE: Final = "absent"
PROBE_INTERVAL: Final = 0.002
FILTERED_TOPICS: Final = 150


def topic_of(number: int) -> str:
    return f"site/{number // 1000}/device/{number}"


def cpu_time(broker: BrokerProcess, threads: str = "*") -> float:
    files = Path(f"/proc/{broker.process.pid}/task").glob(f"{threads}/schedstat")
    return sum(int(each.read_text().split()[0]) for each in files) / 1e9


def publish_all(address: str, topics: int, per_client: int) -> None:
    async def publish(numbers: range) -> None:
        async with pubsub_udp.connect(address, timeout=PATIENCE) as client:
            for number in numbers:
                await client.publish(topic_of(number), b"%12d" % number)

    for first in range(0, topics, per_client):
        trio.run(publish, range(first, min(first + per_client, topics)))


def publish_lightly(address: str, topics: int, seconds: int) -> None:
    with blocking.connect(address, timeout=PATIENCE) as client:
        for step in range(10 * seconds):
            client.publish(topic_of(step * 7919 % topics), b"update")
            client.flush()
            time.sleep(0.1)


def inspect(address: str, metrics_url: str) -> None:
    with blocking.connect(address, timeout=PATIENCE) as client:
        client.status()
    with urlopen(metrics_url, timeout=PATIENCE) as response:
        response.read()


def delete_durable(address: str) -> None:
    """Delete it, and wait until its name can be used again, which shows that all its offsets are gone."""
    with blocking.connect(address, timeout=PATIENCE) as client:
        client.delete_durable(DURABLE)
        client.subscribe("other", durable=DURABLE).close()


def measure(title: str, broker: BrokerProcess, load: Callable[..., None], *arguments: object) -> None:
    """Run the load in another process, and print the broker's longest pause meanwhile."""
    main_thread, longest, most_cpu = str(broker.process.pid), 0.0, 0.0
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
        blocking.connect(broker.address, timeout=PATIENCE) as client,
    ):
        started, cpu_at_start, running = time.monotonic(), cpu_time(broker), pool.submit(load, *arguments)
        while not running.done():
            cpu_before, before = cpu_time(broker, main_thread), time.monotonic()
            with suppress(pubsub_udp.NoServer):
                client.request("probe")
            longest = max(longest, time.monotonic() - before)
            time.sleep(PROBE_INTERVAL)
            most_cpu = max(most_cpu, cpu_time(broker, main_thread) - cpu_before)
        running.result()
    click.echo(
        f"{title:<22}{time.monotonic() - started:6.1f} s, {cpu_time(broker) - cpu_at_start:5.1f} s of CPU;"
        f" longest pause {longest * 1000:4.0f} ms, {most_cpu * 1000:4.0f} ms of CPU;"
        f" peak {memory_of(broker.process.pid):4.0f} MiB"
    )


def measure_at_rest(broker: BrokerProcess, topics: int, seconds: int) -> None:
    metrics_url = broker.log.read_text().rpartition("metrics at ")[2].split()[0]
    measure("idle", broker, time.sleep, seconds)
    measure("10 messages a second", broker, publish_lightly, broker.address, topics, seconds)
    measure("status and metrics", broker, inspect, broker.address, metrics_url)


def restart(broker: BrokerProcess, topics: int) -> None:
    broker.kill()
    started = time.monotonic()
    broker.start()
    broker.await_ready()
    with blocking.connect(broker.address, timeout=PATIENCE) as client:
        with client.subscribe(f"site/+/device/{topics - 1}", history=1) as subscription:
            require(subscription.receive(PATIENCE).topic == topic_of(topics - 1), "history is missing")
        click.echo(f"{'start':<22}{time.monotonic() - started:6.1f} s, {cpu_time(broker):5.1f} s of CPU")
        require(len(client.topics()) == topics, "topics are missing")


@click.group(help=__doc__)
def main() -> None:
    clean_up_on_signals()
    click.echo(f"{os.cpu_count()} cores, Python {platform.python_version()}")


@main.command(help="Start time, peak memory and longest pause with many retained topics.")
@click.option("--topics", type=click.IntRange(1), default=200_000, show_default=True)
@click.option("--per-client", type=click.IntRange(1), default=1000, show_default=True, help="Topics.")
@click.option(
    "--seconds", type=click.IntRange(1), default=25, show_default=True, help="For each quiet phase."
)
@click.option("--durable", is_flag=True, help="An absent durable subscription has an offset in every topic.")
@click.option("--store/--no-store", default=True, show_default=True)
def retained(topics: int, per_client: int, seconds: int, durable: bool, store: bool) -> None:
    if durable and not store:
        raise click.UsageError("--durable needs the store")
    flags = ["--history=1", f"--metrics={ANY_PORT}"]
    with tempfile.TemporaryDirectory() as folder, lone_broker(Path(folder), store, flags) as broker:
        if durable:
            with blocking.connect(broker.address) as client:
                client.subscribe("site/#", durable=DURABLE).close()
        measure("publishing", broker, publish_all, broker.address, topics, per_client)
        measure_at_rest(broker, topics, seconds)
        if store:
            restart(broker, topics)
            measure_at_rest(broker, topics, seconds)
        if durable:
            measure("deleting the durable", broker, delete_durable, broker.address)


async def cost_of_filters(broker: BrokerProcess, count: int) -> tuple[float, float]:
    """Return the CPU time for two messages on each topic, and the memory at its peak."""
    async with pubsub_udp.connect(broker.address, timeout=PATIENCE) as client:
        subscriptions = [await client.subscribe("device/#", where=f"id = {each}") for each in range(count)]
        before = cpu_time(broker)
        for _ in range(2):
            for number in range(FILTERED_TOPICS):
                await client.publish(f"device/{number}", b"reading", attributes={"id": number % count})
            await client.flush()
            with trio.fail_after(PATIENCE):
                for number in range(FILTERED_TOPICS):
                    await anext(subscriptions[number % count])
            await trio.sleep(1.5)  # for the broker to move the committed offsets and trim the logs
        return cpu_time(broker) - before, memory_of(broker.process.pid)


@main.command(help="CPU time and memory with 10 and with 1,000 filtered subscriptions.")
def filters() -> None:
    costs = []
    for count in (10, 1000):
        with tempfile.TemporaryDirectory() as folder, lone_broker(Path(folder)) as broker:
            cpu, memory = trio.run(cost_of_filters, broker, count)
        click.echo(f"{count:>5,} subscriptions: {cpu:.2f} s of CPU, peak {memory:.0f} MiB")
        costs.append(cpu)
    click.echo(f"ratio of CPU time {costs[1] / costs[0]:.1f}")


if __name__ == "__main__":
    main()
