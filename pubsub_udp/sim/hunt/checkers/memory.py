"""Memory is bounded."""

from typing import Final

from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.sim.hunt.context import Checker, TrialContext

NOTICED_WITHIN: Final = 0.7  # A broker looks twice a second for subscribers that have stalled.


class Memory(Checker):
    promise = "memory is bounded"

    def __init__(self, context: TrialContext) -> None:
        super().__init__(context)
        self._over_since: dict[Subscription, float] = {}

    def during(self) -> None:
        now, over = self.context.overlay.now, []
        for name, broker in self.context.overlay.brokers.items():
            backlog = broker.core.subscriptions.backlog
            queued = sum(each.queued_bytes for each in backlog.subscriptions)
            self.require(queued == backlog.total, f"{name} has lost count of its queues")
            # What is over the limit either holds its publishers back, or is down to one batch to drop.
            over += [
                each
                for each in backlog.subscriptions
                if each.queued_bytes > backlog.limit_for_each
                and each.droppable_batches > 1
                and not (each.is_durable or each.holds_back(now))
            ]
        self._over_since = {each: self._over_since.get(each, now) for each in over}
        for each, since in self._over_since.items():
            self.require(now - since < NOTICED_WITHIN, f"{each.client}'s queue has {each.queued_bytes} bytes")
