"""This is the client without `async`, for scripts and threads. It runs the async one on its own thread."""

import math
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Final, Self

import trio

from pubsub_udp.client.checks import Payload
from pubsub_udp.client.groups.options import DEFAULT_ACK_TIMEOUT, DEFAULT_MAX_UNACKED
from pubsub_udp.client.message import Gap, Message
from pubsub_udp.client.publisher import Publisher
from pubsub_udp.errors import Closed, RequestFailed
from pubsub_udp.runtime.client_runner import State
from pubsub_udp.runtime.durable import BaseDurableSubscription
from pubsub_udp.runtime.publish_queue import PublishQueue
from pubsub_udp.runtime.trio import client as asynchronous
from pubsub_udp.runtime.trio import subscription as asynchronous_subscription
from pubsub_udp.runtime.trio.connect import connect as connect_asynchronously
from pubsub_udp.runtime.trio.event_loop_thread import EventLoopThread, open_loop_thread
from pubsub_udp.wire.attributes import Value

if TYPE_CHECKING:
    from pubsub_udp.runtime.broker import BaseBroker

__all__ = ["Client", "Service", "Subscription", "connect"]

HANDLER_THREADS: Final = 40


@contextmanager
def connect(broker: "str | Sequence[str] | BaseBroker | None" = None, **options: Any) -> Iterator["Client"]:
    """Connect with the arguments of `pubsub_udp.connect`.

    Leaving the block normally waits for confirmation.
    """
    with open_loop_thread(
        partial(connect_asynchronously, getattr(broker, "address", broker), **options)
    ) as loop_thread:
        yield Client(loop_thread)


class Client:
    """This has the calls of `pubsub_udp.Client`. Any number of threads may share it."""

    def __init__(self, loop_thread: EventLoopThread[asynchronous.Client]) -> None:
        self._loop_thread = loop_thread
        self._client = loop_thread.value
        self.name = self._client.name
        self._slots = trio.CapacityLimiter(HANDLER_THREADS)
        self._queue = loop_thread.call_sync(self._open_queue)

    def _open_queue(self) -> PublishQueue | None:
        """A spool gets no queue, since its `publish` promises that the message is in the spool."""
        if not isinstance(publisher := self._client._publisher, Publisher):
            return None
        queue = PublishQueue(self._client._runner, publisher)
        self._loop_thread.before_call, self._loop_thread.on_closed = queue.drain, queue.close
        return queue

    @property
    def state(self) -> State:
        return self._client.state

    @property
    def is_connected(self) -> bool:
        return self._client.is_connected

    @property
    def spooled(self) -> int:
        return self._client.spooled

    def wait_connected(self, timeout: float | None = None) -> None:
        self._loop_thread.call(self._client.wait_connected, timeout)

    def publish(
        self,
        topic: str,
        payload: Payload,
        attributes: Mapping[str, Value] | None = None,
        ttl: float | None = None,
        to: str | None = None,
        retain: bool = False,
    ) -> None:
        queue = self._queue if to is None and not retain else None
        if not (queue and queue.put(topic, payload, attributes, ttl)):
            self._loop_thread.call(self._client.publish, topic, payload, attributes, ttl, to, retain)

    def publish_nowait(
        self,
        topic: str,
        payload: Payload,
        attributes: Mapping[str, Value] | None = None,
        ttl: float | None = None,
        to: str | None = None,
        retain: bool = False,
    ) -> None:
        def publish() -> None:
            self._client.publish_nowait(topic, payload, attributes, ttl, to, retain)
            self._client._start_time_slice()

        queue = self._queue if to is None and not retain else None
        if not (queue and queue.put(topic, payload, attributes, ttl)):
            self._loop_thread.call_sync(publish)

    def flush(self, timeout: float | None = None) -> None:
        self._loop_thread.call(self._client.flush, timeout)

    def advertise(self, topic: str, where: str | None = None, strength: int | None = None) -> None:
        self._loop_thread.call(self._client.advertise, topic, where, strength)

    def unadvertise(self, topic: str) -> None:
        self._loop_thread.call(self._client.unadvertise, topic)

    def subscribe(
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
    ) -> "Subscription":
        """Subscribe.

        `on_gap` runs on the client's own thread, so it must be quick and cannot call the client.
        """
        subscription = self._loop_thread.call(
            self._client.subscribe,
            pattern,
            where=where,
            history=history,
            durable=durable,
            expiry=expiry,
            overflow=overflow,
            on_gap=on_gap,
            group=group,
            ack=ack,
            order=order,
            max_unacked=max_unacked,
            ack_timeout=ack_timeout,
            dead_letter=dead_letter,
            max_deliveries=max_deliveries,
            since=since,
            retained=retained,
        )
        return Subscription(self._loop_thread, subscription)

    def create_topic(self, name: str, history: int | None = None) -> bool:
        return self._loop_thread.call(self._client.create_topic, name, history)

    def drop_topic(self, name: str) -> None:
        self._loop_thread.call(self._client.drop_topic, name)

    def topics(self) -> list[str]:
        return self._loop_thread.call(self._client.topics)

    def durables(self) -> list[dict[str, Any]]:
        return self._loop_thread.call(self._client.durables)

    def delete_durable(self, name: str) -> None:
        self._loop_thread.call(self._client.delete_durable, name)

    def status(self) -> dict[str, Any]:
        return self._loop_thread.call(self._client.status)

    def statistics(self) -> dict[str, Any]:
        return self._loop_thread.call_sync(self._client.statistics)

    def wait_stopped(self) -> None:
        self._loop_thread.call(self._client.wait_stopped)

    def evict(self, name: str) -> None:
        self._loop_thread.call(self._client.evict, name)

    def request(self, name: str, payload: Payload = b"", timeout: float | None = None) -> bytes:
        return self._loop_thread.call(self._client.request, name, payload, timeout)

    def serve(self, name: str, handler: Callable[[bytes], Payload | None]) -> "Service":
        """Serve a command, and return once requests can reach it.

        The handler runs on worker threads, and may call the client.
        """
        unlimited = trio.CapacityLimiter(math.inf)  # A request waits for a slot instead, where it can expire.

        async def in_thread(payload: bytes) -> Payload | None:
            try:
                return await trio.to_thread.run_sync(
                    handler, payload, abandon_on_cancel=True, limiter=unlimited
                )
            except SystemExit as ending:  # As on any other thread, it ends only the handler.
                raise RequestFailed(f"its handler exited with {ending.code!r}") from None

        return Service(self._loop_thread.start(partial(self._client._serve, name, in_thread, self._slots)))


