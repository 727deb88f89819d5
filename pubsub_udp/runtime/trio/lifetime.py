"""These context managers hold tasks while a block runs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from pubsub_udp.errors import Refused
from pubsub_udp.runtime.event_loop import StartTask, Task


@asynccontextmanager
async def plain_nursery(one_cause: type[Exception] = Refused) -> AsyncIterator[trio.Nursery]:
    """Open a nursery that raises a lone exception as itself, so that a plain `except` catches it.

    It does the same with the first of several that are all `one_cause`, since every task that uses a client
    raises when the client stops.
    """
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1 and not all(isinstance(each, one_cause) for each in group.exceptions):
            raise
        error = group.exceptions[0]
    else:
        return
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context


@asynccontextmanager
async def background_tasks() -> AsyncIterator[StartTask]:
    """Yield a function that starts tasks. They run until the block ends, even through its clean-up."""
    scopes: set[trio.CancelScope] = set()

    async def run(task: Task, scope: trio.CancelScope) -> None:
        with scope:
            await task()
        scopes.remove(scope)

    def start(task: Task) -> None:
        scopes.add(scope := trio.CancelScope(shield=True))
        nursery.start_soon(run, task, scope)

    async with plain_nursery() as nursery:
        try:
            yield start
        finally:
            for scope in scopes:
                scope.cancel()


@asynccontextmanager
async def in_background(task: Task) -> AsyncIterator[None]:
    """Run `task` until the block ends, even through a cancelled block's clean-up."""
    async with background_tasks() as start:
        start(task)
        yield
