"""This is the client on asyncio."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import nullcontext

from pubsub_udp.client.checks import Payload
from pubsub_udp.client.message import Gap
from pubsub_udp.client.subscriber import SubscriptionState
from pubsub_udp.clock import awake_time
from pubsub_udp.runtime.asyncio.driver import AsyncioDriver
from pubsub_udp.runtime.asyncio.lifetime import wait_shielded
from pubsub_udp.runtime.asyncio.subscription import DurableSubscription, Subscription
from pubsub_udp.runtime.client import BaseClient
from pubsub_udp.runtime.client_runner import ClientRunner
from pubsub_udp.runtime.serving import Handler, serve
from pubsub_udp.wire.attributes import Value


class Client(BaseClient[Subscription]):
    """`aio.connect` makes a client. Any number of tasks of its event loop may share it."""

    def __init__(self, name: str, runner: ClientRunner) -> None:
        super().__init__(name, runner)
        self._driver: AsyncioDriver
        self._services: set[asyncio.Task[None]] = set()  # asyncio itself does not keep a task alive.

    async def publish(
        self,
        topic: str,
        payload: Payload,
        attributes: Mapping[str, Value] | None = None,
        ttl: float | None = None,
        to: str | None = None,
        retain: bool = False,
    ) -> None:
        """Publish a message, waiting only for room in the window.

        If it is cancelled, nothing was published.
        """
        now = awake_time()
        if now < self._runner.publish_until and self._publish(
            topic, payload, attributes, now + self._runner.time_asleep, ttl, to, retain
        ):
            if self._driver.is_asleep:
                self._driver.wake()
            return
        await asyncio.sleep(0)  # Other tasks get their turn first, since any wait can be cancelled.
        await self._publish_and_send(topic, payload, attributes, ttl, to, retain)
        self._start_time_slice()

    async def serve(self, name: str, handler: Handler) -> None:
        """Answer each request with `await handler(payload)`, until cancelled or the client closes."""
        await serve(self._runner, name, handler, nullcontext(), lambda: None)

    async def start_serving(self, name: str, handler: Handler) -> asyncio.Task[None]:
        """Run `serve` as a task, and return that once requests can reach it. Cancel it to stop."""
        settled = asyncio.Event()
        task = asyncio.create_task(serve(self._runner, name, handler, nullcontext(), settled.set))
        self._services.add(task)
        task.add_done_callback(self._services.remove)
        task.add_done_callback(lambda _: settled.set())
        try:
            await settled.wait()
        except asyncio.CancelledError:
            task.cancel()
            await wait_shielded([task])
            raise
        if task.done():
            task.result()
        return task

    def _new_subscription(
        self, subscribed: SubscriptionState, on_gap: Callable[[Gap], object]
    ) -> Subscription:
        return (DurableSubscription if subscribed.consumer else Subscription)(
            self._runner, subscribed, on_gap
        )
