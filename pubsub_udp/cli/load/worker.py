"""A worker is one process of a load test. It talks to `worker_pool.py` in lines of JSON.

It is given its task, says that it is ready, waits for one signal, and gives its result or an error. A
publisher's signal is the start; a subscriber's is that all is confirmed. It stops when its input ends, which
happens however its parent dies.
"""

import sys
from contextlib import suppress
from functools import partial
from typing import Any

import trio

from pubsub_udp import PubSubError, connect
from pubsub_udp.cli.load.lines import Lines
from pubsub_udp.cli.load.plan import Plan
from pubsub_udp.cli.load.roles import publish_share, receive_all
from pubsub_udp.cli.running import run
from pubsub_udp.cli.stdio import STDIN, STDOUT
from pubsub_udp.runtime.trio.lifetime import in_background


class Worker:
    def __init__(self) -> None:
        self._parent = Lines(trio.lowlevel.FdStream(STDOUT), trio.lowlevel.FdStream(STDIN))
        self._signalled = trio.Event()
        self._signal_time = 0.0

    async def serve(self) -> None:
        task = await self._parent.receive()
        with trio.CancelScope() as scope:
            async with in_background(partial(self._listen, scope)):
                try:
                    answer = await self._work(Plan(*task["plan"]), task["position"], task["options"])
                except* PubSubError as errors:
                    answer = {"error": str(errors.exceptions[0])}
                await self._parent.send(answer)

    async def _listen(self, scope: trio.CancelScope) -> None:
        with suppress(EOFError):
            while True:
                self._signal_time = await self._parent.receive()
                self._signalled.set()
        scope.cancel()

    async def _work(self, plan: Plan, position: int, options: dict[str, Any]) -> dict[str, Any]:
        async with connect(**options) as client:
            if position < plan.publishers:
                await self._parent.send({})
                await self._signalled.wait()
                return await publish_share(client, plan, position, self._signal_time)
            reasons: set[str] = set()
            subscription = await client.subscribe(
                plan.topic_names() if plan.is_classic else f"{plan.root}/+",
                overflow=plan.overflow,
                on_gap=lambda gap: reasons.add(gap.reason),
            )
            await self._parent.send({})
            result = await receive_all(subscription, plan, self._signalled.is_set, options["timeout"])
            return result | {"gap_reasons": list(reasons)}


async def _main() -> None:
    with suppress(EOFError):
        await Worker().serve()


if __name__ == "__main__":
    sys.exit(run(_main, verbose=False))
