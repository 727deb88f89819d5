"""Counts what a batch still waits for before it may be confirmed."""

from collections.abc import Callable

from pubsub_udp.wire.control import Code


class Receipt:
    """It starts held once, by its maker."""

    __slots__ = ("_on_done", "code", "holds")

    def __init__(self, on_done: Callable[[float], None]) -> None:
        self.holds = 1
        self.code: int = Code.OK
        self._on_done = on_done

    def hold(self) -> None:
        self.holds += 1

    def release(self, now: float, code: int = Code.OK) -> None:
        self.code = self.code or code
        self.holds -= 1
        if self.holds <= 0:
            assert not self.holds, "a receipt is released more often than it was held"
            self._on_done(now)
