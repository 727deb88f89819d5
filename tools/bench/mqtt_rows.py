"""These rows measure the MQTT front end. The bridge's delay and bytes are among the rows of readings."""

from collections.abc import Callable
from functools import partial
from typing import Final

from tools.bench.job import Job
from tools.bench.outage import JOB, METERED_KILLED, OURS_KILLED, outages
from tools.bench.processes import Host, all_at_once
from tools.bench.reading_rows import SATELLITE
from tools.bench.rows import IDLE_CLIENTS, SMALL_FLOOD, Row, idle_crowd
from tools.bench.runs import (
    LISTENER_ON,
    MOSQUITTO,
    OUR_MQTT,
    OURS,
    Service,
    flood_rate,
    latencies,
    percentile,
    serving,
)
from tools.bench.targets import Figures, Target, plain, ratio

NOISE: Final = 0.05  # A native figure counts as unchanged if it is no worse by more than this share.


def paired(measure: Callable[[Service], float], one: str, other: str) -> Figures:
    """Measure each system twice, in mirrored order, so that neither gains from going first."""
    figures = dict.fromkeys((one, other), 0.0)
    for system in (one, other, other, one):
        with serving(system, Host()) as service:
            figures[system] += measure(service) / 2
    return figures


def median_latency(service: Service) -> float:
    return percentile(latencies(service, Job(600, rate=200)), 0.5)


def idle_connections() -> Figures:
    def measure(system: str) -> Figures:
        with serving(system, Host()) as service, idle_crowd(service) as figures:
            return figures

    costs = all_at_once(measure, (OUR_MQTT, MOSQUITTO))
    return {f"{system} {label}": each for system, cost in costs.items() for label, each in cost.items()}


def listener_row(title: str, measure: Callable[[Service], float], target: Target) -> Row:
    return Row(
        f"native clients, with the MQTT listener off and on: {title}",
        partial(paired, measure, OURS, LISTENER_ON),
        [target],
    )


def none_lost(name: str) -> Target:
    return plain(f"{name} lost", most=0)._replace(summary=max)


AS_FAST: Final = ratio(LISTENER_ON, OURS, least=1 - NOISE)

MQTT_ROWS: Final = {
    "mqtt": Row(
        "64 B flood from paho to paho at QoS 1, msg/s",
        partial(paired, partial(flood_rate, job=Job(100_000)), OUR_MQTT, MOSQUITTO),
        [ratio(OUR_MQTT, MOSQUITTO, least=0.8)],
    ),
    "mqtt-idle": Row(
        f"{IDLE_CLIENTS:,} idle MQTT connections at a 15 s keep-alive, each with a subscription",
        idle_connections,
        [plain(f"{OUR_MQTT} KiB each", most=30)],
    ),
    "listener-64": listener_row("64 B flood, msg/s", partial(flood_rate, job=SMALL_FLOOD), AS_FAST),
    "listener-1k": listener_row("1 KiB flood, msg/s", partial(flood_rate, job=Job(300_000, 1024)), AS_FAST),
    "listener-median": listener_row(
        "median latency at 200 msg/s, ms", median_latency, ratio(LISTENER_ON, OURS, most=1 + NOISE)
    ),
    "bridge-outage": Row(
        f"{JOB.count} readings through a bridge whose link is cut, and whose brokers both restart meanwhile",
        partial(outages, SATELLITE),
        [none_lost(OURS_KILLED), none_lost(METERED_KILLED)],
        needs_root=True,
    ),
}
