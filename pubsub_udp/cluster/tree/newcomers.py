"""Finds what this broker owes to a broker that comes into reach, if nothing was kept for that one.

It is owed all that this broker's publishers sent since it was last up to date, or else since it started.
The replay buffer has the newest of that. For the rest it gets a gap on each topic, which bears the time of
the last message that is gone, so that only subscriptions older than that are told.
"""

from collections.abc import Container, Iterable, Iterator

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.replay import ReplayBuffer
from pubsub_udp.cluster.tree.absences import MAX_ABSENT, Loss
from pubsub_udp.cluster.tree.incarnations import Incarnations
from pubsub_udp.cluster.tree.local_delivery import EVERY_TOPIC, UNKNOWN_GAP
from pubsub_udp.cluster.tree.topology import Tree
from pubsub_udp.wire.envelope import RECENT


class Newcomers:
    def __init__(self, buffer: ReplayBuffer, incarnations: Incarnations) -> None:
        self._buffer = buffer
        self._incarnations = incarnations
        self._owed: dict[int, None] = {}
        self._up_to_date_at: dict[int, float] = {}  # for brokers that have left since

    def on_epoch(self, before: Tree, tree: Tree, kept_for: Container[int], confirmed_to: float) -> None:
        """All batches that arrived before `confirmed_to` have been confirmed."""
        for broker in before.brokers:
            if broker not in tree.brokers and broker not in self._owed:
                self._up_to_date_at.setdefault(broker, confirmed_to - self._incarnations.unnoticed())
        for broker in tree.brokers:
            if broker not in before.brokers and broker not in kept_for:
                self._owed[broker] = None
        while len(self._up_to_date_at) > MAX_ABSENT:
            del self._up_to_date_at[next(iter(self._up_to_date_at))]

    def among(self, brokers: Container[int]) -> list[int]:
        return [each for each in self._owed if each in brokers]

    def on_replayed(self, brokers: Iterable[int]) -> None:
        for broker in brokers:
            self._owed.pop(broker, None)
            self._up_to_date_at.pop(broker, None)

    def give_up(self, brokers: Iterable[int]) -> None:
        """Stop listing them. One that returns after all is a newcomer again."""
        for broker in brokers:
            self._owed.pop(broker, None)

    def batches_for(self, brokers: list[int]) -> Iterator[tuple[str, Batch]]:
        """Go back to when a predecessor left, since its subscribers may have resumed at the newcomer."""
        if not brokers:
            return
        left_at = min(map(self._incarnations.predecessor_left_at, brokers)) - self._incarnations.unnoticed()
        start = min(left_at, *map(self._owed_from, brokers))
        for topic in self._buffer.topics:
            for batch in self._buffer.since(topic, start):
                if batch.head.handling.recipient is None:
                    yield topic, batch

    def losses_of(self, brokers: list[int]) -> Iterator[tuple[Loss, list[int]]]:
        """Yield each with the brokers that it concerns."""
        owed_from = {broker: self._owed_from(broker) for broker in brokers}
        for topic, time in self._buffer.last_dropped() if brokers else ():
            if concerned := [broker for broker, start in owed_from.items() if start <= time]:
                yield Loss(topic or EVERY_TOPIC, UNKNOWN_GAP, 0, time, -1, RECENT), concerned

    def _owed_from(self, broker: int) -> float:
        return self._up_to_date_at.get(broker, self._incarnations.started_at(broker))
