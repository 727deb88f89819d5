"""One subscription at the broker: its delivery queues, and what happens when they hold too much.

Over its limit, a subscription holds back the receipts of its publishers, for as long as its client is
responsive and makes progress. Otherwise it drops its oldest batches, and the client gets a gap for them.
A durable subscription never drops, because the log gives it only a window at a time.
"""

import heapq
from collections import deque
from collections.abc import Callable
from typing import Final

from mypy_extensions import mypyc_attr

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.delivery_queue import DeliveryQueue, Item, gap_in_place_of, spool_gap
from pubsub_udp.broker.limits import Limits
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.receipt import Then
from pubsub_udp.broker.selector import Selector
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.broker.sink import Sink
from pubsub_udp.matching.filters import Filter
from pubsub_udp.transport.node import NEVER, Logger
from pubsub_udp.wire.control import GapNotice, GapReason, Overflow, Subscribe

SHED_TO: Final = 63 / 64  # Dropping to this share of the limit saves a search for the oldest at every batch.
HARD_CEILING: Final = 2  # What publishers had under way can take all queues to so many times their cap.
WARNING_INTERVAL: Final = 30.0
QUEUES_ALWAYS_KEPT: Final = 64
BATCHES_IN_A_QUEUE: Final = 16
NEVER_CUT: Final = 60_000  # bytes


class Backlog:
    """Counts what is queued for all subscriptions together."""

    def __init__(self, settings: BrokerSettings, limits: Limits, logger: Logger) -> None:
        self.logger = logger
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


