"""Simulated disks take virtual time, can fail, and outlive their brokers."""

from random import Random

from pubsub_udp.broker.log.memory_storage import MemoryStorage
from pubsub_udp.broker.log.storage import Changes, Contents, Job, Result, StorageBackend
from pubsub_udp.node.broker_node import BrokerNode
from pubsub_udp.sim.network import Host, Network


class SimulatedDisk:
    """This disk keeps its broker's logs in memory. `volume.py` has one that runs the real store."""

    def __init__(self, random: Random, latency: float = 0.002) -> None:
        self.storage: StorageBackend = MemoryStorage()
        self.problem: str | None = None  # If set, every write fails with this.
        self.cursors: dict[tuple[str, int], int | None] = {}  # as they were written
        self.latency = latency
        self._random = random

    def load(self) -> Contents:
        """Return what a broker finds when it starts."""
        return self.storage.load()

    def on_broker_gone(self, has_crashed: bool) -> None:
        """Do nothing, since memory has no files to leave behind."""

    def connect(self, broker: BrokerNode, host: Host, network: Network) -> None:
        """Run the broker's storage jobs.

        A crash may come before a job is written, or after that but before the broker hears of it.
        """
        disk = broker.core.log.storage

        def write(job: Job) -> None:
            if network.is_alive(host):
                result = self.run(job)
                network.at(network.now + self.latency / 2, lambda: finish(result))

        def finish(result: Result) -> None:
            disk.finish_job(result, network.now)
            network.wake(host)

        def start_job() -> None:
            if disk.has_job(network.now):
                job = disk.take_job(network.now)
                network.at(network.now + self._random.uniform(0, self.latency), lambda: write(job))

        host.after_poll = start_job

    def run(self, job: Job) -> Result:
        if self.problem:
            return self.storage.run(Job(Changes(), job.reads))._replace(problem=self.problem)
        result = self.storage.run(job)
        if not result.problem:
            self.cursors |= job.changes.cursors
        return result
