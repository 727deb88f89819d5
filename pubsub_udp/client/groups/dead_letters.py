"""Publishes the messages that have failed too often, and acknowledges each once that is confirmed.

The client does this and not the broker, since it reaches every member of a ring, and has its own rights.
"""

from collections import deque
from contextlib import suppress

from pubsub_udp.client.base_publisher import AnyPublisher
from pubsub_udp.client.failures import FlushMark
from pubsub_udp.client.message import Message
from pubsub_udp.errors import MessageTooLarge
from pubsub_udp.transport.node import Logger
from pubsub_udp.wire.attributes import Attributes, encode_attributes
from pubsub_udp.wire.control import MessageRange


class DeadLetters:
    def __init__(self, topic: str, publisher: AnyPublisher, log: Logger) -> None:
        self._topic = topic
        self._publisher = publisher
        self._log = log
        self._waiting: dict[MessageRange, tuple[Message, int]] = {}  # with how often each was tried
        self._unconfirmed: deque[tuple[FlushMark, MessageRange]] = deque()

    def add(self, message: Message, tries: int, done: MessageRange) -> None:
        self._waiting[done] = message, tries

    def poll(self, now: float) -> list[MessageRange]:
        """Publish what the window has room for, and return the messages that may now be acknowledged.

        Raise `Unconfirmed` if the broker has refused one.
        """
        for done, (message, tries) in list(self._waiting.items()):
            if not self._publisher.publish(self._topic, message.payload, _attributes_of(message, tries), now):
                break
            del self._waiting[done]
            self._unconfirmed.append((self._publisher.mark(self._topic), done))
            text = "message %d of %r on %r has failed %d time(s), and goes to %r"
            self._log.warning(text, message.index, message.publisher, message.topic, tries, self._topic)
        confirmed = []
        while self._unconfirmed and self._unconfirmed[0][0].is_passed(self._publisher.busy):
            mark, done = self._unconfirmed.popleft()
            self._publisher.reached(mark)
            confirmed.append(done)
        return confirmed


def _attributes_of(message: Message, tries: int) -> Attributes:
    """Add where the message came from, unless its own attributes leave no room for that."""
    origin: Attributes = {
        "dead_letter_topic": message.topic,
        "dead_letter_publisher": message.publisher,
        "dead_letter_id": message.id,
        "dead_letter_deliveries": tries,
    }
    with suppress(MessageTooLarge):
        encode_attributes(both := message.attributes | origin)
        return both
    return message.attributes
