"""The public `Broker` opens the socket and the store, and runs a broker node on them."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from random import SystemRandom
from types import TracebackType
from typing import Any, Final, Self

import trio

from pubsub_udp.broker.log.storage import StorageBackend
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.clock import monotonic
from pubsub_udp.cluster.ring.cluster import RingCluster
from pubsub_udp.errors import Closed, ConfigError, InvalidArgument
from pubsub_udp.node.broker_node import BrokerNode
from pubsub_udp.node.environment import Environment
from pubsub_udp.node.packet_log import PacketLogger
from pubsub_udp.runtime.addresses import DEFAULT_ADDRESS, is_loopback
from pubsub_udp.runtime.config import broker_options
from pubsub_udp.runtime.key_files import read_keyring
from pubsub_udp.runtime.recorder import FilePath
from pubsub_udp.runtime.rotation import rotation_of
from pubsub_udp.runtime.trio.driver import Driver
from pubsub_udp.runtime.trio.environment import follow_announced, name_for, peer_list, resolve_environment
from pubsub_udp.runtime.trio.in_process import InProcessPort, MultiplexedPort
from pubsub_udp.runtime.trio.lifetime import in_background, open_socket, rotating_capture
from pubsub_udp.runtime.trio.lookup import resolve
from pubsub_udp.runtime.trio.resolver import open_resolver
from pubsub_udp.runtime.trio.storage import StorageWorker
from pubsub_udp.runtime.udp import SOCKET_BUFFER
from pubsub_udp.transport.node import Address, format_address

log = logging.getLogger("pubsub_udp")

# The start waits this long for peers, so that the first client finds the network whole.
LINK_WAIT: Final = 1.0
JOIN_WAIT: Final = 5.0
HANDOVER_WAIT: Final = 30.0
DRAIN_WAIT: Final = 2.0
CLOSE_WAIT: Final = 1.0
DEFAULT_METRICS_PORT: Final = 9503


class Broker:
    """The broker runs for as long as its `async with` block.

    Its keywords are the command line's flags, and the limits in `BrokerSettings`. They overrule `config`.
    """

    _has_own_thread = False

    def __init__(self, listen: str | None = None, *, config: FilePath | None = None, **options: Any) -> None:
        options = broker_options(config, {"listen": listen, **options})
        # Inside the block, the addresses have the ports that the system picked.
        self.address: str = options.pop("listen", DEFAULT_ADDRESS)
        self.metrics_address: str | None = options.pop("metrics", None)
        self._verbose: bool = options.pop("verbose", False)
        self._open = options.pop("open", False)
        self._rotation = rotation_of(
            options.get("pcap"),
            options.pop("pcap_seconds", None),
            options.pop("pcap_size", None),
            options.pop("pcap_files", None),
        )
        self._socket_options = (
            options.pop("pcap", None),
            options.pop("receive_buffer", SOCKET_BUFFER),
            options.pop("offload", True),
        )
        self._peers = peer_list(options.pop("peers", ()))
        self._store: FilePath | None = options.pop("store", None)
        self._announce: str | None = options.pop("announce", None)
        self._key_file: FilePath | None = options.pop("key_file", None)
        self._keys = None if self._key_file is None else read_keyring(self._key_file)
        self._classic: bool | None = options.pop("classic", None)
        self._wake: Callable[[], None] = lambda: None
        self._is_named = "name" in options
        self._settings = BrokerSettings(**options)
        if self._keys and self._classic:
            raise InvalidArgument("the classic dialect has no keys, so it cannot be on with --key-file")
        if self._keys and (self._peers or self._ring_address) and not self._keys.for_calling_peers:
            raise ConfigError(f"{self._key_file} has no key with `peer = true`, which linking brokers needs")
        self._node: BrokerNode | None = None
        self._broker_port: MultiplexedPort | None = None
        self._token: trio.lowlevel.TrioToken | None = None
        self._running: AbstractAsyncContextManager[None]

    @property
    def _ring_address(self) -> str | None:
        """Return the address if this is a ring member.

        Its clients need a socket to reach the other members.
        """
        return self.address if self._settings.routing == "ring" else None

    def status(self) -> dict[str, Any]:
        """Return what `pubsub-udp status --json` prints."""
        if self._node is None:
            raise Closed("the broker has not started; use it inside its `async with` block")
        return self._node.status(monotonic())

    def reload_keys(self) -> None:
        """Read the key file again, and end the connections whose key has gone.

        A faulty file changes nothing.
        """
        if self._key_file is None:
            raise InvalidArgument("the broker was started without --key-file, so there are no keys to reload")
        self._keys = read_keyring(self._key_file)
        if self._node:
            self._node.set_keys(self._keys, monotonic())
            self._wake()

    def _open_in_process_port(self) -> InProcessPort:
        """Return a port for a client that `connect(broker)` opens in this process."""
        if self._broker_port is None or not self._broker_port.is_open:
            raise Closed("the broker is not running; use it inside its `async with` block")
        if self._token is not trio.lowlevel.current_trio_token():
            raise InvalidArgument("the broker runs in another thread; connect to its `address`")
        return self._broker_port.add_client()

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
        await trio.lowlevel.checkpoint_if_cancelled()
        address = (await resolve(self.address))[0]
        if not self._keys:
            self._check_exposure(address, "publish and subscribe", "give it keys with --key-file, ")
        async with AsyncExitStack() as stack:
            sock = stack.enter_context(open_socket(address, *self._socket_options, self._rotation))
            await stack.enter_async_context(rotating_capture(sock, self._rotation))
            self.address = format_address(sock.address)
            settings = (
                self._settings if self._is_named else replace(self._settings, name=name_for(sock.address))
            )
            storage = await _open_store(self._store, stack) if self._store is not None else None
            resolver = await stack.enter_async_context(open_resolver())
            environment = await resolve_environment(resolver, sock.address, self._announce, self._peers)
            environment = environment._replace(keys=self._keys)
            settings = replace(
                settings, classic=is_loopback(address) if self._classic is None else self._classic
            )
            node = self._node = await trio.to_thread.run_sync(
                _start_node, settings, sock.window, environment, storage
            )
            if self.metrics_address is not None:
                from pubsub_udp.runtime.trio.metrics import (
                    serve_metrics,  # Few brokers need this, and it is slow to import.
                )

                exposed = self._check_exposure(
                    (await resolve(self.metrics_address, DEFAULT_METRICS_PORT))[0], "read names"
                )
                self.metrics_address = await stack.enter_async_context(
                    serve_metrics(node, exposed, lambda: self._wake())
                )
            broker_port = self._broker_port = MultiplexedPort(sock)
            self._token = trio.lowlevel.current_trio_token()
            driven = PacketLogger(node, log.info) if self._verbose else node
            if storage:
                worker = StorageWorker(storage, node.core.log.storage)
                stack.push_async_callback(worker.finish)
                driver = Driver(driven, broker_port, worker.start_job)
                worker.on_done = driver.service
            else:
                driver = Driver(driven, broker_port)
            broker_port.wake_broker = resolver.on_answer = self._wake = driver.wake
            if self._announce is not None and isinstance(node.cluster, RingCluster):
                follow = partial(follow_announced, sock.address, self._announce, node.cluster.announce)
                await stack.enter_async_context(in_background(follow))
            is_ring = settings.routing == "ring"
            try:
                if self._peers or is_ring:
                    with trio.move_on_after(JOIN_WAIT if is_ring else LINK_WAIT):
                        await driver.run(until=lambda: node.cluster.is_linked)
                # A store's commits come back through trio, and must not wait.
                block = sock.block_until_readable if self._has_own_thread and not storage else None
                async with in_background(partial(driver.run, block=block)):
                    yield
            finally:
                await _shut_down(node, driver, HANDOVER_WAIT if is_ring else DRAIN_WAIT)
                broker_port.is_open = False

    def _check_exposure(self, address: Address, risk: str, cure: str = "") -> Address:
        if self._open or is_loopback(address):
            return address
        raise InvalidArgument(
            f"anyone who can reach {format_address(address)} could {risk};"
            f" {cure}listen on loopback, or allow that with --open (open=True)"
        )


class StandaloneBroker(Broker):
    """This broker has its process to itself, so it gains a little speed by blocking trio now and then."""

    _has_own_thread = True

    @property
    def has_keys(self) -> bool:
        return self._keys is not None

    @property
    def is_verbose(self) -> bool:
        return self._verbose

    @property
    def malformed_datagrams(self) -> int:
        return self._node.listener.drops.malformed if self._node else 0

    def report_dropped_log_lines(self, count: Callable[[], int]) -> None:
        """Show this count in the status and the metrics of the running broker."""
        assert self._node
        self._node.core.status_sources.append(lambda status: status["dropped"].update(log_lines=count()))


async def _open_store(folder: FilePath, stack: AsyncExitStack) -> StorageBackend:
    # A broker without a store starts faster without this import.
    from pubsub_udp.store.sqlite import SqliteStorage

    storage = await trio.to_thread.run_sync(SqliteStorage, folder)
    stack.callback(storage.close)
    return storage


def _start_node(
    settings: BrokerSettings, window: int, environment: Environment, storage: StorageBackend | None
) -> BrokerNode:
    """Load the store and make the broker node. This blocks, so it runs in a thread."""
    environment = environment._replace(store=storage.load() if storage else None)
    return BrokerNode(settings, window, SystemRandom(), log, environment, monotonic())


async def _shut_down(node: BrokerNode, driver: Driver, drain_wait: float) -> None:
    """Deliver what was confirmed, as far as a short wait allows, and then close the connections."""
    node.stop_accepting()
    with trio.CancelScope(relative_deadline=drain_wait, shield=True):
        await driver.run(until=lambda: node.is_drained(monotonic()))
    node.close_all(monotonic())
    with trio.CancelScope(relative_deadline=CLOSE_WAIT, shield=True):
        await driver.run(until=lambda: node.is_closed)
