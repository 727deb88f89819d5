"""This runs nats-server with nats-py. Both switch Nagle's algorithm off by themselves."""

import asyncio
import time
from pathlib import Path

import nats
from nats.aio.client import Client
from nats.aio.msg import Msg

from tools.bench.job import PATIENCE, Job, Tally, await_cue, mismatch, say, schedule
from tools.bench.processes import find_program

READY = "Server is ready"
NO_DROPS = "max_pending: 2000000000\nwrite_deadline: 120s\n"


def broker_command(host: str, port: int, folder: Path, environment: dict[str, str]) -> list[str]:
    (folder / "nats.conf").write_text(f"listen: {host}:{port}\n{NO_DROPS}")
    return [find_program("nats-server"), "-c", str(folder / "nats.conf")]


def publish(host: str, port: int, job: Job, tally: Tally) -> None:
    async def main() -> None:
        client = await nats.connect(f"nats://{host}:{port}", connect_timeout=PATIENCE)
        say("started")
        if job.rate:
            waits = schedule(job, await asyncio.to_thread(await_cue))
            for wait, (topic, payload) in zip(waits, messages, strict=True):
                await asyncio.sleep(wait)
                times.append(time.monotonic())
                await client.publish(topic, payload)
        else:
            for topic, payload in messages:
                await client.publish(topic, payload)
        await client.flush(PATIENCE)
        await client.close()

    subjects = {topic: topic.replace("/", ".") for topic in job.topic_names()}
    messages, times = [(subjects[topic], payload) for topic, payload in job.messages()], tally.times
    asyncio.run(main())
    tally.report("done")


def subscribe(host: str, port: int, job: Job, tally: Tally) -> None:
    async def start(done: asyncio.Future[None]) -> Client:
        expected, last, times = tally.expect(payloads), payloads[-1], tally.times if job.rate else None

        # A callback is nats-py's fastest way to receive: its iterator starts a task for each message.
        async def on_message(message: Msg) -> None:
            if times is not None:
                times.append(time.monotonic())
            if message.data != (payload := next(expected)):
                raise mismatch(message.data)
            if payload is last:
                done.set_result(None)

        async def on_error(error: Exception) -> None:
            done.set_exception(error)

        client = await nats.connect(f"nats://{host}:{port}", error_cb=on_error, connect_timeout=PATIENCE)
        limits = {"pending_msgs_limit": job.count, "pending_bytes_limit": 1 << 40}
        await client.subscribe("bench.*", cb=on_message, **limits)
        # nats-py's first PING overtakes the queued SUB, so only the second shows that the server has it.
        await client.flush(PATIENCE)
        await client.flush(PATIENCE)
        return client

    async def main() -> None:
        ends = [asyncio.get_running_loop().create_future() for _ in range(job.subscribers)]
        clients = [await start(done) for done in ends]
        say("ready")
        await asyncio.gather(*ends)
        tally.report("done")
        for client in clients:
            await client.close()

    payloads = [payload for _, payload in job.messages()]
    asyncio.run(main())
