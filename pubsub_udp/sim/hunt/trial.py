"""A trial runs one seed. It starts the brokers and the workload, injects faults, heals them, and checks."""

import traceback
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from random import Random
from typing import Any, Final

from pubsub_udp.broker.keys import Keyring
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.hunt.checkers.at_least_once import AtLeastOnce
from pubsub_udp.sim.hunt.checkers.capture import Capture
from pubsub_udp.sim.hunt.checkers.convergence import Convergence
from pubsub_udp.sim.hunt.checkers.disk_reserve import DiskReserve
from pubsub_udp.sim.hunt.checkers.locality import Locality
from pubsub_udp.sim.hunt.checkers.loss import Loss
from pubsub_udp.sim.hunt.checkers.memory import Memory
from pubsub_udp.sim.hunt.checkers.mqtt import Mqtt
from pubsub_udp.sim.hunt.checkers.order import Order
from pubsub_udp.sim.hunt.checkers.persistence import Persistence
from pubsub_udp.sim.hunt.checkers.spooled import Spooled
from pubsub_udp.sim.hunt.context import Checker, TrialContext
from pubsub_udp.sim.hunt.fault_injector import FaultInjector
from pubsub_udp.sim.hunt.near_wrap import near_wrap
from pubsub_udp.sim.hunt.plan import KEY, SMALL_QUEUE, make_plan
from pubsub_udp.sim.hunt.scenarios import choose
from pubsub_udp.sim.hunt.workload import DURATION, Workload
from pubsub_udp.sim.network import Network
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.promises import BrokenPromise
from pubsub_udp.sim.volume import Volume

CHECKERS: Final = (Order, Loss, Persistence, DiskReserve, Memory, Capture, Locality)
# Each of these checkers brings clients of its own, which use one feature. A seed picks some of them.
FEATURES: Final[dict[str, type[Checker]]] = {"groups": AtLeastOnce, "spool": Spooled, "mqtt": Mqtt}
FEATURE_CHANCE: Final = 0.3
CHECK_INTERVAL: Final = 0.25
LONGEST_TRIAL: Final = 300.0


class Trial:
    def __init__(self, seed: int, features: Sequence[str] | None = None) -> None:
        if features is None:
            features = [name for name in FEATURES if Random(f"{name} {seed}").random() < FEATURE_CHANCE]
        self.features = features
        self._seed = seed
        self._random = Random(seed)
        self.plan = make_plan(self._random)
        self.scenarios = choose(self.plan, self._random)
        self.context: TrialContext | None = None
        self._volumes = ExitStack()

    def run(self) -> None:
        plan = self.plan
        with (
            near_wrap(plan.is_sealed) if plan.is_near_wrap else nullcontext(),
            plan.horizons.applied(),
            self._volumes,
        ):
            try:
                self._play(self._set_up())
            except TimeoutError as error:
                raise BrokenPromise(f"convergence: {error}") from error
            except BrokenPromise:
                raise
            except AssertionError as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                raise BrokenPromise(f"assertion in {frame.name}: {str(error) or frame.line}") from error

    def _set_up(self) -> TrialContext:
        plan = self.plan
        settings: dict[str, Any] = {
            "covering": plan.covering,
            "repair": plan.repair,
            **plan.horizons.settings,
        }
        settings |= {} if plan.shape == "alone" else {"routing": plan.shape}
        settings |= {"queue_bytes": SMALL_QUEUE} if plan.has_small_queues else {}
        keys = Keyring([KEY]) if plan.is_sealed else None
        overlay = Overlay(
            plan.links,
            self._seed,
            plan.faults,
            self._new_volume if plan.has_stores else False,
            keys,
            {name: plan.capabilities_of_a_node(self._random) for name in plan.brokers},
            "mqtt" in self.features,
            **settings,
        )
        if not plan.links:
            overlay.start_broker(plan.brokers[0])
        workload = Workload(overlay, plan, KEY.secret if keys else None, self._random)
        self.context = TrialContext(
            plan, overlay, workload, FaultInjector(overlay, plan, workload, self._random)
        )
        return self.context

    def _new_volume(self, network: Network) -> Volume:
        return self._volumes.enter_context(closing(Volume(network, self.plan.disk_size)))

    def _play(self, context: TrialContext) -> None:
        def check() -> None:
            for checker in checkers:
                checker.during()
            overlay.at(overlay.now + CHECK_INTERVAL, check)

        _, overlay, workload, injector = context
        kinds: tuple[type[Checker], ...] = (
            *CHECKERS,
            *(FEATURES[name] for name in self.features),
            Convergence,
        )
        checkers = [checker(context) for checker in kinds]
        overlay.settle()
        for checker in checkers:
            checker.before()
        workload.start()
        injector.schedule(self.scenarios)
        check()
        overlay.run_for(DURATION)
        overlay.run_until(lambda: not injector.unfinished, LONGEST_TRIAL)
        overlay.set_faults(Faults(delay=self.plan.faults.delay))
        overlay.run_until(lambda: all(each.is_flushed for each in workload.publishers.values()))
        overlay.settle()
        for checker in checkers:
            checker.after()
