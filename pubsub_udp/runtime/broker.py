"""The public broker."""

import logging
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from random import SystemRandom
from time import monotonic
from types import TracebackType
from typing import Any, Final, Self

import trio

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.broker.status import status
from pubsub_udp.errors import Closed, InvalidArgument
from pubsub_udp.runtime.addresses import DEFAULT_ADDRESS, is_loopback, resolve
from pubsub_udp.runtime.driver import Driver
from pubsub_udp.runtime.lifetime import in_background, open_socket
from pubsub_udp.runtime.recorder import FilePath
from pubsub_udp.runtime.udp import SOCKET_BUFFER
from pubsub_udp.transport.node import format_address

log = logging.getLogger("pubsub_udp")

DRAIN_WAIT: Final = 2.0
CLOSE_WAIT: Final = 1.0


class Broker:
    """A broker that runs for as long as its `async with` block. Further keywords are `BrokerSettings`."""

    def __init__(
        self,
        listen: str = DEFAULT_ADDRESS,
        *,
        open: bool = False,
        pcap: FilePath | None = None,
        receive_buffer: int = SOCKET_BUFFER,
        offload: bool = True,
        **settings: Any,
    ) -> None:
        self.address = listen  # inside the block, with the port that the system picked
        self._open = open
        self._socket_options = pcap, receive_buffer, offload
        self._settings = BrokerSettings(
            **{key: value for key, value in settings.items() if value is not None}
        )
        self._core: BrokerCore | None = None
        self._running: AbstractAsyncContextManager[None]

    def status(self) -> dict[str, Any]:
        """Clients, topics, subscriptions, and what was dropped."""
        if self._core is None:
            raise Closed("the broker has not started; use it inside its `async with` block")
        return status(self._core, monotonic())

    async def __aenter__(self) -> Self:
        running = self._run()
        await running.__aenter__()
        self._running = running
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        return await self._running.__aexit__(kind, error, traceback)

    @asynccontextmanager
    async def _run(self) -> AsyncIterator[None]:
        address = (await resolve(self.address))[0]
        if not self._open and not is_loopback(address):
            raise InvalidArgument(
                f"anyone who can reach {self.address} could publish and subscribe;"
                " listen on loopback, or allow that with --open (open=True)"
            )
        with open_socket(address, *self._socket_options) as sock:
            self.address = format_address(sock.address)
            core = self._core = BrokerCore(self._settings, sock.window, SystemRandom(), log)
            driver = Driver(core, sock)
            try:
                async with in_background(driver.run):
                    yield
            finally:
                await _shut_down(core, driver)


async def _shut_down(core: BrokerCore, driver: Driver) -> None:
    """Hands on what was confirmed, as far as a short wait allows, and then tells the clients."""
    core.stop_accepting()
    with trio.CancelScope(relative_deadline=DRAIN_WAIT, shield=True):
        await driver.run(until=lambda: core.is_drained(monotonic()))
    core.sessions.close_all(monotonic())
    with trio.CancelScope(relative_deadline=CLOSE_WAIT, shield=True):
        await driver.run(
            until=lambda: all(peer.connection.closed_by_peer for peer in core.listener.peers.values())
        )
