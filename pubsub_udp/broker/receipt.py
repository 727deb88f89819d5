"""The ways in which the core answers: at once with a code, or later through a receipt or a callback."""

from collections.abc import Callable
from typing import Final

from pubsub_udp.wire.control import Code

Answer = tuple[Code, str]  # The text is the reason for a refusal, or a command's reply.
DONE: Final[Answer] = Code.OK, ""
Then = Callable[[float], None]  # It is called with the time, when a wait is over.
OnAnswer = Callable[[Answer, float], None]


class Receipt:
    """Counts what a batch still waits for before it may be confirmed: a disk, a replica, a slow subscriber.

    Its maker has the first hold, and releases that once the batch has been handed on. After the last
    release `on_done` is called, and `code` is OK or the first failure.
    """

    __slots__ = ("_on_done", "code", "holds")

    def __init__(self, on_done: Then) -> None:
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
