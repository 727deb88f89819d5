"""The fault injector runs a trial's scenarios, and gives them the means to break and repair things.

A scenario is a generator. It breaks something, yields how many seconds to wait, and repairs it again.
`scenarios.py` and `storage_scenarios.py` have them all.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from random import Random
from typing import Final

from pubsub_udp.errors import StoreError
from pubsub_udp.sim.hunt.plan import Plan
from pubsub_udp.sim.hunt.workload import DURATION, Workload
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.volume import Volume

DRAIN_WAIT: Final = 3.0
CLOSE_WAIT: Final = 1.0
POLL_INTERVAL: Final = 0.05
PROCESS_START: Final = 0.6  # A routed network counts on a restart taking some time.
PUBLISHING_INTERVAL: Final = 2.0

Waits = Iterator[float]
Scenario = Callable[["FaultInjector"], Waits]


class FaultInjector:
    def __init__(self, overlay: Overlay, plan: Plan, workload: Workload, random: Random) -> None:
        self.overlay = overlay
        self.plan = plan
        self.workload = workload
        self.random = random
        self.brokers = list(plan.brokers)  # with those that have joined
        self.event_log: list[str] = []
        self.has_crashed = False  # A broker has crashed or was stopped.
        self.has_corrupted = False
        self.has_lost_writes = False  # A broker has stopped before it could repeat a failed write.
        self.unfinished = 0  # scenarios, including those that have not begun
        self.waiting = 0  # those of them that only wait for the product
        self.duration = 0.0  # from the start of the first to the end of the last
        self._began_at: float | None = None
        self._cuts = Counter[tuple[str, str]]()
        self._restarting: set[str] = set()

    def schedule(self, scenarios: Iterable[Scenario]) -> None:
        for scenario in scenarios:
            self.unfinished += 1
            start = self.overlay.now + self.random.uniform(0, DURATION)
            self.overlay.at(start, partial(self._step, scenario(self)))

    def _step(self, waits: Waits) -> None:
        now = self.overlay.now
        self._began_at = now if self._began_at is None else self._began_at
        self.duration = now - self._began_at
        if (wait := next(waits, None)) is None:
            self.unfinished -= 1
        else:
            self.overlay.at(now + wait, partial(self._step, waits))

    def volume(self, name: str) -> Volume:
        volume = self.overlay.disks[name]
        assert isinstance(volume, Volume)
        return volume

    def record(self, what: str) -> None:
        self.event_log.append(f"{self.overlay.now:7.3f} s: {what}")

    def outage(self, what: str, at_least: float = 0.0, at_most: float = float("inf")) -> Waits:
        """Wait for one of the plan's outage lengths, while clients go on publishing and subscribing."""
        overlay, random = self.overlay, self.random
        lengths = [each for each in self.plan.horizons.outages if each <= at_most]
        length = max(at_least, random.choice(lengths) * random.uniform(0.8, 1))
        self.record(f"for {length:.3f} s, {what}")
        for _ in range(int(length / PUBLISHING_INTERVAL)):
            overlay.at(overlay.now + random.uniform(0, length), self.workload.publish)
        if length > PUBLISHING_INTERVAL and random.random() < 0.3:
            overlay.at(overlay.now + random.uniform(0, length), self.workload.subscribe)
        yield length

    @contextmanager
    def cut(self, pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
        """Cut the link from the first of each pair to the second, and mostly the reverse too.

        Yield a description.
        """
        ways = list(pairs)
        ways += [(other, one) for one, other in ways] if self.random.random() < 0.7 else []
        self._count_cuts(ways, 1)
        yield f"cut {', '.join(map('>'.join, ways))}"
        self._count_cuts(ways, -1)

    def _count_cuts(self, ways: list[tuple[str, str]], change: int) -> None:
        for way in ways:
            self._cuts[way] += change
            self.overlay.link(*way).cut = self._cuts[way] > 0

    def stop(self, name: str) -> Waits:
        """Stop a broker in one of three ways. If another scenario has stopped it, wait for its return."""
        overlay, how = self.overlay, self.random.choice(["stops", "is killed", "loses its machine"])
        while name in self._restarting:
            yield PROCESS_START
        self._restarting.add(name)
        self.has_crashed = True
        self.record(f"{name} {how}")
        if how == "stops":
            broker = overlay.brokers[name]
            broker.stop_accepting()
            yield from self._wait_until(lambda: broker.is_drained(overlay.now), DRAIN_WAIT)
            broker.close_all(overlay.now)
            yield from self._wait_until(lambda: broker.is_closed, CLOSE_WAIT)
        self.has_lost_writes |= overlay.brokers[name].core.log.is_unwritable
        overlay.kill_broker(name, closes_port=how != "loses its machine", has_crashed=how != "stops")
        if self.plan.has_stores:
            self.volume(name).boots += how == "loses its machine"

    def start(self, name: str) -> Waits:
        overlay = self.overlay
        if self.plan.is_routed:
            yield PROCESS_START
        if self.plan.shape == "ring":  # One that knows no peer could found a ring of its own.
            overlay.links += [(name, other) for other in self.brokers if (name, other) not in overlay.links]
        self.record(f"{name} starts")
        try:
            overlay.start_broker(name)
        except StoreError as error:
            self._do_as_it_asks(name, error)
            overlay.start_broker(name)
        self._restarting.discard(name)

    def _do_as_it_asks(self, name: str, error: StoreError) -> None:
        """Apply the cure that a broker names when it refuses its damaged store."""
        volume = self.volume(name)
        volume.on_broker_gone(has_crashed=False)
        if self.has_corrupted and "an empty folder" in str(error):
            self.record(f"{name} is given an empty folder, as it asks")
            volume.wipe()
        elif self.has_corrupted and volume.taken and "make room for a copy" in str(error):
            self.record(f"{name} is given room, as it asks")
            volume.taken = 0
        else:
            raise error

    def _wait_until(self, condition: Callable[[], bool], within: float) -> Waits:
        end = self.overlay.now + within
        self.overlay.wake_all()
        while not condition() and self.overlay.now < end:
            yield POLL_INTERVAL
