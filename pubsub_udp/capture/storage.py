"""These functions read byte ranges of local files, and of any URL that pyarrow.fs opens."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final, Protocol

import numpy as np
import pyarrow as pa
from pyarrow import fs

from pubsub_udp.capture.columns import SLACK, Column
from pubsub_udp.errors import CaptureError

_STREAM_BUFFER: Final = 1 << 20


class Source(Protocol):
    def read(self, start: int, count: int) -> tuple[Column, int]:
        """Return up to `count` bytes followed by SLACK zeros, and how many there are without the zeros."""


class StoredFile:
    """This is an open file.

    `size` bounds what is read, so a capture that is still growing stays as it was.
    """

    def __init__(self, file: pa.NativeFile, size: int) -> None:
        self._file = file
        self.size = size

    def read(self, start: int, count: int) -> tuple[Column, int]:
        count = max(0, min(count, self.size - start))
        data = np.empty(count + SLACK, np.uint8)
        data[count:] = 0
        if count:
            self._file.seek(start)
            if self._file.readinto(data[:count]) < count:
                raise CaptureError("the file shrank while it was being read")
        return data, count

    def stream(self) -> pa.NativeFile:
        """Return a new stream from the first byte. It is buffered, since each read may be a request."""
        return pa.BufferedInputStream(self._file.get_stream(0, self.size), _STREAM_BUFFER)


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]+://", path) is not None


def locate(path: str) -> str:
    """Return the path as a process with another working directory needs it."""
    return path if is_url(path) else str(Path(path).absolute())


def identity(path: str) -> str:
    """Return a value that is the same for all of a file's names."""
    return path if is_url(path) else os.path.realpath(path)


def without_secrets(text: str) -> str:
    """Remove a URL's password and signature, since reports are passed around."""
    text = re.sub(r"(://[^/:@\s]*):[^@\s]*@", r"\1:***@", text)
    return re.sub(r"([?&]sig=)[^&\s]*", r"\1***", text)


@contextmanager
def file_system(location: str) -> Iterator[tuple[fs.FileSystem, str]]:
    """Provide the location's file system and its path there. Their failures become CaptureError."""
    try:
        yield fs.FileSystem.from_uri(location) if is_url(location) else (fs.LocalFileSystem(), location)
    except UnicodeError as error:
        raise CaptureError("a file name is not UTF-8; rename the file") from error
    except (OSError, pa.ArrowException) as error:
        number = getattr(error, "errno", None)
        cause = os.strerror(number) if number else " ".join(str(error).split())
        raise CaptureError(without_secrets(cause)) from error


@contextmanager
def open_file(location: str, size: int | None = None) -> Iterator[StoredFile]:
    with file_system(location) as (system, path):
        info = system.get_file_info(path)
        if info.type == fs.FileType.NotFound:
            raise CaptureError("no such file")
        if info.type == fs.FileType.Directory:
            raise CaptureError("a folder, not a file")
        if info.type != fs.FileType.File:
            raise CaptureError("not a regular file; save the capture to one first")
        with system.open_input_file(path) as file:
            yield StoredFile(file, file.size() if size is None else size)
