"""The driver connects a node to a socket and the clock.

`service` reads a burst, polls the node, sends what it gives, and sets the alarm to the node's deadline. Each
event loop's subclass calls it when the socket is readable, when the alarm is due, or after `wake`. So the
loop's overhead is paid once per burst and not once per datagram.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Final, Protocol, final

from mypy_extensions import mypyc_attr

from pubsub_udp.clock import monotonic
from pubsub_udp.runtime.mmsg import Read
from pubsub_udp.runtime.udp import Refusal
from pubsub_udp.transport.node import NEVER, Node, Transmit

SEND_RETRY: Final = 0.001
LONGEST_WAITERS_TURN: Final = 0.001
WAITERS_FIRST_PAUSE: Final = 1.0
FEW_TURNS: Final = 4
DISTANT_ALARM: Final = 0.1
# An event loop's clock stops while the host is suspended, so short sleeps find the timers that ran out.
LONGEST_SLEEP: Final = 1.0


class Port(Protocol):
    """A UDP socket implements this, and so does the stand-in for one within a process."""

    @property
    def needs_retry(self) -> bool: ...

    def read_burst(self) -> list[Read]: ...

    def take_refused(self) -> list[Refusal]: ...

    def send(self, transmits: Iterable[Transmit]) -> None: ...


@mypyc_attr(allow_interpreted_subclasses=True)
class Driver(ABC):
    def __init__(
        self,
        node: Node,
        port: Port,
        after_service: Callable[[], object],
        wake_waiters: Callable[[], bool] | None,
    ) -> None:
        """`wake_waiters` wakes the tasks that wait for what was read, and returns whether any did."""
        self._node = node
        self._port = port
        self._after_service = after_service
        self._wake_waiters = wake_waiters
        self._waiters_first_from = 0.0
        self._turns_since_long = FEW_TURNS
        self._alarm_at = NEVER

    @abstractmethod
    def wake(self) -> None:
        """Schedule a call of `service`, because the node has something new to send."""

    @abstractmethod
    async def run(self, until: Callable[[], bool]) -> None:
        """Drive the node until `until` returns True."""

    @abstractmethod
    def running(self, on_error: Callable[[Exception], None]) -> AbstractAsyncContextManager[None]:
        """Drive the node until the block ends. An error stops that, and comes out of the block.

        A loop that cannot interrupt the block for the error calls `on_error` at once.
        """

    @abstractmethod
    def _set_alarm(self, delay: float) -> None:
        """Have `service` called after the delay, which may be `NEVER`, in place of the last alarm."""

    def service(self) -> None:
        """Read, run timers and send. Any task may call this, to save a turn of the event loop."""
        self._move_alarm(self._exchange())

    def send_now(self) -> None:
        """Send without reading, which would delay that.

        Read only if a timer is due, which an ACK may stop.
        """
        self._move_alarm(self._exchange(monotonic() >= self._alarm_at))

    @final
    def _exchange(self, reads_first: bool = True) -> float:
        """Do all that `service` does but set the alarm, and return the time for that."""
        node, port = self._node, self._port
        if reads_first:
            _read(port, node)
        port.send(node.poll(monotonic()))
        self._after_service()
        if not port.needs_retry:
            return node.deadline()
        return min(node.deadline(), monotonic() + SEND_RETRY)

    @final
    def _move_alarm(self, deadline: float) -> None:
        """Leave a distant alarm that is too early, since one needless `service` saves many moves."""
        if deadline == self._alarm_at:
            return
        now = monotonic()
        if not now + DISTANT_ALARM < self._alarm_at < deadline:
            self._alarm_at = deadline
            self._set_alarm(min(deadline - now, LONGEST_SLEEP) if deadline < NEVER else NEVER)

    def _read_for_waiters(self) -> bool:
        """Let the application take a message before its ACK is made, unless that has made ACKs late.

        Return whether tasks were woken, which should run before the next `service`.
        """
        if not self._wake_waiters or monotonic() < self._waiters_first_from:
            return False
        _read(self._port, self._node)
        return self._wake_waiters()

    def _end_waiters_turn(self, start: float) -> None:
        """One long turn may be the scheduler's doing, so only two of the last few blame the application."""
        self._turns_since_long += 1
        if monotonic() - start > LONGEST_WAITERS_TURN:
            if self._turns_since_long <= FEW_TURNS:
                self._waiters_first_from = start + WAITERS_FIRST_PAUSE
            self._turns_since_long = 0


def _read(port: Port, node: Node) -> None:
    for data, segment_size, path, arrived in port.read_burst():
        node.receive(data, segment_size, path, arrived)
    for refusal in port.take_refused():
        if isinstance(refusal, bytes):
            node.unreachable(refusal, monotonic())
        else:
            node.send_failed(refusal, monotonic())
