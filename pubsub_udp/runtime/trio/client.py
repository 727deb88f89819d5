"""This is the client on trio."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext

import trio
from trio.lowlevel import current_task

from pubsub_udp.client.checks import Payload
from pubsub_udp.client.message import Gap
from pubsub_udp.client.subscriber import SubscriptionState
from pubsub_udp.clock import awake_time
from pubsub_udp.runtime.client import BaseClient
from pubsub_udp.runtime.client_runner import ClientRunner
from pubsub_udp.runtime.serving import Handler, Slots, serve
from pubsub_udp.runtime.trio.driver import TrioDriver
from pubsub_udp.runtime.trio.subscription import DurableSubscription, Subscription
from pubsub_udp.wire.attributes import Value


class Client(BaseClient[Subscription]):
    """`pubsub_udp.connect` makes a client. Any number of tasks may share it."""

    def __init__(self, name: str, runner: ClientRunner) -> None:
        super().__init__(name, runner)
        self._driver: TrioDriver
        # This caches the last task to publish, since finding it anew each time is slower.
        self._task = current_task()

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
        # No argument is keyword-only, since that makes each call an eighth slower.
        now, task = awake_time(), self._task
        if not task.coro.cr_running:
            task = self._task = current_task()
        # This is the test that `checkpoint_if_cancelled` makes. Calling that is much slower.
        if task._cancel_status.effectively_cancelled:
            await trio.lowlevel.checkpoint_if_cancelled()
        if now < self._runner.publish_until and self._publish(
            topic, payload, attributes, now + self._runner.time_asleep, ttl, to, retain
        ):
            if self._driver.is_asleep:
                self._driver.wake()
            return
        await self._publish_and_send(topic, payload, attributes, ttl, to, retain)
        await trio.lowlevel.cancel_shielded_checkpoint()
        self._start_time_slice()

    async def serve(
        self, name: str, handler: Handler, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Answer each request with `await handler(payload)`, until cancelled or the client closes."""
        await self._serve(name, handler, nullcontext(), task_status=task_status)

    async def _serve(
        self, name: str, handler: Handler, slots: Slots, *, task_status: trio.TaskStatus[None]
    ) -> None:
        await serve(self._runner, name, handler, slots, task_status.started)

    def _new_subscription(
        self, subscribed: SubscriptionState, on_gap: Callable[[Gap], object]
    ) -> Subscription:
        return (DurableSubscription if subscribed.consumer else Subscription)(
            self._runner, subscribed, on_gap
        )
