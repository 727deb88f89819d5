"""Lets the blocking client's threads publish without waiting for the event loop's thread.

A thread checks its message as `Publisher.publish` would, and appends it to a queue, which the event loop
empties into the publisher. The append is one step, so neither Ctrl-C nor another thread can leave it half
done. The queue takes only what the publisher is sure to accept, and only during the time slice that an
ordinary call has started. Everything else, and so every lone message, goes by such a call.
"""

from collections import deque
from threading import get_ident
from typing import Final

from pubsub_udp.arguments import Unchecked
from pubsub_udp.client.checks import as_body, handling_of
from pubsub_udp.client.publisher import Publisher
from pubsub_udp.client.stream import MESSAGE_OVERHEAD
from pubsub_udp.clock import awake_time
from pubsub_udp.errors import UnconfirmedMessage
from pubsub_udp.runtime.client_runner import ClientRunner
from pubsub_udp.wire.attributes import decode_attributes, encode_attributes
from pubsub_udp.wire.batch import PLAIN, DeliveryOptions

MAX_QUEUED: Final = 1 << 20  # bytes, by which the queue can exceed the publisher's windows


class PublishQueue:
    def __init__(self, runner: ClientRunner, publisher: Publisher) -> None:
        """Make this on the event loop's thread."""
        self._runner = runner
        self._publisher = publisher
        self._loop_thread = get_ident()
        self._messages: deque[tuple[str, bytes, bytes, DeliveryOptions, float]] = deque()
        self._weight = 0
        self._is_scheduled = self._is_closed = False

    def put(self, topic: Unchecked, payload: Unchecked, attributes: Unchecked, ttl: Unchecked) -> bool:
        """Take the message from any thread, or return False if it needs an ordinary call."""
        now, runner = awake_time(), self._runner
        if now >= runner.publish_until or get_ident() == self._loop_thread:
            return False
        if not self._publisher.would_accept(topic):
            return False
        body = as_body(payload, "message")
        encoded = encode_attributes(attributes) if attributes else b""
        handling = PLAIN if ttl is None else handling_of(ttl, None)
        weight = len(body) + len(encoded) + MESSAGE_OVERHEAD
        if self._weight + weight > MAX_QUEUED:
            return False
        self._weight += weight
        message = topic, body, encoded, handling, now + runner.time_asleep
        try:
            self._messages.append(message)
        finally:  # Even after Ctrl-C, what is in the queue must not wait there.
            if not self._is_scheduled:
                self._is_scheduled = True
                runner.loop.call_soon_threadsafe(self.drain)
        if self._is_closed:
            try:
                self._messages.remove(message)
            except ValueError:  # The queue was drained in time.
                return True
            return False
        return True

    def drain(self) -> None:
        """Give the messages to the publisher. Call this before any other call, which must not pass them."""
        if not self._is_closed:
            self._drain()

    def close(self) -> None:
        """Drain the queue for the last time. A thread that appends after this takes its message back."""
        self._is_closed = True
        self._drain()

    def _drain(self) -> None:
        self._is_scheduled, self._weight = False, 0
        if self._messages:
            self._runner.driver.wake()
        failed: dict[str, list[UnconfirmedMessage]] = {}
        while self._messages:
            try:
                topic, body, encoded, handling, now = self._messages.popleft()
            except IndexError:  # Its thread has taken it back.
                break
            if not self._publisher.publish_accepted(topic, body, encoded, handling, now):
                failed.setdefault(topic, []).append(
                    UnconfirmedMessage(topic, body, decode_attributes(encoded))
                )
        for topic, messages in failed.items():
            self._publisher.fail_accepted(topic, messages)
