"""`connect(broker)` speaks the same protocol as over UDP, through two queues in place of a socket."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count
from typing import Final

import trio

from pubsub_udp.clock import monotonic
from pubsub_udp.runtime.trio.udp import TrioUdpSocket
from pubsub_udp.runtime.udp import Read, Refusal
from pubsub_udp.transport.node import IN_PROCESS, Path, Transmit

BROKER_ADDRESS: Final = (IN_PROCESS, 0)
WINDOW: Final = 2048


def _drain(reads: deque[Read]) -> Iterator[Read]:
    while reads:
        yield reads.popleft()


class MultiplexedPort:
    """The broker's port joins its socket and the clients in its process."""

    def __init__(self, sock: TrioUdpSocket) -> None:
        self.wake_broker: Callable[[], None] = lambda: None
        self.is_open = True
        self.reads: deque[Read] = deque()
        self.ports: dict[Path, InProcessPort] = {}
        self._socket = sock
        self._numbers = count(1)
        self.wait_readable = sock.wait_readable
        self.take_refused = sock.take_refused

    @property
    def needs_retry(self) -> bool:
        return self._socket.needs_retry

    def add_client(self) -> "InProcessPort":
        path = Path((IN_PROCESS, next(self._numbers)))
        self.ports[path] = InProcessPort(self, path)
        return self.ports[path]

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
    window = WINDOW
    needs_retry = False

    def __init__(self, broker_port: MultiplexedPort, path: Path) -> None:
        self._broker_port = broker_port
        self._path = path
        self._reads: deque[Read] = deque()
        self._readers = trio.lowlevel.ParkingLot()

    def deliver(self, transmit: Transmit) -> None:
        self._reads.append((transmit.data, transmit.segment_size, Path(BROKER_ADDRESS), monotonic()))
        self._readers.unpark_all()

    async def wait_readable(self) -> None:
        await (trio.lowlevel.checkpoint() if self._reads else self._readers.park())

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
