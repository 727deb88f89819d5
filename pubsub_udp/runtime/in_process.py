"""`connect(broker)` speaks the same protocol as over UDP, through two queues in place of a socket."""

from collections.abc import Callable, Iterable, Iterator
from typing import Final

from mypy_extensions import mypyc_attr

from pubsub_udp.clock import monotonic
from pubsub_udp.runtime.mmsg import Read
from pubsub_udp.runtime.udp import Refusal, UdpSocket
from pubsub_udp.transport.node import IN_PROCESS, Path, Transmit

BROKER_ADDRESS: Final = (IN_PROCESS, 0)
WINDOW: Final = 2048


def _drain(reads: list[Read]) -> list[Read]:
    taken = reads.copy()
    reads.clear()
    return taken


class MultiplexedPort:
    """The broker's port joins its socket and the clients in its process."""

    def __init__(self, sock: UdpSocket) -> None:
        self.wake_broker: Callable[[], None] = lambda: None
        self.is_open = True
        self.reads: list[Read] = []
        self.ports: dict[Path, InProcessPort] = {}
        self._socket = sock
        self._clients_added = 0

    @property
    def needs_retry(self) -> bool:
        return self._socket.needs_retry

    def add_client(self, port: "InProcessPort") -> Path:
        self._clients_added += 1
        path = Path((IN_PROCESS, self._clients_added))
        self.ports[path] = port
        return path

    def read_burst(self) -> list[Read]:
        return _drain(self.reads) + self._socket.read_burst() if self.reads else self._socket.read_burst()

    def take_refused(self) -> list[Refusal]:
        return self._socket.take_refused()

    def send(self, transmits: Iterable[Transmit]) -> None:
        self._socket.send(self._deliver_in_process(transmits) if self._clients_added else transmits)

    def _deliver_in_process(self, transmits: Iterable[Transmit]) -> Iterator[Transmit]:
        """Deliver the transmits for clients in this process, and yield the others for the socket."""
        for transmit in transmits:
            if transmit.path.remote[0] != IN_PROCESS:
                yield transmit
            elif port := self.ports.get(transmit.path):
                port.deliver(transmit)


@mypyc_attr(allow_interpreted_subclasses=True)
class InProcessPort:
    """This is a client's end. Each event loop adds its own way to wait for it."""

    window = WINDOW
    needs_retry = False

    def __init__(self, broker_port: MultiplexedPort) -> None:
        self._broker_port = broker_port
        self._path = broker_port.add_client(self)
        self._reads: list[Read] = []
        self._on_delivery: Callable[[], object] = lambda: None

    def deliver(self, transmit: Transmit) -> None:
        self._reads.append((transmit.data, transmit.segment_size, Path(BROKER_ADDRESS), monotonic()))
        self._on_delivery()

    def read_burst(self) -> list[Read]:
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
