"""A confirmed message is kept: in memory, on disk, or on a majority of the copies."""

from functools import partial

from pubsub_udp.broker.inspection import last_held
from pubsub_udp.client.stream import Stream
from pubsub_udp.sim.applications import SimulatedClient
from pubsub_udp.sim.hunt.context import Checker, TrialContext


class Persistence(Checker):
    promise = "confirmed means kept"

    def __init__(self, context: TrialContext) -> None:
        super().__init__(context)
        self._fewest_members = len(context.plan.brokers) if context.plan.shape == "ring" else 1
        self._watched = 0  # publishers

    def during(self) -> None:
        publishers = list(self.context.workload.publishers.values())
        for client in publishers[self._watched :]:
            client.host.after_poll = partial(self._check, client, {})
        self._watched = len(publishers)

    def _check(self, client: SimulatedClient, confirmed: dict[Stream, int]) -> None:
        """Count a message's copies at the very moment that its publisher gets the confirmation."""
        if client.node.requests.pool and (view := client.node.requests.pool.view):
            self._fewest_members = min(self._fewest_members, len(view.members))
        plan, has_crashed = self.context.plan, self.context.injector.has_crashed
        needed = min(2, self._fewest_members) - (has_crashed and not plan.has_stores)
        for stream in (*confirmed, *client.node.publisher.busy):
            if stream.confirmed > confirmed.setdefault(stream, 0):
                confirmed[stream] = stream.confirmed
                copies = sum(reached >= stream.confirmed for reached in self._reached(stream))
                is_kept = copies >= needed or self._has_failed(client, stream)
                self.require(is_kept, f"{stream.confirmed} of {stream.topic} has {copies} copies")

    def _has_failed(self, client: SimulatedClient, stream: Stream) -> bool:
        """Return whether the message has failed.

        A stream also moves past messages that are too old to be sent again.
        """
        unreported = (
            each for error in client.node.publisher.mark(stream.topic).failures for each in error.messages
        )
        name = client.host.address[0], stream.topic, stream.confirmed
        return name in self.context.workload.failed or any(
            int(each.payload) == stream.confirmed for each in unreported
        )

    def _reached(self, stream: Stream) -> list[int]:
        overlay, key = self.context.overlay, (stream.topic, stream.id)
        if overlay.disks:
            return [disk.cursors.get(key) or 0 for disk in overlay.disks.values()]
        return [last_held(broker.core, *key) for broker in overlay.brokers.values()]
