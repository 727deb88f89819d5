"""Each checker gets a `TrialContext`, which holds all that it may look at."""

from typing import NamedTuple

from pubsub_udp.sim.hunt.fault_injector import FaultInjector
from pubsub_udp.sim.hunt.plan import Plan
from pubsub_udp.sim.hunt.workload import Workload
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.promises import BrokenPromise


class TrialContext(NamedTuple):
    plan: Plan
    overlay: Overlay
    workload: Workload
    injector: FaultInjector


class Checker:
    promise: str

    def __init__(self, context: TrialContext) -> None:
        self.context = context

    def before(self) -> None:
        """Start clients of its own, once the brokers have settled and before anything is published."""

    def during(self) -> None:
        """Check several times a second, also while faults are active."""

    def after(self) -> None:
        """Check once the links have healed and all messages are confirmed."""

    def require(self, holds: object, violation: str) -> None:
        if not holds:
            raise BrokenPromise(f"{self.promise}: {violation}")
