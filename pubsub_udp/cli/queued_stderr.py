"""A server queues its standard error, because it has to go on when nobody reads its log."""

import io
import os
import select
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stderr
from typing import Final

from pubsub_udp.text import counted

MAX_WAITING: Final = 1 << 20  # bytes
LAST_WAIT: Final = 1.0


def dropped_notice(count: int) -> str:
    return f"dropped {counted(count, 'log line')} that standard error did not take"


class QueuedWriter(io.TextIOBase):
    """This text stream never blocks: a thread does the writing, and lines that find no room are dropped.

    Making the descriptor non-blocking instead would affect every process that shares it.
    """

    def __init__(self, descriptor: int, encoding: str, notice: Callable[[int], str] = dropped_notice) -> None:
        """`notice` makes the line that says how many lines were dropped."""
        self.dropped = 0  # lines
        self._descriptor = descriptor
        self._encoding = encoding
        self._notice = notice
        self._changed = threading.Condition()
        self._waiting = bytearray()
        self._overflowed = 0  # lines that were dropped after those that are waiting
        self._is_closing = False
        self._thread = threading.Thread(target=self._write_until_closed, name="log", daemon=True)
        self._thread.start()

    def write(self, text: str) -> int:
        with self._changed:
            if len(self._waiting) < MAX_WAITING:
                self._waiting += text.encode(self._encoding, "backslashreplace")
                self._changed.notify()
            else:
                self._overflowed += text.count("\n")
                self.dropped += text.count("\n")
        return len(text)

    def close(self) -> None:
        """Give the reader a moment to take the last lines."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join(LAST_WAIT)
        super().close()

    def _write_until_closed(self) -> None:
        untold = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closing)
                lines, self._waiting = self._waiting, bytearray()
                overflowed, self._overflowed = self._overflowed, 0
            if not lines:
                return
            failed = self._write_all(bytes(lines)).count(b"\n")
            with self._changed:
                self.dropped += failed
            untold += failed + overflowed
            if untold and not self._write_all(f"{self._notice(untold)}\n".encode()):
                untold = 0

    def _write_all(self, data: bytes) -> bytes:
        """Return what could not be written, because the reader has gone or the disk is full."""
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # Whoever shares the pipe has made it non-blocking.
                select.select([], [self._descriptor], [])
            except OSError:
                break
        return data


@contextmanager
def queued_stderr(notice: Callable[[int], str] = dropped_notice) -> Iterator[QueuedWriter]:
    """Queue all that is written to `sys.stderr` meanwhile, by whatever logger or library."""
    # If standard error was closed at the start, its descriptor may be a socket's by now.
    descriptor, encoding = (sys.stderr.fileno(), sys.stderr.encoding) if sys.stderr else (-1, "ascii")
    with closing(QueuedWriter(descriptor, encoding, notice)) as writer, redirect_stderr(writer):
        yield writer
