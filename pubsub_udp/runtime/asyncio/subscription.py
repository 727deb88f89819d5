"""These are the subscriptions on asyncio."""

from pubsub_udp.runtime.durable import BaseDurableSubscription
from pubsub_udp.runtime.subscription import BaseSubscription


class Subscription(BaseSubscription):
    """This yields messages in order. Iteration ends when the subscription or its client is closed."""


class DurableSubscription(BaseDurableSubscription, Subscription):
    pass
