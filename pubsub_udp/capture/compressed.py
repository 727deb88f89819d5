"""Reads a gzip file as the bytes that it holds, a piece at a time."""

import zlib
from typing import Final

import numpy as np

from pubsub_udp.capture.columns import SLACK, Column
from pubsub_udp.capture.storage import Source

GZIP_MAGIC: Final = b"\x1f\x8b"

_GZIP_WINDOW: Final = 16 + zlib.MAX_WBITS
_STORED_READ: Final = 1 << 20
_FEED: Final = 1 << 12  # inflates to 4 MiB at most, and is all that a damaged byte takes with it


class Gunzipped:
    """A Source whose reads never start before the previous one. It ends early if it has a `problem`."""

    def __init__(self, stored: Source) -> None:
        self._stored = stored
        self._stored_offset = 0
        self._input = memoryview(b"")
        self._inflater = zlib.decompressobj(_GZIP_WINDOW)
        self._output = bytearray()
        self._output_offset = 0
        self._ended = False
        self.problem: str | None = None

    def read(self, start: int, count: int) -> tuple[Column, int]:
        assert start >= self._output_offset
        while True:
            passed = min(start - self._output_offset, len(self._output))
            del self._output[:passed]
            self._output_offset += passed
            if self._ended or len(self._output) >= count:
                break
            self._inflate()
        count = min(count, len(self._output))
        data = np.zeros(count + SLACK, np.uint8)
        data[:count] = np.frombuffer(self._output, np.uint8, count)
        return data, count

    def _inflate(self) -> None:
        if not self._input:
            data, size = self._stored.read(self._stored_offset, _STORED_READ)
            self._input = data[:size].data
            self._stored_offset += size
            if not size:
                self._ended = True
                self.problem = None if self._inflater.eof else "the gzip stream is cut off"
                return
        piece = bytes(self._input[:_FEED])
        self._input = self._input[_FEED:]
        try:
            # A file may be several members end to end, with zeros between them.
            while piece := piece.lstrip(b"\0") if self._inflater.eof else piece:
                if self._inflater.eof:
                    self._inflater = zlib.decompressobj(_GZIP_WINDOW)
                self._output += self._inflater.decompress(piece)
                piece = self._inflater.unused_data
        except zlib.error as error:
            self._ended = True
            self.problem = f"the gzip stream is damaged ({str(error).rpartition(': ')[2]})"
