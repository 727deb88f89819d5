"""These rows measure long, lossy and metered links. Rows that are run together share their trials."""

from typing import Final, NamedTuple

from tools.bench.bridges import BRIDGES, METERED_BRIDGE, MOSQUITTO_BRIDGE, OUR_BRIDGE
from tools.bench.job import Link
from tools.bench.readings import READING_SIZE, Outcome, Trial
from tools.bench.runs import (
    METERED,
    METERED_SEALED,
    MOSQUITTO,
    MOSQUITTO_TLS,
    NATS,
    OURS,
    REPAIR_MAX,
    ZENOH_QUIC,
    ZENOH_TCP,
    ZEROMQ,
)
from tools.bench.targets import Figures, Target, plain, ratio

PEERS: Final = (MOSQUITTO, NATS, ZEROMQ, ZENOH_QUIC, ZENOH_TCP)
CELLULAR: Final = Link(0.1, loss=0.05)
SATELLITE: Final = Link(0.6, loss=0.1)
DELAY_AND_BYTES: Final = {"p99": "p99", "median": "median", "bytes_each": "bytes"}


class ReadingRow(NamedTuple):
    title: str
    trials: list[Trial]
    shown: dict[str, str]  # fields of `Outcome`, and their labels
    targets: list[Target]
    needs_root: bool = True

    def figures(self, outcomes: dict[Trial, Outcome]) -> Figures:
        return {
            f"{trial.system} {label}": getattr(outcomes[trial], field)
            for field, label in self.shown.items()
            for trial in self.trials
        }


def lossy_row(ours: str, link: Link, rate: float, p99: Target, most_bytes: float) -> ReadingRow:
    bursts = f" in bursts of {link.burst:g}" if link.burst > 1 else ""
    return ReadingRow(
        f"{READING_SIZE} B at {rate:g} a second, {1000 * link.round_trip:g} ms round trip,"
        f" {link.loss:.0%} loss{bursts} each way, TCP with BBR; ms, and IP bytes a reading",
        [Trial(system, link, rate) for system in (ours, *PEERS)],
        DELAY_AND_BYTES,
        [p99, ratio(f"{ours} bytes", f"{MOSQUITTO} bytes", most=most_bytes)],
    )


def default_row(link: Link, rate: float, most_p99: float, most_bytes: float) -> ReadingRow:
    def to_best_peer(figures: Figures) -> float:
        return figures[f"{OURS} p99"] / min(figures[f"{each} p99"] for each in PEERS)

    p99 = Target(f"{OURS} p99 / the best peer's", to_best_peer, most=most_p99)
    return lossy_row(OURS, link, rate, p99, most_bytes)


def max_row(link: Link, rate: float) -> ReadingRow:
    def to_delay(figures: Figures) -> float:
        return figures[f"{REPAIR_MAX} p99"] / (1000 * link.round_trip / 2)

    p99 = Target(f"{REPAIR_MAX} p99 / the one-way delay", to_delay, most=1.25)
    return lossy_row(REPAIR_MAX, link, rate, p99, most_bytes=2)


READING_ROWS: Final = {
    "cellular": default_row(CELLULAR, 20, most_p99=0.5, most_bytes=1),
    "satellite": default_row(SATELLITE, 10, most_p99=0.4, most_bytes=1),
    "bursts": default_row(CELLULAR._replace(burst=3), 20, most_p99=0.6, most_bytes=1.5),
    "cellular-max": max_row(CELLULAR, 20),
    "satellite-max": max_row(SATELLITE, 10),
    "metered": ReadingRow(
        f"{READING_SIZE} B every 10 s, 100 ms round trip, no loss;"
        " IP bytes a reading, and to connect and send a first one",
        [Trial(system, Link(0.1), 0.1) for system in (METERED, METERED_SEALED, MOSQUITTO, MOSQUITTO_TLS)],
        {"bytes_each": "bytes", "bytes_to_connect": "to connect"},
        [
            plain(f"{METERED} bytes", most=135),
            plain(f"{METERED_SEALED} bytes", most=170),
            plain(f"{METERED_SEALED} to connect", most=2500),
        ],
    ),
    "bridge": ReadingRow(
        f"{READING_SIZE} B at 10 a second from paho to paho at QoS 1, between an edge and a hub with stores:"
        " 600 ms round trip, 10% loss each way, TCP with BBR; ms, and IP bytes a reading",
        [Trial(system, SATELLITE, 10) for system in BRIDGES],
        DELAY_AND_BYTES,
        [
            ratio(f"{OUR_BRIDGE} p99", f"{MOSQUITTO_BRIDGE} p99", most=0.5),
            ratio(f"{OUR_BRIDGE} bytes", f"{MOSQUITTO_BRIDGE} bytes", most=1),
            ratio(f"{METERED_BRIDGE} bytes", f"{MOSQUITTO_BRIDGE} bytes", most=1),
        ],
    ),
}
