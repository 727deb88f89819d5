"""Byte ranges of local files, and of any URL that pyarrow.fs opens."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
from pyarrow import fs

from pubsub_udp.capture.columns import SLACK, Column
from pubsub_udp.errors import CaptureError


class Source:
    """An open file. `size` is what may be read, so a capture that is still growing stays as it was."""

    def __init__(self, file: pa.NativeFile, size: int) -> None:
        self._file = file
        self.size = size

    def read(self, start: int, count: int) -> tuple[Column, int]:
        """Up to `count` bytes followed by SLACK zeros, and how many there are without those."""
        count = max(0, min(count, self.size - start))
        data = np.zeros(count + SLACK, np.uint8)
        if count:
            self._file.seek(start)
            if self._file.readinto(data[:count]) < count:
                raise CaptureError("the file shrank while it was being read")
        return data, count


def locate(path: str) -> str:
    """The path as a process with another working directory needs it."""
    return path if "://" in path else os.path.abspath(path)


@contextmanager
def open_source(location: str, size: int | None = None) -> Iterator[Source]:
    try:
        system, path = (
            fs.FileSystem.from_uri(location) if "://" in location else (fs.LocalFileSystem(), location)
        )
        kind = system.get_file_info(path).type
        if kind == fs.FileType.NotFound:
            raise CaptureError("no such file")
        if kind != fs.FileType.File:
            raise CaptureError(
                "a folder, not a file" if kind == fs.FileType.Directory else "not a regular file"
            )
        with system.open_input_file(path) as file:
            yield Source(file, file.size() if size is None else size)
    except (OSError, pa.ArrowException) as error:
        number = getattr(error, "errno", None)
        raise CaptureError(os.strerror(number) if number else " ".join(str(error).split())) from error
