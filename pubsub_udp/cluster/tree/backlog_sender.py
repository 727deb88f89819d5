"""Sends one peer what waits for it in the logs, for as long as one epoch lasts.

Topics take turns, the shortest backlog first, within one window. Each receipt moves the peer's committed
offset, so the next epoch or the next run goes on from there. Meanwhile the outbox leaves the peer out of a
topic's live batches, which follow through the log and so keep their order. When the peer has nearly caught
up, the outbox holds the topic back for a moment. Once the peer has all before that, it gets live batches.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Final, NamedTuple

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.log.storage import ENTRY_OVERHEAD, Entry, Read
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.receipt import Receipt, Then
from pubsub_udp.cluster.tree.forwarding import Forwarding
from pubsub_udp.cluster.tree.late_batches import LateBatches, lateness_us
from pubsub_udp.cluster.tree.local_delivery import EVERY_TOPIC
from pubsub_udp.cluster.tree.models.model import filter_of
from pubsub_udp.cluster.tree.outbox import Outbox
from pubsub_udp.matching.index import SubscriptionIndex
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.batch import decode_batch_head
from pubsub_udp.wire.control import GapNotice, GapReason
from pubsub_udp.wire.envelope import BACKLOG, DESCENDING, RECENT, REPLAYED, Envelope, mark_brokers
from pubsub_udp.wire.header import MAX_NICE
from pubsub_udp.wire.peering import BacklogInterest

WINDOW: Final = 512 << 10  # bytes that are being read, or await their receipts
READ_SIZE: Final = 32 << 10
NEARLY_CAUGHT_UP: Final = 2.0  # seconds in which the peer has confirmed all that there was


class _Sent(NamedTuple):
    receipt: Receipt
    end: int
    size: int


@dataclass(slots=True)
class _Topic:
    name: str
    next: int  # the offset to read from
    end: int  # No batch of this broker's publishers lies beyond this offset.
    in_flight: deque[_Sent] = field(default_factory=deque)
    used: int = 0  # of the window
    is_reading: bool = False
    goal: int = 0  # what `end` was at `goal_set_at`
    goal_set_at: float = -NEVER


class BacklogSender:
    def __init__(
        self,
        broker: int,
        key: int,
        was_kept: Callable[[str], bool],
        log: MessageLog,
        outbox: Outbox,
        forwarding: Forwarding,
        late: LateBatches,
    ) -> None:
        """`was_kept` says whether the logs kept a topic for the peer up to the limits of retention."""
        self.broker = broker
        self.has_work = False
        self._key = key
        self._late = late
        self._was_kept = was_kept
        self._storage, self._offsets = log.storage, log.peers
        self._outbox = outbox
        self._forwarding = forwarding
        self._tree = forwarding.router.tree
        self._interests: dict[tuple[str, str], None] = {}
        self._index: SubscriptionIndex[tuple[str, str]] = SubscriptionIndex()
        self._used = 0  # of the window
        self._is_started = False
        logs = map(self._offsets.log, self._offsets.topics(key))
        topics = (_Topic(each.topic, each.committed[key], each.end) for each in logs)
        self.topics = {each.name: each for each in sorted(topics, key=lambda each: each.end - each.next)}
        self._changed = dict(self.topics)
        self._unread: OrderedDict[str, _Topic] = OrderedDict()
        for topic in self.topics:
            outbox.leave_out(topic, broker)

    def on_interest(self, interest: BacklogInterest) -> None:
        item = interest.pattern, interest.where
        if interest.present and item not in self._interests:
            self._interests[item] = None
            self._index.add(interest.pattern, filter_of(interest.where), item)
        elif not interest.present and item in self._interests:
            del self._interests[item]
            self._index.remove(interest.pattern, filter_of(interest.where), item)

    def start(self, now: float) -> None:
        """Begin, now that the peer has said what it wants."""
        self._is_started = self.has_work = True

    def on_published(self, name: str, end: int) -> None:
        topic = self.topics[name]
        if topic.next >= topic.end and not topic.is_reading:  # A fresh batch does not wait for its turn.
            self._unread[name] = topic
            self._unread.move_to_end(name, last=False)
        topic.end = end
        self._on_change(topic)

    def send_gap(self, made_before: float, then: Then, now: float) -> None:
        """Tell all of the peer's subscriptions from before that time that they may have missed something."""
        receipt = Receipt(then)
        self._send_gap(EVERY_TOPIC, GapReason.CUT_OFF, min(made_before, now), receipt, now)
        receipt.release(now)

    def advance(self, now: float) -> None:
        self.has_work = False
        changed, self._changed = self._changed, {}
        for topic in changed.values():
            self._commit(topic, now)
        while self._unread and self._used < WINDOW:
            _, topic = self._unread.popitem(last=False)
            if topic.next < (end := self._end_of(topic)):
                topic.is_reading = True
                self._used += READ_SIZE
                then = partial(self._on_read, topic, self._offsets.log(topic.name).head.start, end)
                self._storage.read(Read(topic.name, topic.next, end, READ_SIZE), then, self._is_current)

    def _is_current(self) -> bool:
        return self._forwarding.router.tree is self._tree

    def _on_change(self, topic: _Topic, now: float = 0.0) -> None:
        self._changed[topic.name], self.has_work = topic, self._is_started

    def _end_of(self, topic: _Topic) -> int:
        """Return how far to read. What waits in the outbox may have a recipient, and must not be passed."""
        return min(topic.end, self._outbox.end_of_first_unsent(topic.name) or topic.end)

    def _commit(self, topic: _Topic, now: float) -> None:
        """Move the peer's offset past what it has confirmed, and see what the topic needs next."""
        name, sent = topic.name, None
        while topic.in_flight and not topic.in_flight[0].receipt.holds:
            sent = topic.in_flight.popleft()
            self._used -= sent.size
            topic.used -= sent.size
        has_more = topic.next < self._end_of(topic) and self._index.groups_for(name)
        if not (has_more or topic.in_flight or topic.is_reading):
            del self.topics[name]
            self._unread.pop(name, None)
            self._offsets.drop(name, self._key)
            self._outbox.take_in(name, self.broker)
            return
        if sent:
            self._offsets.move(name, self._key, sent.end)
        if sent and sent.end >= topic.goal:
            if now - topic.goal_set_at < NEARLY_CAUGHT_UP:
                self._outbox.hold_for(name, self.broker)
            topic.goal, topic.goal_set_at = topic.end, now
        # A topic gets only its share of the window, so that a slow subscriber does not hold up the others.
        if has_more and not topic.is_reading and topic.used <= WINDOW // len(self.topics):
            self._unread[name] = topic

    def _on_read(
        self, topic: _Topic, log_start: int, asked_to: int, entries: list[Entry], now: float
    ) -> None:
        self._forwarding.router.update_tree(now)
        if not self._is_current():
            return
        topic.is_reading = False
        self._used -= READ_SIZE
        self._on_change(topic)
        log_start = 0 if self._storage.problem else log_start
        for entry in entries:
            self._skip_to(topic, max(entry.start, min(log_start, entry.end)), now)
            if entry.end > topic.next:
                size = len(entry.body) + ENTRY_OVERHEAD
                receipt = self._track(topic, entry.end, size)
                for part in self._wanted_parts(topic.name, entry):
                    envelope = self._envelope(0, part.nice)._replace(lateness_us=lateness_us(part))
                    self._forwarding.pass_backlog(topic.name, part, envelope, None, receipt, now)
                receipt.release(now)
        if not entries:
            self._skip_to(topic, asked_to, now)

    def _wanted_parts(self, topic: str, entry: Entry) -> Iterator[Batch]:
        """Leave out what other brokers sent, since they keep it, and what was for one recipient."""
        if not entry.is_own or (head := decode_batch_head(entry.body)).handling.recipient is not None:
            return
        # The time of arrival decides who is owed the batch. The broker's downtime is left out of its age,
        # since only the wall clock measures that, and the wall clock may be wrong.
        arrived = max(entry.born + entry.downtime, self._late.last_arrival(topic))
        batch, groups = (
            Batch(head, entry.body, entry.born, arrived, entry.nice),
            self._index.groups_for(topic),
        )
        opened = OpenedBatch(batch)
        if any(opened.is_for_all or group.unfiltered for group in groups):
            yield batch
            return
        positions = [
            position
            for position, attributes in enumerate(opened.attributes)
            if any(any(group.filtered(attributes)) for group in groups)
        ]
        yield from opened.parts(positions, filtered=False)

    def _skip_to(self, topic: _Topic, offset: int, now: float) -> None:
        """Send a gap for what is missing up to the offset. Within the log, only damage leaves a hole."""
        if offset > topic.next:
            reason = GapReason.RETENTION if self._was_kept(topic.name) else GapReason.CUT_OFF
            if offset > self._offsets.log(topic.name).head.start:
                reason = GapReason.STORE_DAMAGED
            receipt = self._track(topic, offset, 0)
            self._send_gap(topic.name, reason, now, receipt, now)
            receipt.release(now)

    def _track(self, topic: _Topic, end: int, size: int) -> Receipt:
        receipt = Receipt(partial(self._on_change, topic))
        topic.in_flight.append(_Sent(receipt, end, size))
        topic.next = end
        self._used += size
        topic.used += size
        return receipt

    def _send_gap(self, topic: str, reason: int, made_before: float, receipt: Receipt, now: float) -> None:
        envelope = self._envelope(RECENT, MAX_NICE)
        self._forwarding.pass_gap(topic, GapNotice(reason), made_before, envelope, None, receipt, now)

    def _envelope(self, flags: int, nice: int) -> Envelope:
        stage = DESCENDING | REPLAYED | BACKLOG | flags
        return Envelope(self._tree.epoch, self._tree.own, stage, nice, mark_brokers([self.broker]))
