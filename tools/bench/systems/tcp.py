"""This runs a bare TCP transfer, to share a bottleneck with. Its receiver listens, so there is no broker."""

import os
import socket

from tools.bench.job import Job, Tally, mismatch, say


def publish(host: str, port: int, job: Job, tally: Tally) -> None:
    messages = job.messages()
    with socket.socket() as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, os.environ["BENCH_TCP"].encode())
        sock.connect((host, port))
        in_use = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0").decode()
        if in_use != os.environ["BENCH_TCP"]:
            raise RuntimeError(f"the route has overruled the congestion control, with {in_use}")
        say("started")
        for _, payload in messages:
            sock.sendall(payload)
    tally.report("done")


def subscribe(host: str, port: int, job: Job, tally: Tally) -> None:
    expected = tally.expect([payload for _, payload in job.messages()])
    with socket.create_server((host, port)) as server:
        say("ready")
        with server.accept()[0].makefile("rb") as stream:
            for _ in range(job.count):
                if (payload := stream.read(job.size)) != next(expected):
                    raise mismatch(payload)
    tally.report("done")
