"""Run a broker's storage jobs in a thread, so that no wait for the disk stalls a timer."""

from collections.abc import Callable

from pubsub_udp.broker.log.storage import Result, StorageBackend, StorageQueue
from pubsub_udp.clock import monotonic
from pubsub_udp.runtime.event_loop import Event, EventLoop


class StorageWorker:
    def __init__(self, loop: EventLoop, storage: StorageBackend, disk: StorageQueue) -> None:
        self.on_done: Callable[[], None] = lambda: None
        self._storage = storage
        self._disk = disk
        self._loop = loop
        self._finished: Event | None = None

    def start_job(self) -> None:
        """Start the next job, if there is one and none is running."""
        if self._disk.has_job(monotonic()):
            job, self._finished = self._disk.take_job(monotonic()), self._loop.event()
            self._loop.start_thread(lambda: self._storage.run(job), self._finish)

    async def finish(self) -> None:
        """Write what is left, unless the disk refuses. After this no thread uses the store."""
        self.on_done = lambda: None
        self.start_job()
        while self._finished is not None:
            await self._finished.wait()
            self.start_job()

    def _finish(self, unwrap: Callable[[], Result]) -> None:
        finished, self._finished = self._finished, None
        if finished is not None:
            finished.set()
        self._disk.finish_job(unwrap(), monotonic())
        self.on_done()
