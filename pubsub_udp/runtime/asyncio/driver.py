"""On asyncio the driver is three callbacks: for the socket, for the alarm, and for `wake`.

It has no task. So a program that cancels all its tasks can still flush and close, and the block that it runs
for may end in another task than the one in which it began.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Protocol

from pubsub_udp.clock import monotonic
from pubsub_udp.runtime.asyncio.lifetime import BackgroundErrors
from pubsub_udp.runtime.driver import Driver, Port
from pubsub_udp.transport.node import NEVER, Node


class Source(Port, Protocol):
    def add_reader(self, callback: Callable[[], None]) -> None: ...

    def remove_reader(self) -> None: ...


class AsyncioDriver(Driver):
    def __init__(
        self,
        node: Node,
        source: Source,
        after_service: Callable[[], object],
        wake_waiters: Callable[[], bool] | None = None,
        port: Port | None = None,
    ) -> None:
        """The driver waits for `source`, and reads and writes through `port` if that is given."""
        super().__init__(node, port or source, after_service, wake_waiters)
        self.is_asleep = False  # No call of `service` is scheduled, so `wake` has something to do.
        self._source = source
        self._loop = asyncio.get_running_loop()
        self._alarm: asyncio.TimerHandle | None = None
        self._is_running = False
        self._until: Callable[[], bool] = lambda: False
        self._on_end: Callable[[Exception | None], None] = lambda error: None

    def wake(self) -> None:
        if self.is_asleep:
            self.is_asleep = False
            self._loop.call_soon(self._guarded, self._on_wake)

    async def run(self, until: Callable[[], bool]) -> None:
        ended = asyncio.Event()
        errors: list[Exception] = []

        def on_end(error: Exception | None) -> None:
            errors.extend([error] if error else [])
            ended.set()

        with self._driving(until, on_end):
            await ended.wait()
        if errors:
            raise errors[0]

    @asynccontextmanager
    async def running(self, on_error: Callable[[Exception], None]) -> AsyncIterator[None]:
        def on_end(error: Exception | None) -> None:
            assert error, "only an error ends a run that has no condition"
            errors.add(error)
            on_error(error)

        with BackgroundErrors() as errors, self._driving(lambda: False, on_end):
            yield

    @contextmanager
    def _driving(
        self, until: Callable[[], bool], on_end: Callable[[Exception | None], None]
    ) -> Iterator[None]:
        self._source.add_reader(partial(self._guarded, self._on_readable))
        self._until, self._on_end, self._is_running = until, on_end, True
        try:
            self._guarded(self._on_wake)
            yield
        finally:
            self._stop()

    def _stop(self) -> None:
        if self._is_running:
            self._is_running = self.is_asleep = False
            self._source.remove_reader()
            self._set_alarm(NEVER)

    def _guarded(self, step: Callable[[], None]) -> None:
        """Take a step, and end the run if it raises or the condition holds."""
        if not self._is_running:
            return
        failure = None
        try:
            step()
            if not self._until():
                return
        except Exception as error:
            failure = error
        self._stop()
        self._on_end(failure)

    def _on_wake(self) -> None:
        self.is_asleep = True
        self.service()

    def _on_alarm(self) -> None:
        self._alarm_at = NEVER
        self.service()

    def _on_readable(self) -> None:
        if self._read_for_waiters():  # Callbacks run in order, so the woken tasks come before this one.
            self._loop.call_soon(self._guarded, partial(self._after_waiters, monotonic()))
        else:
            self.service()

    def _after_waiters(self, start: float) -> None:
        self._end_waiters_turn(start)
        self.service()

    def _set_alarm(self, delay: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        if self._is_running and delay < NEVER:
            self._alarm = self._loop.call_later(max(delay, 0.0), self._guarded, self._on_alarm)
        else:
            self._alarm, self._alarm_at = None, NEVER
