"""Files and standard streams, used so that a slow one never stops ACKs and heartbeats."""

import codecs
import os
import select
import stat
from collections.abc import AsyncGenerator
from typing import Final

import trio

from pubsub_udp.errors import MessageTooLarge
from pubsub_udp.wire.header import MAX_MESSAGE

CHUNK: Final = 1 << 16
STDOUT: Final = 1


async def _read_chunk(descriptor: int) -> bytes:
    while True:
        try:
            return await trio.to_thread.run_sync(os.read, descriptor, CHUNK, abandon_on_cancel=True)
        except BlockingIOError:  # whoever shares the pipe made it non-blocking
            await trio.lowlevel.wait_readable(descriptor)


async def read_whole(descriptor: int, title: str) -> bytes:
    content = bytearray()
    while chunk := await _read_chunk(descriptor):
        content += chunk
        if len(content) > MAX_MESSAGE:
            raise MessageTooLarge(f"{title} is over the limit of 16 MiB for a message; split it, or use -l")
    return bytes(content)


async def read_lines(descriptor: int, title: str) -> AsyncGenerator[list[bytes], None]:
    """Lines as they come, without their LF or CRLF, and without a UTF-8 byte order mark before the first."""
    partial = bytearray()
    count = 0
    while chunk := await _read_chunk(descriptor):
        complete, newline, rest = chunk.rpartition(b"\n")
        if newline:
            text = bytes(partial) + complete + newline
            text = text if count else text.removeprefix(codecs.BOM_UTF8)
            lines = text.replace(b"\r\n", b"\n").split(b"\n")[:-1]
            count += len(lines)
            partial.clear()
            yield lines
        partial += rest
        if len(partial) > MAX_MESSAGE + len(codecs.BOM_UTF8 + b"\r"):
            raise MessageTooLarge(f"line {count + 1:,} of {title} is over the limit of 16 MiB for a message")
    if last := bytes(partial if count else partial.removeprefix(codecs.BOM_UTF8)):
        yield [last]


class Output:
    """Standard output, unbuffered. Making it non-blocking would affect every process that shares it."""

    def __init__(self) -> None:
        self.is_terminal = os.isatty(STDOUT)
        self._poll = None
        mode = os.fstat(STDOUT).st_mode
        if hasattr(select, "poll") and (self.is_terminal or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
            self._poll = select.poll()
            self._poll.register(STDOUT, select.POLLOUT)
        # A pipe that is ready takes PIPE_BUF bytes without blocking.
        self.chunk_size = select.PIPE_BUF if self._poll else CHUNK

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            if self._poll and not self._poll.poll(0):
                await trio.lowlevel.wait_writable(STDOUT)
            rest = rest[os.write(STDOUT, rest[: self.chunk_size]) :]

    async def reader_gone(self) -> None:
        """Returns when nobody reads the pipe any more, even if there is nothing to write."""
        while not (self._poll and any(events & select.POLLERR for _, events in self._poll.poll(0))):
            await trio.sleep(0.25)
