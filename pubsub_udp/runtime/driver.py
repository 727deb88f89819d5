"""Connects a node to a socket and the clock. trio's price is paid for each burst, not each datagram."""

from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Final, Protocol

import trio

from pubsub_udp.runtime.udp import Read
from pubsub_udp.transport.node import Node, Transmit

SEND_RETRY: Final = 0.001


class Port(Protocol):
    """A UDP socket, or what stands in for one."""

    @property
    def needs_retry(self) -> bool: ...

    async def wait_readable(self) -> None: ...

    def read_burst(self) -> Iterator[Read]: ...

    def take_refused(self) -> list[bytes]: ...

    def send(self, transmits: Iterable[Transmit]) -> None: ...


class Driver:
    def __init__(self, node: Node, sock: Port, after_service: Callable[[], None] = lambda: None) -> None:
        self.sleep: trio.CancelScope | None = None  # set while it waits and has not been woken
        self._node = node
        self._socket = sock
        self._after_service = after_service

    def wake(self) -> None:
        """The node has something new to send."""
        if self.sleep:
            self.sleep.cancel()
            self.sleep = None

    @trio.lowlevel.enable_ki_protection
    def service(self) -> None:
        """Reads, runs timers and sends. Any task may call it, to spare a turn of the event loop."""
        node, sock = self._node, self._socket
        for read in sock.read_burst():
            node.receive(*read)
        for start_of_datagram in sock.take_refused():
            node.unreachable(start_of_datagram, monotonic())
        sock.send(node.poll(monotonic()))
        self._after_service()
        if self.sleep and (deadline := self._deadline()) < self.sleep.deadline:
            self.sleep.deadline = deadline

    @trio.lowlevel.enable_ki_protection
    async def run(self, until: Callable[[], bool] = lambda: False) -> None:
        self.service()
        while not until():
            try:
                with trio.CancelScope(deadline=self._deadline()) as self.sleep:
                    await self._socket.wait_readable()
            finally:
                self.sleep = None
            self.service()

    def _deadline(self) -> float:
        wait = self._node.deadline() - monotonic()
        if self._socket.needs_retry:
            wait = min(wait, SEND_RETRY)
        return trio.current_time() + wait
