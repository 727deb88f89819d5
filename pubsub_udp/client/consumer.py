"""The consumer tells the broker how far the application has consumed a durable subscription.

A message is in progress once the application has taken it, and consumed once the application is done with it.
Only consumed offsets are sent, so a message is delivered again if the application fails while it has it.
"""

from itertools import islice
from typing import Final

from pubsub_udp.client.inbox import Inbox
from pubsub_udp.client.message import Message
from pubsub_udp.client.requests import PendingRequest, Requests
from pubsub_udp.wire.control import Consumed, ConsumedOffset, Outcome

MARKS_AT_ONCE: Final = 1000


class Consumer:
    def __init__(self, durable: str, inbox: Inbox, requests: Requests) -> None:
        # Only one request is in flight, so that marks gather meanwhile.
        self.request: PendingRequest | None = None
        self._durable = durable
        self._inbox = inbox
        self._requests = requests
        self._in_progress: dict[str, ConsumedOffset] = {}
        self._unreported: dict[str, ConsumedOffset] = {}

    def on_taken(self, message: Message) -> None:
        """Record that the application has the message, and may still be working on it."""
        self._in_progress[message.topic] = self._inbox.mark_of(message)

    def on_done(self, now: float) -> None:
        """Mark all taken messages as consumed.

        If the inbox is empty, include the repeats and gaps after them.
        """
        self._unreported |= self._in_progress
        self._in_progress.clear()
        if self._inbox.is_empty:
            self._unreported |= self._inbox.take_latest_marks()
        if self.request is None:
            self._send_update(now)

    def leave(self, now: float) -> None:
        """Do nothing, since each offset is sent as soon as it can be."""

    def _send_update(self, now: float) -> None:
        marks = [self._unreported.pop(topic) for topic in list(islice(self._unreported, MARKS_AT_ONCE))]
        if marks := [mark for mark in marks if mark.log]:
            self.request = self._requests.submit(
                lambda request, _: Consumed(request, self._requests.epoch, self._durable, marks),
                [mark.topic for mark in marks],
                now,
                self._on_acknowledged,
            )
            self.request.is_for_one_view = self.request.survives_abandonment = True

    def _on_acknowledged(self, outcome: Outcome, now: float) -> None:
        self.request = None
        while self._unreported and self.request is None:
            self._send_update(now)
