"""On trio, one task waits for the socket and another for the time, so a datagram costs no cancel scope."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Final, Protocol

import trio

from pubsub_udp.clock import monotonic
from pubsub_udp.runtime.driver import Driver, Port
from pubsub_udp.runtime.trio.lifetime import in_background, plain_nursery
from pubsub_udp.transport.node import NEVER, Node

BLOCKING_POLL: Final = 0.04


class Source(Port, Protocol):
    async def wait_readable(self) -> None: ...


class TrioDriver(Driver):
    def __init__(
        self,
        node: Node,
        source: Source,
        after_service: Callable[[], object] = lambda: None,
        wake_waiters: Callable[[], bool] | None = None,
        port: Port | None = None,
    ) -> None:
        """The driver waits for `source`, and reads and writes through `port` if that is given."""
        super().__init__(node, port or source, after_service, wake_waiters)
        self.is_asleep = False  # No call of `service` is scheduled, so `wake` has something to do.
        self._source = source
        self._sleeper = trio.lowlevel.ParkingLot()
        self._alarm = trio.CancelScope()

    def wake(self) -> None:
        if self.is_asleep:
            self.is_asleep = False
            self._sleeper.unpark()

    def running(self, on_error: Callable[[Exception], None]) -> AbstractAsyncContextManager[None]:
        return in_background(self.run)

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
                await self._source.wait_readable()
                if not nursery.cancel_scope.cancel_called and self._read_for_waiters():
                    start = monotonic()
                    for _ in range(2):  # trio runs the tasks of one turn in any order, so yield twice.
                        await trio.lowlevel.cancel_shielded_checkpoint()
                    self._end_waiters_turn(start)
                serve()
                if block:
                    self.poll_without_trio(block)

    def poll_without_trio(self, block: Callable[[float], bool]) -> None:
        """Serve the socket directly for a moment.

        A turn of trio's loop is a quarter of what a heartbeat costs. A `wake` needs trio, and so ends this.
        """
        end, deadline = monotonic() + BLOCKING_POLL, self._alarm_at
        while self.is_asleep and (now := monotonic()) < end:
            wait = deadline - now
            if not block(min(max(wait, 0.0), BLOCKING_POLL)) and wait > BLOCKING_POLL:
                break
            deadline = self._exchange()
        self._move_alarm(deadline)

    @trio.lowlevel.enable_ki_protection
    def send_now(self) -> None:
        """The application's task calls this, and Ctrl-C must not leave the node half changed."""
        Driver.send_now(self)

    @trio.lowlevel.enable_ki_protection
    async def _run_timers(self, serve: Callable[[], None]) -> None:
        while True:
            with trio.CancelScope() as self._alarm:
                self._alarm_at = NEVER
                while True:
                    self.is_asleep = True
                    serve()  # An application's callback may call `wake` from in here.
                    await (self._sleeper.park() if self.is_asleep else trio.lowlevel.checkpoint())

    def _set_alarm(self, delay: float) -> None:
        self._alarm.deadline = trio.current_time() + delay
