"""The recorder writes a node's own traffic to the file of `--pcap`, which needs no root."""

import logging
import os
import socket
import time
from contextlib import suppress
from functools import lru_cache

from pubsub_udp.clock import monotonic_ns
from pubsub_udp.errors import CaptureError
from pubsub_udp.runtime.addresses import is_ipv6, is_wildcard
from pubsub_udp.runtime.capture_files import CaptureFile, RotatingCapture
from pubsub_udp.runtime.rotation import Rotation
from pubsub_udp.transport.node import Address, Path, plain_host
from pubsub_udp.wire.datagram import segments

log = logging.getLogger("pubsub_udp")

FilePath = str | os.PathLike[str]


class Recorder:
    def __init__(self, path: FilePath, rotation: Rotation | None = None) -> None:
        path = os.fspath(path)
        try:
            self._file = RotatingCapture(path, rotation) if rotation else CaptureFile(path)
        except OSError as error:
            raise CaptureError(f"cannot write the capture {path!r}: {error.strerror}") from None
        self._is_closed = False
        # Times follow the monotonic clock, so a step of the wall clock does not show as delay.
        self._epoch_ns = time.time_ns() - monotonic_ns()
        self.flush()

    def record(self, data: bytes, segment_size: int, path: Path, bound: Address, sent_ns: int | None) -> None:
        """Record a send or a read. `sent_ns` is the monotonic time of sending, or None for a read."""
        if self._is_closed:
            return
        ours = plain_host(path.local or _source_for(bound, path.remote)), bound[1]
        theirs = plain_host(path.remote[0]), path.remote[1]
        source, destination = (ours, theirs) if sent_ns else (theirs, ours)
        time_ns = self._epoch_ns + (sent_ns or monotonic_ns())
        try:
            for datagram in segments(data, segment_size):
                self._file.write(time_ns, source, destination, datagram)
        except OSError as error:
            self._give_up(error)

    def flush(self) -> None:
        try:
            if not self._is_closed:
                self._file.flush()
        except OSError as error:
            self._give_up(error)

    def close(self) -> None:
        """Close the file, without starting another even if one is due."""
        try:
            self._is_closed = True
            self._file.close()
        except OSError as error:
            self._give_up(error)

    @property
    def rotates_at(self) -> float | None:
        """Return when `flush` is due to start the next file, or None if there will be no next file."""
        return self._file.ends_at if isinstance(self._file, RotatingCapture) and not self._is_closed else None

    def _give_up(self, error: OSError) -> None:
        log.warning("the capture %r ends here (%s); messaging goes on", self._file.path, error.strerror)
        self._is_closed = True
        with suppress(OSError):
            self._file.close()


@lru_cache(maxsize=1024)
def _source_for(bound: Address, remote: Address) -> str:
    """Return the address that the kernel sends from. Connecting a UDP socket finds it, and sends nothing."""
    if not is_wildcard(bound):
        return str(bound[0])
    host = plain_host(remote[0])
    target = remote if host == remote[0] else (host, remote[1])
    with socket.socket(socket.AF_INET6 if is_ipv6(target) else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        with suppress(OSError):
            probe.connect(target)
        return str(probe.getsockname()[0])
