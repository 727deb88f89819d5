"""Compare the analysis's latencies with the truth. Each proof fails if its claim does not hold.

The claim is that p50 and p99 are within 10% or 2 ms, overall and in each second, and that each message's
range holds its true latency. One capture of traffic without send stamps is held only to the range.
"""

import signal
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import numpy as np
import trio

import pubsub_udp
from pubsub_udp.runtime.trio.relay import open_relay
from pubsub_udp.sim.faults import Faults
from tests.analysis.incidents import LENGTH, SECONDS, START, Run, errors_of, run_incident
from tests.analysis.without_spark import report_of
from tools.broker_processes import (
    ANY_PORT,
    PATIENCE,
    BrokerProcess,
    clean_up_on_signals,
    lone_broker,
    require,
)

RATE, SIZE = 100, 500
LINK = Faults(delay=0.01)
QUEUE = {"bandwidth": 0.75 * 8 * RATE * (SIZE + 50), "queue_time": 5}
# Each has the client whose relay changes, and the changes towards the broker and from it.
REAL_INCIDENTS = {
    "a queue from the publisher": ("pub", QUEUE, {}),
    "a queue to the subscriber": ("sub", {}, QUEUE),
    "a queue of the subscriber's ACKs": ("sub", {"bandwidth": 12_000, "queue_time": 1}, {}),
    "10% loss at the subscriber": ("sub", {"loss": 0.1}, {"loss": 0.1}),
    "an outage at the subscriber": ("sub", {"loss": 1}, {"loss": 1}),
    "a frozen broker": ("broker", {}, {}),
}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--first", default=0)
@click.option("--count", default=300)
def simulated(first: int, count: int) -> None:
    """A seed picks the links, the traffic and an incident. One seed in four has no send stamps."""
    with ProcessPoolExecutor() as pool:
        failures = [line for lines in pool.map(_try_seed, range(first, first + count)) for line in lines]
    click.echo("\n".join([*failures, f"{count} seeds: {len(failures)} captures were analysed wrongly"]))
    require(not failures, "some latencies are wrong")


def _try_seed(seed: int) -> list[str]:
    is_stamped = seed % 4 > 0
    truth, failures = run_incident(seed, is_stamped=is_stamped), []
    with tempfile.TemporaryDirectory() as folder:
        for places in (["broker"], ["sub"], *([] if is_stamped else [list(truth.frames)])):
            if errors := errors_of(truth, truth.files(Path(folder), places), is_stamped or len(places) > 1):
                failures.append(f"{truth.title}, captured at {places}: {len(errors)} such as {errors[0]}")
    return failures


@main.command()
def processes() -> None:
    """A broker's process, and clients behind relays of 10 ms each way. The truth is by this host's clock."""
    clean_up_on_signals()
    failures = []
    for name, incident in REAL_INCIDENTS.items():
        with tempfile.TemporaryDirectory() as folder:
            captures = {place: Path(folder, f"{place}.pcap") for place in ("broker", "sub")}
            with lone_broker(Path(folder), False, [f"--pcap={captures['broker']}"]) as broker:
                truth = trio.run(partial(_exchange, broker, captures["sub"], *incident))
                broker.process.terminate()
                broker.process.wait(PATIENCE)
            true_ms = np.percentile(truth.latencies_ms, [50, 99])
            click.echo(f"{name}: p50 and p99 are {true_ms[0]:.1f} and {true_ms[1]:.1f} ms")
            for place, path in captures.items():
                found = max(report_of(path)["topics"], key=lambda topic: topic["delivered"] or 0)[
                    "latency_ms"
                ]
                errors = errors_of(truth, [path])
                click.echo(f"  at the {place}: {found['p50']} and {found['p99']}", nl=False)
                click.echo(f"; {len(errors)} errors, such as {errors[-1]}" if errors else "")
                failures += errors
    require(not failures, "some latencies are wrong")


async def _exchange(broker: BrokerProcess, capture: Path, client: str, upwards: dict, downwards: dict) -> Run:
    published_ns, received_ns = [], []

    async def publish() -> None:
        relay, start = relays.get(client, first), trio.current_time()
        for number in range(SECONDS * RATE):
            await trio.sleep_until(start + number / RATE)
            is_during = START <= number / RATE < START + LENGTH
            relay.to_target.faults = replace(LINK, **upwards) if is_during else LINK
            relay.to_clients.faults = replace(LINK, **downwards) if is_during else LINK
            if client == "broker":
                broker.process.send_signal(signal.SIGSTOP if is_during else signal.SIGCONT)
            published_ns.append(time.time_ns())
            await publisher.publish("stock", bytes(SIZE))

    async with (
        open_relay(ANY_PORT, broker.address, LINK) as first,
        open_relay(ANY_PORT, broker.address, LINK) as second,
        pubsub_udp.connect(first.address, timeout=PATIENCE) as publisher,
        pubsub_udp.connect(second.address, timeout=PATIENCE, pcap=capture) as subscriber,
        trio.open_nursery() as nursery,
    ):
        relays, subscription = {"pub": first, "sub": second}, await subscriber.subscribe("stock")
        nursery.start_soon(publish)
        with trio.fail_after(PATIENCE):
            while len(received_ns) < SECONDS * RATE:
                await anext(subscription)
                received_ns.append(time.time_ns())
        await trio.sleep(1.5)  # for the last ACKs to reach the broker's capture
    return Run(client, {}, np.array(published_ns), np.array(received_ns))


if __name__ == "__main__":
    main()
