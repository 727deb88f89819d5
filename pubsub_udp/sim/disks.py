"""A disk that takes virtual time, can fail, and outlives its broker."""

from random import Random

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.journal.disk import Changes, Job, Result
from pubsub_udp.broker.journal.memory import MemoryShelf
from pubsub_udp.sim.network import Host, Network


class SimulatedDisk:
    def __init__(self, random: Random, latency: float = 0.002) -> None:
        self.shelf = MemoryShelf()
        self.problem: str | None = None
        self.is_short = False
        self.latency = latency
        self._random = random

    def connect(self, broker: BrokerCore, host: Host, network: Network) -> None:
        """A crash may come before a job is written, or after that but before the broker hears of it."""
        assert broker.journal
        disk = broker.journal.disk

        def write(job: Job) -> None:
            if network.is_alive(host):
                result = self.shelf.run(Job(Changes(), job.reads) if self.problem else job)
                result = result._replace(problem=self.problem or result.problem, is_short=self.is_short)
                network.at(network.now + self.latency / 2, lambda: finish(result))

        def finish(result: Result) -> None:
            disk.finish_job(result, network.now)
            network.wake(host)

        def start_job() -> None:
            if disk.has_job(network.now):
                job = disk.take_job()
                network.at(network.now + self._random.uniform(0, self.latency), lambda: write(job))

        host.after_poll = start_job
