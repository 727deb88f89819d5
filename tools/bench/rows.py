"""Each row of the table says what is measured in one run, and what the medians have to show."""

import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from statistics import median
from typing import Final, NamedTuple

from tools.bench.job import Job, Link
from tools.bench.links import bottleneck, lossy_loopback
from tools.bench.processes import Child, Host, all_at_once
from tools.bench.runs import (
    BBR,
    BLOCKING,
    CUBIC,
    LONGEST_FLOOD,
    MOSQUITTO,
    NATS,
    ON_ASYNCIO,
    OURS,
    PLAIN,
    SEALED,
    ZENOH_TCP,
    ZEROMQ,
    Service,
    flood_rate,
    flowing,
    latencies,
    percentile,
    serving,
)
from tools.bench.targets import Figures, Target, plain, ratio

PEERS: Final = (NATS, ZEROMQ, MOSQUITTO)
ALL: Final = (OURS, *PEERS)
# The rows about speed show both forms of the core, and Zenoh too.
FOR_SPEED: Final = (OURS, PLAIN, *PEERS, ZENOH_TCP)
SHARED_LINK: Final = Link(0.04)
BULK: Final = Job(100_000, 1024)
SMALL_FLOOD: Final = Job(1_000_000)
IDLE_CLIENTS: Final = 5000
PUBLISHER_COUNTS: Final = (1, 100, 2000)
PLOTTED_LOSSES: Final = (0, 1, 2, 5, 10, 20)  # percent


class Row(NamedTuple):
    title: str
    measure: Callable[[], Figures]
    targets: list[Target]
    needs_root: bool = False


def floods(job: Job, systems: tuple[str, ...] = ALL, loss: float = 0, tcp: str = "cubic") -> Figures:
    figures = {}
    for system in systems:
        with (
            lossy_loopback(loss, tcp) if loss else nullcontext(Host()) as host,
            serving(system, host) as service,
        ):
            figures[system] = flood_rate(service, job)
    return figures


def percentiles(
    job: Job,
    share: float,
    loss: float | None,
    together: bool = False,
    tcp: str = "bbr",
    systems: tuple[str, ...] = ALL,
) -> Figures:
    """`together` runs the systems at once, each on its own link, where they leave the cores idle."""

    def measure(system: str) -> float:
        with nullcontext(Host()) if loss is None else lossy_loopback(loss, tcp) as host:
            with serving(system, host) as service:
                found = latencies(service, job)
            return percentile(found, share)

    if not together:
        return {system: measure(system) for system in systems}
    return all_at_once(measure, systems)


def percent_of(link: Link, messages_a_second: float) -> float:
    return 100 * messages_a_second * BULK.size * 8 / link.bandwidth


def long_links(link: Link, systems: tuple[str, ...]) -> Figures:
    def measure(system: str) -> float:
        with bottleneck(link, "bbr", seed) as (near, far, line), serving(system, far) as service:
            line.cue(time.monotonic())
            return percent_of(link, flood_rate(service, BULK, near, seconds=15))

    seed = random.getrandbits(32)
    return {system: measure(system) for system in systems}


def shares(first: str, second: str) -> Figures:
    """The second flow starts 3 s late, and both are measured from 5 s after that."""
    with ExitStack() as stack:
        near, far, _ = stack.enter_context(bottleneck(SHARED_LINK))
        subscribers = []
        for system, wait in ((first, 3), (second, 5)):
            service = stack.enter_context(serving(system, far))
            subscribers.append(stack.enter_context(flowing(service, BULK, near)).subscriber)
            time.sleep(wait)
        starts = [each.progress() for each in subscribers]
        time.sleep(20)
        ends = [each.progress() for each in subscribers]
    rates = [(b["taken"] - a["taken"]) / (b["at"] - a["at"]) for a, b in zip(starts, ends, strict=True)]
    return {
        f"{first}, first": percent_of(SHARED_LINK, rates[0]),
        f"{second}, second": percent_of(SHARED_LINK, rates[1]),
    }


