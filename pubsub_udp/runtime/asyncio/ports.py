"""These let asyncio watch a UDP socket, and the stand-in for one within a process."""

import asyncio
import select
import socket
from collections.abc import Callable

from pubsub_udp.runtime import linux
from pubsub_udp.runtime.in_process import InProcessPort
from pubsub_udp.runtime.udp import UdpSocket


class AsyncioUdpSocket(UdpSocket):
    _loop: asyncio.AbstractEventLoop
    _watched: "select.epoll | socket.socket"

    def add_reader(self, callback: Callable[[], None]) -> None:
        def on_readable() -> None:
            self._woke = True
            callback()

        self._loop, self._watched = asyncio.get_running_loop(), self._socket
        if linux.AVAILABLE:
            # Linux reports each ICMP error as an error of the socket, and uvloop then stops watching it for
            # good. An epoll around the socket just becomes readable.
            self._watched = select.epoll()
            self._watched.register(self._socket, select.EPOLLIN)
        self._loop.add_reader(self._watched.fileno(), on_readable)

    def remove_reader(self) -> None:
        self._loop.remove_reader(self._watched.fileno())
        if self._watched is not self._socket:
            self._watched.close()


class AsyncioInProcessPort(InProcessPort):
    def add_reader(self, callback: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()

        def on_delivery() -> None:
            if len(self._reads) == 1:  # One call reads all that has come by then.
                loop.call_soon(callback)

        self._on_delivery = on_delivery

    def remove_reader(self) -> None:
        self._on_delivery = lambda: None
