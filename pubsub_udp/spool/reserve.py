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
        total, _, free = machine.disk_usage(folder)
        self.size = min(LARGEST_RESERVE, total // DISK_SHARE)
        self.is_released = False
        if free < self.size // 2:  # Opening the database needs some room too.
            self.release()
        elif not (folder / RESERVE).exists():
            self.is_released = not self.restore()

    def release(self) -> None:
        self.is_released = True
        with suppress(OSError):
            (self._folder / RESERVE).unlink()

    def restore(self) -> bool:
        """Take the reserve again if that leaves as much free, and return whether the disk has that room."""
        if self._disk_usage(self._folder)[2] < 2 * self.size:
            return False
        self.is_released = False
        try:  # Random bytes take their room on a file system that compresses, too.
            (self._folder / RESERVE).write_bytes(os.urandom(self.size))
        except OSError:
            self.release()
            self.is_released = False  # The disk has room, so a quota or a limit on files forbids just this.
        return True
