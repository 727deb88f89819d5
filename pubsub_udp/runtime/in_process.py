"""`connect(broker)` speaks the same protocol as over UDP, through two queues in place of a socket."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count
from typing import Final

from pubsub_udp.clock import monotonic
from pubsub_udp.runtime.udp import Read, Refusal, UdpSocket
from pubsub_udp.transport.node import IN_PROCESS, Path, Transmit

BROKER_ADDRESS: Final = (IN_PROCESS, 0)
WINDOW: Final = 2048


def _drain(reads: deque[Read]) -> Iterator[Read]:
    while reads:
        yield reads.popleft()


class MultiplexedPort:
    """The broker's port joins its socket and the clients in its process."""

    def __init__(self, sock: UdpSocket) -> None:
        self.wake_broker: Callable[[], None] = lambda: None
        self.is_open = True
        self.reads: deque[Read] = deque()
        self.ports: dict[Path, InProcessPort] = {}
        self._socket = sock
        self._numbers = count(1)
        self.take_refused = sock.take_refused

    @property
    def needs_retry(self) -> bool:
        return self._socket.needs_retry

    def add_client(self, port: "InProcessPort") -> Path:
        path = Path((IN_PROCESS, next(self._numbers)))
        self.ports[path] = port
        return path

    def read_burst(self) -> Iterator[Read]:
        return (
            chain(_drain(self.reads), self._socket.read_burst()) if self.reads else self._socket.read_burst()
        )

    def send(self, transmits: Iterable[Transmit]) -> None:
        self._socket.send(self._deliver_in_process(transmits))

    def _deliver_in_process(self, transmits: Iterable[Transmit]) -> Iterator[Transmit]:
        """Deliver the transmits for clients in this process, and yield the others for the socket."""
        for transmit in transmits:
            if transmit.path.remote[0] != IN_PROCESS:
                yield transmit
            elif port := self.ports.get(transmit.path):
                port.deliver(transmit)


class InProcessPort:
    """This is a client's end. Each event loop adds its own way to wait for it."""

    window = WINDOW
    needs_retry = False

    def __init__(self, broker_port: MultiplexedPort) -> None:
        self._broker_port = broker_port
        self._path = broker_port.add_client(self)
        self._reads: deque[Read] = deque()
        self._on_delivery: Callable[[], object] = lambda: None

    def deliver(self, transmit: Transmit) -> None:
        self._reads.append((transmit.data, transmit.segment_size, Path(BROKER_ADDRESS), monotonic()))
        self._on_delivery()

    def read_burst(self) -> Iterator[Read]:
        return _drain(self._reads)

    def take_refused(self) -> list[Refusal]:
        return []

    def send(self, transmits: Iterable[Transmit]) -> None:
        broker_port = self._broker_port
        for data, segment_size, _ in transmits:
            if broker_port.is_open:
                broker_port.reads.append((data, segment_size, self._path, monotonic()))
                broker_port.wake_broker()

    def close(self) -> None:
        del self._broker_port.ports[self._path]
