"""This runs pyzmq through an XSUB/XPUB proxy. A message is one frame made beforehand, which is fastest."""

import sys
import time
from pathlib import Path

import zmq

from tools.bench.job import Job, Tally, await_cue, mismatch, say, schedule

READY = "proxying"


def broker_command(host: str, port: int, folder: Path, environment: dict[str, str]) -> list[str]:
    return [sys.executable, "-m", "tools.bench.worker", "zeromq", "proxy", host, str(port)]


def open_socket(kind: int) -> zmq.Socket:
    sock = zmq.Context.instance().socket(kind)
    sock.sndhwm = sock.rcvhwm = 0  # no limit, so no drops
    return sock


def frames_of(job: Job) -> list[bytes]:
    return [topic.encode() + payload for topic, payload in job.messages()]


def proxy(host: str, port: int) -> None:
    inlet, outlet = open_socket(zmq.XSUB), open_socket(zmq.XPUB)
    inlet.bind(f"tcp://{host}:{port}")
    outlet.bind(f"tcp://{host}:{port + 1}")
    print(READY, file=sys.stderr, flush=True)
    zmq.proxy(inlet, outlet)


def publish(host: str, port: int, job: Job, tally: Tally) -> None:
    frames, times, sock = frames_of(job), tally.times, open_socket(zmq.XPUB)
    sock.connect(f"tcp://{host}:{port}")
    for _ in range(1 + job.subscribers):  # what is sent before the subscriptions have come is dropped
        sock.recv()
    say("started")
    if job.rate:
        for wait, frame in zip(schedule(job, await_cue()), frames, strict=True):
            time.sleep(wait)
            times.append(time.monotonic())
            sock.send(frame)
    else:
        for frame in frames:
            sock.send(frame)
    tally.report("done")
    zmq.Context.instance().destroy(linger=-1)


def subscribe(host: str, port: int, job: Job, tally: Tally) -> None:
    frames, times = frames_of(job), tally.times if job.rate else None
    readers = [(open_socket(zmq.SUB), tally.expect(frames)) for _ in range(job.subscribers)]
    for number, (sock, _) in enumerate(readers):
        sock.connect(f"tcp://{host}:{port + 1}")
        sock.subscribe(b"bench/")
        sock.subscribe(b"present/%d/" % number)
    say("ready")
    for sock, expected in readers * job.count:
        frame = sock.recv()
        if times is not None:
            times.append(time.monotonic())
        if frame != next(expected):
            raise mismatch(frame)
    tally.report("done")