@mypyc_attr(weakrefs=True)
class Subscription:
    def __init__(
        self, session: Session, request: Subscribe, where: Filter, backlog: Backlog, now: float
    ) -> None:
        self.session = session
        self.selector = selector = Selector(session.name, request.patterns, where)
        self.client, self.patterns, self.where = selector.client, selector.patterns, where
        self.includes = selector.includes
        self.sink: Sink | None = None  # It is None while the client has not asked for it on its connection.
        self.number = request.subscription
        self.since = now - request.standing_us / 1e6
        # It is owed what was published from this time on, which may still be on its way from other brokers.
        self.owed_from = min(self.since, now - (request.since_us or 0) / 1e6)
        self.is_open = True
        self.is_durable = bool(request.durable)
        self.starts_from_a_time = request.since_us is not None
        self.is_member = False  # Its messages come from a group, which also limits them.
        self.addressee: str | None = self.client  # It gets the messages that are addressed to this name.
        self.began_in_the_past = False  # This is set if it has started with history or a replay.
        self.has_fetched_history = False  # Its history has come from a network, and is in no log here.
        self.queued_bytes = 0
        self.missed = 0
        self.on_room: Callable[[], None] | None = None  # It is called when a batch has left.
        self.on_closed: Then | None = None
        self.overflow = request.overflow
        self._backlog = backlog
        self._queues: dict[tuple[str, int], DeliveryQueue] = {}
        self._nices: set[int] = set()
        self._on_relief: dict[Then, None] = {}
        self._on_live: list[Then] = []
        self._deferred: deque[tuple[str, int, Item]] | None = None  # Live items wait here for history.
        # The client has each stream up to here. A repeat that overflowed would count as missed.
        self._reached = {} if self.is_durable else dict(request.cursors)
        self._resumed_streams = frozenset(self._reached)
        # By topic and publisher, this has the birth of the first replayed batch of a stream that the client
        # did not know. That publisher has restarted, and its earlier streams have ended.
        self._new_stream_at: dict[tuple[str, str], float] = {}
        self._held: dict[str, list[Batch]] = {}  # Live batches wait here while a topic's log is read.
        self._progress_at = 0.0
        self._warned_at: dict[str, float] = {}

    def attach(self) -> None:
        """Offer the queues to the session's present sink."""
        if (sink := self.session.sink) and sink is not self.sink:
            self.sink = sink
            for queue in self._queues.values():
                queue.rewind()
                sink.offer(queue)

    def detach(self, now: float) -> None:
        sink, self.sink = self.sink, None
        if sink:
            for queue in self._queues.values():
                sink.withdraw(queue, now)
        self._relieve(now)

    def close(self, now: float) -> None:
        self.is_open, self.on_room = False, None
        self._account(-self.queued_bytes, now)
        self.detach(now)
        self._queues.clear()
        on_closed, self.on_closed = self.on_closed, None
        if on_closed:
            on_closed(now)

    @property
    def awaits_history(self) -> bool:
        return self._deferred is not None

    def when_live(self, then: Then, now: float) -> None:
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
            elif isinstance(item, Batch) and self._is_overtaken(topic, item):
                self._account(-item.weight, now)
                for gap in _gaps_for_overtaken(item):
                    self._enqueue(topic, nice, gap)
            else:
                self._enqueue(topic, nice, item)
        self._deferred = None
        while self._on_live and not self.awaits_history:  # One of them may start another search.
            self._on_live.pop(0)(now)

    def _is_repeat(self, batch: Batch) -> bool:
        return batch.head.last <= self._reached.get(batch.head.stream, 0)

    def _is_overtaken(self, topic: str, batch: Batch) -> bool:
        """Return whether the batch is from before its publisher's restart, and the replay went past that.

        Such a batch comes from another broker's backlog, which reaches further back than its replay buffer.
        """
        head = batch.head
        new_stream_at = self._new_stream_at.get((topic, head.publisher), -NEVER)
        return head.stream in self._resumed_streams and batch.born < new_stream_at

    def hold_topic(self, topic: str) -> None:
        self._held[topic] = []

    def release_topic(self, topic: str, now: float, deliver: bool) -> None:
        held = self._held.pop(topic, ())
        for batch in held if deliver else ():
            self.put(topic, batch, now)

    def delivered_to(self, topic: str, log: int) -> int | None:
        """Return an offset before which the client has all that it was given, or None if it has all."""
        queues = [self._queues.get((topic, nice)) for nice in self._nices]
        offsets = [queue.delivered_to for queue in queues if queue and not queue.is_empty]
        return min((offset if whose == log else 0 for whose, offset in offsets), default=None)

    @property
    def undelivered_gap_reason(self) -> int:
        """Return the reason of a gap for what is queued and cannot be read from the log again, or 0."""
        if self.has_fetched_history and (
            self.awaits_history or any(queue.has_unlogged_batch for queue in self._queues.values())
        ):
            return GapReason.CUT_OFF
        gaps = [gap for queue in self._queues.values() for gap in queue.gaps]
        return next((gap.reason for gap in gaps if not gap.log and gap.reason != GapReason.TOPIC_DROPPED), 0)

    def put_live(self, topic: str, batch: Batch, now: float) -> None:
        if topic not in self._held:
            self.put(topic, batch, now)
        elif not (self.starts_from_a_time and batch.log_id):  # Otherwise its reader will come to the batch.
            self._held[topic].append(batch)

    def put(self, topic: str, batch: Batch, now: float, is_history: bool = False) -> None:
        """Queue a batch, even while the topic's live batches are held back for the reading of its log."""
        if self._reached and self._is_repeat(batch):
            return
        if self._new_stream_at and not is_history and self._is_overtaken(topic, batch):
            for gap in _gaps_for_overtaken(batch):
                self.report_gap(topic, gap, batch.nice)
            return
        if len(batch.body) > self._backlog.largest_batch and batch.head.messages > 1 and not self.is_durable:
            for part in OpenedBatch(batch).cut_to(self._backlog.largest_batch):
                self.put(topic, part, now, is_history)
            return
        if is_history and not self.is_durable:
            if self._resumed_streams and batch.head.stream not in self._reached:
                self._new_stream_at[topic, batch.head.publisher] = batch.born
            self._reached[batch.head.stream] = batch.head.last
        if self._deferred is None or is_history:
            self._enqueue(topic, batch.nice, batch)
        else:
            self._deferred.append((topic, batch.nice, batch))
        self._account(batch.weight, now)
        if self.queued_bytes > self._backlog.limit_for_each and not self.is_durable:
            if not self._backlog.limits.refusal("queue_bytes", self.queued_bytes):
                self._backlog.limits.refusal("total_queue_bytes", self._backlog.total)
            if not self._is_waited_for(now):
                self._shed(now)

    def put_retained(self, topic: str, copy: Batch, now: float, may_overtake: bool) -> None:
        """Queue a retained copy. If it may overtake its stream, the subscription takes that up after it."""
        if may_overtake and not self.is_durable:
            self._reached[copy.head.stream] = copy.head.last
        self._enqueue(topic, copy.nice, copy)
        self._account(copy.weight, now)

    def first_waiting_indices(self) -> dict[int, int]:
        """Return, for each stream, the first index of the live messages that have yet to be sent."""
        queued = [item for queue in self._queues.values() for item in queue.waiting]
        indices: dict[int, int] = {}
        for item in queued + [item for _, _, item in self._deferred or ()]:
            if isinstance(item, Batch) and not item.head.handling.is_retained_copy:
                indices.setdefault(item.head.stream, item.head.first)
        return indices

    def put_from_group(self, topic: str, item: Item, now: float) -> None:
        self._enqueue(topic, 0, item)
        if isinstance(item, Batch):
            self._account(item.weight, now)

    def report_gap(self, topic: str, gap: GapNotice, nice: int = 0) -> None:
        if self._deferred is None:
            self._enqueue(topic, nice, gap)
        else:
            self._deferred.append((topic, nice, gap))

    @property
    def droppable_batches(self) -> int:
        return sum(isinstance(item, Batch) for queue in self._queues.values() for item in queue.waiting)

    def holds_back(self, now: float) -> bool:
        return self.queued_bytes > self._backlog.limit_for_each and self._is_waited_for(now)

    def call_when_relieved(self, callback: Then, now: float) -> None:
        self._on_relief[callback] = None
        self._warn("subscriber %r is slow, and holds back the publishers of %r", now)

    def review(self, now: float) -> None:
        """Notice what no packet announces: that the subscriber has stalled or gone silent."""
        if self.sink and self.sink.has_made_room(self._queues.values()):
            self._progress_at = now
        if not self.holds_back(now):
            self._relieve(now)
            if self.queued_bytes > self._backlog.limit_for_each:
                self._shed(now)

    def _is_waited_for(self, now: float) -> bool:
        present = self.sink is not None and self.sink.is_responsive(now)
        if self._backlog.total > HARD_CEILING * self._backlog.settings.total_queue_bytes:
            return False
        may_wait = self.overflow == Overflow.WAIT and self._backlog.settings.overflow == "wait"
        return may_wait and present and now - self._progress_at < self._backlog.settings.stall_time

    def _enqueue(self, topic: str, nice: int, item: Item) -> None:
        # A durable subscription's client commits offsets, so it has to keep the log's order.
        nice = 0 if self.is_durable else nice
        queue = self._queues.get((topic, nice))
        if queue is None:
            self._nices.add(nice)
            queue = self._queues[topic, nice] = DeliveryQueue(
                topic, nice, self.number, self._on_left, self.is_durable, self.is_member
            )
        queue.put(item)
        if self.sink:
            self.sink.offer(queue)

    def retire_idle_queues(self, now: float) -> None:
        """Remove the queues that have not been used since the last call, since topics may be without end."""
        for key, queue in list(self._queues.items()) if len(self._queues) > QUEUES_ALWAYS_KEPT else ():
            if queue.is_empty and not queue.used:
                del self._queues[key]
                if self.sink:
                    self.sink.withdraw(queue, now)
            queue.used = False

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
        """Drop the oldest batches, but keep the newest even if it alone is over the limit."""
        if self.is_durable or self.is_member:
            return
        target = self._backlog.limit_for_each * SHED_TO
        oldest = [(_arrival(queue.waiting[0]), key) for key, queue in self._queues.items() if queue.waiting]
        heapq.heapify(oldest)
        while oldest and self.queued_bytes > target:
            _, key = heapq.heappop(oldest)
            queue = self._queues[key]
            if not oldest and len(queue.waiting) == 1:
                break
            queue.drop_oldest(GapReason.OVERFLOW, now)
            self._warn("subscriber %r is too far behind on %r, and loses its oldest messages", now)
            if queue.waiting:
                heapq.heappush(oldest, (_arrival(queue.waiting[0]), key))

    def _warn(self, text: str, now: float) -> None:
        if now >= self._warned_at.get(text, -WARNING_INTERVAL) + WARNING_INTERVAL:
            self._warned_at[text] = now
            self._backlog.logger.warning(text, self.client, ", ".join(self.patterns))


def _gaps_for_overtaken(batch: Batch) -> list[GapNotice]:
    own = gap_in_place_of(batch.head, GapReason.CUT_OFF)
    return [spool_gap(batch.head), own] if batch.head.handling.dropped else [own]


def _arrival(item: Item) -> float:
    return item.arrived if isinstance(item, Batch) else 0.0
