"""Measure a durable group of three with manual acknowledgement, beside a JetStream pull consumer.

Each broker has a backlog on disk. Three processes on asyncio then take the messages and acknowledge each one.
The time runs from their start to the last acknowledgement, and the broker must then have nothing left.
Needs `nats-server` on the PATH.
"""

import asyncio
import multiprocessing
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import chain
from pathlib import Path

import click
import nats
import trio
from nats.js.api import ConsumerConfig

from pubsub_udp import aio, blocking
from tools.bench.job import PATIENCE, Job
from tools.benchmark_store import DURABLE, TOPIC, compare, jetstream_publisher, nats_server, our_publisher
from tools.broker_processes import clean_up_on_signals, lone_broker, require

WORKERS = 3
MAX_UNACKED = 1000  # for each worker, in both systems
FETCHED = 500  # JetStream's workers pull so many at a time.
IDLE = 1.0  # A worker ends when it has got nothing for so long.
OURS, JETSTREAM = "pubsub-udp group", "JetStream pull consumer"

Work = tuple[float, float, list[bytes]]  # the start, the last acknowledgement, and the payloads


async def our_worker(address: str, start: Callable[[], float]) -> Work:
    async def take() -> None:
        nonlocal last
        async for message in subscription:
            payloads.append(message.payload)
            message.ack()
            last = time.monotonic()

    async with aio.connect(address) as client:
        payloads, began = [], start()
        subscription = await client.subscribe(
            TOPIC, durable=DURABLE, group="g", ack="manual", max_unacked=MAX_UNACKED
        )
        last, taking = time.monotonic(), asyncio.create_task(take())
        while time.monotonic() < last + IDLE:
            await asyncio.sleep(IDLE / 4)
        taking.cancel()
    return began, last, payloads


async def jetstream_worker(address: str, start: Callable[[], float]) -> Work:
    client = await nats.connect(address)
    payloads, began = [], start()
    config = ConsumerConfig(max_ack_pending=WORKERS * MAX_UNACKED)
    subscription, last = await client.jetstream().pull_subscribe(TOPIC, DURABLE, config=config), began
    with suppress(TimeoutError):
        while True:
            for message in await subscription.fetch(FETCHED, timeout=IDLE):
                payloads.append(message.data)
                await message.ack()
                last = time.monotonic()
    await client.flush()
    await client.close()
    return began, last, payloads


async def left_in_jetstream(address: str) -> int:
    client = await nats.connect(address)
    info = await client.jetstream().consumer_info(TOPIC, DURABLE)
    await client.close()
    return info.num_pending + info.num_ack_pending


def _work(worker: Callable[..., Awaitable[Work]], address: str, barrier) -> Work:
    def start() -> float:
        barrier.wait(PATIENCE)
        return time.monotonic()

    return asyncio.run(worker(address, start))


def time_workers(worker: Callable[..., Awaitable[Work]], address: str, payloads: list[bytes]) -> float:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(WORKERS) as pool:
        arguments = [(worker, address, manager.Barrier(WORKERS))] * WORKERS
        starts, ends, taken = zip(*pool.starmap(_work, arguments, chunksize=1), strict=True)
    require(sorted(chain(*taken)) == sorted(payloads), "the workers did not get each message once")
    return max(ends) - min(starts)


def time_ours(folder: Path, payloads: list[bytes]) -> float:
    with lone_broker(folder) as broker:
        trio.run(our_publisher, broker.address, payloads)
        took = time_workers(our_worker, broker.address, payloads)
        with blocking.connect(broker.address) as client:
            require(not client.durables()[0]["unread"], "acknowledged messages are still unread")
    return took


def time_jetstream(folder: Path, payloads: list[bytes]) -> float:
    with nats_server(folder) as address:
        asyncio.run(jetstream_publisher(address, payloads))
        took = time_workers(jetstream_worker, address, payloads)
        require(not asyncio.run(left_in_jetstream(address)), "acknowledged messages are still pending")
    return took


@click.command(help=__doc__)
@click.option("--messages", type=click.IntRange(1), default=100_000, show_default=True)
@click.option("--size", type=click.IntRange(8), default=100, show_default=True)
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True)
def main(messages: int, size: int, runs: int) -> None:
    clean_up_on_signals()
    payloads = [payload for _, payload in Job(messages, size).messages()]
    medians = compare({OURS: time_ours, JETSTREAM: time_jetstream}, runs, payloads, None)
    click.echo(f"ratio {medians[OURS] / medians[JETSTREAM]:.2f}")
    require(medians[OURS] >= medians[JETSTREAM], "pubsub-udp is slower than JetStream")


if __name__ == "__main__":
    main()
