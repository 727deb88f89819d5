"""These are the subscriptions on asyncio."""

import asyncio

from pubsub_udp.client.message import Message
from pubsub_udp.clock import awake_time
from pubsub_udp.runtime.client_runner import YIELD_INTERVAL
from pubsub_udp.runtime.durable import BaseDurableSubscription
from pubsub_udp.runtime.subscription import BaseSubscription


class Subscription(BaseSubscription):
    """This yields messages in order. Iteration ends when the subscription or its client is closed."""

    async def __anext__(self) -> Message:
        if awake_time() >= self._yield_at:
            await asyncio.sleep(0)
            self._yield_at = awake_time() + YIELD_INTERVAL
        else:
            for message in self._inbox.ready:  # This is quicker than calling `next`.
                return message
        return await self._next_batch()


class DurableSubscription(BaseDurableSubscription, Subscription):
    pass