class Service:
    """A command is served until this is closed."""

    def __init__(self, stop: Callable[[], None]) -> None:
        self._stop = stop

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Subscription:
    """This iterates over messages, and ends when it or its client is closed."""

    def __init__(
        self, loop_thread: EventLoopThread[Any], subscription: asynchronous_subscription.Subscription
    ) -> None:
        self._loop_thread = loop_thread
        self._subscription = subscription
        self._lock = threading.Lock()
        self._callers: set[int] = set()  # the threads that are in a call, which may move on to the next batch
        self._turns: defaultdict[int, trio.Lock] = defaultdict(trio.Lock)  # by thread
        self._handed_over = subscription._handed_over
        subscription._inbox.decodes_ahead = True
        if isinstance(subscription, BaseDurableSubscription):
            subscription._watches_reader = False  # Each call is a task of its own here.

    @property
    def missed(self) -> int:
        return self._subscription.missed

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        try:
            return self.receive()
        except Closed:
            raise StopIteration from None

    def receive(self, timeout: float | None = None) -> Message:
        """Return the next message. Raise TimeoutError if none comes in time, and `Closed` after the end."""
        return self._take(self._receive, timeout)

    def receive_nowait(self) -> Message:
        return self._take(self._receive_nowait)

    def _take(self, receive: Callable[..., Awaitable[Message]], *arguments: object) -> Message:
        """Take the next message of the present batch on this thread, or else call the client's thread.

        Either way the message waits in `_handed_over`, so the next call finds it there after Ctrl-C.
        """
        caller, handed_over = threading.get_ident(), self._handed_over
        if self._loop_thread.takes_calls_from(caller) and not self._subscription._runner.is_inherited:
            with self._lock:
                if not (self._callers or caller in handed_over):
                    self._subscription._hand_over_ready(caller)
        if caller not in handed_over:
            with self._lock:
                self._callers.add(caller)
            try:
                self._loop_thread.call(self._hand_over, caller, receive, arguments)
            except Exception:  # After Ctrl-C the thread still counts as a caller, since its task may yet run.
                self._callers.discard(caller)
                raise
        self._callers.discard(caller)
        message = handed_over[caller]
        del handed_over[caller]  # Python looks for Ctrl-C after a call such as `pop`, but not after this.
        return message

    async def _hand_over(
        self, caller: int, receive: Callable[..., Awaitable[Message]], arguments: tuple[object, ...]
    ) -> None:
        """Wait for the thread's interrupted call to end, since that can still take a message."""
        async with self._turns[caller]:
            if caller not in self._handed_over:
                self._handed_over[caller] = await receive(*arguments)

    async def _receive_nowait(self) -> Message:
        return self._subscription.receive_nowait()

    async def _receive(self, timeout: float | None) -> Message:
        try:
            return self._subscription.receive_nowait()
        except trio.WouldBlock:
            pass
        with trio.move_on_after(float("inf") if timeout is None else timeout):
            async for message in self._subscription:
                return message
            raise Closed("the subscription is closed")
        raise TimeoutError(f"no message came within {timeout:g} s")

    def close(self) -> None:
        self._loop_thread.close_with(self._subscription.aclose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._loop_thread.close_with(self._subscription.__aexit__, *exception)
