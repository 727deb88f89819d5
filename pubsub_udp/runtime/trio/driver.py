"""The driver connects a node to a socket and the clock.

`service` reads a burst, polls the node, sends what it gives, and sets the alarm to the node's deadline. It
runs when the socket is readable, when the alarm is due, or after `wake`. So trio's overhead is paid once per
burst and not once per datagram.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Final, Protocol

import trio

from pubsub_udp.clock import monotonic
from pubsub_udp.runtime.trio.lifetime import plain_nursery
from pubsub_udp.runtime.udp import Read, Refusal
from pubsub_udp.transport.node import NEVER, Node, Transmit

SEND_RETRY: Final = 0.001
LONGEST_WAITERS_TURN: Final = 0.001
WAITERS_FIRST_PAUSE: Final = 1.0
BLOCKING_POLL: Final = 0.04
LONGEST_SLEEP: Final = 1.0


class Port(Protocol):
    """A UDP socket implements this, and so does the stand-in for one within a process."""

    @property
    def needs_retry(self) -> bool: ...

    async def wait_readable(self) -> None: ...

    def read_burst(self) -> Iterator[Read]: ...

    def take_refused(self) -> list[Refusal]: ...

    def send(self, transmits: Iterable[Transmit]) -> None: ...


class Driver:
    """One task waits for the socket and another for the time, so a datagram costs no cancel scope."""

    def __init__(
        self,
        node: Node,
        sock: Port,
        after_service: Callable[[], object] = lambda: None,
        wake_waiters: Callable[[], bool] | None = None,
    ) -> None:
        """`wake_waiters` wakes the tasks that wait for what was read, and returns whether any did."""
        self.is_asleep = False  # The timer task is parked, and has not been woken.
        self._node = node
        self._socket = sock
        self._after_service = after_service
        self._wake_waiters = wake_waiters
        self._waiters_first_from = 0.0
        self._sleeper = trio.lowlevel.ParkingLot()
        self._alarm = trio.CancelScope()
        self._alarm_at = NEVER

    def wake(self) -> None:
        """Schedule a call of `service`, because the node has something new to send."""
        if self.is_asleep:
            self.is_asleep = False
            self._sleeper.unpark()

    @trio.lowlevel.enable_ki_protection
    def service(self) -> None:
        """Read, run timers and send. Any task may call this, to save a turn of the event loop."""
        node, sock = self._node, self._socket
        for read in sock.read_burst():
            node.receive(*read)
        for refusal in sock.take_refused():
            if isinstance(refusal, bytes):
                node.unreachable(refusal, monotonic())
            else:
                node.send_failed(refusal, monotonic())
        sock.send(node.poll(monotonic()))
        self._after_service()
        deadline = min(node.deadline(), monotonic() + SEND_RETRY) if sock.needs_retry else node.deadline()
        if deadline != self._alarm_at:
            self._alarm_at = deadline
            self._alarm.deadline = _on_trios_clock(deadline)

    @trio.lowlevel.enable_ki_protection
    async def run(
        self, until: Callable[[], bool] = lambda: False, block: Callable[[float], bool] | None = None
    ) -> None:
        """Drive the node until `until` returns True.

        `block` waits for the socket without trio. Pass it only where other tasks can wait 2 * BLOCKING_POLL.
        """

        def serve() -> None:
            if nursery.cancel_scope.cancel_called:  # The other task has raised, and one error is enough.
                return
            is_over = True
            try:
                self.service()
                is_over = until()
            finally:
                if is_over:
                    nursery.cancel_scope.cancel()

        self.service()
        if until():
            return
        async with plain_nursery() as nursery:
            nursery.start_soon(self._run_timers, serve)
            while True:
                await self._socket.wait_readable()
                is_running = not nursery.cancel_scope.cancel_called
                if self._wake_waiters and is_running and monotonic() >= self._waiters_first_from:
                    await self._let_waiters_go_first(self._wake_waiters)
                serve()
                if block:
                    self._poll_without_trio(block)

    def _poll_without_trio(self, block: Callable[[float], bool]) -> None:
        """Serve the socket directly for a moment.

        A turn of trio's loop is a quarter of what a heartbeat costs.
        """
        end = monotonic() + BLOCKING_POLL
        while (now := monotonic()) < end:
            wait = self._alarm_at - now
            if not block(min(max(wait, 0.0), BLOCKING_POLL)) and wait > BLOCKING_POLL:
                return
            self.service()

    @trio.lowlevel.enable_ki_protection
    async def _run_timers(self, serve: Callable[[], None]) -> None:
        while True:
            with trio.CancelScope() as self._alarm:
                self._alarm_at = NEVER
                while True:
                    serve()
                    self.is_asleep = True
                    await self._sleeper.park()

    async def _let_waiters_go_first(self, wake_waiters: Callable[[], bool]) -> None:
        """Let the application take a message before its ACK is made, unless that has made ACKs late."""
        for read in self._socket.read_burst():
            self._node.receive(*read)
        if wake_waiters():
            start = monotonic()
            for _ in range(2):  # trio runs the tasks of one turn in any order, so yield twice.
                await trio.lowlevel.cancel_shielded_checkpoint()
            if monotonic() - start > LONGEST_WAITERS_TURN:
                self._waiters_first_from = start + WAITERS_FIRST_PAUSE


def _on_trios_clock(deadline: float) -> float:
    """Convert a deadline to trio's clock.

    That stops while the host is suspended, so sleeps are kept short to find the timers that ran out
    meanwhile.
    """
    return trio.current_time() + min(deadline - monotonic(), LONGEST_SLEEP) if deadline < NEVER else NEVER
