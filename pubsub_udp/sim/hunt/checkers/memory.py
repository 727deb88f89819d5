"""Memory is bounded."""

from typing import Final

from pubsub_udp.sim.hunt.scene import Checker
from pubsub_udp.transport.credit import FIRST_CREDIT

UNDER_WAY: Final = 2 * FIRST_CREDIT  # what the connection has taken cannot be dropped


class Memory(Checker):
    promise = "memory is bounded"

    def during(self) -> None:
        for name, broker in self.scene.overlay.brokers.items():
            backlog = broker.exchange.backlog
            queued = [each.queued_bytes for each in backlog.subscriptions]
            self.require(sum(queued) == backlog.total, f"{name} has lost count of its queues")
            for subscription in backlog.subscriptions:
                is_exempt = subscription.is_durable or subscription.holds_back(self.scene.overlay.now)
                self.require(
                    is_exempt or subscription.queued_bytes <= backlog.limit_for_each + UNDER_WAY,
                    f"{name} queues {subscription.queued_bytes} bytes for {subscription.client}",
                )
