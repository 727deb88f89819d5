"""Each stream is delivered in order, and once."""

from pubsub_udp.sim.hunt.context import Checker, TrialContext
from pubsub_udp.sim.hunt.workload import StreamName, TrackedSubscription


class Order(Checker):
    promise = "in order, once"

    def __init__(self, context: TrialContext) -> None:
        super().__init__(context)
        self._checked: dict[TrackedSubscription, int] = {}
        self._reached: dict[tuple[TrackedSubscription, StreamName], int] = {}

    def during(self) -> None:
        for tracked in self.context.workload.tracked_subscriptions:
            messages = tracked.reader.messages
            for message in messages[self._checked.get(tracked, 0) :]:
                index, stream = int(message.payload), (message.publisher, message.topic)
                before, self._reached[tracked, stream] = self._reached.get((tracked, stream), 0), index
                self.require(
                    index > before or self._may_repeat(tracked),
                    f"{tracked.title} got {index} of {stream} after {before}",
                )
                self.require(tracked.wants(message.topic, index), f"{tracked.title} got {index} of {stream}")
            self._checked[tracked] = len(messages)

    def _may_repeat(self, tracked: TrackedSubscription) -> bool:
        """Return whether a repeat is allowed.

        Damage can cost a durable subscription its committed offset, and its client remembers cursors only for
        a while.
        """
        plan, overlay, _, injector = self.context
        return tracked.is_durable and injector.has_corrupted and overlay.now > plan.horizons.cursor_lifetime

    after = during
