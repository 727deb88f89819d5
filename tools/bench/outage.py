"""A bridge loses its link, and both of its brokers are restarted before the link returns.

The publisher goes on all the while. Both clients have persistent sessions and reconnect by themselves, and
the subscriber subscribes only once. All systems run at the same time, each on a link of its own.
"""

import random
import signal
import time
from functools import partial
from typing import Final, NamedTuple

from tools.bench.bridges import LINKING, METERED_BRIDGE, MOSQUITTO_BRIDGE, OUR_BRIDGE, bridged
from tools.bench.job import Job, Link
from tools.bench.links import bottleneck
from tools.bench.processes import Child, all_at_once
from tools.bench.readings import READING_SIZE
from tools.bench.targets import Figures

PHASE: Final = 5.0  # It lasts this long until the cut, the stop, the start, the repair and the last reading.
RATE: Final = 10
JOB: Final = Job(int(5 * PHASE * RATE), READING_SIZE, rate=RATE)
LONGEST_SILENCE: Final = 40.0  # A reading counts as lost once nothing has arrived for this long.
LATE_REPEATS: Final = 5.0  # The subscriber waits this long for repeats after it has had every reading.


class Restart(NamedTuple):
    system: str
    by: signal.Signals


OURS_KILLED, METERED_KILLED = "ours, kill -9", "metered, kill -9"
RESTARTS: Final = {
    OURS_KILLED: Restart(OUR_BRIDGE, signal.SIGKILL),
    METERED_KILLED: Restart(METERED_BRIDGE, signal.SIGKILL),
    "Mosquitto, kill -9": Restart(MOSQUITTO_BRIDGE, signal.SIGKILL),
    "Mosquitto, SIGTERM": Restart(MOSQUITTO_BRIDGE, signal.SIGTERM),
}


def outages(link: Link) -> Figures:
    arrived = all_at_once(partial(through_outage, link, random.getrandbits(32)), list(RESTARTS))
    lost = {f"{name} lost": JOB.count - len(set(each)) for name, each in arrived.items()}
    return lost | {f"{name} repeats": len(each) - len(set(each)) for name, each in arrived.items()}


def through_outage(link: Link, seed: int, name: str) -> list[int]:
    """Return the numbers of the readings that the subscriber has had."""
    restart = RESTARTS[name]
    with (
        bottleneck(link, "bbr", seed) as (near, far, line),
        bridged(restart.system, near, far, {"BENCH_SESSIONS": "persistent"}) as (edge, hub),
        hub.service.worker("collect", JOB) as subscriber,
        edge.service.worker("publish", JOB) as publisher,
    ):
        subscriber.next_report()
        publisher.next_report()
        time.sleep(LINKING)
        line.cue(time.monotonic())
        publisher.cue(time.monotonic())
        time.sleep(PHASE)
        line.send_signal(signal.SIGUSR2)
        time.sleep(PHASE)
        for broker in (edge, hub):
            broker.process.stop(restart.by)
        time.sleep(PHASE)
        for broker in (edge, hub):
            broker.start()
        time.sleep(PHASE)
        line.send_signal(signal.SIGUSR2)
        publisher.next_report()  # The edge has acknowledged every reading.
        return last_numbers(subscriber)


def last_numbers(subscriber: Child) -> list[int]:
    numbers, grew_at = [], time.monotonic()
    while time.monotonic() - grew_at < (LATE_REPEATS if len(set(numbers)) == JOB.count else LONGEST_SILENCE):
        time.sleep(1)
        if len(latest := subscriber.progress()["numbers"]) > len(numbers):
            numbers, grew_at = latest, time.monotonic()
    return numbers
