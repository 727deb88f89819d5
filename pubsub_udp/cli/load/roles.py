"""These functions run a load test's publishers and subscribers.

Times are monotonic, which processes share.
"""

from collections.abc import Callable
from itertools import cycle
from time import monotonic
from typing import Any, Final

import trio

from pubsub_udp import Client, Subscription
from pubsub_udp.cli.load.payloads import Payloads
from pubsub_udp.cli.load.plan import Plan
from pubsub_udp.cli.load.tally import Tally
from pubsub_udp.runtime.trio.lifetime import in_background

WATCH_INTERVAL: Final = 0.1


async def publish_share(client: Client, plan: Plan, position: int, start: float) -> dict[str, Any]:
    async def watch() -> None:
        """Keep flushing to detect a dead broker, for which `publish` would wait for ever."""
        while True:
            await trio.sleep(WATCH_INTERVAL)
            await client.flush()

    make, rate = Payloads(plan).make, plan.rate
    async with in_background(watch):
        for number, topic in zip(range(position, plan.messages, plan.publishers), cycle(plan.topic_names())):
            if rate and (early := start + (number + 1) / rate - monotonic()) > 0:
                await trio.sleep(early)
            await client.publish(topic, make(number, monotonic()))
    await client.flush()
    return {"last_at": monotonic()}


async def receive_all(
    subscription: Subscription, plan: Plan, all_confirmed: Callable[[], bool], timeout: float
) -> dict[str, Any]:
    """Receive until each message has come or is known to be lost, or the rest is `timeout` overdue."""
    tally = Tally(plan)

    async def watch() -> None:
        while not all_confirmed():
            await trio.sleep(WATCH_INTERVAL)
        confirmed_at = monotonic()
        while (
            tally.delivered + tally.damaged + subscription.missed < plan.messages
            and monotonic() - max(confirmed_at, tally.last_at) < timeout
        ):
            await trio.sleep(WATCH_INTERVAL)
        scope.cancel()

    with trio.CancelScope() as scope:
        async with in_background(watch):
            async for message in subscription:
                tally.take(message.topic, message.payload, monotonic())
    return tally.result()
