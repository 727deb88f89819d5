"""One run of one system has a broker, a subscriber and a publisher, each in its own process."""

import json
import random
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from importlib import import_module
from itertools import cycle
from pathlib import Path
from typing import Final, NamedTuple

import click

from pubsub_udp import compiled
from tools.bench.credentials import make_certificate, make_key_file
from tools.bench.job import PATIENCE, Job
from tools.bench.processes import Child, Host


class System(NamedTuple):
    module: str
    environment: Mapping[str, str] = {}
    make_credentials: Callable[[str, Path], dict[str, str]] = lambda host, folder: {}


OURS, SEALED, NATS, ZEROMQ, MOSQUITTO = "pubsub-udp", "sealed", "NATS", "ZeroMQ", "Mosquitto"
REPAIR_MAX, METERED, METERED_SEALED = "repair max", "metered", "metered, sealed"
MOSQUITTO_TLS, ZENOH_QUIC, ZENOH_TCP = "Mosquitto TLS", "Zenoh QUIC", "Zenoh TCP"
ON_ASYNCIO, BLOCKING, PLAIN = "on asyncio", "blocking", "plain Python"
OUR_MQTT, LISTENER_ON = "our MQTT", "listener on"
CUBIC, BBR = "TCP CUBIC", "TCP BBR"
SYSTEMS: Final = {
    OURS: System("ours"),
    ON_ASYNCIO: System("ours_asyncio"),
    BLOCKING: System("ours_blocking"),
    PLAIN: System("ours", {compiled.FORM_VARIABLE: compiled.PLAIN}),
    SEALED: System("ours", make_credentials=make_key_file),
    REPAIR_MAX: System("ours", {"BENCH_REPAIR": "max"}),
    METERED: System("ours", {"BENCH_LINK": "metered"}),
    METERED_SEALED: System("ours", {"BENCH_LINK": "metered"}, make_key_file),
    LISTENER_ON: System("ours", {"BENCH_MQTT": "on"}),
    OUR_MQTT: System("ours_mqtt"),
    NATS: System("nats"),
    ZEROMQ: System("zeromq"),
    MOSQUITTO: System("mosquitto"),
    MOSQUITTO_TLS: System("mosquitto", make_credentials=make_certificate),
    ZENOH_QUIC: System("zenoh", {"BENCH_LOCATOR": "udp/{}?rel=1"}),
    ZENOH_TCP: System("zenoh", {"BENCH_LOCATOR": "tcp/{}"}),
    CUBIC: System("tcp", {"BENCH_TCP": "cubic"}),
    BBR: System("tcp", {"BENCH_TCP": "bbr"}),
}
LONGEST_FLOOD: Final = 5.0  # A system that has not finished by then is judged by what has arrived.
# These lie below Linux's ephemeral ports, so that no client takes one while its broker is starting.
BROKER_PORTS: Final = range(20_000, 32_768, 2)
# A port looks free until its broker binds it, so brokers take them in turn, in each process's own order.
_ports: Final = cycle(random.sample(BROKER_PORTS, len(BROKER_PORTS)))


class Service(NamedTuple):
    """This holds a running broker, and what its clients need to know."""

    system: str
    host: Host
    port: int
    environment: dict[str, str]
    broker: Child | None

    def worker(self, role: str, job: Job, at: Host | None = None) -> Child:
        arguments = [role, self.host.address, str(self.port), json.dumps(asdict(job))]
        command = [sys.executable, "-m", "tools.bench.worker", SYSTEMS[self.system].module, *arguments]
        return Child(at or self.host, command, self.environment)


class Flow(NamedTuple):
    publisher: Child
    subscriber: Child
    started_at: float


def free_port() -> int:
    """Return a free port whose successor is free too, since ZeroMQ needs both."""
    while True:
        port = next(_ports)
        with suppress(OSError), ExitStack() as stack:
            stack.enter_context(socket.create_server(("127.0.0.1", port)))
            stack.enter_context(socket.create_server(("127.0.0.1", port + 1)))
            stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
            return port


@contextmanager
def serving(system: str, host: Host) -> Iterator[Service]:
    port, setup = free_port(), SYSTEMS[system]
    if system in (CUBIC, BBR):
        yield Service(system, host, port, {**setup.environment}, None)
        return
    module = import_module(f"tools.bench.systems.{setup.module}")
    with tempfile.TemporaryDirectory() as folder:
        environment = {**setup.environment, **setup.make_credentials(host.address, Path(folder))}
        command = module.broker_command(host.address, port, Path(folder), environment)
        with Child(host, command, environment) as broker:
            broker.await_line(module.READY)
            yield Service(system, host, port, environment, broker)


@contextmanager
def flowing(service: Service, job: Job, source: Host | None = None) -> Iterator[Flow]:
    """The subscriber is beside the broker. So is the publisher, without a `source`."""
    with service.worker("subscribe", job) as subscriber:
        subscriber.next_report()
        with service.worker("publish", job, source) as publisher:
            yield Flow(publisher, subscriber, publisher.next_report()["at"])
            for child in filter(None, (publisher, subscriber, service.broker)):
                child.check()


def flood_rate(
    service: Service, job: Job, source: Host | None = None, seconds: float = LONGEST_FLOOD
) -> float:
    """Return deliveries a second, from the first call of `publish` to the last arrival."""
    with flowing(service, job, source) as flow:
        end = flow.subscriber.last_report(seconds)
        if not end["taken"]:
            raise click.ClickException(f"{service.system} delivered nothing in {seconds:g} s")
        return end["taken"] / (end["at"] - flow.started_at)


def percentile(ordered: list[float], share: float) -> float:
    return ordered[min(int(share * len(ordered)), len(ordered) - 1)]


def latencies(service: Service, job: Job) -> list[float]:
    """Return sorted latencies in milliseconds, from before `publish` to after the subscriber's step."""
    with flowing(service, job) as flow:
        flow.publisher.cue(time.monotonic())
        arrivals = flow.subscriber.next_report(job.count / job.rate + 3 * PATIENCE)["times"]
        departures = flow.publisher.next_report()["times"]
    return sorted(
        1000 * (arrival - departure) for arrival, departure in zip(arrivals, departures, strict=True)
    )
