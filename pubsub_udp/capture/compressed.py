"""Read a compressed file as the bytes that it holds, a piece at a time."""

import gzip
import zlib
from collections.abc import Iterator
from typing import Final

import numpy as np
import pyarrow as pa

from pubsub_udp.capture.columns import SLACK, Column
from pubsub_udp.capture.storage import StoredFile

CODECS: Final = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # pzstd starts a file with this skippable frame.
    b"\x04\x22\x4d\x18": "lz4",
}

_PIECE: Final = 1 << 16


class Decompressed:
    """This is a Source whose reads never start before the previous one.

    It ends early if it has a `problem`.
    """

    def __init__(self, stored: StoredFile, codec: str) -> None:
        self._pieces = self._until_fault(stored, codec)
        self._output = bytearray()
        self._output_offset = 0
        self.problem: str | None = None

    def read(self, start: int, count: int) -> tuple[Column, int]:
        assert start >= self._output_offset
        while True:
            passed = min(start - self._output_offset, len(self._output))
            del self._output[:passed]
            self._output_offset += passed
            if len(self._output) >= count or not (piece := next(self._pieces, b"")):
                break
            self._output += piece
        count = min(count, len(self._output))
        data = np.zeros(count + SLACK, np.uint8)
        data[:count] = np.frombuffer(self._output, np.uint8, count)
        return data, count

    def _until_fault(self, stored: StoredFile, codec: str) -> Iterator[bytes]:
        try:
            yield from _gzip_pieces(stored) if codec == "gzip" else _arrow_pieces(stored, codec)
        except (EOFError, OSError, zlib.error) as error:
            # pyarrow raises OSError for every fault, so only its text tells the codec's from the storage's.
            text = str(error)
            if isinstance(error, EOFError) or "Truncated compressed stream" in text:
                self.problem = f"the {codec} stream is cut off"
            elif isinstance(error, gzip.BadGzipFile | zlib.error) or "decompress failed" in text:
                self.problem = f"the {codec} stream is damaged ({text.rpartition(': ')[2]})"
            else:
                raise


def _gzip_pieces(stored: StoredFile) -> Iterator[bytes]:
    """Decompress with the standard library, because pyarrow refuses the zeros that may pad a gzip member."""
    with gzip.GzipFile(fileobj=stored.stream(), mode="rb") as stream:
        while piece := stream.read1(_PIECE):
            yield piece


def _arrow_pieces(stored: StoredFile, codec: str) -> Iterator[bytes]:
    """Decompress with pyarrow.

    A read that meets a fault loses the good bytes before it. So the stream is then read again, and byte by
    byte from where that read began.
    """
    whole_pieces = 0
    try:
        with pa.CompressedInputStream(stored.stream(), codec) as stream:
            while piece := stream.read(_PIECE):
                yield piece
                whole_pieces += 1
    except OSError:
        with pa.CompressedInputStream(stored.stream(), codec) as stream:
            for _ in range(whole_pieces):
                stream.read(_PIECE)
            for _ in range(_PIECE):
                yield stream.read(1)
        raise
