"""The broker keeps a durable subscription while its client is away. This module reports what is consumed."""

import logging
from collections.abc import Callable
from typing import Final

from pubsub_udp.client.consumer import Consumer
from pubsub_udp.client.groups.consumer import GroupConsumer
from pubsub_udp.client.message import Gap, Message
from pubsub_udp.client.requests import PendingRequest
from pubsub_udp.client.subscriber import SubscriptionState
from pubsub_udp.clock import monotonic
from pubsub_udp.runtime.client_runner import ClientRunner
from pubsub_udp.runtime.subscription import BaseSubscription

log = logging.getLogger("pubsub_udp")

LAST_REPORT_WAIT: Final = 2.0


async def report_consumed(runner: ClientRunner, consumer: Consumer | GroupConsumer) -> None:
    """Wait until the broker has all that a consumer has to report as it leaves."""
    consumer.leave(monotonic())
    runner.driver.wake()
    while consumer.request:
        await runner.outcome(consumer.request)


class BaseDurableSubscription(BaseSubscription):
    """A message counts as consumed when the next is asked for, or the subscription is closed cleanly.

    This serves groups too. With `ack="manual"`, only `message.ack` consumes a message.
    Each event loop puts this class before its own subscription.
    """

    def __init__(
        self, runner: ClientRunner, subscribed: SubscriptionState, on_gap: Callable[[Gap], object]
    ) -> None:
        super().__init__(runner, subscribed, on_gap)
        self._is_waking = False
        self._reader: object = None  # This task took the last message.
        self._watches_reader = isinstance(subscribed.consumer, GroupConsumer)
        runner.closers[self._inbox] = self._finish
        if isinstance(subscribed.consumer, GroupConsumer):
            subscribed.consumer.inbox.on_settled = self._wake_from_any_thread

    def _wake_from_any_thread(self) -> None:
        """Have an acknowledgement sent."""
        if self._closed or self._runner.failure:
            log.warning("a message was acknowledged after its subscription had ended, and will come again")
        elif not self._is_waking:
            self._is_waking = True
            self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._is_waking = False
        self._runner.driver.wake()

    @property
    def _consumer(self) -> Consumer | GroupConsumer:
        assert self._subscribed.consumer
        return self._subscribed.consumer

    async def __anext__(self) -> Message:
        # A call that is cancelled before it begins does not consume the message that was taken last.
        await self._loop.checkpoint_if_cancelled()
        self._mark_consumed()
        return self._mark_taken(await super().__anext__())

    def receive_nowait(self) -> Message:
        self._mark_consumed()
        return super().receive_nowait()

    def _hand_over_ready(self, thread: int) -> None:
        """Take nothing, since taking a message consumes the one before it."""

    def _read_ahead(self) -> Message:
        return self._mark_taken(super()._read_ahead())

    async def aclose(self) -> None:
        """Close once the broker has stored how far this was consumed. The subscription itself stays there."""
        self._finish()
        try:
            if not self._closed and not self._runner.failure:
                await report_consumed(self._runner, self._consumer)
        except BaseException:
            await self._abandon()
            raise
        await super().aclose()

    async def __aexit__(self, *exception: object) -> None:
        await (self.aclose() if exception[0] is None else self._abandon())

    async def _abandon(self) -> None:
        """Close without consuming the last message, which will come again.

        Report those before it, even after a cancellation.
        """
        if not self._closed and not self._runner.failure:
            self._close_nowait()
            await self._loop.run_shielded(self._last_report)

    async def _last_report(self) -> None:
        runner = self._runner
        with self._loop.move_on_after(LAST_REPORT_WAIT):
            while self._consumer.request and runner.node.is_connected and not runner.failure:
                await runner.changed(self._consumer.request)

    async def _wait(self) -> None:
        self._mark_consumed()  # This includes the gaps and repeats that have come since.
        await super()._wait()

    def _mark_taken(self, message: Message) -> Message:
        self._consumer.on_taken(message)
        if self._watches_reader:
            self._reader = self._loop.current_task()
        self._runner.driver.wake()
        return message

    def _finish(self) -> None:
        """Consume the last message as the block ends, unless a group's task may not have finished it."""
        reader = self._reader
        if self._handed_over:  # Ctrl-C has kept the last message from the application.
            return
        if reader is None or reader is self._loop.current_task() or self._loop.has_returned(reader):
            self._mark_consumed()

    def _close_nowait(self) -> PendingRequest:
        self._runner.closers.pop(self._inbox, None)
        return super()._close_nowait()

    def _mark_consumed(self) -> None:
        if not self._closed and not self._runner.failure:
            self._report_gaps()
            self._consumer.on_done(monotonic())
            self._runner.driver.wake()
