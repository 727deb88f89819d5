"""Loss stays local: a lost packet delays its own topic only, and so does a slow subscriber."""

from contextlib import suppress
from typing import Final

from pubsub_udp.sim.applications import Reader, SimulatedClient
from pubsub_udp.sim.hunt.context import Checker
from pubsub_udp.sim.network import Sent

ROUND_TRIPS: Final = 8  # to mend one loss, with a handful to spare
SLACK: Final = 0.02


class Locality(Checker):
    promise = "loss stays local"

    def after(self) -> None:
        plan, overlay, workload, _ = self.context
        publisher, subscriber = (
            workload.untracked_client(name, plan.brokers[0]) for name in ("probe", "listener")
        )
        workload.clients += publisher, subscriber
        lossy, quick = subscriber.subscribe("lossy"), subscriber.subscribe("quick")
        for topic in ("lossy", "quick"):
            publisher.publish(topic, [b"to open the way"])
        overlay.run_until(lambda: publisher.is_flushed and lossy.messages and quick.messages)
        overlay.run_for(2 * plan.faults.delay)
        self._lose_one(publisher, lossy, quick)
        if plan.has_small_queues:
            self._stall_one(publisher, lossy, quick)

    def _lose_one(self, publisher: SimulatedClient, lossy: Reader, quick: Reader) -> None:
        def lose(sent: Sent) -> bool:
            if is_hit := sent.source == publisher.host.address and len(sent.data) > 400:
                overlay.intercept = None
            return is_hit

        overlay, delay = self.context.overlay, self.context.plan.faults.delay
        overlay.intercept, start = lose, overlay.now
        publisher.publish("lossy", [bytes(1000)])
        overlay.run_for(0)
        publisher.publish("quick", [b""])
        overlay.run_until(lambda: len(lossy.messages) == len(quick.messages) == 2)
        delayed, other = lossy.arrival_times[-1] - start, quick.arrival_times[-1] - start
        self.require(other < 2.5 * delay, f"a message took {other:.4f} s, behind another topic's loss")
        self.require(delayed < 2 * ROUND_TRIPS * delay + SLACK, f"one loss cost {delayed:.4f} s")

    def _stall_one(self, publisher: SimulatedClient, stalled: Reader, quick: Reader) -> None:
        overlay = self.context.overlay
        stalled.appetite = 0
        publisher.publish("lossy", [bytes(20_000)] * 12)
        overlay.run_for(1)
        publisher.publish("quick", [b""])
        with suppress(TimeoutError):
            overlay.run_until(
                lambda: len(quick.messages) == 3, 2 * ROUND_TRIPS * self.context.plan.faults.delay + SLACK
            )
        self.require(len(quick.messages) == 3, "a message waits behind another topic's slow subscriber")
        stalled.appetite = float("inf")
        overlay.run_until(lambda: publisher.is_flushed)
