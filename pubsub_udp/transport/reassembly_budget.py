"""Limits the bytes in reassembly, for all of a listener's connections together."""

from collections.abc import Callable

CloseConnection = Callable[[float], None]  # closes its connection


class ReassemblyBudget:
    def __init__(self, limit: float) -> None:
        self.total = 0
        self.closed = 0
        self._limit = limit
        self._held: dict[CloseConnection, int] = {}

    def change(self, holder: CloseConnection, amount: int) -> None:
        self.total += amount
        if held := self._held.pop(holder, 0) + amount:
            self._held[holder] = held

    def enforce(self, now: float) -> None:
        """Close the largest holders first, so that one that never completes its records starves nobody."""
        while self.total > self._limit:
            self.closed += 1
            max(self._held, key=self._held.__getitem__)(now)
