"""Tells the operator what is wrong with the store: failed writes, a disk that is nearly full, and damage."""

from typing import Final

from pubsub_udp.broker.log.storage import StorageQueue
from pubsub_udp.transport.node import Log

NEARLY_FULL: Final = "the broker's disk is nearly full, so its store takes no more messages"
LINES_AT_ONCE: Final = 20


class StoreHealth:
    def __init__(self, disk: StorageQueue, log: Log) -> None:
        self.damaged = 0  # batches, other rows and lost commits, since the broker started
        self._disk = disk
        self._log = log
        self._logged_trouble: str | None = None

    @property
    def trouble(self) -> str | None:
        """Return why the store takes no messages, or None."""
        if self._disk.problem:
            return f"the broker's store cannot be written ({self._disk.problem})"
        return NEARLY_FULL if self._disk.room.is_short else None

    @property
    def has_news(self) -> bool:
        return bool(self._disk.damage) or self.trouble != self._logged_trouble

    def report(self) -> None:
        found, self._disk.damage = self._disk.damage, []
        self.damaged += sum(each.items for each in found)
        for each in found[:LINES_AT_ONCE]:
            self._log.warning("the broker's store is damaged: %s", each.text)
        if len(found) > LINES_AT_ONCE:
            self._log.warning("the broker's store is damaged in %d more places", len(found) - LINES_AT_ONCE)
        if (trouble := self.trouble) != self._logged_trouble:
            self._logged_trouble = trouble
            if trouble:
                self._log.warning("%s; what it cannot keep is not confirmed", trouble)
            else:
                self._log.warning("the broker's store can be written again")
