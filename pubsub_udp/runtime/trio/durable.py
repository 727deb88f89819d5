"""A subscription that the broker keeps while its client is away."""

from typing import Final

import trio

from pubsub_udp.client.consumer import Consumer
from pubsub_udp.client.message import Message
from pubsub_udp.clock import monotonic
from pubsub_udp.runtime.trio.client_runner import Pump
from pubsub_udp.runtime.trio.subscription import Subscription

LAST_REPORT_WAIT: Final = 2.0


async def report_consumed(pump: Pump, consumer: Consumer) -> None:
    """Returns once the broker has kept all that the consumer has to tell."""
    pump.driver.wake()
    while consumer.request:
        await pump.outcome(consumer.request)


class DurableSubscription(Subscription):
    """A message counts as consumed when the next is asked for, or the subscription is closed cleanly."""

    @property
    def _consumer(self) -> Consumer:
        assert self._subscribed.consumer
        return self._subscribed.consumer

    async def __anext__(self) -> Message:
        await trio.lowlevel.checkpoint_if_cancelled()  # a cancelled call does not consume the message in hand
        self._note_done()
        return self._in_hand(await super().__anext__())

    def receive_nowait(self) -> Message:
        self._note_done()
        return super().receive_nowait()

    def _read_ahead(self) -> Message:
        return self._in_hand(super()._read_ahead())

    async def aclose(self) -> None:
        """Waits until the broker has kept how far it was consumed. The subscription itself stays there."""
        self._note_done()
        try:
            if not self._closed and not self._pump.failure:
                await report_consumed(self._pump, self._consumer)
        except BaseException:
            await self._abandon()
            raise
        await super().aclose()

    async def __aexit__(self, *exception: object) -> None:
        await (self.aclose() if exception[0] is None else self._abandon())

    async def _abandon(self) -> None:
        """The message in hand comes again. Those before it do not, even after a cancellation."""
        pump = self._pump
        if not self._closed and not pump.failure:
            self._close_nowait()
            with trio.CancelScope(relative_deadline=LAST_REPORT_WAIT, shield=True):
                while self._consumer.request and pump.node.is_connected and not pump.failure:
                    await pump.changed(self._consumer.request)

    async def _wait(self) -> None:
        self._note_done()  # with the gaps and repeats that have come since
        await super()._wait()

    def _in_hand(self, message: Message) -> Message:
        self._consumer.on_taken(message)
        return message

    def _note_done(self) -> None:
        if not self._closed and not self._pump.failure:
            self._report_gaps()
            self._consumer.on_done(monotonic())
            self._pump.driver.wake()
