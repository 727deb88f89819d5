"""These let trio wait for a UDP socket, and for the stand-in for one within a process."""

import trio

from pubsub_udp.runtime.in_process import InProcessPort, MultiplexedPort
from pubsub_udp.runtime.udp import UdpSocket


class TrioUdpSocket(UdpSocket):
    async def wait_readable(self) -> None:
        await trio.lowlevel.wait_readable(self._socket)
        self._woke = True

    def close(self) -> None:
        trio.lowlevel.notify_closing(self._socket)
        super().close()


class TrioInProcessPort(InProcessPort):
    def __init__(self, broker_port: MultiplexedPort) -> None:
        super().__init__(broker_port)
        self._readers = trio.lowlevel.ParkingLot()
        self._on_delivery = self._readers.unpark_all

    async def wait_readable(self) -> None:
        await (trio.lowlevel.checkpoint() if self._reads else self._readers.park())
