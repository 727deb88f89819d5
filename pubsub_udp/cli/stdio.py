"""Files and standard streams are used here in such a way that a slow one never stops ACKs and heartbeats."""

import codecs
import os
import select
import stat
import sys
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import BinaryIO, Final

import trio

from pubsub_udp.errors import MessageTooLarge, PubSubError
from pubsub_udp.text import printable
from pubsub_udp.wire.header import MAX_MESSAGE

CHUNK: Final = 1 << 16
STDIN: Final = 0
STDOUT: Final = 1


async def _read_chunk(descriptor: int, title: str) -> bytes:
    while True:
        try:
            return await trio.to_thread.run_sync(os.read, descriptor, CHUNK, abandon_on_cancel=True)
        except BlockingIOError:  # Whoever shares the pipe has made it non-blocking.
            await trio.lowlevel.wait_readable(descriptor)
        except OSError as error:
            raise PubSubError(f"cannot read {title}: {error.strerror}") from None


async def read_whole(descriptor: int, title: str) -> bytes:
    content = bytearray()
    while chunk := await _read_chunk(descriptor, title):
        content += chunk
        if len(content) > MAX_MESSAGE:
            raise MessageTooLarge(f"{title} is over the limit of 16 MiB for a message; split it, or use -l")
    return bytes(content)


async def read_lines(descriptor: int, title: str) -> AsyncGenerator[list[bytes], None]:
    """Yield lines as they come, without their LF or CRLF, and without a leading UTF-8 byte order mark."""
    partial = bytearray()
    count = 0
    decoder = None
    while chunk := await _read_chunk(descriptor, title):
        if not count and not partial and not decoder and _looks_like_utf_16(chunk):
            decoder = codecs.getincrementaldecoder("utf-16")()
        try:
            chunk = decoder.decode(chunk).encode() if decoder else chunk
        except UnicodeDecodeError:
            raise PubSubError(f"{title} begins as UTF-16, but is not after line {count:,}") from None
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


def _looks_like_utf_16(start: bytes) -> bool:
    """Return whether this is text as PowerShell saves it.

    The byte order mark alone is not enough, since other bytes must pass as they are.
    """
    marks = ((codecs.BOM_UTF16_LE, b"\n\0"), (codecs.BOM_UTF16_BE, b"\0\n"))
    return any(start.startswith(mark) and start.find(newline) % 2 == 0 for mark, newline in marks)


class Output:
    """This writes standard output unbuffered.

    Making it non-blocking would affect every process that shares it.
    """

    def __init__(self) -> None:
        self.is_terminal = os.isatty(STDOUT)
        self.was_cut = False  # A write was cancelled half done.
        self._poll = None
        if sys.stdout is None:
            raise PubSubError("standard output is closed")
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
            self.was_cut = bool(rest)

    async def reader_gone(self) -> None:
        """Return when nobody reads the pipe any more, even if there is nothing to write."""
        while not (self._poll and any(events & select.POLLERR for _, events in self._poll.poll(0))):
            await trio.sleep(0.25)


def source_of(file: BinaryIO | None) -> tuple[int, str]:
    """Return the descriptor to read, and its name for messages."""
    if file is None and sys.stdin is None:
        raise PubSubError("standard input is closed")
    descriptor = file.fileno() if file else STDIN
    return descriptor, repr(file.name) if file and descriptor != STDIN else "standard input"


def for_terminal(text: str | bytes) -> bytes:
    """Spell out control characters, and those that the terminal's encoding lacks."""
    return printable(text).encode(sys.stdout.encoding, "backslashreplace")


async def print_data(data: bytes) -> None:
    """Print a verb's whole result. A terminal gets it as text, and a reader that has left is no error."""
    output = Output()
    if output.is_terminal and data:
        data = b"".join(for_terminal(line) + b"\n" for line in data.removesuffix(b"\n").split(b"\n"))
    with suppress(BrokenPipeError):
        await output.write(data)
