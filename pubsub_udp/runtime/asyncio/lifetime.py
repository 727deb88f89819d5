"""These give asyncio the time-outs, shields and background tasks that the runtime needs.

`asyncio.TaskGroup` does not serve. It wraps errors in groups, and belongs to the task that entered it.
"""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any, Self

from pubsub_udp.runtime.event_loop import StartTask, Task

log = logging.getLogger("pubsub_udp")


class MoveOnAfter:
    """This is `asyncio.timeout` for a plain `with`. It ends the block quietly, as trio's does."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._timer: asyncio.TimerHandle | None = None
        self._has_expired = False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task, self._earlier_cancellations = task, task.cancelling()
        if self._seconds < math.inf:
            self._timer = task.get_loop().call_later(max(self._seconds, 0.0), self._expire)

    def _expire(self) -> None:
        self._has_expired = True
        self._task.cancel()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> bool:
        if self._timer:
            self._timer.cancel()
        is_ours_alone = self._has_expired and self._task.uncancel() <= self._earlier_cancellations
        return is_ours_alone and kind is asyncio.CancelledError


class BackgroundErrors:
    """This logs an error that no task was there to get, and raises it when the block ends.

    Cancelling the block, as trio does, could hit a task that has long handed the block on to another.
    """

    def __init__(self) -> None:
        self._first: BaseException | None = None

    def add(self, error: BaseException) -> None:
        log.error("stopped by an error: %s", error, exc_info=error)
        self._first = self._first or error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> None:
        if self._first and isinstance(error, Exception | None):  # A cancellation has to go on.
            raise self._first


async def wait_shielded(futures: Collection[asyncio.Future[Any]]) -> None:
    """Wait until all are done, and only then raise a cancellation that came meanwhile."""
    cancellation = None
    while pending := [each for each in futures if not each.done()]:
        try:
            await asyncio.wait(pending)
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation


def create_task(task: Task) -> asyncio.Task[None]:
    async def run() -> None:
        await task()

    return asyncio.create_task(run(), name="pubsub-udp")


@asynccontextmanager
async def background_tasks() -> AsyncIterator[StartTask]:
    running: set[asyncio.Task[None]] = set()

    def on_done(task: asyncio.Task[None]) -> None:
        running.remove(task)
        if not task.cancelled() and (error := task.exception()):
            errors.add(error)

    def start(task: Task) -> None:
        running.add(started := create_task(task))
        started.add_done_callback(on_done)

    with BackgroundErrors() as errors:
        try:
            yield start
        finally:
            for task in running:
                task.cancel()
            await wait_shielded(running)
