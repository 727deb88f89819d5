"""Says why the store cannot take a write, and warns the operator of failed writes, a full disk and damage."""

from typing import Final

from pubsub_udp.broker.log.disk_space import footprint
from pubsub_udp.broker.log.state import LogState

NEARLY_FULL: Final = "the broker's disk is nearly full, so its store takes no more messages"
LINES_AT_ONCE: Final = 20


class StoreHealth:
    def __init__(self, state: LogState) -> None:
        self.damaged = 0  # batches, other rows and lost commits, since the broker started
        self._storage = state.storage
        self._commits = state.commits
        self._warn = state.context.logger.warning
        self._reported_trouble: str | None = None

    @property
    def trouble(self) -> str | None:
        """Return why the store takes no messages, or None."""
        if self._storage.problem:
            return f"the broker's store cannot be written ({self._storage.problem})"
        return NEARLY_FULL if self._storage.reservations.is_short else None

    @property
    def has_news(self) -> bool:
        return bool(self._storage.damage) or self.trouble != self._reported_trouble

    def shortage(self, topic: str, size: int) -> str | None:
        """Return why a batch of this size cannot be written, here or to the topic's replicas."""
        if self._storage.problem:
            return self.trouble
        if not self._storage.reservations.has_space_for(needed := footprint(topic, size)):
            return NEARLY_FULL
        return self._commits.replicator.shortage(topic, needed) if self._commits.replicator else None

    def bookkeeping_shortage(self, topic: str | None) -> str | None:
        """Return why there is no space even for a new topic, a new durable subscription or a will."""
        if self._storage.reservations.left_for_bookkeeping < 0:
            return NEARLY_FULL
        replicator = self._commits.replicator
        return replicator.shortage(topic, None) if replicator and topic is not None else None

    def report(self, now: float) -> None:
        """Log what has changed. If writes fail, also answer those who wait for them."""
        found, self._storage.damage = self._storage.damage, []
        self.damaged += sum(each.items for each in found)
        for each in found[:LINES_AT_ONCE]:
            self._warn("the broker's store is damaged: %s", each.text)
        if len(found) > LINES_AT_ONCE:
            self._warn("the broker's store is damaged in %d more places", len(found) - LINES_AT_ONCE)
        if (trouble := self.trouble) != self._reported_trouble:
            self._reported_trouble = trouble
            if trouble:
                self._warn("%s; what it cannot keep is not confirmed", trouble)
            else:
                self._warn("the broker's store can be written again")
        if self._storage.problem:
            self._commits.fail_receipts(now)
