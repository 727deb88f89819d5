"""Simulates the TCP sockets of a broker's MQTT listener.

Bytes arrive in order and after a delay, or never.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Final

from pubsub_udp.node.broker_node import BrokerNode
from pubsub_udp.sim.network import Host, Network

DELAY: Final = 0.002
READ_SIZE: Final = 32 << 10


class TcpListener:
    def __init__(self, network: Network, broker: BrokerNode, host: Host) -> None:
        assert broker.mqtt
        self.network = network
        self.host = host
        self.front_end = broker.mqtt
        self.sockets: dict[object, TcpSocket] = {}  # by the front end's connection
        self._run_disk, host.after_poll = host.after_poll, self._write_changed

    def _write_changed(self) -> None:
        for connection in self.front_end.take_changed():
            if socket := self.sockets.get(connection):
                socket.service()
        self._run_disk()

    def reset_all(self) -> None:
        """End the sockets of a broker that is gone."""
        for socket in list(self.sockets.values()):
            socket.reset(tells_broker=False)


class TcpSocket:
    """This is the client's end. `on_data` gets the broker's bytes, and empty bytes at the end."""

    def __init__(self, listener: TcpListener, address: str, on_data: Callable[[bytes], None]) -> None:
        self.is_reading = True  # Without this, the broker's output stays with it.
        self._listener = listener
        self._network = listener.network
        self._on_data = on_data
        self._connection = listener.front_end.accept(address, "mqtt", self._network.now)
        self._unread: deque[bytes] = deque()  # at the broker
        self._is_reset = False
        listener.sockets[self._connection] = self

    def send(self, data: bytes) -> None:
        for start in range(0, len(data), READ_SIZE):
            self._after_delay(partial(self._arrive, data[start : start + READ_SIZE]))

    def close(self) -> None:
        """Close after what was sent, and take nothing more."""
        self._on_data = lambda data: None
        self._after_delay(partial(self._arrive, b""))

    def reset(self, tells_broker: bool = True) -> None:
        """Lose what is on its way. A broker that is not told has to notice by the client's silence."""
        self._is_reset = True
        self._network.at(self._network.now, partial(self._on_data, b""))
        if self._listener.sockets.pop(self._connection, None) and tells_broker:
            self._connection.on_lost(self._network.now)
            self._network.wake(self._listener.host)

    def service(self) -> None:
        """Do at the broker's end what its runtime would."""
        connection, now = self._connection, self._network.now
        while self._unread and connection.wants_input and not connection.is_closed:
            if data := self._unread.popleft():
                connection.receive(data, now)
            else:
                connection.on_lost(now)
        if connection.output and self.is_reading:
            self._after_delay(partial(self._deliver, bytes(connection.output)))
            connection.on_sent(len(connection.output), now)
        if connection.is_closed and connection in self._listener.sockets:
            del self._listener.sockets[connection]
            self._after_delay(partial(self._deliver, b""))
        self._network.wake(self._listener.host)

    def _after_delay(self, action: Callable[[], None]) -> None:
        self._network.at(self._network.now + DELAY, lambda: None if self._is_reset else action())

    def _arrive(self, data: bytes) -> None:
        if self._connection in self._listener.sockets:
            self._unread.append(data)
            self.service()

    def _deliver(self, data: bytes) -> None:
        """Look `on_data` up only now, since the client may have closed meanwhile."""
        self._on_data(data)
