"""A load test creates its topics first, so that it works on a strict broker, and drops them afterwards."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Final

import trio

from pubsub_udp import Client, InvalidArgument, NoSuchTopic, NotPermitted, PubSubError
from pubsub_udp.cli.load.plan import Plan
from pubsub_udp.cli.running import say
from pubsub_udp.runtime.trio.lifetime import plain_nursery

AT_ONCE: Final = 32
DROP_WAIT: Final = 2.0  # This is shorter than the time-out, since Ctrl-C has to wait for it.


@asynccontextmanager
async def own_topics(client: Client, plan: Plan) -> AsyncIterator[None]:
    asked: list[str] = []  # A request that is cancelled may still have its effect.
    made: set[str] = set()

    async def create(name: str) -> None:
        asked.append(name)
        await client.create_topic(name)
        made.add(name)

    async def drop(name: str) -> None:
        with trio.move_on_after(DROP_WAIT):
            with suppress(NoSuchTopic):
                await client.drop_topic(name)
            made.discard(name)
            return
        raise PubSubError("the broker does not answer")

    failed = False
    try:
        await _for_each(plan.topic_names(), create)
        yield
    except Exception:
        failed = True  # Its error is to be the only line.
        raise
    finally:
        with trio.CancelScope(shield=True):
            try:
                await _for_each(asked, drop)
            except PubSubError as error:
                if made and not failed:
                    say(f"left {len(made):,} topic(s) under {plan.root}/: {_failure_reason(error)}")


def _failure_reason(error: PubSubError) -> str:
    if isinstance(error, NotPermitted):
        return "dropping needs a key with the admin right"
    return "the classic dialect cannot drop" if isinstance(error, InvalidArgument) else str(error)


async def _for_each(names: list[str], request: Callable[[str], Awaitable[None]]) -> None:
    waiting = iter(names)

    async def work() -> None:
        for name in waiting:
            await request(name)

    async with plain_nursery(PubSubError) as nursery:
        for _ in range(AT_ONCE):
            nursery.start_soon(work)
