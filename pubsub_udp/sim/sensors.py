"""A simulated sensor is a client with a real spool, in a folder, on a machine with simulated clocks.

The simulator has one monotonic clock for all hosts. A reboot changes the boot's id, and the spool must then
do without that clock, as it must on a real machine.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

from pubsub_udp.client.spool.options import SpoolOptions
from pubsub_udp.client.spool.publisher import Spool, SpooledPublisher
from pubsub_udp.sim.applications import SimulatedClient
from pubsub_udp.sim.network import Network
from pubsub_udp.sim.volume import DATE
from pubsub_udp.spool.reserve import RESERVE
from pubsub_udp.spool.sqlite import SqliteSpool
from pubsub_udp.store.machine import Machine

DISK_SIZE: Final = 1 << 20  # This only sizes the spool's reserve.
Files = dict[str, bytes]


class Sensor:
    client: SimulatedClient
    publisher: SpooledPublisher
    storage: SqliteSpool

    def __init__(
        self, network: Network, folder: Path, connect: Callable[..., SimulatedClient], **options: Any
    ) -> None:
        """`connect` makes a client from the keyword `spool` and those that `start` is given."""
        self.folder = folder
        self.options = SpoolOptions(**options)
        self.clock_error = 0.0  # by how much the wall clock is ahead
        self.boots = 0
        self.is_running = False
        self._network = network
        self._connect = connect

    def time(self) -> float:
        return DATE + self._network.now + self.clock_error

    def monotonic(self) -> float:
        return self._network.now

    def start(self, **settings: Any) -> None:
        machine = Machine(
            self, f"boot {self.boots}", lambda _: (DISK_SIZE, 0, DISK_SIZE), can_lose_power=False
        )
        self.storage = SqliteSpool(self.folder, machine)
        spool = Spool(self.storage, self.options, machine.boot_id, self.time, self._network.now)
        try:
            self.client = self._connect(spool=spool, **settings)
        except BaseException:
            self.storage.close()
            raise
        publisher = self.client.node.publisher
        assert isinstance(publisher, SpooledPublisher)
        self.publisher, self.is_running = publisher, True

    def publish(self, topic: str, payload: bytes, attributes: Any = None, **options: Any) -> bool:
        self._network.wake(self.client.host)
        return self.publisher.publish(topic, payload, attributes, self._network.now, **options)

    def stop(self) -> None:
        """Say goodbye to the broker, and close the spool."""
        self.client.close()
        self.storage.close()
        self.is_running = False

    def kill(self) -> None:
        """End the process, and leave the files as they are, with the write-ahead log."""
        self._network.kill(self.client.host)
        files = self.files()
        self.storage.close()
        self.restore(files)
        self.is_running = False

    def reboot(self, clock_error: float = 0.0) -> None:
        if self.is_running:
            self.kill()
        self.boots += 1
        self.clock_error = clock_error

    def files(self) -> Files:
        """Return what is on the disk. Restoring that later is what a power cut may do."""
        names = [each for each in self.folder.iterdir() if not each.name.endswith(("-shm", RESERVE))]
        return {each.name: each.read_bytes() for each in names}

    def restore(self, files: Files) -> None:
        shutil.rmtree(self.folder)
        self.folder.mkdir()
        for name, content in files.items():
            (self.folder / name).write_bytes(content)
