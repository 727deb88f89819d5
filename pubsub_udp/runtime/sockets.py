"""These functions hold a node's socket and its capture while its block runs."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Final, TypeVar

from pubsub_udp.clock import monotonic
from pubsub_udp.runtime.event_loop import EventLoop
from pubsub_udp.runtime.recorder import FilePath, Recorder
from pubsub_udp.runtime.rotation import Rotation
from pubsub_udp.runtime.udp import SOCKET_BUFFER, UdpSocket
from pubsub_udp.transport.node import Address

CLOCK_CHECK: Final = 1.0  # A loop's clock stops while the host is suspended, so a long sleep would end late.

Socket = TypeVar("Socket", bound=UdpSocket)


@contextmanager
def open_socket(
    socket_class: type[Socket],
    address: Address,
    pcap: FilePath | None,
    receive_buffer: int = SOCKET_BUFFER,
    offload: bool = True,
    rotation: Rotation | None = None,
) -> Iterator[Socket]:
    with ExitStack() as stack:
        # The socket comes first, so a second broker on a busy port does not wipe the first one's capture.
        sock = socket_class(address, receive_buffer, offload)
        stack.callback(sock.close)
        if pcap is not None:
            sock.recorder = Recorder(pcap, rotation)
            stack.callback(sock.recorder.close)
        yield sock


async def rotate_capture(loop: EventLoop, sock: UdpSocket) -> None:
    """Start each file of a rotating capture when it is due, also without traffic.

    A forked child leaves that to its parent.
    """
    process, recorder = os.getpid(), sock.recorder
    while recorder and os.getpid() == process:
        recorder.flush()
        if (due := recorder.rotates_at) is None:
            return
        await loop.sleep(min(max(due - monotonic(), 0), CLOCK_CHECK))