def resident_kib(broker: Child) -> float:
    return int(Path(f"/proc/{broker.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1024


def cpu_seconds(broker: Child) -> float:
    fields = Path(f"/proc/{broker.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def idle_crowd(service: Service) -> Iterator[Figures]:
    """Connect the idle clients over one keep-alive, and yield what they cost the broker."""
    memory = resident_kib(service.broker)
    with service.worker("idle", Job(IDLE_CLIENTS, rate=IDLE_CLIENTS / 15)) as crowd:
        crowd.next_report()
        used = cpu_seconds(service.broker)
        time.sleep(30)
        crowd.check()
        yield {
            "KiB each": (resident_kib(service.broker) - memory) / IDLE_CLIENTS,
            "% of a core": 100 * (cpu_seconds(service.broker) - used) / 30,
        }


def idle_clients() -> Figures:
    """The active client takes turns at the idle clients' broker and at an empty one."""
    with serving(OURS, Host()) as crowded, serving(OURS, Host()) as empty, idle_crowd(crowded) as figures:
        rates = [[flood_rate(each, SMALL_FLOOD) for each in (crowded, empty)] for _ in range(5)]
    return figures | dict(
        zip(("msg/s beside them", "msg/s alone"), map(median, zip(*rates, strict=True)), strict=True)
    )


def idle_clients_of_others() -> Figures:
    figures = {}
    for system in (PLAIN, ZENOH_TCP):
        with serving(system, Host()) as service, idle_crowd(service) as found:
            figures |= {f"{system}, {name}": value for name, value in found.items()}
    return figures


def capacity(system: str, publishers: int) -> float:
    """Each publisher waits for a confirmation before its next message, so no two share a batch."""
    job = Job(1_000_000, topics=publishers)
    with serving(system, Host()) as service, service.worker("subscribe", job) as subscriber:
        subscriber.next_report()
        with service.worker("publish_singly", job) as crowd:
            crowd.next_report()
            time.sleep(2)  # Each topic's first message costs more.
            taken, used = subscriber.progress()["taken"], cpu_seconds(service.broker)
            time.sleep(LONGEST_FLOOD)
            crowd.check()
            return (subscriber.progress()["taken"] - taken) / (cpu_seconds(service.broker) - used)


def capacities() -> Figures:
    return {
        f"{system}, {count:,}": capacity(system, count)
        for count in PUBLISHER_COUNTS
        for system in (OURS, PLAIN)
    }


def start_to_exit() -> Figures:
    def milliseconds(*command: str) -> float:
        start = time.monotonic()
        subprocess.run(command, check=True)
        return 1000 * (time.monotonic() - start)

    with serving(OURS, Host()) as service:
        pub = [
            str(Path(sys.executable).with_name("pubsub-udp")),
            "pub",
            "t",
            "x",
            f"-b127.0.0.1:{service.port}",
        ]
        imports = [sys.executable, "-c", "import trio, construct"]
        times = [[milliseconds(*pub), milliseconds(*imports)] for _ in range(15)]
    return dict(zip(("pub", "imports"), map(median, zip(*times, strict=True)), strict=True))


def to_best_peer(best: Callable[..., float], least: float = 0, most: float = float("inf")) -> Target:
    return Target(
        f"{OURS} / the best", lambda got: got[OURS] / best(got[each] for each in PEERS), least, most
    )


FAIR: Final = [Target("the smaller share", lambda figures: min(figures.values()), least=100 / 3)]

ROWS: Final = {
    "p99": Row(
        "p99 latency, 200 msg/s, 5% loss, TCP with BBR, ms",
        partial(percentiles, Job(2000, rate=200), 0.99, 0.05),
        [to_best_peer(min, most=1 / 20)],
        needs_root=True,
    ),
    "p99-slow": Row(
        "p99 latency, 10 msg/s, 5% loss, TCP with BBR, ms",
        partial(percentiles, Job(400, rate=10), 0.99, 0.05, together=True),
        [to_best_peer(min, most=1 / 20)],
        needs_root=True,
    ),
    "lossy-flood": Row(
        "1 KiB flood, 5% loss, TCP with CUBIC, msg/s",
        partial(floods, Job(300_000, 1024), loss=0.05),
        [to_best_peer(max, least=10)],
        needs_root=True,
    ),
    "lossy-flood-bbr": Row(
        "1 KiB flood, 5% loss, TCP with BBR, msg/s",
        partial(floods, Job(300_000, 1024), FOR_SPEED, loss=0.05, tcp="bbr"),
        [ratio(OURS, NATS, least=1)],
        needs_root=True,
    ),
    "flood-64": Row(
        "64 B flood, msg/s",
        partial(floods, SMALL_FLOOD, (*FOR_SPEED, SEALED)),
        [ratio(OURS, ZEROMQ, least=1.5), ratio(SEALED, OURS, least=0.7)],
    ),
    "asyncio": Row(
        "64 B flood with both clients on trio, and on asyncio, msg/s",
        partial(floods, SMALL_FLOOD, (OURS, ON_ASYNCIO)),
        [ratio(ON_ASYNCIO, OURS, least=0.8)],
    ),
    "blocking": Row(
        "64 B flood with both clients on the blocking API, msg/s",
        partial(floods, SMALL_FLOOD, (BLOCKING, NATS, ZEROMQ, ZENOH_TCP)),
        [ratio(BLOCKING, NATS, least=1)],
    ),
    "flood-1k": Row(
        "1 KiB flood, msg/s",
        partial(floods, Job(300_000, 1024), (*FOR_SPEED, SEALED)),
        [ratio(OURS, ZEROMQ, least=1), ratio(OURS, NATS, least=1)],
    ),
    "median": Row(
        "median latency, 200 msg/s, no loss, ms",
        partial(percentiles, Job(600, rate=200), 0.5, None, systems=FOR_SPEED),
        [ratio(OURS, NATS, most=1.1)],
    ),
    "fan-out": Row(
        "64 B to 20 subscribers, deliveries/s",
        partial(floods, Job(100_000, subscribers=20), FOR_SPEED),
        [ratio(OURS, ZEROMQ, least=1), ratio(OURS, NATS, least=1)],
    ),
    "topics": Row(
        "64 B in turn over 1,000 topics, msg/s",
        partial(floods, Job(1_000_000, topics=1000), FOR_SPEED),
        [ratio(OURS, ZEROMQ, least=0.6), ratio(OURS, NATS, least=1)],
    ),
    "long-link": Row(
        "20 Mbit/s, 40 ms round trip, 5% loss each way, TCP with BBR, % of the link",
        partial(long_links, Link(0.04, loss=0.05), ALL),
        [plain(OURS, least=80)],
        needs_root=True,
    ),
    "longer-link": Row(
        "the same with 40 ms each way, % of the link",
        partial(long_links, Link(0.08, loss=0.05), (OURS, NATS)),
        [plain(OURS, least=80)],
        needs_root=True,
    ),
    "very-lossy-link": Row(
        "20 Mbit/s, 40 ms round trip, 25% loss each way, % of the link",
        partial(long_links, Link(0.04, loss=0.25), (OURS,)),
        [plain(OURS, least=50)],
        needs_root=True,
    ),
    "two-flows": Row("two of ours on a bottleneck, % of the link", partial(shares, OURS, OURS), FAIR, True),
    "cubic": Row("ours joins TCP CUBIC, % of the link", partial(shares, CUBIC, OURS), FAIR, True),
    "cubic-joins": Row("TCP CUBIC joins ours, % of the link", partial(shares, OURS, CUBIC), FAIR, True),
    "bbr": Row("ours joins TCP BBR, % of the link", partial(shares, BBR, OURS), FAIR, True),
    "cubic-bbr": Row(
        "to compare: TCP CUBIC joins TCP BBR, % of the link", partial(shares, BBR, CUBIC), [], True
    ),
    "idle": Row(
        f"{IDLE_CLIENTS:,} idle clients at a 15 s keep-alive",
        idle_clients,
        [
            plain("KiB each", most=20),
            plain("% of a core", most=3.5),
            ratio("msg/s beside them", "msg/s alone", least=0.9),
        ],
    ),
    "idle-others": Row("to compare: the same idle clients of other brokers", idle_clients_of_others, []),
    "capacity": Row("lone messages for each second of the broker's CPU", capacities, []),
    "start": Row("`pub t x` from start to exit, ms", start_to_exit, [ratio("pub", "imports", most=1.5)]),
} | {
    f"loss-{loss}": Row(
        f"p99 latency, 50 msg/s, {loss}% loss, TCP with BBR, ms",
        partial(percentiles, Job(500, rate=50), 0.99, loss / 100, together=True),
        [],
        needs_root=True,
    )
    for loss in PLOTTED_LOSSES
}
