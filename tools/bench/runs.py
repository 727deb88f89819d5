"""One run of one system: a broker, a subscriber and a publisher, each a process."""

import json
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Final, NamedTuple

import click

from pubsub_udp.runtime.key_files import new_key, write_key
from tools.bench.job import PATIENCE, Job
from tools.bench.processes import Child, Host

OURS, SEALED, NATS, ZEROMQ, MOSQUITTO = "pubsub-udp", "sealed", "NATS", "ZeroMQ", "Mosquitto"
CUBIC, BBR = "TCP CUBIC", "TCP BBR"
MODULES: Final = {
    OURS: "ours",
    SEALED: "ours",
    NATS: "nats",
    ZEROMQ: "zeromq",
    MOSQUITTO: "mosquitto",
    CUBIC: "tcp",
    BBR: "tcp",
}
LONGEST_FLOOD: Final = 5.0  # a system that has not finished by then is judged by what has arrived


class Service(NamedTuple):
    """A running broker, and what its clients need to know."""

    system: str
    host: Host
    port: int
    environment: dict[str, str]
    broker: Child | None

    def player(self, role: str, job: Job, at: Host | None = None) -> Child:
        arguments = [MODULES[self.system], role, self.host.address, str(self.port), json.dumps(asdict(job))]
        command = [sys.executable, "-m", "tools.bench.player", *arguments]
        return Child(at or self.host, command, self.environment)


class Flow(NamedTuple):
    publisher: Child
    subscriber: Child
    started_at: float


def free_port() -> int:
    """ZeroMQ needs the next one too."""
    while True:
        with suppress(OSError, OverflowError), ExitStack() as stack:
            port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            stack.enter_context(socket.create_server(("127.0.0.1", port + 1)))
            stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
            return port


@contextmanager
def serving(system: str, host: Host) -> Iterator[Service]:
    port = free_port()
    if system in (CUBIC, BBR):
        yield Service(system, host, port, {"BENCH_TCP": system.split()[1].lower()}, None)
        return
    module = import_module(f"tools.bench.systems.{MODULES[system]}")
    with tempfile.TemporaryDirectory() as folder:
        command, environment = module.broker_command(host.address, port, Path(folder)), {}
        if system == SEALED:
            key = Path(folder, "bench.key")
            write_key(key, new_key("bench", publish=("#",), subscribe=("#",)))
            command, environment = [*command, f"--key-file={key}"], {"BENCH_KEY_FILE": str(key)}
        with Child(host, command) as broker:
            broker.await_line(module.READY)
            yield Service(system, host, port, environment, broker)


@contextmanager
def flowing(service: Service, job: Job, source: Host | None = None) -> Iterator[Flow]:
    """The subscriber is beside the broker. So is the publisher, without a `source`."""
    with service.player("subscribe", job) as subscriber:
        subscriber.next_report()
        with service.player("publish", job, source) as publisher:
            yield Flow(publisher, subscriber, publisher.next_report()["at"])
            for child in filter(None, (publisher, subscriber, service.broker)):
                child.check()


def flood_rate(
    service: Service, job: Job, source: Host | None = None, seconds: float = LONGEST_FLOOD
) -> float:
    """Deliveries a second, from the first call of `publish` to the last arrival."""
    with flowing(service, job, source) as flow:
        try:
            end = flow.subscriber.next_report(seconds)
        except TimeoutError:
            end = flow.subscriber.progress()
        if not end["taken"]:
            raise click.ClickException(f"{service.system} delivered nothing in {seconds:g} s")
        return end["taken"] / (end["at"] - flow.started_at)


def latencies(service: Service, job: Job) -> list[float]:
    """Sorted, in milliseconds, from before `publish` to after the subscriber's step."""
    with flowing(service, job) as flow:
        arrivals = flow.subscriber.next_report(job.count / job.rate + 3 * PATIENCE)["times"]
        departures = flow.publisher.next_report()["times"]
    return sorted(
        1000 * (arrival - departure) for arrival, departure in zip(arrivals, departures, strict=True)
    )
