"""These are the subscriptions on trio."""

from collections.abc import Callable

import trio
from trio.lowlevel import current_task

from pubsub_udp.client.message import Gap, Message
from pubsub_udp.client.subscriber import SubscriptionState
from pubsub_udp.clock import awake_time
from pubsub_udp.runtime.client_runner import YIELD_INTERVAL, ClientRunner
from pubsub_udp.runtime.durable import BaseDurableSubscription
from pubsub_udp.runtime.subscription import BaseSubscription


class Subscription(BaseSubscription):
    """This yields messages in order. Iteration ends when the subscription or its client is closed."""

    def __init__(
        self, runner: ClientRunner, subscribed: SubscriptionState, on_gap: Callable[[Gap], object]
    ) -> None:
        super().__init__(runner, subscribed, on_gap)
        # This caches the last task to take a message, since finding it anew each time is slower.
        self._task = current_task()

    async def __anext__(self) -> Message:
        # This is the test that `checkpoint_if_cancelled` makes. Calling that is much slower.
        task = self._task
        if not task.coro.cr_running:
            task = self._task = current_task()
        if task._cancel_status.effectively_cancelled or awake_time() >= self._yield_at:
            await trio.lowlevel.checkpoint()
            self._yield_at = awake_time() + YIELD_INTERVAL
        else:
            for message in self._inbox.ready:  # This is quicker than calling `next`.
                return message
        return await self._next_batch()


class DurableSubscription(BaseDurableSubscription, Subscription):
    pass
