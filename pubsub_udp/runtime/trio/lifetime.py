"""These context managers hold a node's socket, capture and background tasks while its block runs."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from functools import partial
from typing import Final

import trio

from pubsub_udp.clock import monotonic
from pubsub_udp.errors import Refused
from pubsub_udp.runtime.recorder import FilePath, Recorder
from pubsub_udp.runtime.rotation import Rotation
from pubsub_udp.runtime.trio.udp import TrioUdpSocket
from pubsub_udp.runtime.udp import SOCKET_BUFFER
from pubsub_udp.transport.node import Address

CLOCK_CHECK: Final = 1.0  # trio's clock stops while the host is suspended, so a long sleep would end late


@contextmanager
def open_socket(
    address: Address,
    pcap: FilePath | None,
    receive_buffer: int = SOCKET_BUFFER,
    offload: bool = True,
    rotation: Rotation | None = None,
) -> Iterator[TrioUdpSocket]:
    with ExitStack() as stack:
        # The socket comes first, so a second broker on a busy port does not wipe the first one's capture.
        sock = TrioUdpSocket(address, receive_buffer, offload)
        stack.callback(sock.close)
        if pcap is not None:
            sock.recorder = Recorder(pcap, rotation)
            stack.callback(sock.recorder.close)
        yield sock


def rotating_capture(sock: TrioUdpSocket, rotation: Rotation | None) -> AbstractAsyncContextManager[None]:
    """Run the timer of the socket's capture until the block ends, if that capture rotates."""
    return (
        in_background(partial(_rotate_on_time, sock.recorder))
        if sock.recorder and rotation
        else nullcontext()
    )


async def _rotate_on_time(recorder: Recorder) -> None:
    """Start each file when it is due, also without traffic. A forked child leaves that to its parent."""
    process = os.getpid()
    while os.getpid() == process:
        recorder.flush()
        if (due := recorder.rotates_at) is None:
            return
        await trio.sleep(min(max(due - monotonic(), 0), CLOCK_CHECK))


@asynccontextmanager
async def plain_nursery(one_cause: type[Exception] = Refused) -> AsyncIterator[trio.Nursery]:
    """Open a nursery that raises a lone exception as itself, so that a plain `except` catches it.

    It does the same with the first of several that are all `one_cause`, since every task that uses a client
    raises when the client stops.
    """
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1 and not all(isinstance(each, one_cause) for each in group.exceptions):
            raise
        error = group.exceptions[0]
    else:
        return
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context


@asynccontextmanager
async def in_background(task: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """Run `task` until the block ends, even through a cancelled block's clean-up."""
    scope = trio.CancelScope(shield=True)

    async def run() -> None:
        with scope:
            await task()

    async with plain_nursery() as nursery:
        nursery.start_soon(run)
        try:
            yield
        finally:
            scope.cancel()
