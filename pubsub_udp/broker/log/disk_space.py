"""Reserves disk space for each batch before it is queued for the store.

After each job the store measures the disk. A batch is accepted only if the measured space covers it and all
batches that are still on their way. The disk's reserve is left for the writes that reading and deleting need.
"""

from math import inf
from typing import Final, NamedTuple

PAGE_SIZE: Final = 16384  # of the store's database
ROW_OVERHEAD: Final = 512  # bytes for a batch's other columns, index entry, topic row and stream row
REWRITE_PER_TOPIC: Final = 256  # Deleting a subscription rewrites the rows of all its topics in one commit.
DEMAND_MEMORY: Final = 5.0  # seconds for which a large batch counts as waiting for space


class Space(NamedTuple):
    """Holds what the store has measured, in bytes."""

    available: float  # what is free beyond the reserve; it is negative once part of the reserve is taken
    reserve: int
    used: int  # the bytes that the store's rows take


UNLIMITED: Final = Space(inf, 0, 0)


def stored_size(topic: str, size: int) -> int:
    """Return the most that a batch of `size` bytes takes in the database, where a page can be half empty."""
    row = size + 4 * len(topic) + ROW_OVERHEAD
    return row + min(row, PAGE_SIZE)


def footprint(topic: str, size: int) -> int:
    """Return the most disk that writing a batch takes. For a while it is in the write-ahead log as well."""
    return 2 * stored_size(topic, size)


class SpaceReservations:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.reserved = 0  # the bytes set aside for batches that are not written yet
        self.topics = 0
        self.demand = 0  # the footprint of the largest batch that was offered lately
        self.demand_elsewhere = 0  # the same at the other members of a ring
        self._demanded_at = self._measured_at = 0.0

    @property
    def left(self) -> float:
        """Return the space that is not reserved."""
        return self._measured - self.reserved

    @property
    def is_short(self) -> bool:
        """Return whether the batches that are being offered do not fit, even once the queue is written."""
        return self._measured < max(self.demand, self.demand_elsewhere)

    @property
    def left_for_bookkeeping(self) -> float:
        """Return the space for new topics, subscriptions and wills, which may take half of the reserve."""
        return self.left + self.space.reserve // 2

    def has_space_for(self, needed: int) -> bool:
        """Return whether so many bytes can be reserved, and note that they are wanted."""
        if needed >= self.demand:
            self.demand, self._demanded_at = needed, self._measured_at
        return needed <= self.left

    def on_measured(self, space: Space, written: int, now: float) -> None:
        """Take a new measurement. It includes the batches for which `written` bytes were reserved."""
        self.space, self._measured_at = space, now
        self.reserved -= written
        assert self.reserved >= 0, "more disk space was given back than had been reserved"
        if now - self._demanded_at > DEMAND_MEMORY:
            self.demand = 0

    @property
    def _measured(self) -> float:
        return self.space.available - self.topics * REWRITE_PER_TOPIC
