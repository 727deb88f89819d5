"""One subscription at the broker: its feeds, and what happens when they hold too much."""

import heapq
from collections.abc import Callable, Sequence
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.feed import Feed, Item
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.transport.listener import Peer
from pubsub_udp.transport.node import Log
from pubsub_udp.wire.control import GapNotice, GapReason

SHED_TO: Final = 63 / 64  # of the limit, so that the search for the oldest is not repeated for every batch
WARNING_INTERVAL: Final = 30.0


class Backlog:
    """What is queued for all subscriptions together."""

    def __init__(self, settings: BrokerSettings) -> None:
        self.settings = settings
        self.total = 0
        self.subscriptions: dict[Subscription, None] = {}  # those with anything queued

    @property
    def limit_for_each(self) -> int:
        settings = self.settings
        if self.total <= settings.total_queue_bytes:
            return settings.queue_bytes
        return min(settings.queue_bytes, settings.total_queue_bytes // len(self.subscriptions))


class Subscription:
    def __init__(
        self, client: str, number: int, patterns: Sequence[str], may_wait: bool, backlog: Backlog, log: Log
    ) -> None:
        self.client = client
        self.number = number
        self.patterns = tuple(dict.fromkeys(patterns))
        self.queued_bytes = 0
        self.missed = 0
        self._may_wait = may_wait and backlog.settings.overflow == "wait"
        self._backlog = backlog
        self._log = log
        self._feeds: dict[str, Feed] = {}
        self._peer: Peer | None = None
        self._on_relief: dict[Callable[[float], None], None] = {}
        self._progress = 0.0
        self._progress_at = 0.0
        self._warned_at: dict[str, float] = {}

    def attach(self, peer: Peer) -> None:
        if peer is not self._peer:
            self._peer = peer
            for feed in self._feeds.values():
                feed.attach(peer.connection.outbound)

    def detach(self, now: float) -> None:
        self._peer = None
        for feed in self._feeds.values():
            feed.detach(now)
        self._relieve(now)

    def close(self, now: float) -> None:
        self._account(-self.queued_bytes, now)
        self.detach(now)
        self._feeds.clear()

    def put(self, topic: str, batch: Batch, now: float) -> None:
        (self._feeds.get(topic) or self._open_feed(topic)).put(batch)
        self._account(batch.weight, now)
        if self.queued_bytes > self._backlog.limit_for_each and not self._is_waited_for(now):
            self._shed(now)

    def tell_dropped(self, topic: str) -> None:
        (self._feeds.get(topic) or self._open_feed(topic)).put(GapNotice(GapReason.TOPIC_DROPPED))

    def holds_back(self, now: float) -> bool:
        return self.queued_bytes > self._backlog.limit_for_each and self._is_waited_for(now)

    def call_when_relieved(self, callback: Callable[[float], None], now: float) -> None:
        self._on_relief[callback] = None
        self._warn("subscriber %r is slow, and holds back the publishers of %r", now)

    def review(self, now: float) -> None:
        """Notices what no packet announces: that the subscriber has stalled or gone silent."""
        progress = sum(feed.progress for feed in self._feeds.values())
        if progress != self._progress:
            self._progress, self._progress_at = progress, now
        if not self.holds_back(now):
            self._relieve(now)
            if self.queued_bytes > self._backlog.limit_for_each:
                self._shed(now)

    def _is_waited_for(self, now: float) -> bool:
        present = self._peer is not None and now < self._peer.away_at
        return self._may_wait and present and now - self._progress_at < self._backlog.settings.stall_time

    def _open_feed(self, topic: str) -> Feed:
        feed = self._feeds[topic] = Feed(topic, self.number, self._on_delivered)
        if self._peer:
            feed.attach(self._peer.connection.outbound)
        return feed

    def _on_delivered(self, feed: Feed, item: Item, now: float) -> None:
        if isinstance(item, Batch):
            self._account(-item.weight, now)
            if self._on_relief and not self.holds_back(now):
                self._relieve(now)
        elif item.reason == GapReason.TOPIC_DROPPED and feed.is_empty:
            del self._feeds[feed.topic]
            feed.detach(now)

    def _account(self, change: int, now: float) -> None:
        if not self.queued_bytes:
            self._backlog.subscriptions[self] = None
            self._progress_at = now
        self.queued_bytes += change
        self._backlog.total += change
        if not self.queued_bytes:
            del self._backlog.subscriptions[self]

    def _relieve(self, now: float) -> None:
        callbacks, self._on_relief = self._on_relief, {}
        for callback in callbacks:
            callback(now)

    def _shed(self, now: float) -> None:
        """Drops the oldest batches, but keeps the newest even if it alone is over the limit."""
        target = self._backlog.limit_for_each * SHED_TO
        oldest = [(_arrival(feed.waiting[0]), feed.topic) for feed in self._feeds.values() if feed.waiting]
        heapq.heapify(oldest)
        while oldest and self.queued_bytes > target:
            feed = self._feeds[heapq.heappop(oldest)[1]]
            if not oldest and len(feed.waiting) == 1:
                break
            if isinstance(dropped := feed.drop_oldest(), Batch):
                self._account(-dropped.weight, now)
                self.missed += dropped.head.last - dropped.head.first + 1
                self._warn("subscriber %r is too far behind on %r, and loses its oldest messages", now)
            if feed.waiting:
                heapq.heappush(oldest, (_arrival(feed.waiting[0]), feed.topic))

    def _warn(self, text: str, now: float) -> None:
        if now >= self._warned_at.get(text, -WARNING_INTERVAL) + WARNING_INTERVAL:
            self._warned_at[text] = now
            self._log.warning(text, self.client, ", ".join(self.patterns))


def _arrival(item: Item) -> float:
    return item.arrived if isinstance(item, Batch) else 0.0
