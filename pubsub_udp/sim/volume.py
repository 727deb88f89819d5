"""A `Volume` runs the real store on a simulated disk, which tests its checksums, clock and use of space.

The files are real, in a temporary folder. The disk's size, the clocks and the boots are simulated.
"""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

from pubsub_udp.broker.log.storage import Contents, Job, Result
from pubsub_udp.sim.disks import SimulatedDisk
from pubsub_udp.sim.network import Network
from pubsub_udp.store.machine import Machine
from pubsub_udp.store.schema import WAL_INDEX
from pubsub_udp.store.space import RESERVE
from pubsub_udp.store.sqlite import SqliteStorage

SIZE: Final = 8 << 20
DATE: Final = 1_800_000_000.0  # at the simulator's time zero


class Volume(SimulatedDisk):
    def __init__(self, network: Network, size: int = SIZE) -> None:
        super().__init__(network.new_random())
        self.size = size
        self.reserve = min(RESERVE, size // 4)
        self.taken = 0  # by other programs
        self.clock_error = 0.0  # by how much the wall clock is ahead
        self.boots = 0
        self.lowest_free = size  # the least free space that the store has ever left
        self.before_job: Callable[[Job], None] = lambda job: None
        self._network = network
        self._directory = TemporaryDirectory(prefix="pubsub-udp-")
        self.folder = Path(self._directory.name)
        self._store: SqliteStorage | None = None

    @property
    def free(self) -> int:
        return self.size - self.taken - sum(each.stat().st_size for each in self.folder.iterdir())

    def leave_free(self, size: int) -> None:
        """Let other programs take all of the disk but so many bytes."""
        self.taken = max(0, self.taken + self.free - size)

    def time(self) -> float:
        return DATE + self._network.now + self.clock_error

    def monotonic(self) -> float:
        return self._network.now

    def load(self) -> Contents:
        machine = Machine(self, f"boot {self.boots}", self._disk_usage, can_lose_power=False)
        self.storage = self._store = SqliteStorage(self.folder, machine)
        return super().load()

    def run(self, job: Job) -> Result:
        self.before_job(job)
        return super().run(job)

    def on_broker_gone(self, has_crashed: bool) -> None:
        """Close the store. After a crash the files are left as they were, with the write-ahead log."""
        files = {each: each.read_bytes() for each in self.folder.iterdir()} if has_crashed else {}
        if self._store:
            self._store.close()
            self._store = None
        if has_crashed:
            self.wipe()
            for path, content in files.items():
                if path.name != WAL_INDEX:  # SQLite makes it anew.
                    path.write_bytes(content)

    def close(self) -> None:
        self.on_broker_gone(has_crashed=False)
        self._directory.cleanup()

    def wipe(self) -> None:
        for each in self.folder.iterdir():
            each.unlink()

    def flip_bit(self, name: str, position: int, bit: int) -> None:
        with (self.folder / name).open("r+b") as file:
            file.seek(position)
            (byte,) = file.read(1)
            file.seek(position)
            file.write(bytes([byte ^ (1 << bit)]))

    def _disk_usage(self, _: Path) -> tuple[int, int, int]:
        free = self.free
        self.lowest_free = min(self.lowest_free, free)
        return self.size, self.size - free, max(0, free)
