"""All that a checker may look at."""

from typing import NamedTuple

from pubsub_udp.sim.hunt.mishaps import Mishaps
from pubsub_udp.sim.hunt.plan import Plan
from pubsub_udp.sim.hunt.workload import Workload
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.promises import BrokenPromise


class Scene(NamedTuple):
    plan: Plan
    overlay: Overlay
    workload: Workload
    mishaps: Mishaps


class Checker:
    promise: str

    def __init__(self, scene: Scene) -> None:
        self.scene = scene

    def during(self) -> None:
        """Several times a second, also while things are broken."""

    def after(self) -> None:
        """Once the links have healed, and all is confirmed."""

    def require(self, holds: object, complaint: str) -> None:
        if not holds:
            raise BrokenPromise(f"{self.promise}: {complaint}")
