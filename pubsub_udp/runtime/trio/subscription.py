"""These are the subscriptions on trio."""

from collections.abc import Callable

from pubsub_udp.client.message import Gap
from pubsub_udp.client.subscriber import SubscriptionState
from pubsub_udp.runtime.client_runner import ClientRunner
from pubsub_udp.runtime.durable import BaseDurableSubscription
from pubsub_udp.runtime.subscription import BaseSubscription


class Subscription(BaseSubscription):
    """This yields messages in order. Iteration ends when the subscription or its client is closed."""

    def __init__(
        self, runner: ClientRunner, subscribed: SubscriptionState, on_gap: Callable[[Gap], object]
    ) -> None:
        super().__init__(runner, subscribed, on_gap)
        self._note_task()


class DurableSubscription(BaseDurableSubscription, Subscription):
    pass
