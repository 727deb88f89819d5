"""This runs pubsub-udp with default settings. Variants add a key, or the publisher's `repair` or `link`."""

import os
import sys
import time
from pathlib import Path

import trio

import pubsub_udp
from tools.bench.job import Job, Tally, await_cue, mismatch, say, schedule

READY = "listening on"
KEY_FILE = os.environ.get("BENCH_KEY_FILE")
LINK_OPTIONS = {"repair": os.environ.get("BENCH_REPAIR"), "link": os.environ.get("BENCH_LINK", "default")}


def broker_command(host: str, port: int, folder: Path, environment: dict[str, str]) -> list[str]:
    keys = [f"--key-file={environment['BENCH_KEY_FILE']}"] if "BENCH_KEY_FILE" in environment else []
    return [sys.executable, "-m", "pubsub_udp", "broker", f"--listen={host}:{port}", "--open", *keys]


def publish(host: str, port: int, job: Job, tally: Tally) -> None:
    async def main() -> None:
        async with pubsub_udp.connect(f"{host}:{port}", key_file=KEY_FILE, **LINK_OPTIONS) as client:
            say("started")
            if not job.rate:
                for topic, payload in messages:
                    await client.publish(topic, payload)
                return
            waits = schedule(job, await trio.to_thread.run_sync(await_cue))
            for wait, (topic, payload) in zip(waits, messages, strict=True):
                await trio.sleep(wait)
                times.append(time.monotonic())
                await client.publish(topic, payload)

    messages, times = job.messages(), tally.times
    trio.run(main)
    tally.report("done")


def subscribe(host: str, port: int, job: Job, tally: Tally) -> None:
    async def read(task_status: trio.TaskStatus[None]) -> None:
        # Order holds within a topic, so each has its own list.
        expected = {topic: tally.expect(payloads) for topic, payloads in by_topic.items()}
        async with pubsub_udp.connect(f"{host}:{port}", key_file=KEY_FILE) as client:
            subscription, times = await client.subscribe("bench/+"), tally.times if job.rate else None
            task_status.started()
            to_come = job.count
            async for message in subscription:
                if times is not None:
                    times.append(time.monotonic())
                if message.payload != next(expected[message.topic]):
                    raise mismatch(message.payload)
                if not (to_come := to_come - 1):
                    break
            unfinished.pop()
            if not unfinished:
                tally.report("done")

    async def main() -> None:
        async with trio.open_nursery() as nursery:
            for _ in range(job.subscribers):
                await nursery.start(read)
            say("ready")

    unfinished = list(range(job.subscribers))
    by_topic: dict[str, list[bytes]] = {}
    for topic, payload in job.messages():
        by_topic.setdefault(topic, []).append(payload)
    trio.run(main)


def idle(host: str, port: int, job: Job) -> None:
    """Keep `job.count` clients connected, each with a subscription of its own, until the process is ended."""

    async def stay(number: int, task_status: trio.TaskStatus[None]) -> None:
        async with pubsub_udp.connect(f"{host}:{port}", keepalive=15) as client:
            await client.subscribe(f"idle/{number}")
            task_status.started()
            await trio.sleep_forever()

    async def main() -> None:
        async with trio.open_nursery() as nursery:
            for number, wait in enumerate(schedule(job, time.monotonic())):
                await trio.sleep(wait)
                await nursery.start(stay, number)
            say("ready")

    trio.run(main)
