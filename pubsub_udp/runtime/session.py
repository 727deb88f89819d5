"""A client's session lasts as long as its block, and ends so that nothing is lost in silence.

Leaving the block normally waits until all is confirmed. A client that was opened without waiting for a broker
does not fail for want of one: it logs what it has to drop. However the block ends, the broker is told.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Final

from pubsub_udp.client.checks import Payload, as_bytes
from pubsub_udp.client.consumer import Consumer
from pubsub_udp.client.groups.consumer import GroupConsumer
from pubsub_udp.client.outcomes import explain
from pubsub_udp.clock import monotonic
from pubsub_udp.errors import BrokerUnreachable, Unavailable, Unconfirmed
from pubsub_udp.runtime.client_runner import ClientRunner
from pubsub_udp.runtime.durable import report_consumed
from pubsub_udp.wire.control import Code, Outcome

log = logging.getLogger("pubsub_udp")

CLOSE_WAIT: Final = 2.0


@asynccontextmanager
async def open_session(
    runner: ClientRunner, needs_broker: bool, drain_spool: Callable[[ClientRunner], Awaitable[None]] | None
) -> AsyncIterator[None]:
    """`drain_spool` takes the place of the wait for confirmation, since a spool drops nothing at the end."""
    failed = False
    try:
        runner.update_state()
        async with runner.driver.running(runner.on_driver_error):
            if needs_broker:
                await runner.connected(runner.timeout)
            try:
                yield
            except BaseException:
                if not (needs_broker or drain_spool):  # The block's own error does not tell of a backlog.
                    _log_backlog(runner)
                raise
            if runner.is_inherited:
                return
            if drain_spool:
                await drain_spool(runner)
            if drain_spool or await _confirm_all(runner, needs_broker):
                await _report_all_consumed(runner, needs_broker)
    except Exception:
        failed = True
        raise
    finally:
        if not runner.is_inherited:  # A forked child's CLOSE would end its parent's session.
            await runner.loop.run_shielded(partial(_close, runner, failed))


async def leave_will(runner: ClientRunner, topic: str, payload: Payload, wait: bool) -> None:
    """Register a last will. Without `wait` that happens on connecting, and a refusal goes to the log."""

    def log_refusal(outcome: Outcome, now: float) -> None:
        if outcome.code != Code.OK:
            log.warning("the last will was refused: %s", explain(outcome, topic))

    pending = runner.node.windowed("last will").leave_will(topic, as_bytes(payload), monotonic())
    if wait:
        await runner.succeed(pending, topic)
    else:
        pending.on_outcome = log_refusal
        runner.driver.wake()


async def _confirm_all(runner: ClientRunner, needs_broker: bool) -> bool:
    """Wait until all is confirmed. Return False if there is no broker, and the client may do without."""
    node = runner.node
    while not node.publisher.is_settled:  # Other tasks may publish while this one waits.
        mark = node.publisher.mark()
        try:
            await runner.confirmed(mark)
        except Unconfirmed as error:
            if needs_broker or mark.failures or runner.failure or node.unavailability.reason(monotonic()):
                raise
            _log_dropped(error)
            return False
        except BaseException:
            if not needs_broker:
                _log_backlog(runner)
            raise
    return True


def _log_backlog(runner: ClientRunner) -> None:
    publisher = runner.node.publisher
    if publisher.busy and not runner.is_inherited:
        _log_dropped(publisher.give_up(publisher.mark(), "the block was cut short"))


def _log_dropped(error: Unconfirmed) -> None:
    log.warning("the client is closing, and drops what it has queued: %s", error)


async def _report_all_consumed(runner: ClientRunner, needs_broker: bool) -> None:
    try:
        for finish in list(runner.closers.values()):
            finish()
        for consumer in _consumers(runner):
            await report_consumed(runner, consumer)
    except BrokerUnreachable as error:
        if needs_broker or isinstance(error, Unavailable):
            raise
        log.warning("the last messages that were consumed may come again: %s", error)


async def _close(runner: ClientRunner, failed: bool) -> None:
    """Close the session, also after Ctrl-C, which saves the broker a wait of three keep-alives."""
    node, driver = runner.node, runner.driver
    for consumer in _consumers(runner):
        consumer.leave(monotonic())
    try:
        with runner.loop.move_on_after(CLOSE_WAIT):
            await driver.run(
                lambda: not node.is_connected or not any(each.request for each in _consumers(runner))
            )
    finally:
        runner.stop()
    node.unthrottle()
    driver.send_now()  # The last replies and requests leave before the CLOSE cuts them off.
    node.close(monotonic(), failed)
    with runner.loop.move_on_after(CLOSE_WAIT):
        await driver.run(lambda: node.is_closed)


def _consumers(runner: ClientRunner) -> list[Consumer | GroupConsumer]:
    return [each.consumer for each in runner.node.subscriber.subscriptions.values() if each.consumer]
