"""Run a command's handler for each request."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

from pubsub_udp.client.checks import Payload, as_body
from pubsub_udp.client.server import TOO_LATE, Call
from pubsub_udp.clock import monotonic
from pubsub_udp.errors import Closed, RequestFailed
from pubsub_udp.runtime.client_runner import ClientRunner
from pubsub_udp.wire.control import Code

log = logging.getLogger("pubsub_udp")

MAX_REASON = 4096  # characters

Handler = Callable[[bytes], Awaitable[Payload | None]]
Slots = AbstractAsyncContextManager[None]  # It limits how many requests run at once.


async def serve(
    runner: ClientRunner,
    name: str,
    handler: Handler,
    slots: Slots,
    on_started: Callable[[], object],
) -> None:
    """Serve a command. Each request waits for a slot, and starts only if its caller is still waiting."""
    await runner.check_before_call()
    server = runner.node.windowed("commands").server
    pending = server.offer(name, monotonic())
    offer = server.offers[name]
    try:
        await runner.succeed(pending, name)
        on_started()
        async with runner.loop.background_tasks() as start_task:
            while not runner.failure:
                while offer.calls:
                    start_task(partial(_answer, runner, name, handler, slots, offer.calls.popleft()))
                await runner.changed(offer)
        if not isinstance(runner.failure, Closed):
            runner.check()
    finally:
        server.withdraw(name, monotonic())
        runner.driver.wake()


async def _answer(runner: ClientRunner, name: str, handler: Handler, slots: Slots, call: Call) -> None:
    code, body = Code.FAILED, b"its server stopped while running it"
    try:
        async with slots:
            if call.is_late(monotonic()):
                body = TOO_LATE
                return
            reply = await handler(call.argument)
        code, body = Code.OK, as_body(b"" if reply is None else reply, "reply")
    except Exception as error:
        reason = str(error) if isinstance(error, RequestFailed) else f"{type(error).__name__}: {error}"
        body = reason[:MAX_REASON].encode(errors="replace")
        log.warning("a request for %r failed: %s", name, reason)
    finally:
        call.reply(code, body, monotonic())
        runner.driver.wake()
