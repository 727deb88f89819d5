"""These play a job with the trio, asyncio and blocking clients."""

import asyncio
import gc
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from datetime import timedelta
from functools import partial
from importlib import import_module
from random import Random
from typing import Any, Final

import trio

import pubsub_udp
from pubsub_udp import blocking
from tools.prove_system.job import Job
from tools.prove_system.journal import PATTERN

Sleep = Callable[[float], Awaitable[None]]
Task = Callable[[], Coroutine[Any, Any, None]]

POLL: Final = 0.5
REJECTED_SHARE: Final = 0.02
FORGOTTEN_SHARE: Final = 0.002
SINCE_MARGIN: Final = 2  # A message's time is estimated from its age, so `since` is not exact.


def play_on_trio(job: Job) -> None:
    async def together(*tasks: Task) -> None:
        async with trio.open_nursery() as nursery:
            for task in tasks:
                nursery.start_soon(task)

    trio.run(_play, job, pubsub_udp.connect, trio.sleep, together)


def play_on_asyncio(job: Job) -> None:
    async def together(*tasks: Task) -> None:
        await asyncio.gather(*(task() for task in tasks))

    # The first release has no such module, and it imports this one.
    asyncio.run(_play(job, import_module("pubsub_udp.aio").connect, asyncio.sleep, together))


def play_blocking(job: Job) -> None:
    def receive() -> None:
        for message in subscription:
            job.journal.note_message(message.topic, message.payload)

    with blocking.connect(job.address, **job.connect_options) as client:
        if job.client.subscribe is not None:
            subscription = client.subscribe(PATTERN, **job.subscribe_options)
            job.journal.note("subscribed")
            threading.Thread(target=receive, daemon=True).start()
        job.journal.note("ready")
        while not job.has_begun:
            time.sleep(POLL)
        while job.client.rate and not job.is_over:
            with job.publication() as message:
                client.publish(*message)
            time.sleep(job.pause())
        with job.noting_failures():
            client.flush()
        job.journal.note("finished")
        threading.Event().wait()


async def _play(job: Job, connect: Any, sleep: Sleep, together: Callable[..., Awaitable[None]]) -> None:
    if job.client.is_visitor:
        await _await_beginning(job, sleep)
        gc.freeze()  # This makes each collection below cheap.
        while not job.is_over:
            await _visit(job, connect)
            # A closed client is cyclic garbage, which Python lets pile up for hundreds of visits.
            gc.collect()
            await sleep(job.pause())
        job.journal.note("finished")
    else:
        async with connect(job.address, **job.connect_options) as client:
            tasks = [partial(_publish, job, client, sleep), client.wait_stopped]
            if job.client.subscribe is not None:
                tasks.append(partial(_receive, job, await client.subscribe(PATTERN, **job.subscribe_options)))
                job.journal.note("subscribed")
            await together(*tasks)
    await sleep(float("inf"))


async def _await_beginning(job: Job, sleep: Sleep) -> None:
    job.journal.note("ready")
    while not job.has_begun:
        await sleep(POLL)


async def _publish(job: Job, client: Any, sleep: Sleep) -> None:
    await _await_beginning(job, sleep)
    while job.client.rate and not job.is_over:
        with job.publication() as message:
            await client.publish(*message)
        await sleep(job.pause())
    with job.noting_failures():
        await client.flush()
    job.journal.note("finished")


async def _receive(job: Job, subscription: Any) -> None:
    """Note each message. A worker rejects or forgets a few instead, which therefore have to come again."""
    random = Random(job.client.name)
    async for message in subscription:
        if not job.client.group:
            job.journal.note_message(message.topic, message.payload)
        elif (luck := random.random()) < REJECTED_SHARE:
            message.nak()
        elif luck >= REJECTED_SHARE + FORGOTTEN_SHARE:
            job.journal.note_message(message.topic, message.payload)
            message.ack()


async def _visit(job: Job, connect: Any) -> None:
    """Subscribe, publish one message, and leave once it has come back."""
    job.journal.run += 1
    since = {"since": timedelta(seconds=job.client.since)} if job.client.since else {}
    async with connect(job.address, **job.connect_options) as client:
        subscription = await client.subscribe(PATTERN, **job.subscribe_options, **since)
        job.journal.note("subscribed", ago=max(0, job.client.since - SINCE_MARGIN))
        with job.publication() as own:
            await client.publish(*own)
        async for message in subscription:
            job.journal.note_message(message.topic, message.payload)
            if (message.topic, message.payload) == own:
                break
