"""This is `EventLoop` on asyncio, or on uvloop."""

import asyncio
import logging
import math
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from pubsub_udp.runtime.addresses import is_name
from pubsub_udp.runtime.asyncio.driver import AsyncioDriver
from pubsub_udp.runtime.asyncio.lifetime import (
    BackgroundErrors,
    MoveOnAfter,
    background_tasks,
    create_task,
    wait_shielded,
)
from pubsub_udp.runtime.asyncio.ports import AsyncioInProcessPort, AsyncioUdpSocket
from pubsub_udp.runtime.event_loop import Result, Task, WrongEventLoop
from pubsub_udp.transport.node import Address


class AsyncioLoop:
    full_error = asyncio.QueueFull
    empty_error = asyncio.QueueEmpty
    socket_class = AsyncioUdpSocket
    in_process_port_class = AsyncioInProcessPort
    driver = staticmethod(AsyncioDriver)
    event = staticmethod(asyncio.Event)
    move_on_after = staticmethod(MoveOnAfter)
    background_tasks = staticmethod(background_tasks)

    def __init__(self) -> None:
        try:
            task = asyncio.current_task()
        except RuntimeError:
            task = None
        if task is None:
            raise WrongEventLoop(
                "aio.connect and aio.Broker run on asyncio; under trio, use pubsub_udp.connect"
                " and pubsub_udp.Broker"
            )
        self.token = task.get_loop()

    @asynccontextmanager
    async def watching(self, descriptor: int, on_readable: Callable[[], None]) -> AsyncIterator[None]:
        def call() -> None:
            try:
                on_readable()
            except Exception as error:
                self.token.remove_reader(descriptor)
                errors.add(error)

        with BackgroundErrors() as errors:
            self.token.add_reader(descriptor, call)
            try:
                yield
            finally:
                self.token.remove_reader(descriptor)

    def time(self) -> float:
        return self.token.time()

    def time_left(self) -> float:
        return math.inf  # A task cannot see the time-outs around it.

    def current_task(self) -> asyncio.Task[Any] | None:
        return asyncio.current_task(self.token)

    def has_returned(self, task: asyncio.Task[Any]) -> bool:
        if not task.done() or task.cancelled():
            return False
        if error := task.exception():  # asyncio will not log it, now that it has been looked at.
            logging.getLogger("pubsub_udp").warning("the task with the last message has raised %r", error)
        return error is None

    def semaphore(self, slots: int) -> asyncio.Semaphore:
        return asyncio.Semaphore(slots)

    def sleep(self, seconds: float) -> Awaitable[None]:
        return asyncio.sleep(seconds)

    def checkpoint(self) -> Awaitable[None]:
        return asyncio.sleep(0)

    async def checkpoint_if_cancelled(self) -> None:
        """Do nothing, since asyncio has raised a cancellation in the task by the time that it runs."""

    async def run_shielded(self, task: Task) -> None:
        running = create_task(task)
        await wait_shielded([running])
        running.result()

    def call_soon_threadsafe(self, function: Callable[[], object]) -> bool:
        try:
            self.token.call_soon_threadsafe(function)
        except RuntimeError:  # The loop is closed.
            return False
        return True

    def start_thread(
        self, function: Callable[[], Result], on_done: Callable[[Callable[[], Result]], None]
    ) -> None:
        """Use a thread of our own.

        In the loop's executor a commit would queue behind the application's work, and a lookup that hangs
        would keep the program from ending.
        """

        def run() -> None:
            outcome: Future[Result] = Future()
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)
            self.call_soon_threadsafe(partial(on_done, outcome.result))

        threading.Thread(target=run, name="pubsub-udp", daemon=True).start()

    async def run_in_thread(self, function: Callable[[], Result]) -> Result:
        done = self._in_thread(function)
        await wait_shielded([done])
        return done.result()()

    async def getaddrinfo(self, host: str, port: int) -> list[Address]:
        look_up = partial(socket.getaddrinfo, host, port, type=socket.SOCK_DGRAM)
        unwrap = await asyncio.shield(self._in_thread(look_up)) if is_name(host) else look_up
        return [entry[4] for entry in unwrap()]

    def _in_thread(self, function: Callable[[], Result]) -> asyncio.Future[Callable[[], Result]]:
        done: asyncio.Future[Callable[[], Result]] = self.token.create_future()
        self.start_thread(function, done.set_result)
        return done
