"""Runs one test with the client of trio, of asyncio, and the blocking one.

A test is an async function that takes `api`, and `broker` if it wants one running. It waits and starts tasks
through anyio, which works on both loops. The blocking client is called from trio's worker threads.
"""

import asyncio
import inspect
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial, wraps

import anyio
import pytest
import trio

import pubsub_udp
from pubsub_udp import aio, blocking
from pubsub_udp.runtime.trio.event_loop_thread import open_loop_thread
from pubsub_udp.runtime.trio.relay import open_relay
from pubsub_udp.sim.faults import Faults
from tests.processes import PATIENCE

in_thread = partial(trio.to_thread.run_sync, abandon_on_cancel=True)


class Trio:
    backend = "trio"
    Broker, connect = pubsub_udp.Broker, pubsub_udp.connect
    Full = Empty = trio.WouldBlock

    @asynccontextmanager
    async def serving(self, client, name, handler):
        async with trio.open_nursery() as nursery:
            await nursery.start(client.serve, name, handler)
            yield
            nursery.cancel_scope.cancel()


class Asyncio:
    backend = "asyncio"
    Broker, connect = aio.Broker, aio.connect
    Full, Empty = asyncio.QueueFull, asyncio.QueueEmpty

    @asynccontextmanager
    async def serving(self, client, name, handler):
        task = await client.start_serving(name, handler)
        yield
        task.cancel()
        await asyncio.wait([task])


class Blocking(Trio):
    def connect(self, *arguments, **options):
        return Awaited(blocking.connect(*arguments, **options))

    @asynccontextmanager
    async def serving(self, client, name, handler):
        token = trio.lowlevel.current_trio_token()
        with await client.serve(name, partial(trio.from_thread.run, handler, trio_token=token)):
            yield


class Awaited:
    """Gives an object of the blocking client the calls of its async counterpart."""

    def __init__(self, wrapped):
        self._wrapped = wrapped

    @classmethod
    def of(cls, value):
        return cls(value) if isinstance(value, blocking.Client | blocking.Subscription) else value

    def __getattr__(self, name):
        member = getattr(self._wrapped, name)

        async def call(*arguments, **options):
            return self.of(await in_thread(partial(member, *arguments, **options)))

        return call if inspect.iscoroutinefunction(getattr(pubsub_udp.Client, name, None)) else member

    async def aclose(self):
        await in_thread(self._wrapped.close)

    async def __aenter__(self):
        return self.of(await in_thread(self._wrapped.__enter__))

    async def __aexit__(self, *exception):
        with trio.CancelScope(shield=True):
            return await in_thread(self._wrapped.__exit__, *exception)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if (message := await in_thread(next, self._wrapped, None)) is None:
            raise StopAsyncIteration
        return message


def _with(*apis):
    def decorate(test):
        parameters = dict(inspect.signature(test).parameters)
        needs_broker = parameters.pop("broker", None)

        async def run(api, fixtures):
            with anyio.fail_after(PATIENCE):  # only so that a broken test does not hang
                async with AsyncExitStack() as stack:
                    if needs_broker:
                        fixtures["broker"] = await stack.enter_async_context(api.Broker("127.0.0.1:0"))
                    await test(api=api, **fixtures)

        @wraps(test)
        def plain(api, **fixtures):
            anyio.run(run, api, fixtures, backend=api.backend)

        plain.__signature__ = inspect.Signature(list(parameters.values()))
        return pytest.mark.parametrize("api", apis, ids=lambda api: type(api).__name__.lower())(plain)

    return decorate


every_client = _with(Trio(), Asyncio(), Blocking())
both_loops = _with(Trio(), Asyncio())


@contextmanager
def relay_to(address):
    """Yields a relay that can be cut. It needs trio, and so has a thread of its own."""
    with open_loop_thread(partial(open_relay, "127.0.0.1:0", address, Faults())) as thread:
        yield thread.value


async def until(condition):
    while not condition():
        await anyio.sleep(0.005)


async def take(subscription, count):
    return [(await anext(subscription)).payload for _ in range(count)]
