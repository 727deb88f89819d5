"""`Client.subscribe` returns this async iterator."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

from pubsub_udp.client.message import Gap, Message
from pubsub_udp.client.requests import PendingRequest
from pubsub_udp.client.subscriber import SubscriptionState
from pubsub_udp.clock import awake_time, monotonic
from pubsub_udp.errors import Closed
from pubsub_udp.runtime.client_runner import YIELD_INTERVAL, ClientRunner

log = logging.getLogger("pubsub_udp")


def log_gap(gap: Gap) -> None:
    log.warning("%s", gap)


class BaseSubscription(ABC):
    """This yields messages in order. Iteration ends when the subscription or its client is closed."""

    def __init__(
        self, runner: ClientRunner, subscribed: SubscriptionState, on_gap: Callable[[Gap], object]
    ) -> None:
        self._runner = runner
        self._loop = runner.loop
        self._subscribed = subscribed
        self._inbox = subscribed.inbox
        self._on_gap = on_gap
        self._yield_at = 0.0
        self._checked_until = 0.0  # Until this time, no further check for expired messages is needed.
        self._closed = False
        runner.callbacks[self._inbox] = self._report_gaps

    @property
    def missed(self) -> int:
        """Return how many messages are known to have been missed."""
        return self._inbox.missed

    def __aiter__(self) -> Self:
        return self

    @abstractmethod
    async def __anext__(self) -> Message:
        """Take a message that is ready, or else await `_next_batch`. Let other tasks run at `_yield_at`."""

    async def _next_batch(self) -> Message:
        """Wait for messages, and return the first. Nothing is taken before the last wait has ended."""
        while not self._advance():
            if self._closed or isinstance(self._runner.failure, Closed):
                raise StopAsyncIteration
            if self._subscribed.failure:
                raise self._subscribed.failure
            await self._wait()
            self._yield_at = awake_time() + YIELD_INTERVAL
        return next(self._inbox.ready)

    def receive_nowait(self) -> Message:
        """Return the next message if one has arrived.

        Otherwise raise `trio.WouldBlock` or `asyncio.QueueEmpty`, or why no more will come.
        """
        try:
            return self._read_ahead()
        except self._loop.empty_error:
            pass
        if self._closed:
            raise Closed("the subscription is closed")
        self._runner.check()
        raise self._subscribed.failure or self._loop.empty_error

    def _read_ahead(self) -> Message:
        """Take a message that has arrived. A durable subscription's earlier ones stay unconsumed."""
        if (self._inbox.ready_count and monotonic() < self._checked_until) or self._advance():
            return next(self._inbox.ready)
        raise self._loop.empty_error

    async def aclose(self) -> None:
        """Unsubscribe, and discard what was not taken. Wait for the broker only while it is connected.

        This closes the subscription even when it is cancelled.
        """
        runner = self._runner
        if self._closed or runner.failure:
            await self._loop.checkpoint()
            return
        pending = self._close_nowait()
        await self._loop.checkpoint()
        with self._loop.move_on_after(runner.timeout):
            while pending.outcome is None and runner.node.is_connected and not runner.failure:
                await runner.changed(pending)

    def _close_nowait(self) -> PendingRequest:
        self._closed = True
        self._runner.callbacks.pop(self._inbox, None)
        self._runner.driver.wake()
        return self._runner.node.subscriber.unsubscribe(self._subscribed, monotonic())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _wait(self) -> None:
        await self._runner.changed(self._inbox)

    def _advance(self) -> bool:
        has_messages = self._inbox.advance(monotonic(), time.time())
        self._checked_until = monotonic() + YIELD_INTERVAL
        self._report_gaps()
        if self._runner.node.has_output:
            self._runner.driver.wake()
        return has_messages

    def _report_gaps(self) -> None:
        while self._inbox.gaps:
            self._on_gap(self._inbox.gaps.popleft())
