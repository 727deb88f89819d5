"""These are the brokers on trio."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING

from pubsub_udp.runtime.broker import BaseBroker
from pubsub_udp.runtime.driver import Driver
from pubsub_udp.runtime.event_loop import EventLoop
from pubsub_udp.runtime.trio.driver import TrioDriver
from pubsub_udp.runtime.trio.event_loop import TrioLoop
from pubsub_udp.runtime.trio.lifetime import in_background
from pubsub_udp.runtime.udp import UdpSocket

if TYPE_CHECKING:
    from pubsub_udp.runtime.mqtt.server import MqttServer


class Broker(BaseBroker):
    """The broker runs on trio for as long as its `async with` block. Its keywords are the flags."""

    def _current_loop(self) -> EventLoop:
        return TrioLoop()


class StandaloneBroker(Broker):
    """This broker has its process to itself, so it gains a little speed by blocking trio now and then."""

    @property
    def has_keys(self) -> bool:
        return self._keys is not None

    @property
    def has_certificate(self) -> bool:
        return bool(self._mqtt_options and self._mqtt_options.certificate)

    @property
    def has_mqtt(self) -> bool:
        return self._mqtt_options is not None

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

    def _drive(self, driver: Driver, sock: UdpSocket) -> AbstractAsyncContextManager[None]:
        if self._store is not None:  # A store's commits come back through trio, and must not wait.
            return super()._drive(driver, sock)
        assert isinstance(driver, TrioDriver)
        if self._mqtt is None:
            return in_background(partial(driver.run, block=sock.block_until_readable))
        block = partial(_block_until_readable, sock, self._mqtt)

        def serve_and_poll() -> None:
            driver.service()
            driver.poll_without_trio(block)

        self._after_mqtt_read = serve_and_poll
        return in_background(partial(driver.run, block=block))


def _block_until_readable(sock: UdpSocket, mqtt: "MqttServer", timeout: float) -> bool:
    """Wait for the MQTT sockets too, and read them, since trio cannot while it is blocked."""
    has_datagram, has_mqtt = sock.block_until_either_readable(mqtt.fileno(), timeout)
    if has_mqtt:
        mqtt.read_ready()
    return has_datagram or has_mqtt
