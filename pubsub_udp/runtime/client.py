"""The public client."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import cast

import trio

from pubsub_udp.client.message import Gap
from pubsub_udp.client.outcomes import explain
from pubsub_udp.client.publisher import Payload
from pubsub_udp.errors import InvalidArgument, NoSuchTopic
from pubsub_udp.matching.names import check_name
from pubsub_udp.runtime.pump import YIELD_INTERVAL, Pump
from pubsub_udp.runtime.subscription import Subscription, log_gap
from pubsub_udp.wire.attributes import Value
from pubsub_udp.wire.control import DROP_TOPIC, LIST_TOPICS, Code

PROGRESS_CHECKS = 10  # in one time-out


class Client:
    """Made by `pubsub_udp.connect`. Any number of tasks may share it."""

    def __init__(self, name: str, pump: Pump) -> None:
        self.name = name
        self._pump = pump
        self._node = pump.node
        self._driver = pump.driver
        self._publisher = pump.node.publisher

    async def publish(
        self, topic: str, payload: Payload, *, attributes: Mapping[str, Value] | None = None
    ) -> None:
        """Waits only for room in the window. If it is cancelled, the message was not published."""
        now = monotonic()
        if now < self._pump.publish_until and self._publisher.publish(topic, payload, attributes, now):
            if self._driver.sleep:
                self._driver.wake()
            return
        await trio.lowlevel.checkpoint_if_cancelled()
        self._pump.check()
        while not self._publisher.publish(topic, payload, attributes, monotonic()):
            await self._pump.changed(self._publisher)
            self._pump.check()
        self._driver.service()  # a lone message leaves now, whatever the caller does next
        await trio.lowlevel.cancel_shielded_checkpoint()
        self._pump.publish_until = 0.0 if self._pump.failure else monotonic() + YIELD_INTERVAL

    def publish_nowait(
        self, topic: str, payload: Payload, *, attributes: Mapping[str, Value] | None = None
    ) -> None:
        """As `publish`, but raises `trio.WouldBlock` when the window is full."""
        self._pump.check()
        if not self._publisher.publish(topic, payload, attributes, monotonic()):
            raise trio.WouldBlock
        self._driver.wake()

    async def flush(self) -> None:
        """Returns when the broker has confirmed all that was published before. Else raises `Unconfirmed`."""
        publisher, pump = self._publisher, self._pump
        mark = publisher.mark()
        await trio.lowlevel.checkpoint()
        progress, progress_at = publisher.progress(), monotonic()
        while not publisher.reached(mark):
            if pump.failure:
                raise publisher.take_failures(str(pump.failure))
            if progress != (progress := publisher.progress()):
                progress_at = monotonic()
            elif monotonic() - progress_at >= pump.timeout:
                raise publisher.take_failures(str(pump.unreachable()))
            with trio.move_on_after(pump.timeout / PROGRESS_CHECKS):
                await pump.changed(publisher)

    async def subscribe(
        self,
        pattern: str | Sequence[str],
        *,
        overflow: str = "wait",
        on_gap: Callable[[Gap], object] | None = None,
    ) -> Subscription:
        """Returns once every later publication will reach it. With several patterns, a message comes once."""
        self._pump.check()
        if inspect.iscoroutinefunction(on_gap):
            raise InvalidArgument("on_gap must be a plain function, not an async one")
        patterns = list(pattern) if isinstance(pattern, list | tuple) else [cast(str, pattern)]
        subscribed = self._node.subscriber.subscribe(patterns, overflow, monotonic())
        subscription = Subscription(self._pump, subscribed, on_gap or log_gap)
        try:
            if subscribed.request:
                await self._pump.outcome(subscribed.request)
            if subscribed.failure:
                raise subscribed.failure
        except BaseException:
            subscription.close_nowait()
            raise
        return subscription

    async def create_topic(self, name: str) -> bool:
        """True if it was created, and False if it existed."""
        self._pump.check()
        outcome = await self._pump.outcome(self._node.create_topic(name, monotonic()))
        if outcome.code not in (Code.OK, Code.ALREADY_EXISTS):
            raise explain(outcome, name)
        return outcome.code == Code.OK

    async def drop_topic(self, name: str) -> None:
        """Removes the topic, and tells its subscribers."""
        check_name(name, "topic")
        try:
            await self._command(DROP_TOPIC, name)
        except NoSuchTopic:
            raise NoSuchTopic(f"the topic {name!r} does not exist, so there is nothing to drop") from None

    async def topics(self) -> list[str]:
        """The names of the broker's topics, sorted."""
        return list(json.loads(await self._command(LIST_TOPICS)))

    async def _command(self, name: str, argument: str = "") -> str:
        self._pump.check()
        outcome = await self._pump.outcome(self._node.command(name, argument.encode(), monotonic()))
        if outcome.code != Code.OK:
            raise explain(outcome, argument or name)
        return outcome.text
