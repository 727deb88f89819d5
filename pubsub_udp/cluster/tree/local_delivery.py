"""Hands each message to this broker's subscribers once, however often and by whatever way it comes.

Each stream has a cursor here, and whatever is not beyond it is a repeat. A replayed batch or a gap goes only
to the subscriptions that existed when its origin took it, since later ones were never owed it. One that
starts from a time counts as having existed from then. It also takes replayed batches that are older, as it
does while it reads the log.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.transport.cursors import Cursors, Position
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.batch import BatchHead, without_previous
from pubsub_udp.wire.control import TRACE_TOPIC, Code, GapNotice, GapReason

EVERY_TOPIC: Final = "$all"  # A gap that concerns no known topic travels under this name.
BROKERS_TOPICS: Final = "$brokers"  # A gap that concerns only the `$` topics travels under this one.
AGE_MARGIN: Final = 0.1  # A message's age is a sum of estimates, so it may be off by this much.
REMEMBERED_SKIPS: Final = 4
REMEMBERED_REFUSALS: Final = 1024
UNKNOWN_GAP: Final = GapNotice(GapReason.CUT_OFF)

Accepts = Callable[[Subscription], bool]


@dataclass
class _Skip:
    """These indices were skipped when a publisher changed brokers. Its old one may still have them."""

    first: int
    last: int
    old_origin: int
    new_origin: int
    seen_by: float  # Unfiltered subscriptions from before this time have counted the hole themselves.


class _StreamCursor(Position):
    __slots__ = (
        "advanced_at",
        "has_passed_over",
        "has_reported_hole",
        "origin",
        "reaches_to",
        "refused",
        "skips",
        "topic",
    )

    def __init__(self) -> None:
        super().__init__()
        self.topic = ""
        self.origin = 0
        self.advanced_at = -NEVER
        self.reaches_to = -NEVER  # A subscription made by then may have had some, and is owed the rest.
        self.has_passed_over = False  # The last batch matched a subscription, but was not routed to it.
        self.has_reported_hole = False
        self.skips: tuple[_Skip, ...] = ()
        self.refused: tuple[
            int, ...
        ] = ()  # The batches that end here had a recipient that was not subscribed.

    def advance(self, first: int, last: int, previous: int, origin: int, now: float) -> None:
        if origin != self.origin and first > self.reached + 1:
            skip = _Skip(
                self.reached + 1, first - 1, self.origin, origin, self.advanced_at if previous else -NEVER
            )
            self.skips = (*self.skips[1 - REMEMBERED_SKIPS :], skip)
        self.origin, self.reached, self.advanced_at = origin, last, now

    def take_skipped(self, first: int, last: int, origin: int) -> tuple[range, _Skip] | None:
        for skip in self.skips:
            skipped = range(max(first, skip.first), min(last, skip.last) + 1)
            if skipped and origin != skip.new_origin:
                skip.first = skipped.stop
                return skipped, skip
        return None


class LocalDelivery:
    def __init__(self, core: BrokerCore) -> None:
        self._core = core
        self._cursors = Cursors(_StreamCursor, core.context.settings.max_streams)
        self._clock = self._aged_at = 0.0  # `_clock` is the cursors' time.
        self.on_queued_gap: Callable[[], None] = lambda: None  # A durable one's gap is only in memory.

    def age_cursors(self, now: float, is_paused: bool) -> None:
        """Cursors do not age while a broker with a store is away, since it may send some batches again."""
        self._clock += 0.0 if is_paused else now - self._aged_at
        self._aged_at = now

    def deliver(
        self,
        topic: str,
        batch: Batch,
        origin: int,
        receipt: Receipt | None,
        now: float,
        accepts: Accepts | None = None,
        reaches_to: float | None = None,
    ) -> bool:
        """Return whether anybody got it, now or before. `accepts` takes subscriptions up to `reaches_to`."""
        head, cursor = batch.head, self._cursors.of(batch.head.stream, self._clock)
        if head.last <= cursor.reached:
            self._core.context.trace.note_batch("dropped", topic, batch, why="it has been here before")
            if receipt:  # Its origin forgets it after this, so its first copy has to be on disk.
                self._core.log.hold_until_kept(receipt, topic, may_fail=False)
            return True
        if head.first <= cursor.reached:
            (batch,) = OpenedBatch(batch).parts(range(cursor.reached + 1 - head.first, head.messages), True)
        elif cursor.has_passed_over or (head.previous > cursor.reached and origin == cursor.origin):
            # Nobody here wanted those, which is no loss: what one origin loses, it sends as a gap.
            batch = replace(batch, head=replace(head, previous=0), body=without_previous(batch.body))
        if origin != cursor.origin and self._core.log.has_store:
            self._store_hole(topic, head, origin, cursor)
        cursor.topic, cursor.has_passed_over = topic, False
        cursor.advance(head.first, head.last, head.previous, origin, now)
        cursor.reaches_to = now if reaches_to is None else reaches_to
        batch = self._core.log.append_forwarded(topic, batch, receipt)
        return self._core.subscriptions.deliver(topic, batch, now, receipt, accepts)

    def _store_hole(self, topic: str, head: BatchHead, origin: int, cursor: _StreamCursor) -> None:
        log = self._core.log
        reached = cursor.reached or log.last_forwarded_index(topic, head.stream)
        if head.first > reached + 1:
            cursor.has_reported_hole = False
            log.holes.add(topic, head.stream, reached + 1, head.first - 1, origin)

    def note_passed_over(self, stream: int) -> None:
        """Note that a batch was routed before the root knew a new subscription, which is no loss."""
        self._cursors.of(stream, self._clock).has_passed_over = True

    def deliver_replayed(
        self,
        topic: str,
        batch: Batch,
        origin: int,
        receipt: Receipt,
        now: float,
        accepts: Accepts,
        lateness_us: int,
    ) -> bool:
        def was_there(subscription: Subscription) -> bool:
            # One that starts from a time takes older ones too, as it does while it reads the log.
            is_owed = subscription.starts_from_a_time or subscription.owed_from <= reaches_to
            return is_owed and accepts(subscription)

        head, cursor = batch.head, self._cursors.of(batch.head.stream, self._clock)
        taken_by = batch.born + (head.last_delay_us + lateness_us) / 1e6 + AGE_MARGIN
        reaches_to = max(cursor.reaches_to, taken_by)
        if found := cursor.take_skipped(head.first, head.last, origin):
            skipped, skip = found
            positions = range(skipped.start - head.first, skipped.stop - head.first)
            (late,) = OpenedBatch(batch).parts(positions, True)
            for subscription, parts in self._core.subscriptions.match(topic, late).items():
                is_owed = subscription.owed_from <= taken_by and accepts(subscription)
                if is_owed and (subscription.where or subscription.since > skip.seen_by):
                    missed = sum(part.head.messages for part in parts)
                    notice = UNKNOWN_GAP._replace(missed=missed, publisher=head.publisher)
                    subscription.report_gap(topic, notice, batch.nice)
        return self.deliver(topic, batch, origin, receipt, now, was_there, reaches_to)

    def deliver_backlog(
        self, topic: str, batch: Batch, origin: int, receipt: Receipt, now: float, lateness_us: int
    ) -> None:
        """Deliver a batch from another broker's store. An earlier run of this broker may have had it."""
        head, log = batch.head, self._core.log
        cursor = self._cursors.of(head.stream, self._clock)
        cursor.reached = cursor.reached or log.last_forwarded_index(topic, head.stream)
        hole = log.holes.get(topic, head.stream)
        if hole and origin != hole.next_origin and head.first <= hole.last and head.last >= hole.first:
            cursor.reached = max(cursor.reached, hole.last)
            if not cursor.has_reported_hole:
                cursor.has_reported_hole = True
                self.report_unknown_gap(topic)
            receipt.hold()  # Its origin forgets it after this, so the gap has to be on disk.
            log.storage.when_written(receipt.release)
            self.deliver(topic, batch, origin, receipt, now)
            return
        self.deliver_replayed(topic, batch, origin, receipt, now, lambda _: True, lateness_us)

    def deliver_addressed(self, topic: str, batch: Batch, origin: int, receipt: Receipt, now: float) -> Code:
        head, cursor = batch.head, self._cursors.of(batch.head.stream, self._clock)
        # A batch that comes again has the fate of its first copy, though later ones have passed since.
        if head.last <= cursor.reached:
            return Code.NO_SUCH_CLIENT if head.last in cursor.refused else Code.OK
        if not self._core.subscriptions.is_subscribed(head.handling.recipient or "", topic):
            cursor.refused = (*cursor.refused[1 - REMEMBERED_REFUSALS :], head.last)
            return Code.NO_SUCH_CLIENT
        cursor.refused = tuple(last for last in cursor.refused if last != head.last)
        self.deliver(topic, batch, origin, receipt, now)
        return Code.OK

    def deliver_gap(
        self, topic: str, gap: GapNotice, origin: int, nice: int, born: float, now: float
    ) -> None:
        """Report messages that their origin could not keep for as long as this broker was cut off."""
        if not gap.stream:
            self.report_unknown_gap(topic)
            return
        cursor = self._cursors.of(gap.stream, self._clock)
        if gap.last <= cursor.reached:
            if cursor.take_skipped(gap.first, gap.last, origin):
                self.report_unknown_gap(topic)
            return
        lost_until = max(born + gap.offset / 1e6 + AGE_MARGIN, cursor.reaches_to) if gap.offset else NEVER
        self._core.log.offsets.report_gap_to_absent(topic, GapReason.CUT_OFF, lost_until)
        first = max(gap.first, cursor.reached + 1)
        exact = gap._replace(
            first=first, missed=min(gap.missed, gap.last - cursor.reached), previous=0, offset=0
        )
        cursor.topic = topic
        cursor.advance(gap.first, gap.last, 0, origin, now)
        cursor.reaches_to = max(cursor.reaches_to, born)
        for subscription in self._core.subscriptions.to(topic):
            if subscription.owed_from > lost_until:
                continue
            is_countable = not subscription.where and subscription.owed_from <= born
            subscription.report_gap(
                topic, exact if is_countable else UNKNOWN_GAP._replace(publisher=gap.publisher), nice
            )

    def report_gaps_in_streams_from(self, origin: int) -> None:
        """Tell of a gap in each stream of a killed broker that has not resumed elsewhere.

        Classic publishers are acknowledged before their messages have left their broker.
        """
        topics = {
            cursor.topic: None
            for cursor in self._cursors
            if cursor.origin == origin
            or any(skip.old_origin == origin and skip.first <= skip.last for skip in cursor.skips)
        }
        for topic in topics:
            if not topic.startswith("$"):
                self.report_unknown_gap(topic)

    def report_unknown_gap(
        self,
        topic: str,
        made_before: float = NEVER,
        made_after: float = -NEVER,
        reason: int = GapReason.CUT_OFF,
    ) -> None:
        """Tell the subscriptions that were made between those times that they may have missed something."""
        subscriptions = self._core.subscriptions
        if topic != BROKERS_TOPICS:
            offsets = self._core.log.offsets
            offsets.report_gap_to_absent(
                None if topic == EVERY_TOPIC else topic, reason, made_before, made_after
            )
        for subscription in (
            subscriptions if topic in (EVERY_TOPIC, BROKERS_TOPICS) else subscriptions.to(topic)
        ):
            is_affected = made_after <= subscription.since and subscription.owed_from <= made_before
            if is_affected and (name := _name_of_gap(topic, subscription)):
                subscription.report_gap(name, GapNotice(reason))
                if subscription.is_durable:
                    self.on_queued_gap()


def _name_of_gap(topic: str, subscription: Subscription) -> str | None:
    """Return the topic or pattern under which the subscription is told, or None if it is not concerned."""
    if topic == BROKERS_TOPICS:
        return next((each for each in subscription.patterns if each[0] == "$" and each != TRACE_TOPIC), None)
    return next(iter(subscription.patterns)) if topic == EVERY_TOPIC else topic
