"""One member of a group, as the dispatcher sees it: what it holds, and how much more it may get."""

from collections import OrderedDict
from typing import Protocol

from pubsub_udp.broker.delivery_queue import Item
from pubsub_udp.broker.groups.pending import PendingMessage
from pubsub_udp.wire.control import Join


class Outlet(Protocol):
    """Leads to a member's client, which may be at another broker."""

    def is_away(self, now: float) -> bool:
        """Return whether the client has been silent for so long that its messages should go to others."""

    def is_ready(self, now: float) -> bool:
        """Return whether the client answers, and little is queued for it."""

    def send(self, topic: str, item: Item, now: float) -> None: ...


class Member:
    def __init__(self, member_id: int, client: str, join: Join, outlet: Outlet) -> None:
        self.id = member_id
        self.client = client
        self.outlet = outlet
        self.max_unacked = join.max_unacked
        self.ack_timeout = join.ack_timeout_ms / 1000
        self.prefetch = 1  # So many messages may wait for its application. Its client adjusts this.
        self.held: OrderedDict[PendingMessage, None] = OrderedDict()  # by deadline
        self.untaken = 0
        self.session_expiry = 0  # Its group waits for it so long after it has left.
        self.turn = 0  # Of two equally busy members, the one with the lower turn is next.
        self._max_deliveries = join.max_deliveries
        self.last_tries = 0  # It was given so many since it last held nothing, and gets no others meanwhile.

    @property
    def room(self) -> int:
        return min(self.prefetch - self.untaken, self.max_unacked - len(self.held))

    def is_last_try(self, message: PendingMessage) -> bool:
        """Return whether the message goes to the dead-letter topic if it fails once more."""
        return message.deliveries > 0 and message.deliveries + 1 == self._max_deliveries

    def hold(self, run: list[PendingMessage], now: float) -> None:
        self.last_tries += len(run) * self.is_last_try(run[0])
        for message in run:
            message.holder, message.is_taken, message.deadline = self.id, False, now + self.ack_timeout
            message.deliveries += 1
            self.held[message] = None
        self.untaken += len(run)
        topic = run[0].batch.topic
        topic.held, topic.last_holder = topic.held + len(run), self.id

    def note_taken(self, message: PendingMessage, now: float) -> None:
        """Start the time-out anew, since the time in the client's inbox was no work on the message."""
        if not message.is_taken:
            self.untaken -= 1
            message.is_taken, message.deadline = True, now + self.ack_timeout
            self.held.move_to_end(message)

    def release(self, message: PendingMessage) -> None:
        del self.held[message]
        self.untaken -= not message.is_taken
        message.batch.topic.held -= 1
        message.holder = 0
        if not self.held:
            self.last_tries = 0

    def first_overdue(self, now: float) -> PendingMessage | None:
        oldest = next(iter(self.held), None)
        return oldest if oldest and oldest.deadline <= now else None
