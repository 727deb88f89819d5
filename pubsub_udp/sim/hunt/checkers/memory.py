"""Memory is bounded."""

from typing import Final

from pubsub_udp.broker.inspection import overfull_queues
from pubsub_udp.sim.hunt.context import Checker, TrialContext

NOTICED_WITHIN: Final = 0.7  # A broker looks twice a second for subscribers that have stalled.


class Memory(Checker):
    promise = "memory is bounded"

    def __init__(self, context: TrialContext) -> None:
        super().__init__(context)
        self._over_since: dict[tuple[str, str, int], float] = {}  # by broker, client and subscription

    def during(self) -> None:
        overlay = self.context.overlay
        over = {
            (name, *subscription): size
            for name, broker in overlay.brokers.items()
            for subscription, size in overfull_queues(broker.core, overlay.now).items()
        }
        self._over_since = {each: self._over_since.get(each, overlay.now) for each in over}
        for each, since in self._over_since.items():
            self.require(overlay.now - since < NOTICED_WITHIN, f"{each[1]}'s queue has {over[each]} bytes")
