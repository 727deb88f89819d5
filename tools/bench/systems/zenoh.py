"""This runs Zenoh, whose wheel is also its router, over TCP or over its QUIC without TLS."""

import json
import os
import queue
import sys
import time
from pathlib import Path

import zenoh

from tools.bench.job import PATIENCE, Job, Tally, await_cue, mismatch, say, schedule

READY = "routing"
SETTINGS = {
    # It calls nobody but the router that it is given.
    "scouting/multicast/enabled": False,
    "scouting/gossip/enabled": False,
    # By default a stall of some seconds closes the session, which loses messages.
    "transport/link/tx/lease": PATIENCE * 1000,
    "transport/link/tx/keep_alive": PATIENCE // 15,  # so many in a lease, which makes one every 15 s
    "transport/unicast/max_sessions": 10_000,
    "transport/link/tx/queue/congestion_control/block/wait_before_close": PATIENCE * 1_000_000,
    "transport/shared_memory/enabled": False,  # hosts at the ends of a real link have none
}


def broker_command(host: str, port: int, folder: Path, environment: dict[str, str]) -> list[str]:
    return [sys.executable, "-m", "tools.bench.worker", "zenoh", "route", host, str(port)]


def open_session(mode: str, host: str, port: int) -> zenoh.Session:
    endpoints = "listen/endpoints" if mode == "router" else "connect/endpoints"
    locator, config = os.environ["BENCH_LOCATOR"].format(f"{host}:{port}"), zenoh.Config()
    for key, value in (SETTINGS | {"mode": mode, endpoints: [locator]}).items():
        config.insert_json5(key, json.dumps(value))
    return zenoh.open(config)


def route(host: str, port: int) -> None:
    with open_session("router", host, port):
        print(READY, file=sys.stderr, flush=True)
        sys.stdin.read()


def publish(host: str, port: int, job: Job, tally: Tally) -> None:
    """The session stays open until the process is ended, since closing it would drop what is under way."""
    messages, session = job.messages(), open_session("client", host, port)
    # The default congestion control drops, and `express` keeps a message from waiting for a batch.
    options = {"congestion_control": zenoh.CongestionControl.BLOCK, "express": bool(job.rate)}
    publishers = {topic: session.declare_publisher(topic, **options) for topic in job.topic_names()}
    while not all(each.matching_status.matching for each in publishers.values()):
        time.sleep(0.01)  # what is sent before the subscriptions have come is dropped
    say("started")
    waits = schedule(job, await_cue()) if job.rate else None
    for topic, payload in messages:
        if waits:
            time.sleep(next(waits))
            tally.times.append(time.monotonic())
        publishers[topic].put(payload)
    tally.report("done")
    sys.stdin.read()


def subscribe(host: str, port: int, job: Job, tally: Tally) -> None:
    def start() -> zenoh.Session:
        expected, last, times = tally.expect(payloads), payloads[-1], tally.times if job.rate else None

        def on_sample(sample: zenoh.Sample) -> None:
            if times is not None:
                times.append(time.monotonic())
            if (got := sample.payload.to_bytes()) != (payload := next(expected)):
                ends.put(mismatch(got))
            elif payload is last:
                ends.put(None)

        session = open_session("client", host, port)
        session.declare_subscriber("bench/*", zenoh.handlers.Callback(on_sample, indirect=False))
        return session

    payloads = [payload for _, payload in job.messages()]
    ends: queue.Queue[Exception | None] = queue.Queue()
    sessions = [start() for _ in range(job.subscribers)]
    say("ready")
    for _ in sessions:
        if failure := ends.get():
            raise failure
    tally.report("done")
    for session in sessions:
        session.close()


def idle(host: str, port: int, job: Job) -> None:
    """Keep `job.count` sessions open, each with a subscription of its own, until the process is ended."""
    sessions = []
    for number, wait in enumerate(schedule(job, time.monotonic())):
        time.sleep(wait)
        sessions.append(open_session("client", host, port))
        sessions[-1].declare_subscriber(f"idle/{number}", zenoh.handlers.Callback(print, indirect=False))
    say("ready")
    sys.stdin.read()
