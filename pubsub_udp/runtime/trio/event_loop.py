"""This is `EventLoop` on trio."""

import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import trio

from pubsub_udp.runtime.event_loop import Result, Task, WrongEventLoop
from pubsub_udp.runtime.trio.driver import TrioDriver
from pubsub_udp.runtime.trio.lifetime import background_tasks, in_background
from pubsub_udp.runtime.trio.ports import TrioInProcessPort, TrioUdpSocket
from pubsub_udp.transport.node import Address


class TrioLoop:
    full_error = empty_error = trio.WouldBlock
    socket_class = TrioUdpSocket
    in_process_port_class = TrioInProcessPort
    driver = staticmethod(TrioDriver)
    time = staticmethod(trio.current_time)
    event = staticmethod(trio.Event)
    sleep = staticmethod(trio.sleep)
    checkpoint = staticmethod(trio.lowlevel.checkpoint)
    checkpoint_if_cancelled = staticmethod(trio.lowlevel.checkpoint_if_cancelled)
    background_tasks = staticmethod(background_tasks)

    def __init__(self) -> None:
        if not trio.lowlevel.in_trio_task():
            raise WrongEventLoop(
                "pubsub_udp.connect and pubsub_udp.Broker run on trio; under asyncio,"
                " write `from pubsub_udp import aio`, and use aio.connect and aio.Broker"
            )
        self.token = trio.lowlevel.current_trio_token()

    def watching(self, descriptor: int, on_readable: Callable[[], None]) -> AbstractAsyncContextManager[None]:
        @trio.lowlevel.enable_ki_protection
        async def watch() -> None:
            while True:
                await trio.lowlevel.wait_readable(descriptor)
                on_readable()

        return in_background(watch)

    def time_left(self) -> float:
        return trio.current_effective_deadline() - trio.current_time()

    def current_task(self) -> trio.lowlevel.Task:
        return trio.lowlevel.current_task()

    def has_returned(self, task: trio.lowlevel.Task) -> bool:
        return False  # trio does not keep a task's outcome.

    def semaphore(self, slots: int) -> trio.CapacityLimiter:
        return trio.CapacityLimiter(slots)

    def move_on_after(self, seconds: float) -> trio.CancelScope:
        return trio.CancelScope(deadline=trio.current_time() + seconds)

    async def run_shielded(self, task: Task) -> None:
        with trio.CancelScope(shield=True):
            await task()

    def call_soon_threadsafe(self, function: Callable[[], object]) -> bool:
        try:
            self.token.run_sync_soon(function)
        except trio.RunFinishedError:
            return False
        return True

    def start_thread(
        self, function: Callable[[], Result], on_done: Callable[[Callable[[], Result]], None]
    ) -> None:
        trio.lowlevel.start_thread_soon(
            function, lambda result: self.token.run_sync_soon(on_done, result.unwrap)
        )

    async def run_in_thread(self, function: Callable[[], Result]) -> Result:
        return await trio.to_thread.run_sync(function)

    async def getaddrinfo(self, host: str, port: int) -> list[Address]:
        return [entry[4] for entry in await trio.socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)]
