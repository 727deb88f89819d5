"""Starts a load test's processes, cues them, gathers their results, and sees that none is left."""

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

GOODBYE_WAIT: Final = 3.0

Result = dict[str, Any]


class _Member:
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
    def __init__(self, publishers: list[_Member], subscribers: list[_Member]) -> None:
        self._publishers = publishers
        self._subscribers = subscribers

    async def run(self) -> tuple[float, list[Result], list[Result]]:
        """The time of the start, and the publishers' and the subscribers' results."""
        published: list[Result] = []
        received: list[Result] = []

        async def lead() -> None:
            for member in self._publishers:
                await member.lines.send(start)
            await _gather(self._publishers, published)
            for member in self._subscribers:
                await member.lines.send(monotonic())

        start = monotonic()
        async with plain_nursery(PubSubError) as nursery:
            nursery.start_soon(lead)
            nursery.start_soon(_gather, self._subscribers, received)
        return start, published, received


@asynccontextmanager
async def ready_crew(plan: Plan, options: dict[str, Any]) -> AsyncIterator[WorkerPool]:
    """All are connected, and the subscribers subscribed."""
    titles = [f"pub-{number + 1}" for number in range(plan.publishers)]
    titles += [f"sub-{number + 1}" for number in range(plan.subscribers)]
    members: list[_Member] = []
    try:
        for place, title in enumerate(titles):
            members.append(_Member(title, await _spawn()))
            await members[-1].lines.send({"plan": plan, "place": place, "options": _own(options, title)})
        await _gather(members, [])
        yield WorkerPool(members[: plan.publishers], members[plan.publishers :])
    finally:
        with trio.CancelScope(shield=True):
            await _dismiss(members)


async def _gather(members: list[_Member], results: list[Result]) -> None:
    async def take(member: _Member) -> None:
        results.append(await member.answer())

    async with plain_nursery(PubSubError) as nursery:
        for member in members:
            nursery.start_soon(take, member)


async def _spawn() -> trio.Process:
    return await trio.lowlevel.open_process(
        [sys.executable, "-P", "-m", "pubsub_udp.cli.load.worker"],
        stdin=PIPE,
        stdout=PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # the same code as ours, from any folder
        start_new_session=True,  # a terminal's Ctrl-C would make one that is still importing print a trace
    )


def _own(options: dict[str, Any], title: str) -> dict[str, Any]:
    """Clients cannot share a name or a capture, and one last will is enough."""
    own = options | {"will_topic": None, "will_payload": None}
    if options["name"]:
        own["name"] = f"{options['name']}-{title}"
    if options["pcap"]:
        path = Path(options["pcap"])
        own["pcap"] = str(path.with_stem(f"{path.stem}-{title}"))
    return own


async def _dismiss(members: list[_Member]) -> None:
    """They get time to say goodbye, or the broker would keep their subscriptions for its grace period."""
    for member in members:
        await member.lines.hang_up()
    with trio.move_on_after(GOODBYE_WAIT):
        for member in members:
            await member.process.wait()
    for member in members:
        member.process.kill()
        await member.process.wait()
