"""A publisher sends small readings across a long link, with the broker and the subscriber on the other side.

In a bridge, the publisher has a broker of its own beside it, and the link lies between the two brokers.

Such runs leave the cores nearly idle, so all go at once, each in a pair of namespaces of its own. They
connect without loss and wait for each other. Then the loss begins, from the same seed for all, and each
publishes without a break through a warm-up, the measured readings and a cool-down.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Final, NamedTuple

import click

from tools.bench.bridges import BRIDGES, LINKING, bridged
from tools.bench.job import Job, Link
from tools.bench.links import bottleneck
from tools.bench.processes import Child, Host, all_at_once
from tools.bench.runs import Service, percentile, serving

READING_SIZE: Final = 20
FEWEST_READINGS: Final = 1200  # for a p99 that means something
SECONDS: Final = 120.0  # which are measured
WARM_UP: Final = 6.0
COOL_DOWN: Final = 4.0  # The cool-down lets the last readings be followed by others, as all before them were.
OVERTIME: Final = 6.0  # after the cool-down; a system that still owes a measured reading did not finish
STAGGER: Final = 0.05  # The publishers are spread over this time, or all would want a core at once.


class Trial(NamedTuple):
    system: str
    link: Link
    rate: float  # readings a second

    def measured(self, seconds: float) -> range:
        """Return the numbers of the readings that count."""
        first = math.ceil(WARM_UP * self.rate)
        return range(first, first + math.ceil(seconds * self.rate))

    def job(self, seconds: float) -> Job:
        count = self.measured(seconds).stop + math.ceil(COOL_DOWN * self.rate)
        return Job(count, READING_SIZE, rate=self.rate)


class Outcome(NamedTuple):
    """Times are in milliseconds, and IP bytes count both ways.

    All are infinite if the system did not finish.
    """

    median: float = math.inf
    p99: float = math.inf
    bytes_each: float = math.inf
    bytes_to_connect: float = math.inf  # all before the measured readings, so with the warm-up


class Processes(NamedTuple):
    line: Child
    publisher: Child
    subscriber: Child


def run_together(trials: Sequence[Trial], seed: int, seconds: float) -> dict[Trial, Outcome]:
    with ExitStack() as stack:
        running = all_at_once(lambda trial: stack.enter_context(connected(trial, seed, seconds)), trials)
        start, ends = time.monotonic() + 0.2, []
        for position, (trial, processes) in enumerate(running.items()):
            first_at = start + STAGGER * position / len(trials)
            processes.line.cue(start)
            processes.publisher.cue(first_at - 1 / trial.rate)  # A schedule begins with a wait.
            ends.append(first_at + trial.job(seconds).count / trial.rate - 1 / trial.rate)
        time.sleep(max(0.0, max(ends) - time.monotonic()))
        return {
            trial: collect(trial, processes, seconds, max(ends) + OVERTIME)
            for trial, processes in running.items()
        }


@contextmanager
def connected(trial: Trial, seed: int, seconds: float) -> Iterator[Processes]:
    job = trial.job(seconds)
    with (
        bottleneck(trial.link, "bbr", seed) as (near, far, line),
        brokers(trial.system, near, far) as (publishers_broker, subscribers_broker),
        subscribers_broker.worker("subscribe", job) as subscriber,
    ):
        subscriber.next_report()
        with publishers_broker.worker("publish", job, near) as publisher:
            publisher.next_report()
            yield Processes(line, publisher, subscriber)


@contextmanager
def brokers(system: str, near: Host, far: Host) -> Iterator[tuple[Service, Service]]:
    """Yield the publisher's broker and the subscriber's, which differ only in a bridge."""
    if system in BRIDGES:
        with bridged(system, near, far) as (edge, hub):
            time.sleep(LINKING)
            yield edge.service, hub.service
    else:
        with serving(system, far) as service:
            yield service, service


def collect(trial: Trial, processes: Processes, seconds: float, deadline: float) -> Outcome:
    """Collect a result.

    A system that fails is named with its last output, and does not spoil the others' run.
    """
    try:
        arrivals = processes.subscriber.last_report(deadline - time.monotonic())["times"]
        departures = processes.publisher.last_report(deadline - time.monotonic())["times"]
    except (click.ClickException, TimeoutError) as error:
        click.echo(f"{trial.system} failed on {trial.link}: {error}", err=True)
        return Outcome()
    return outcome(trial.measured(seconds), departures, arrivals, processes.line.progress()["entered"])


def outcome(measured: range, departures: list[float], arrivals: list[float], entered: list[Any]) -> Outcome:
    """Bytes count from the first measured reading until the one after the last, so over whole periods."""
    if len(arrivals) < measured.stop or len(departures) <= measured.stop:
        return Outcome()
    start, end = departures[measured.start], departures[measured.stop]
    latencies = sorted(1000 * (arrivals[number] - departures[number]) for number in measured)
    return Outcome(
        median=percentile(latencies, 0.5),
        p99=percentile(latencies, 0.99),
        bytes_each=sum(size for at, size in entered if start <= at < end) / len(measured),
        bytes_to_connect=sum(size for at, size in entered if at < start),
    )
