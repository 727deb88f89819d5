"""`EventLoop` is all that the client and the broker need of trio or asyncio.

The two cancel differently. In trio every wait in a cancelled scope raises, while in asyncio one wait raises
and the next works again. Shared code is right under both if it keeps two rules. It never waits between making
a change and returning its result, and it puts all of a clean-up into one call of `run_shielded`.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Protocol, TypeVar

from pubsub_udp.errors import InvalidArgument
from pubsub_udp.runtime.driver import Driver, Port
from pubsub_udp.runtime.in_process import InProcessPort
from pubsub_udp.runtime.udp import UdpSocket
from pubsub_udp.transport.node import Address, Node

Result = TypeVar("Result")
Task = Callable[[], Awaitable[object]]
StartTask = Callable[[Task], None]


class WrongEventLoop(InvalidArgument, RuntimeError):
    """A client or broker for one event loop was opened under another."""


class Event(Protocol):
    def set(self) -> None: ...

    async def wait(self) -> object: ...


class EventLoop(Protocol):
    """An instance belongs to the loop that was running when it was made."""

    @property
    def token(self) -> object:
        """Return an object that is the same for all instances of one running loop."""

    @property
    def full_error(self) -> type[Exception]:
        """Return what `publish_nowait` raises when it would have to wait."""

    @property
    def empty_error(self) -> type[Exception]:
        """Return what `receive_nowait` raises when it would have to wait."""

    @property
    def socket_class(self) -> type[UdpSocket]: ...

    @property
    def in_process_port_class(self) -> type[InProcessPort]: ...

    def driver(
        self,
        node: Node,
        source: Any,
        after_service: Callable[[], object],
        wake_waiters: Callable[[], bool] | None = None,
        port: Port | None = None,
    ) -> Driver:
        """Return a driver. `source` is an instance of one of the two classes above."""

    def watching(self, descriptor: int, on_readable: Callable[[], None]) -> AbstractAsyncContextManager[None]:
        """Call `on_readable` whenever the file descriptor is readable, until the block ends.

        An error stops that, and comes out of the block.
        """

    def time(self) -> float:
        """Return the clock of all time-outs, which stops while the host is suspended."""

    def time_left(self) -> float:
        """Return how long the calling task has before it is cancelled, as far as the loop can tell."""

    def current_task(self) -> Any: ...

    def has_returned(self, task: Any) -> bool:
        """Return whether a task is known to have ended without an error or a cancellation."""

    def event(self) -> Event: ...

    def semaphore(self, slots: int) -> AbstractAsyncContextManager[None]: ...

    def move_on_after(self, seconds: float) -> AbstractContextManager[object]:
        """Cancel the block after so long, and go on behind it."""

    def sleep(self, seconds: float) -> Awaitable[None]: ...

    def checkpoint(self) -> Awaitable[None]:
        """Let other tasks run, and raise if this one is cancelled."""

    def checkpoint_if_cancelled(self) -> Awaitable[None]: ...

    async def run_shielded(self, task: Task) -> None:
        """Run `task` to its end, even if the caller is cancelled before or meanwhile."""

    def background_tasks(self) -> AbstractAsyncContextManager[StartTask]:
        """Yield a function that starts tasks, which are cancelled only when the block ends.

        A task's error comes out of the block as itself.
        """

    def call_soon_threadsafe(self, function: Callable[[], object]) -> bool:
        """Schedule a call from any thread. Return False if the loop has ended."""

    def start_thread(
        self, function: Callable[[], Result], on_done: Callable[[Callable[[], Result]], None]
    ) -> None:
        """Run `function` in a thread. `on_done` then gets a call that returns or raises as it did."""

    async def run_in_thread(self, function: Callable[[], Result]) -> Result:
        """Run `function` in a thread, and wait for its end even when cancelled."""

    async def getaddrinfo(self, host: str, port: int) -> list[Address]:
        """Return a host's UDP addresses. Only a name needs a thread, which a cancellation abandons."""
