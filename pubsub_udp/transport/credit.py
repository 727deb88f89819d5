"""Implements flow control: how much a receiver lets each channel send ahead of what has been consumed.

Every channel starts small, and only busy ones grow, out of a pool for the whole connection.
So one topic can fill a fast link, and a thousand cannot fill the memory.
"""

from typing import Final

FIRST_CREDIT: Final = 64 << 10
LARGEST_WINDOW: Final = 4 << 20
POOL_SIZE: Final = 32 << 20
SLOW_INTERVAL: Final = 0.5


class CreditPool:
    __slots__ = ("free", "running_out")

    def __init__(self) -> None:
        self.free = POOL_SIZE
        self.running_out: set[CreditWindow] = set()


class CreditWindow:
    __slots__ = ("_announced_at", "_pool", "_released", "_size", "limit", "received")

    def __init__(self, pool: CreditPool, now: float) -> None:
        self.limit = FIRST_CREDIT
        self.received = 0
        self._pool = pool
        self._size = FIRST_CREDIT
        self._released = 0
        self._announced_at = now

    def spend(self, amount: int) -> None:
        self.received += amount
        if self._is_running_out:
            self._pool.running_out.add(self)

    def release(self, amount: int, now: float, by_application: bool = True) -> bool:
        """Note that `amount` was consumed. Return whether `limit` rose and must be announced."""
        self._released += amount
        assert self._released <= self.received, "more credit is returned than was spent"
        gain = self._released + self._size - self.limit
        slow = now - self._announced_at >= SLOW_INTERVAL
        # While any channel is running out, announce even a small gain, so a sender can tell slow from stuck.
        is_sign_of_life = by_application and amount > 0 and slow and self._pool.running_out
        if gain < self._size // 4 and not is_sign_of_life:
            return False
        self.limit += max(gain, 1)  # after the window has shrunk, the gain stays negative for a while
        self._announced_at = now
        if not slow:
            growth = min(self._size, LARGEST_WINDOW - self._size, self._pool.free)
            self._resize(growth)
            self.limit += growth
        elif not self._pool.running_out:
            self._resize(max(FIRST_CREDIT, self._size // 2) - self._size)
        if not self._is_running_out:
            self._pool.running_out.discard(self)
        return True

    def close(self) -> None:
        self._resize(FIRST_CREDIT - self._size)
        self._pool.running_out.discard(self)

    @property
    def _is_running_out(self) -> bool:
        return self.limit - self.received < self._size // 2

    def _resize(self, change: int) -> None:
        self._size += change
        self._pool.free -= change
        assert 0 <= self._pool.free <= POOL_SIZE, "the credit pool is miscounted"
