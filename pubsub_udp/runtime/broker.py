"""A `Broker` opens the socket and the store, and runs a broker node on them."""

import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from random import SystemRandom
from types import TracebackType
from typing import TYPE_CHECKING, Any, Final, Self

from pubsub_udp import compiled
from pubsub_udp.broker.log.storage import StorageBackend
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.clock import monotonic, time
from pubsub_udp.cluster.ring.cluster import RingCluster
from pubsub_udp.errors import Closed, ConfigError, InvalidArgument
from pubsub_udp.node.broker_node import BrokerNode
from pubsub_udp.node.environment import Environment
from pubsub_udp.node.packet_log import PacketLogger
from pubsub_udp.runtime.addresses import DEFAULT_ADDRESS, is_loopback
from pubsub_udp.runtime.config import MQTT_KEYS, broker_options
from pubsub_udp.runtime.driver import Driver
from pubsub_udp.runtime.environment import follow_announced, name_for, peer_list, resolve_environment
from pubsub_udp.runtime.event_loop import EventLoop
from pubsub_udp.runtime.in_process import InProcessPort, MultiplexedPort
from pubsub_udp.runtime.key_files import read_keyring
from pubsub_udp.runtime.lookup import resolve
from pubsub_udp.runtime.recorder import FilePath
from pubsub_udp.runtime.resolver import Resolver
from pubsub_udp.runtime.rotation import rotation_of
from pubsub_udp.runtime.sockets import open_socket, rotate_capture
from pubsub_udp.runtime.storage import StorageWorker
from pubsub_udp.runtime.udp import SOCKET_BUFFER, UdpSocket
from pubsub_udp.transport.node import Address, format_address

if TYPE_CHECKING:  # A broker without MQTT starts faster without these imports.
    from pubsub_udp.runtime.mqtt.listener import Listener
    from pubsub_udp.runtime.mqtt.options import MqttOptions
    from pubsub_udp.runtime.mqtt.server import MqttServer

log = logging.getLogger("pubsub_udp")

# The start waits this long for peers, so that the first client finds the network whole.
LINK_WAIT: Final = 1.0
JOIN_WAIT: Final = 5.0
HANDOVER_WAIT: Final = 30.0
DRAIN_WAIT: Final = 2.0
CLOSE_WAIT: Final = 1.0
DEFAULT_METRICS_PORT: Final = 9503


