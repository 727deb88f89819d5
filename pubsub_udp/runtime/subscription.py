"""`Client.subscribe` returns this async iterator."""

import logging
from typing import Self

from pubsub_udp.client.message import Gap, Message
from pubsub_udp.client.requests import PendingRequest
from pubsub_udp.clock import monotonic
from pubsub_udp.errors import Closed
from pubsub_udp.runtime.message_iterator import MessageIterator

log = logging.getLogger("pubsub_udp")


def log_gap(gap: Gap) -> None:
    log.warning("%s", gap)


class BaseSubscription(MessageIterator):
    """This yields messages in order. Iteration ends when the subscription or its client is closed."""

    @property
    def missed(self) -> int:
        """Return how many messages are known to have been missed."""
        return self._inbox.missed

    def __aiter__(self) -> Self:
        return self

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
