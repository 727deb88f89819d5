"""This runs pubsub-udp's clients on asyncio, against the same broker as trio's."""

import asyncio
import time
from contextlib import AsyncExitStack

from pubsub_udp import aio
from tools.bench.job import Job, Tally, await_cue, say, schedule
from tools.bench.systems.ours import READY, Readers, broker_command

__all__ = ["READY", "broker_command", "publish", "subscribe"]


def publish(host: str, port: int, job: Job, tally: Tally) -> None:
    async def main() -> None:
        async with aio.connect(f"{host}:{port}") as client:
            say("started")
            if not job.rate:
                for topic, payload in messages:
                    await client.publish(topic, payload)
                return
            waits = schedule(job, await asyncio.to_thread(await_cue))
            for wait, (topic, payload) in zip(waits, messages, strict=True):
                await asyncio.sleep(wait)
                tally.times.append(time.monotonic())
                await client.publish(topic, payload)

    messages = job.messages()
    asyncio.run(main())
    tally.report("done")


def subscribe(host: str, port: int, job: Job, tally: Tally) -> None:
    async def main() -> None:
        async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
            for _ in range(job.subscribers):
                client = await stack.enter_async_context(aio.connect(f"{host}:{port}"))
                tasks.create_task(readers.read(await client.subscribe("bench/+")))
            say("ready")

    readers = Readers(job, tally)
    asyncio.run(main())
