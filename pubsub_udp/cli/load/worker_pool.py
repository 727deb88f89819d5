"""The pool starts a load test's processes, signals them, gathers their results, and leaves none running."""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from subprocess import PIPE
from time import monotonic
from typing import Any, Final

import trio

from pubsub_udp import PubSubError
from pubsub_udp.cli.load.lines import Lines
from pubsub_udp.cli.load.plan import Plan
from pubsub_udp.runtime.trio.lifetime import plain_nursery

EXIT_WAIT: Final = 3.0

Result = dict[str, Any]


class _WorkerProcess:
    def __init__(self, title: str, process: trio.Process) -> None:
        assert process.stdin and process.stdout
        self.title = title
        self.process = process
        self.lines = Lines(process.stdin, process.stdout)

    async def answer(self) -> Result:
        try:
            result: Result = await self.lines.receive()
        except EOFError:
            status = await self.process.wait()
            ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise PubSubError(f"the process {self.title} {ending} before it was done") from None
        if "error" in result:
            raise PubSubError(f"{self.title}: {result['error']}")
        return result


class WorkerPool:
    def __init__(self, publishers: list[_WorkerProcess], subscribers: list[_WorkerProcess]) -> None:
        self._publishers = publishers
        self._subscribers = subscribers

    async def run(self) -> tuple[float, list[Result], list[Result]]:
        """Run the test. Return the time of the start, and the publishers' and the subscribers' results."""
        published: list[Result] = []
        received: list[Result] = []

        async def lead() -> None:
            for worker in self._publishers:
                await worker.lines.send(start)
            await _gather(self._publishers, published)
            for worker in self._subscribers:
                await worker.lines.send(monotonic())

        start = monotonic()
        async with plain_nursery(PubSubError) as nursery:
            nursery.start_soon(lead)
            nursery.start_soon(_gather, self._subscribers, received)
        return start, published, received


@asynccontextmanager
async def open_worker_pool(plan: Plan, options: dict[str, Any]) -> AsyncIterator[WorkerPool]:
    """Start the workers, and yield once all are connected and the subscribers have subscribed."""
    titles = [f"pub-{number + 1}" for number in range(plan.publishers)]
    titles += [f"sub-{number + 1}" for number in range(plan.subscribers)]
    workers: list[_WorkerProcess] = []
    try:
        for position, title in enumerate(titles):
            workers.append(_WorkerProcess(title, await _spawn()))
            await workers[-1].lines.send(
                {"plan": plan, "position": position, "options": _options_for(options, title)}
            )
        await _gather(workers, [])
        yield WorkerPool(workers[: plan.publishers], workers[plan.publishers :])
    finally:
        with trio.CancelScope(shield=True):
            await _stop_workers(workers)


async def _gather(workers: list[_WorkerProcess], results: list[Result]) -> None:
    async def take(worker: _WorkerProcess) -> None:
        results.append(await worker.answer())

    async with plain_nursery(PubSubError) as nursery:
        for worker in workers:
            nursery.start_soon(take, worker)


async def _spawn() -> trio.Process:
    return await trio.lowlevel.open_process(
        [sys.executable, "-P", "-m", "pubsub_udp.cli.load.worker"],
        stdin=PIPE,
        stdout=PIPE,
        # The worker runs the same code as we do, from any folder.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        # A terminal's Ctrl-C would make a worker that is still importing print a trace.
        start_new_session=True,
    )


def _options_for(options: dict[str, Any], title: str) -> dict[str, Any]:
    """Return one worker's options. Clients cannot share a name or a capture, and one last will is enough."""
    own = options | {"will_topic": None, "will_payload": None}
    if options["name"]:
        own["name"] = f"{options['name']}-{title}"
    if options["pcap"]:
        path = Path(options["pcap"])
        own["pcap"] = str(path.with_stem(f"{path.stem}-{title}"))
    return own


async def _stop_workers(workers: list[_WorkerProcess]) -> None:
    """Stop the workers.

    They get time to close their sessions, or the broker would keep their subscriptions for its grace period.
    """
    for worker in workers:
        await worker.lines.hang_up()
    with trio.move_on_after(EXIT_WAIT):
        for worker in workers:
            await worker.process.wait()
    for worker in workers:
        worker.process.kill()
        await worker.process.wait()
