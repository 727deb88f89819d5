"""Let trio wait for a UDP socket."""

import trio

from pubsub_udp.runtime.udp import UdpSocket


class TrioUdpSocket(UdpSocket):
    async def wait_readable(self) -> None:
        await trio.lowlevel.wait_readable(self._socket)
        self._woke = True

    def close(self) -> None:
        trio.lowlevel.notify_closing(self._socket)
        super().close()
