"""Stands at a group's home for a member at another broker, and answers that broker's polls."""

from collections import deque
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.delivery_queue import Item
from pubsub_udp.broker.membership import MEMBER_WINDOW
from pubsub_udp.broker.open_requests import OpenRequest
from pubsub_udp.broker.receipt import Then
from pubsub_udp.wire.control import GAP, Code, Outcome
from pubsub_udp.wire.group_calls import POLL_REPLY, PolledItem, PollReply

LONGEST_HOLD: Final = 300.0  # A poll is answered after so long, even without a message.
NEXT_POLL_WITHIN: Final = 30.0


class RemoteMember:
    def __init__(self, client: str, answerable: dict["RemoteMember", None], now: float) -> None:
        self.client = client
        self.broker = 0  # This is its broker, once the directory has shown that.
        self._answerable = answerable
        self._poll: OpenRequest | None = None
        self._since = now  # This is when the poll came, or when the last one was answered.
        self._items: deque[tuple[str, bytes, float | None]] = deque()  # A gap has no time of birth.
        self._bytes = 0

    def is_away(self, now: float) -> bool:
        return self._poll is None and now >= self._since + NEXT_POLL_WITHIN

    def is_ready(self, now: float) -> bool:
        return self._bytes < MEMBER_WINDOW

    def send(self, topic: str, item: Item, now: float) -> None:
        body, born = (item.body, item.born) if isinstance(item, Batch) else (GAP.encode(item), None)
        self._items.append((topic, body, born))
        self._bytes += len(body)
        self._answerable[self] = None

    def hold(self, poll: OpenRequest, on_cancel: Then, now: float) -> None:
        """Answer the poll before, and keep this one until there is something to send."""
        self.answer(now)
        self._poll, self._since, poll.on_cancel = poll, now, on_cancel
        if self._items:
            self._answerable[self] = None

    def review(self, now: float) -> None:
        if now >= self._since + LONGEST_HOLD:
            self.answer(now)

    def answer(self, now: float) -> None:
        if (poll := self._poll) is None:
            return
        items: list[PolledItem] = []
        room = MEMBER_WINDOW
        while self._items and (len(self._items[0][1]) <= room or not items):
            topic, body, born = self._items.popleft()
            age_us = 0 if born is None else max(0, int((now - born) * 1e6))
            items.append(PolledItem(topic, born is None, age_us, body))
            self._bytes, room = self._bytes - len(body), room - len(body)
        reply = POLL_REPLY.encode(PollReply(int((now - self._since) * 1e6), items))
        self._poll, self._since = None, now
        poll.reply(Outcome(0, Code.OK, reply), now)

    def close(self, now: float) -> None:
        """Send nothing more, since what it held goes to the other members."""
        self._items.clear()
        self.answer(now)
