"""This runs pubsub-udp with default settings.

Variants add a key, the broker's MQTT listener, or the publisher's `repair` or `link`.
"""

import os
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path

import trio

import pubsub_udp
from tools.bench.job import PATIENCE, Job, Tally, await_cue, mismatch, say, schedule

READY = "listening on"
KEY_FILE = os.environ.get("BENCH_KEY_FILE")
LINK_OPTIONS = {"repair": os.environ.get("BENCH_REPAIR"), "link": os.environ.get("BENCH_LINK", "default")}


def broker_command(host: str, port: int, folder: Path, environment: dict[str, str]) -> list[str]:
    keys = [f"--key-file={environment['BENCH_KEY_FILE']}"] if "BENCH_KEY_FILE" in environment else []
    mqtt = [f"--mqtt={host}:{port}"] if "BENCH_MQTT" in environment else []
    return [sys.executable, "-m", "pubsub_udp", "broker", f"--listen={host}:{port}", "--open", *keys, *mqtt]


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


def publish_singly(host: str, port: int, job: Job) -> None:
    """Give each topic a client of its own, which has each message confirmed before it sends the next."""

    async def send(share: list[tuple[str, bytes]], task_status: trio.TaskStatus[None]) -> None:
        async with pubsub_udp.connect(f"{host}:{port}", keepalive=15, timeout=PATIENCE) as client:
            task_status.started()
            await all_connected.wait()
            for topic, payload in share:
                await client.publish(topic, payload)
                await client.flush()

    async def main() -> None:
        async with trio.open_nursery() as nursery:
            for number in range(job.topics):
                await nursery.start(send, messages[number :: job.topics])
            all_connected.set()
            say("started")

    messages, all_connected = job.messages(), trio.Event()
    trio.run(main)


class Readers:
    """The subscribers of one process check what arrives, and report when the last of them has it all."""

    def __init__(self, job: Job, tally: Tally) -> None:
        self._job, self._tally = job, tally
        by_topic: dict[str, list[bytes]] = {}
        for topic, payload in job.messages():
            by_topic.setdefault(topic, []).append(payload)
        # Order holds within a topic, so each has its own list.
        self._expected = [
            {topic: tally.expect(payloads) for topic, payloads in by_topic.items()}
            for _ in range(job.subscribers)
        ]
        self._unfinished = job.subscribers

    async def read(self, subscription: AsyncIterator[pubsub_udp.Message]) -> None:
        expected, to_come = self._expected.pop(), self._job.count
        times = self._tally.times if self._job.rate else None
        async for message in subscription:
            if times is not None:
                times.append(time.monotonic())
            if message.payload != next(expected[message.topic]):
                raise mismatch(message.payload)
            if not (to_come := to_come - 1):
                break
        self._unfinished -= 1
        if not self._unfinished:
            self._tally.report("done")


def subscribe(host: str, port: int, job: Job, tally: Tally) -> None:
    async def read(task_status: trio.TaskStatus[None]) -> None:
        async with pubsub_udp.connect(f"{host}:{port}", key_file=KEY_FILE) as client:
            subscription = await client.subscribe("bench/+")
            task_status.started()
            await readers.read(subscription)

    async def main() -> None:
        async with trio.open_nursery() as nursery:
            for _ in range(job.subscribers):
                await nursery.start(read)
            say("ready")

    readers = Readers(job, tally)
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
