"""A recorder writes to one pcap file, or to a series of them that rotates."""

import errno
import logging
import math
import os
import re
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Final

from pubsub_udp.capture.writer import FILE_HEADER_SIZE, Endpoint, PcapWriter, record_size
from pubsub_udp.clock import monotonic
from pubsub_udp.runtime.rotation import Rotation

log = logging.getLogger("pubsub_udp")

_TIME_FORMAT: Final = "%Y%m%dT%H%M%S.%fZ"
_TIME_PATTERN: Final = r"[0-9]{8}T[0-9]{6}\.[0-9]{6}Z"
_TICK: Final = timedelta(microseconds=1)


class CaptureFile(PcapWriter):
    def __init__(self, path: str, exclusive: bool = False) -> None:
        self.path = path
        file = open(path, "xb" if exclusive else "wb", buffering=1 << 18)  # noqa: SIM115
        super().__init__(file)
        self.flush, self.close = file.flush, file.close


class RotatingCapture:
    """This writes `run.pcap` as files such as `run-20261231T150933.123456Z.pcap`, named by when each starts.

    A name is later than every name that was found at the start or has been made since. So the names keep
    their order, and none comes back, even if the wall clock is set back.
    """

    def __init__(self, path: str, rotation: Rotation) -> None:
        if not os.path.basename(path) or (os.path.exists(path) and not os.path.isfile(path)):
            raise OSError(errno.EINVAL, "only a regular file can rotate")
        self._template = Path(os.fsdecode(path)).absolute()  # The process may change its folder later.
        self._rotation = rotation
        self._kept = deque(self._earlier_starts())  # oldest first
        self._latest = max(self._kept, default=datetime.fromtimestamp(0, UTC))
        self._start_file()

    def write(self, time_ns: int, source: Endpoint, destination: Endpoint, payload: bytes) -> None:
        size = record_size(source, payload)
        is_full = self._size > FILE_HEADER_SIZE and self._size + size > self._rotation.size
        if is_full or monotonic() >= self.ends_at:
            self._rotate()
        self._file.write(time_ns, source, destination, payload)
        self._size += size

    def flush(self) -> None:
        """Write out what is buffered, and start the next file if this one's time is over."""
        if monotonic() >= self.ends_at:
            self._rotate()
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _rotate(self) -> None:
        """Close the file before the next appears, so a reader knows that all but the newest are complete."""
        self._file.close()
        self._start_file()

    def _start_file(self) -> None:
        """Delete before creating, so that the folder never holds more than the limit allows."""
        while len(self._kept) >= self._rotation.files:
            _delete(self._path_at(self._kept.popleft()))
        while True:
            self._latest = max(datetime.now(UTC), self._latest + _TICK)
            self.path = str(self._path_at(self._latest))
            with suppress(FileExistsError):
                self._file = CaptureFile(self.path, exclusive=True)
                break
        if self._rotation.files < math.inf:
            self._kept.append(self._latest)
        self._size = FILE_HEADER_SIZE
        self.ends_at = monotonic() + self._rotation.seconds

    def _path_at(self, start: datetime) -> Path:
        template = self._template
        return template.with_name(f"{template.stem}-{start.strftime(_TIME_FORMAT)}{template.suffix}")

    def _earlier_starts(self) -> list[datetime]:
        """Return the times in the names of the files that earlier runs left, in order."""
        template, starts = self._template, []
        pattern = re.compile(f"{re.escape(template.stem)}-({_TIME_PATTERN}){re.escape(template.suffix)}")
        with os.scandir(template.parent) as entries:
            for entry in entries:
                if (found := pattern.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                    with suppress(ValueError):  # Digits that are no date are not one of our names.
                        starts.append(datetime.fromisoformat(found[1]))
        return sorted(starts)


def _delete(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        log.warning("cannot delete the old capture %r (%s); recording goes on", str(path), error.strerror)
