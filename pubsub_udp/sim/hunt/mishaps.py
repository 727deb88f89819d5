"""What befalls a trial's hosts and links. Each mishap ends by itself."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import Final

from pubsub_udp.sim.hunt.plan import Plan
from pubsub_udp.sim.hunt.workload import DURATION, Workload
from pubsub_udp.sim.overlay import Overlay

LONGEST: Final = 5.0

Undo = Callable[[], None]


class Mishaps:
    def __init__(self, overlay: Overlay, plan: Plan, workload: Workload, random: Random) -> None:
        self.story: list[str] = []
        self.has_crashed = False
        self.under_way = 0
        self._overlay = overlay
        self._plan = plan
        self._workload = workload
        self._random = random

    def schedule(self) -> None:
        plan, random = self._plan, self._random
        kinds = [self._cut_client, self._rebind, self._suspend, self._stall]
        kinds += [self._cut_link] * 2 * bool(plan.links) + [self._fill_disk] * plan.has_stores
        chosen = random.choices(kinds, k=random.randint(1, 3))
        # Without stores, a ring survives one crash at a time, and a network tells of one.
        chosen += [self._crash] * random.randint(0, 2 if plan.shape == "alone" else 1)
        for kind in chosen:
            self.under_way += 1
            self._overlay.at(self._overlay.now + random.uniform(0, DURATION), partial(self._begin, kind))

    def _begin(self, kind: Callable[[], tuple[str, Undo]]) -> None:
        def end() -> None:
            undo()
            self.under_way -= 1

        what, undo = kind()
        overlay = self._overlay
        length = self._random.choice([0.2, 1.5, LONGEST]) * self._random.uniform(0.5, 1)
        self.story.append(f"{overlay.now:7.3f} s, for {length:.3f} s: {what}")
        overlay.at(overlay.now + length, end)

    def _cut(self, pairs: list[tuple[str, str]]) -> tuple[str, Undo]:
        def set_cut(is_cut: bool) -> None:
            for pair in pairs:
                self._overlay.link(*pair).cut = is_cut

        pairs += [(other, one) for one, other in pairs] if self._random.random() < 0.7 else []
        set_cut(True)
        return f"cut {', '.join(map('>'.join, pairs))}", lambda: set_cut(False)

    def _cut_client(self) -> tuple[str, Undo]:
        name, step = self._random.choice(self._workload.clients).host.address[0], self._random.choice([1, -1])
        return self._cut(
            [(ends[0], ends[1]) for ends in ([name, each][::step] for each in self._plan.brokers)]
        )

    def _cut_link(self) -> tuple[str, Undo]:
        one, other = self._random.sample(self._random.choice(self._plan.links), 2)
        return self._cut([(one, other)])

    def _rebind(self) -> tuple[str, Undo]:
        host = self._random.choice(self._workload.clients).host
        self._overlay.move(host, (host.address[0], host.address[1] + 1000))
        return f"{host.address[0]} has a new port", lambda: None

    def _suspend(self) -> tuple[str, Undo]:
        def resume() -> None:
            host.suspended = False
            self._overlay.wake(host)

        host = self._random.choice(self._workload.clients).host
        host.suspended = True
        return f"{host.address[0]} is suspended", resume

    def _stall(self) -> tuple[str, Undo]:
        def resume() -> None:
            watcher.reader.appetite = float("inf")
            self._overlay.wake_all()

        watcher = self._random.choice(self._workload.watchers)
        watcher.reader.appetite = 0
        return f"{watcher.title} takes nothing", resume

    def _fill_disk(self) -> tuple[str, Undo]:
        name = self._random.choice(self._plan.brokers)
        disk = self._overlay.disks[name]
        disk.problem = "the disk is full"
        return f"{name}'s disk is full", lambda: setattr(disk, "problem", None)

    def _crash(self) -> tuple[str, Undo]:
        def restart() -> None:
            if self._plan.shape == "ring":  # one that knows no peer could found a ring of its own
                overlay.links += [
                    (name, other) for other in self._plan.brokers if (name, other) not in overlay.links
                ]
            overlay.start_broker(name)

        overlay, name = self._overlay, self._random.choice(self._plan.brokers)
        if name not in overlay.brokers:
            return f"{name} is down already", lambda: None
        self.has_crashed = True
        closes_port = len(self.story) % 2 == 1
        overlay.kill_broker(name, closes_port)
        return f"{name} is killed" if closes_port else f"{name}'s machine is down", restart
