"""One subscription at the broker: its feeds, and what happens when they hold too much."""

import heapq
from collections import deque
from collections.abc import Callable
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.delivery_queue import DeliveryQueue, Item
from pubsub_udp.broker.limits import Limits
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.selector import Selector
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.matching.filters import Filter
from pubsub_udp.transport.listener import Peer
from pubsub_udp.transport.node import Log
from pubsub_udp.transport.send_channel import SendChannel
from pubsub_udp.wire.control import Code, GapNotice, GapReason, Overflow, Subscribe

SHED_TO: Final = 63 / 64  # of the limit, so that the search for the oldest is not repeated for every batch
HARD_CEILING: Final = 2  # times the cap on all queues; what publishers had under way can take them this far
WARNING_INTERVAL: Final = 30.0
FEEDS_ALWAYS_KEPT: Final = 64
BATCHES_IN_A_QUEUE: Final = 16
NEVER_CUT: Final = 60_000  # bytes


class Backlog:
    """What is queued for all subscriptions together."""

    def __init__(self, settings: BrokerSettings, limits: Limits) -> None:
        self.limits = limits
        self.settings = settings
        # A queue sheds whole batches, so a small one needs small ones.
        smallest_queue = min(settings.queue_bytes, settings.total_queue_bytes)
        self.largest_batch = max(smallest_queue // BATCHES_IN_A_QUEUE, NEVER_CUT)
        self.total = 0
        self.delivered = 0  # messages, since the broker started
        self.missed = 0
        self.subscriptions: dict[Subscription, None] = {}  # those with anything queued

    @property
    def limit_for_each(self) -> int:
        settings = self.settings
        if self.total <= settings.total_queue_bytes:
            return settings.queue_bytes
        return min(settings.queue_bytes, settings.total_queue_bytes // len(self.subscriptions))


class Subscription(Selector):
    def __init__(
        self, client: str, request: Subscribe, where: Filter, backlog: Backlog, log: Log, now: float
    ) -> None:
        super().__init__(client, request.patterns, where)
        self.number = request.subscription
        self.since = now - request.standing_us / 1e6
        self.is_open = True
        self.is_durable = bool(request.durable)
        self.is_recalled = False  # whether it has started with history or a replay
        self.queued_bytes = 0
        self.missed = 0
        self.on_room: Callable[[], None] | None = None  # called when a batch has left the queue
        self._may_wait = request.overflow == Overflow.WAIT and backlog.settings.overflow == "wait"
        self._backlog = backlog
        self._log = log
        self._feeds: dict[tuple[str, int], DeliveryQueue] = {}
        self._nices: set[int] = set()
        self._peer: Peer | None = None
        self._on_relief: dict[Callable[[float], None], None] = {}
        self._on_live: list[Callable[[float], None]] = []
        self._last_seen: dict[SendChannel, tuple[int, int]] = {}
        self._deferred: deque[tuple[str, int, Item]] | None = None  # what is live, while history is looked up
        # What the client has, or is given as history. A repeat that overflowed would count as missed.
        self._reached = {} if self.is_durable else dict(request.cursors)
        self._held: dict[str, list[Batch]] = {}  # live batches, while a topic's log is read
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
        self.is_open, self.on_room = False, None
        self._account(-self.queued_bytes, now)
        self.detach(now)
        self._feeds.clear()

    @property
    def awaits_history(self) -> bool:
        return self._deferred is not None

    def when_live(self, then: Callable[[float], None], now: float) -> None:
        if self.awaits_history:
            self._on_live.append(then)
        else:
            then(now)

    def await_history(self) -> None:
        self._deferred = self._deferred or deque()

    def go_live(self, now: float) -> None:
        for topic, nice, item in self._deferred or ():
            if isinstance(item, Batch) and self._is_repeat(item):
                self._account(-item.weight, now)
            else:
                self._feed(topic, nice).put(item)
        self._deferred = None
        while self._on_live:
            self._on_live.pop(0)(now)

    def _is_repeat(self, batch: Batch) -> bool:
        return batch.head.last <= self._reached.get(batch.head.stream, 0)

    def hang_up(self, now: float) -> None:
        """So that its client asks for it again, and hears why it cannot have it."""
        if self._peer:
            self._peer.connection.close(Code.UNAVAILABLE, now)

    def hold_topic(self, topic: str) -> None:
        self._held[topic] = []

    def release_topic(self, topic: str, now: float, deliver: bool) -> None:
        held = self._held.pop(topic, ())
        for batch in held if deliver else ():
            self.put_from_log(topic, batch, now)

    def delivered_to(self, topic: str, log: int) -> int | None:
        """An offset before which the client has all that it was given of the log. None if it has all."""
        feeds = (self._feeds.get((topic, nice)) for nice in self._nices)
        places = [feed.delivered_to for feed in feeds if feed and not feed.is_empty]
        return min((offset if whose == log else 0 for whose, offset in places), default=None)

    @property
    def untold_gap(self) -> int:
        """The reason of one that no log would bring up again."""
        gaps = (gap for feed in self._feeds.values() for gap in feed.gaps)
        return next((gap.reason for gap in gaps if not gap.log and gap.reason != GapReason.TOPIC_DROPPED), 0)

    def put(self, topic: str, batch: Batch, now: float) -> None:
        if topic in self._held:
            self._held[topic].append(batch)
        else:
            self.put_from_log(topic, batch, now)

    def put_from_log(self, topic: str, batch: Batch, now: float, is_history: bool = False) -> None:
        if self._reached and self._is_repeat(batch):
            return
        if len(batch.body) > self._backlog.largest_batch and batch.head.messages > 1 and not self.is_durable:
            for part in OpenedBatch(batch).cut_to(self._backlog.largest_batch):
                self.put_from_log(topic, part, now, is_history)
            return
        if is_history and not self.is_durable:
            self._reached[batch.head.stream] = batch.head.last
        if self._deferred is None or is_history:
            self._feed(topic, batch.nice).put(batch)
        else:
            self._deferred.append((topic, batch.nice, batch))
        self._account(batch.weight, now)
        if self.queued_bytes > self._backlog.limit_for_each and not self.is_durable:
            if not self._backlog.limits.refusal("queue_bytes", self.queued_bytes):
                self._backlog.limits.refusal("total_queue_bytes", self._backlog.total)
            if not self._is_waited_for(now):
                self._shed(now)

    def tell(self, topic: str, gap: GapNotice, nice: int = 0) -> None:
        if self._deferred is None:
            self._feed(topic, nice).put(gap)
        else:
            self._deferred.append((topic, nice, gap))

    @property
    def droppable_batches(self) -> int:
        return sum(isinstance(item, Batch) for feed in self._feeds.values() for item in feed.waiting)

    def holds_back(self, now: float) -> bool:
        return self.queued_bytes > self._backlog.limit_for_each and self._is_waited_for(now)

    def call_when_relieved(self, callback: Callable[[float], None], now: float) -> None:
        self._on_relief[callback] = None
        self._warn("subscriber %r is slow, and holds back the publishers of %r", now)

    def review(self, now: float) -> None:
        """Notices what no packet announces: that the subscriber has stalled or gone silent."""
        if self._took_data():
            self._progress_at = now
        if not self.holds_back(now):
            self._relieve(now)
            if self.queued_bytes > self._backlog.limit_for_each:
                self._shed(now)

    def _took_data(self) -> bool:
        """Since the last review. ACKs show that only while the link holds it up, and not the application."""
        channels = [channel for feed in self._feeds.values() if (channel := feed.channel)]
        before, self._last_seen = (
            self._last_seen,
            {each: (each.credit_rises, each.acked_bytes) for each in channels},
        )
        counts_acks = not any(each.out_of_credit and not each.has_unacked for each in channels)
        for channel in channels:
            credit_rises, acked_bytes = before.get(channel, (0, 0))
            if channel.credit_rises > credit_rises or (counts_acks and channel.acked_bytes > acked_bytes):
                return True
        return False

    def _is_waited_for(self, now: float) -> bool:
        present = self._peer is not None and self._peer.is_responsive(now)
        if self._backlog.total > HARD_CEILING * self._backlog.settings.total_queue_bytes:
            return False
        return self._may_wait and present and now - self._progress_at < self._backlog.settings.stall_time

    def _feed(self, topic: str, nice: int) -> DeliveryQueue:
        nice = 0 if self.is_durable else nice  # its marks are offsets, so it has to keep the log's order
        feed = self._feeds.get((topic, nice))
        if feed is None:
            self._nices.add(nice)
            feed = self._feeds[topic, nice] = DeliveryQueue(
                topic, nice, self.number, self._on_left, self.is_durable
            )
            if self._peer:
                feed.attach(self._peer.connection.outbound)
        return feed

    def retire_idle_feeds(self, now: float) -> None:
        """Or a pattern over ever new topics would gather feeds without end."""
        for key, feed in list(self._feeds.items()) if len(self._feeds) > FEEDS_ALWAYS_KEPT else ():
            if feed.is_empty and not feed.used:
                self._feeds.pop(key).detach(now)
            feed.used = False

    def _on_left(self, batch: Batch, delivered: bool, now: float) -> None:
        self._account(-batch.weight, now)
        if delivered:
            self._backlog.delivered += batch.head.messages
        else:
            self.missed += batch.head.messages
            self._backlog.missed += batch.head.messages
        if self.on_room:
            self.on_room()
        if self._on_relief and not self.holds_back(now):
            self._relieve(now)

    def _account(self, change: int, now: float) -> None:
        if not self.queued_bytes:
            self._backlog.subscriptions[self] = None
            self._progress_at = now
        self.queued_bytes += change
        self._backlog.total += change
        assert 0 <= self.queued_bytes <= self._backlog.total, "a queue's bytes are miscounted"
        if not self.queued_bytes:
            del self._backlog.subscriptions[self]
            assert self._backlog.subscriptions or not self._backlog.total, "an empty backlog counts bytes"

    def _relieve(self, now: float) -> None:
        callbacks, self._on_relief = self._on_relief, {}
        for callback in callbacks:
            callback(now)

    def _shed(self, now: float) -> None:
        """Drops the oldest batches, but keeps the newest even if it alone is over the limit."""
        if self.is_durable:
            return  # it is given no more than its window
        target = self._backlog.limit_for_each * SHED_TO
        oldest = [(_arrival(feed.waiting[0]), key) for key, feed in self._feeds.items() if feed.waiting]
        heapq.heapify(oldest)
        while oldest and self.queued_bytes > target:
            _, key = heapq.heappop(oldest)
            feed = self._feeds[key]
            if not oldest and len(feed.waiting) == 1:
                break
            feed.drop_oldest(GapReason.OVERFLOW, now)
            self._warn("subscriber %r is too far behind on %r, and loses its oldest messages", now)
            if feed.waiting:
                heapq.heappush(oldest, (_arrival(feed.waiting[0]), key))

    def _warn(self, text: str, now: float) -> None:
        if now >= self._warned_at.get(text, -WARNING_INTERVAL) + WARNING_INTERVAL:
            self._warned_at[text] = now
            self._log.warning(text, self.client, ", ".join(self.patterns))


def _arrival(item: Item) -> float:
    return item.arrived if isinstance(item, Batch) else 0.0
