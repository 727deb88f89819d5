"""Run a command's handler for each request."""

import logging
from collections.abc import Awaitable, Callable

import trio

from pubsub_udp.client.checks import Payload, as_body
from pubsub_udp.client.server import TOO_LATE, Call
from pubsub_udp.clock import monotonic
from pubsub_udp.errors import Closed, RequestFailed
from pubsub_udp.runtime.trio.client_runner import ClientRunner
from pubsub_udp.wire.control import Code

log = logging.getLogger("pubsub_udp")

MAX_REASON = 4096  # characters

Handler = Callable[[bytes], Awaitable[Payload | None]]


async def serve(
    runner: ClientRunner,
    name: str,
    handler: Handler,
    slots: trio.CapacityLimiter,
    task_status: trio.TaskStatus[None],
) -> None:
    """Serve a command. Each request waits for a slot, and starts only if its caller is still waiting."""
    await runner.check_before_call()
    server = runner.node.windowed("commands").server
    pending = server.offer(name, monotonic())
    offer = server.offers[name]
    try:
        await runner.succeed(pending, name)
        task_status.started()
        async with trio.open_nursery() as nursery:
            while not runner.failure:
                while offer.calls:
                    nursery.start_soon(_answer, runner, name, handler, slots, offer.calls.popleft())
                await runner.changed(offer)
            nursery.cancel_scope.cancel()
        if not isinstance(runner.failure, Closed):
            runner.check()
    finally:
        server.withdraw(name, monotonic())
        runner.driver.wake()


async def _answer(
    runner: ClientRunner, name: str, handler: Handler, slots: trio.CapacityLimiter, call: Call
) -> None:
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
