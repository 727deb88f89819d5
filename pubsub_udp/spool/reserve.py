"""A spool holds a little of its disk in reserve, in a file that it deletes when the disk is full.

Deleting rows needs room in SQLite's write-ahead log, and emptying that log needs room in the database.
Without the reserve, a spool that had filled its disk could not record that its messages are confirmed.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Final

from pubsub_udp.store.machine import Machine

RESERVE: Final = "reserve"
LARGEST_RESERVE: Final = 2 << 20
DISK_SHARE: Final = 8  # On a tiny disk, the reserve is this part of it.


class Reserve:
    def __init__(self, folder: Path, machine: Machine) -> None:
        self._folder = folder
        self._disk_usage = machine.disk_usage
        self._path = folder / RESERVE
        self.size = min(LARGEST_RESERVE, machine.disk_usage(folder)[0] // DISK_SHARE)
        self.is_released = False
        if self.free < self.size // 2:  # Opening the database needs some room too.
            self.release()
        elif not self._path.exists() or self._path.stat().st_size < self.size:
            self.release()
            self.restore()

    @property
    def free(self) -> int:
        return self._disk_usage(self._folder)[2]

    def release(self) -> None:
        self.is_released = True
        with suppress(OSError):
            self._path.unlink()

    def restore(self) -> bool:
        """Take the reserve again if that leaves as much free, and return whether the disk has that room."""
        if has_room := self.free >= 2 * self.size:
            self.is_released = False
            self._take()
        return has_room

    def close(self) -> None:
        """Take back as much as there is, before another program does."""
        if self.is_released:
            self._take()

    def _take(self) -> None:
        with suppress(OSError):  # Random bytes take their room on a file system that compresses, too.
            self._path.write_bytes(os.urandom(min(self.size, self.free)))
