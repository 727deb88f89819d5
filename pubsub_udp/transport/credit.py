"""How much a receiver lets each channel send ahead of what has been consumed.

Every channel starts small, and only busy ones grow, out of a pool for the whole connection.
So one topic can fill a fast link, and a thousand cannot fill the memory.
"""

from typing import Final

FIRST_CREDIT: Final = 64 << 10
LARGEST_WINDOW: Final = 4 << 20
POOL_SIZE: Final = 32 << 20
SLOW_INTERVAL: Final = 0.5


class CreditPool:
    __slots__ = ("free",)

    def __init__(self) -> None:
        self.free = POOL_SIZE


class CreditWindow:
    __slots__ = ("_announced_at", "_pool", "_released", "_size", "limit", "received")

    def __init__(self, pool: CreditPool, now: float) -> None:
        self.limit = FIRST_CREDIT
        self.received = 0
        self._pool = pool
        self._size = FIRST_CREDIT
        self._released = 0
        self._announced_at = now

    def release(self, amount: int, now: float) -> bool:
        """Takes note that `amount` was consumed. Returns whether `limit` rose and must be announced."""
        self._released += amount
        gain = self._released + self._size - self.limit
        slow = now - self._announced_at >= SLOW_INTERVAL
        # A sender that is running out hears of even a little, so that it can tell slow from stuck.
        running_out = self.limit - self.received < self._size // 2
        if gain < self._size // 4 and not (gain > 0 and slow and running_out):
            return False
        self.limit += gain
        self._announced_at = now
        if not slow:
            growth = min(self._size, LARGEST_WINDOW - self._size, self._pool.free)
            self._resize(growth)
            self.limit += growth
        elif not running_out:
            self._resize(max(FIRST_CREDIT, self._size // 2) - self._size)
        return True

    def close(self) -> None:
        self._resize(FIRST_CREDIT - self._size)

    def _resize(self, change: int) -> None:
        self._size += change
        self._pool.free -= change
