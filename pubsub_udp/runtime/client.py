"""A `Client` turns each call into work for the client node, and waits for its outcome."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Generic, TypeVar, cast

from pubsub_udp.arguments import check_function, check_number
from pubsub_udp.client.checks import Payload, as_body
from pubsub_udp.client.groups.options import DEFAULT_ACK_TIMEOUT, DEFAULT_MAX_UNACKED, GroupOptions
from pubsub_udp.client.message import Gap
from pubsub_udp.client.outcomes import explain
from pubsub_udp.client.requests import PendingRequest
from pubsub_udp.client.subscriber import SubscriptionState
from pubsub_udp.clock import awake_time, monotonic
from pubsub_udp.errors import BrokerUnreachable, InvalidArgument, NoSuchTopic, RequestFailed, Unavailable
from pubsub_udp.matching.names import check_command, check_name
from pubsub_udp.runtime.client_runner import ClientRunner, State
from pubsub_udp.runtime.since import seconds_before_now
from pubsub_udp.runtime.subscription import BaseSubscription, log_gap
from pubsub_udp.wire.attributes import Value
from pubsub_udp.wire.control import DELETE_DURABLE, DROP_TOPIC, EVICT, LIST_DURABLE, LIST_TOPICS, STATUS, Code

Subscription = TypeVar("Subscription", bound=BaseSubscription)


class BaseClient(ABC, Generic[Subscription]):
    """Each event loop adds `publish`, which has to be quick, and its own way to start `serve`."""

    def __init__(self, name: str, runner: ClientRunner) -> None:
        self.name = name
        self._runner = runner
        self._node = runner.node
        self._driver = runner.driver
        self._publisher = runner.node.publisher
        self._publish = self._publisher.publish  # Looking up a compiled method for each message is slow.

    @property
    def state(self) -> State:
        """Return "connecting", "connected", "reconnecting" or "closed", or with a spool "refused"."""
        return self._runner.state

    @property
    def is_connected(self) -> bool:
        return self._runner.state == "connected"

    @property
    def spooled(self) -> int:
        """Return how many messages wait in the spool, or 0 without one."""
        return self._publisher.spooled

    async def wait_connected(self, timeout: float | None = None) -> None:
        """Wait until a broker has answered. Without `timeout`, wait for as long as that takes."""
        _check_timeout(timeout)
        await self._runner.loop.checkpoint()
        self._runner.check()
        await self._runner.connected(math.inf if timeout is None else timeout)

    @abstractmethod
    def _new_subscription(
        self, subscribed: SubscriptionState, on_gap: Callable[[Gap], object]
    ) -> Subscription:
        """Return the event loop's subscription, which is a durable one if it has a consumer."""

    async def _publish_and_send(
        self,
        topic: str,
        payload: Payload,
        attributes: Mapping[str, Value] | None,
        ttl: float | None,
        to: str | None,
        retain: bool,
    ) -> None:
        """Do what `publish` does when its quick way is shut. This never waits after it has published."""
        self._runner.check()
        while not self._publish(topic, payload, attributes, self._publishing_time(), ttl, to, retain):
            await self._runner.changed(self._publisher)
            self._runner.check()
        self._driver.send_now()  # A lone message leaves now, whatever the caller does next.

    def _start_time_slice(self) -> None:
        """Let `publish` take its quick way until other tasks are due to run."""
        yield_at = self._publishing_time() - self._runner.time_asleep + self._runner.publish_slice
        self._runner.publish_until = 0.0 if self._runner.failure else yield_at

    def _publishing_time(self) -> float:
        """Return `monotonic` as `publish` works it out, so that the messages' times never fall."""
        now, awake = monotonic(), awake_time()
        if now - awake > self._runner.time_asleep:
            self._runner.time_asleep = now - awake
        return awake + self._runner.time_asleep

    def publish_nowait(
        self,
        topic: str,
        payload: Payload,
        attributes: Mapping[str, Value] | None = None,
        ttl: float | None = None,
        to: str | None = None,
        retain: bool = False,
    ) -> None:
        """Publish a message, or raise `trio.WouldBlock` or `asyncio.QueueFull` if the window is full."""
        self._runner.check()
        if not self._publisher.publish(topic, payload, attributes, self._publishing_time(), ttl, to, retain):
            raise self._runner.loop.full_error
        self._driver.wake()

    async def flush(self, timeout: float | None = None) -> None:
        """Wait until the broker has confirmed all that was published before, or raise `Unconfirmed`.

        `timeout` limits the whole wait. Without it, the client's time-out limits each wait for progress.
        """
        _check_timeout(timeout)
        await self._runner.confirmed(self._publisher.mark(), timeout)

    async def advertise(self, topic: str, where: str | None = None, strength: int | None = None) -> None:
        """Say what this client will publish on the topic. Filters add up; the latest strength holds."""
        advertiser = self._node.windowed("advertisements").advertiser
        await self._settle(topic)
        await self._runner.succeed(advertiser.advertise(topic, where, strength, monotonic()), topic)

    async def unadvertise(self, topic: str) -> None:
        """Withdraw this client's filters and strength on the topic."""
        advertiser = self._node.windowed("advertisements").advertiser
        await self._settle(topic)
        await self._runner.succeed(advertiser.unadvertise(topic, monotonic()), topic)

    async def subscribe(
        self,
        pattern: str | Sequence[str],
        *,
        where: str | None = None,
        history: int = 0,
        durable: str | None = None,
        expiry: float | None = None,
        overflow: str = "wait",
        on_gap: Callable[[Gap], object] | None = None,
        group: str | None = None,
        ack: str = "auto",
        order: str | None = None,
        max_unacked: int = DEFAULT_MAX_UNACKED,
        ack_timeout: float = DEFAULT_ACK_TIMEOUT,
        dead_letter: str | None = None,
        max_deliveries: int | None = None,
        since: datetime | timedelta | None = None,
        retained: bool = False,
    ) -> Subscription:
        """Subscribe, and return once every later publication will arrive.

        A message comes once, even if several patterns match it.
        """
        await self._runner.check_before_call()
        check_function("on_gap", on_gap)
        if where or history or durable is not None:
            self._node.windowed("filters, history or durable subscriptions")
        if retained:
            self._node.windowed("retained messages")
        patterns = list(pattern) if isinstance(pattern, list | tuple) else [cast(str, pattern)]
        options = GroupOptions(group, ack, order, max_unacked, ack_timeout, dead_letter, max_deliveries)
        if since is not None or options.with_shared(patterns)[0].needs_group:
            self._node.windowed("groups, manual acknowledgement or since")
        age = None if since is None else seconds_before_now(since, history)
        subscribed = self._node.subscriber.subscribe(
            patterns, overflow, monotonic(), where, history, durable, expiry, age, options, retained
        )
        subscription = self._new_subscription(subscribed, on_gap or log_gap)
        try:
            if subscribed.request:
                await self._runner.outcome(subscribed.request)
            if subscribed.failure:
                raise subscribed.failure
        except BaseException:
            subscription._close_nowait()
            raise
        return subscription

    async def create_topic(self, name: str, history: int | None = None) -> bool:
        """Create a topic, and return False if it existed.

        `history` is how many messages it keeps; the default is the broker's setting.
        """
        await self._runner.check_before_call()
        outcome = await self._runner.outcome(self._node.create_topic(name, monotonic(), history))
        if outcome.code not in (Code.OK, Code.ALREADY_EXISTS):
            raise explain(outcome, name)
        return outcome.code == Code.OK

    async def drop_topic(self, name: str) -> None:
        """Remove the topic with its history, and tell its subscribers."""
        check_name(name, "topic")
        await self._settle(name)
        try:
            await self._command(DROP_TOPIC, name.encode(), name)
        except NoSuchTopic:
            raise NoSuchTopic(f"the topic {name!r} does not exist, so there is nothing to drop") from None

    async def topics(self) -> list[str]:
        """Return the names of the broker's topics, sorted."""
        return sorted(await self._gather(LIST_TOPICS, "the list of topics"))

    async def durables(self) -> list[dict[str, Any]]:
        """Return the durable subscriptions, sorted by name."""
        rows: dict[str, dict[str, Any]] = {}
        for row in await self._gather(LIST_DURABLE, "the list of durable subscriptions"):
            known = rows.get(row["name"], {})  # Each member of a ring counts only in its own topics.
            rows[row["name"]] = row | {"unread": row["unread"] + known.get("unread", 0)}
        return [rows[name] for name in sorted(rows)]

    async def delete_durable(self, name: str) -> None:
        """Remove a durable subscription that no client is using, and free what was kept for it."""
        check_name(name, "durable subscription's name")
        await self._command(DELETE_DURABLE, name.encode(), name)

    async def status(self) -> dict[str, Any]:
        """Return the broker's tables, as `pubsub-udp status --json` prints them."""
        return dict(json.loads(await self._command(STATUS, b"", "the status")))

    async def evict(self, name: str) -> None:
        """Remove another client, with all that it has registered."""
        check_name(name, "client name")
        await self._command(EVICT, name.encode(), name)

    async def request(self, name: str, payload: Payload = b"", timeout: float | None = None) -> bytes:
        """Have one of the command's servers run it, at most once, and return the reply.

        `timeout` takes the place of the client's.
        """
        check_command(name)
        _check_timeout(timeout)
        timeout = self._runner.timeout if timeout is None else timeout
        try:
            pending = await self._submit(name, as_body(payload, "request"), timeout)
            return await self._runner.succeed(pending, name, timeout)
        except BrokerUnreachable as error:
            if not self._node.is_connected or isinstance(error, Unavailable):
                raise
            waited = f"no reply came within {timeout:g} s, and it may still be running"
            raise RequestFailed(f"the request {name!r} failed: {waited}") from None

    async def wait_stopped(self) -> None:
        """Wait until the broker stops this client for good.

        Then raise the reason, such as `Replaced` or `Evicted`.
        """
        await self._runner.check_before_call()
        while True:
            await self._runner.changed(self._node)

    def statistics(self) -> dict[str, Any]:
        """Return the figures of this client's connection. Those that it does not have are None."""
        return self._node.statistics()

    async def _settle(self, topic: str) -> None:
        """Wait for the topic's earlier messages, which a request could overtake on its separate channel."""
        check_name(topic, "topic")
        if mark := self._publisher.mark(topic):
            await self._runner.confirmed(mark)
        await self._runner.check_before_call()

    async def _command(self, name: str, argument: bytes, subject: str) -> bytes:
        return await self._runner.succeed(await self._submit(name, argument, self._runner.timeout), subject)

    async def _gather(self, name: str, subject: str) -> list[Any]:
        """Run a command that lists something, and join the lists of all members of a ring."""
        pending = await self._submit(name, b"", self._runner.timeout)
        await self._runner.succeed(pending, subject)
        return [item for answer in pending.answers.values() for item in json.loads(answer.body)]

    async def _submit(self, name: str, argument: bytes, timeout: float) -> PendingRequest:
        await self._runner.check_before_call()
        node = self._node.windowed("request but to create, publish, subscribe and unsubscribe")
        wait, now = min(timeout, self._runner.loop.time_left()), monotonic()
        return node.command(name, argument, now, now + wait)


def _check_timeout(timeout: float | None) -> None:
    if timeout is not None:
        check_number("timeout", timeout)
        if timeout < 0:
            raise InvalidArgument(f"timeout must be 0 seconds or more, not {timeout}")