class BaseBroker(ABC):
    """The broker runs for as long as its `async with` block.

    Its keywords are the command line's flags, and the limits in `BrokerSettings`. They overrule `config`.
    """

    def __init__(self, listen: str | None = None, *, config: FilePath | None = None, **options: Any) -> None:
        options = broker_options(config, {"listen": listen, **options})
        # Inside the block, the addresses have the ports that the system picked.
        self.address: str = options.pop("listen", DEFAULT_ADDRESS)
        self.metrics_address: str | None = options.pop("metrics", None)
        self.mqtt_address: str | None = options.get("mqtt")
        self.mqtt_ws_address: str | None = options.get("mqtt_ws")
        self._mqtt_options = _mqtt_options({key: options.pop(key) for key in MQTT_KEYS if key in options})
        self._mqtt: MqttServer | None = None
        self._after_mqtt_read: Callable[[], None] = lambda: None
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
        self._token: object = None
        self._running: AbstractAsyncContextManager[None]

    @abstractmethod
    def _current_loop(self) -> EventLoop:
        """Return the running event loop, or raise `WrongEventLoop`."""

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

    def reload_certificate(self) -> None:
        """Read the TLS certificate and its key again, for the MQTT clients that connect from now on.

        A faulty file changes nothing.
        """
        if not (self._mqtt_options and self._mqtt_options.certificate):
            raise InvalidArgument("the broker was started without --tls-cert, so there is none to reload")
        self._mqtt_options.certificate.reload()

    def _open_in_process_port(self, loop: EventLoop) -> InProcessPort:
        """Return a port for a client that `connect(broker)` opens in this process."""
        if self._broker_port is None or not self._broker_port.is_open:
            raise Closed("the broker is not running; use it inside its `async with` block")
        if self._token is not loop.token:
            raise InvalidArgument("the broker runs in another thread; connect to its `address`")
        return loop.in_process_port_class(self._broker_port)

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
        loop = self._current_loop()
        await loop.checkpoint_if_cancelled()
        address = (await resolve(loop, self.address))[0]
        if not self._keys:
            self._check_exposure(address, "publish and subscribe", "give it keys with --key-file, ")
        async with AsyncExitStack() as stack:
            listeners = await self._open_mqtt_listeners(loop, stack)
            sock = stack.enter_context(
                open_socket(loop.socket_class, address, *self._socket_options, self._rotation)
            )
            start_task = await stack.enter_async_context(loop.background_tasks())
            if self._rotation:
                start_task(partial(rotate_capture, loop, sock))
            self.address = format_address(sock.address)
            settings = (
                self._settings if self._is_named else replace(self._settings, name=name_for(sock.address))
            )
            storage = await _open_store(loop, self._store, stack) if self._store is not None else None
            resolver = Resolver(loop, start_task)
            environment = await resolve_environment(resolver, sock.address, self._announce, self._peers)
            environment = environment._replace(keys=self._keys)
            if listeners:
                environment = environment._replace(has_mqtt=True)
            settings = replace(
                settings, classic=is_loopback(address) if self._classic is None else self._classic
            )
            start_node = partial(_start_node, settings, sock.window, environment, storage)
            node = self._node = await loop.run_in_thread(start_node) if storage else start_node()
            if self.metrics_address is not None:
                from pubsub_udp.runtime.metrics import (
                    serve_metrics,  # Few brokers need this, and it is slow to import.
                )

                exposed = self._check_exposure(
                    (await resolve(loop, self.metrics_address, DEFAULT_METRICS_PORT))[0], "read names"
                )
                self.metrics_address = await stack.enter_async_context(
                    serve_metrics(loop, node, exposed, lambda: self._wake())
                )
            broker_port = self._broker_port = MultiplexedPort(sock)
            self._token = loop.token
            driven = PacketLogger(node, log.info) if self._verbose else node
            mqtt = self._mqtt = _open_mqtt_server(listeners, node, stack) if listeners else None
            write_mqtt = mqtt.write_changed if mqtt else lambda: None
            if storage:
                worker = StorageWorker(loop, storage, node.core.log.storage)
                stack.push_async_callback(loop.run_shielded, worker.finish)

                def after_service() -> None:
                    write_mqtt()
                    worker.start_job()

                driver = loop.driver(driven, sock, after_service, port=broker_port)
                worker.on_done = driver.service
            else:
                driver = loop.driver(driven, sock, write_mqtt, port=broker_port)
            broker_port.wake_broker = resolver.on_answer = self._wake = driver.wake
            if self._announce is not None and isinstance(node.cluster, RingCluster):
                start_task(
                    partial(follow_announced, loop, sock.address, self._announce, node.cluster.announce)
                )
            is_ring = settings.routing == "ring"
            try:
                if self._peers or is_ring:
                    with loop.move_on_after(JOIN_WAIT if is_ring else LINK_WAIT):
                        await driver.run(until=lambda: node.cluster.is_linked)
                if mqtt:
                    mqtt.wake, self._after_mqtt_read = driver.wake, driver.service
                    await stack.enter_async_context(loop.watching(mqtt.fileno(), self._read_mqtt))
                async with self._drive(driver, sock):
                    yield
            finally:
                drain_wait = HANDOVER_WAIT if is_ring else DRAIN_WAIT
                self._after_mqtt_read = driver.wake  # The driver then checks whether the shutdown is done.
                await loop.run_shielded(
                    partial(_shut_down, loop, node, driver, broker_port, mqtt, drain_wait)
                )

    async def _open_mqtt_listeners(self, loop: EventLoop, stack: AsyncExitStack) -> list["Listener"]:
        if (options := self._mqtt_options) is None:
            return []
        from pubsub_udp.runtime.mqtt.listener import Listener
        from pubsub_udp.runtime.mqtt.options import DEFAULT_PORTS

        listeners = []
        for link, text in options.addresses.items():
            address = (await resolve(loop, text, DEFAULT_PORTS[link]))[0]
            if self._keys:
                options.check_passwords_are_hidden(address)
            else:
                self._check_exposure(address, "publish and subscribe", "give it keys with --key-file, ")
            listener = stack.enter_context(closing(Listener(address, link, options, self._keys is not None)))
            listeners.append(listener)
            if listener.is_websocket:
                self.mqtt_ws_address = listener.address
            else:
                self.mqtt_address = listener.address
        return listeners

    def _read_mqtt(self) -> None:
        assert self._mqtt
        self._mqtt.read_ready()
        self._after_mqtt_read()

    def _drive(self, driver: Driver, sock: UdpSocket) -> AbstractAsyncContextManager[None]:
        return driver.running(on_error=lambda error: None)  # No call waits for a broker, so none is told.

    def _check_exposure(self, address: Address, risk: str, cure: str = "") -> Address:
        if self._open or is_loopback(address):
            return address
        raise InvalidArgument(
            f"anyone who can reach {format_address(address)} could {risk};"
            f" {cure}listen on loopback, or allow that with --open (open=True)"
        )


def _mqtt_options(given: dict[str, Any]) -> "MqttOptions | None":
    if all(value in (False, [], ()) for value in given.values()):
        return None
    from pubsub_udp.runtime.mqtt.options import MqttOptions

    return MqttOptions(**given)


def _open_mqtt_server(listeners: list["Listener"], node: BrokerNode, stack: AsyncExitStack) -> "MqttServer":
    from pubsub_udp.runtime.mqtt.server import MqttServer

    assert node.mqtt
    return stack.enter_context(closing(MqttServer(listeners, node.mqtt)))


async def _open_store(loop: EventLoop, folder: FilePath, stack: AsyncExitStack) -> StorageBackend:
    # A broker without a store starts faster without this import.
    from pubsub_udp.store.sqlite import SqliteStorage

    # The thread itself hands the store to the stack, so that a cancellation cannot leave it open.
    return await loop.run_in_thread(lambda: stack.enter_context(closing(SqliteStorage(folder))))


def _start_node(
    settings: BrokerSettings, window: int, environment: Environment, storage: StorageBackend | None
) -> BrokerNode:
    """Load the store and make the broker node. With a store this blocks, so it runs in a thread."""
    environment = environment._replace(store=storage.load() if storage else None)
    node = BrokerNode(settings, window, SystemRandom(), log, environment, monotonic())
    node.core.wall_clock = time
    node.core.status_sources.append(lambda status: status.update(compiled=compiled.is_in_use()))
    return node


async def _shut_down(
    loop: EventLoop,
    node: BrokerNode,
    driver: Driver,
    port: MultiplexedPort,
    mqtt: "MqttServer | None",
    drain_wait: float,
) -> None:
    """Deliver what was confirmed, as far as a short wait allows, and then close the connections."""
    node.stop_accepting()
    if mqtt:
        mqtt.stop_accepting()
    with loop.move_on_after(drain_wait):
        await driver.run(until=lambda: node.is_drained(monotonic()))
    node.close_all(monotonic())
    with loop.move_on_after(CLOSE_WAIT):
        await driver.run(until=lambda: node.is_closed and (mqtt is None or mqtt.is_closed))
    port.is_open = False
