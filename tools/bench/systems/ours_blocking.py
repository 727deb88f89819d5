"""This runs pubsub-udp with both clients on the blocking API."""

from pubsub_udp import blocking
from tools.bench.job import Job, Tally, mismatch, say
from tools.bench.systems.ours import READY, broker_command

__all__ = ["READY", "broker_command", "publish", "subscribe"]


def publish(host: str, port: int, job: Job, tally: Tally) -> None:
    messages = job.messages()
    with blocking.connect(f"{host}:{port}") as client:
        say("started")
        for topic, payload in messages:
            client.publish(topic, payload)
    tally.report("done")


def subscribe(host: str, port: int, job: Job, tally: Tally) -> None:
    expected = tally.expect([payload for _, payload in job.messages()])
    with blocking.connect(f"{host}:{port}") as client:
        subscription = client.subscribe("bench/+")
        say("ready")
        for _, message in zip(range(job.count), subscription, strict=False):
            if message.payload != next(expected):
                raise mismatch(message.payload)
        tally.report("done")
