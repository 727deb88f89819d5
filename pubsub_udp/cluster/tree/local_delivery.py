"""Hands each message to this broker's subscribers once, however often and by whatever way it comes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.transport.cursors import Cursors, Position
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.batch import without_previous
from pubsub_udp.wire.control import Code, GapNotice, GapReason

EVERY_TOPIC: Final = "$all"  # the channel of a gap that cannot be told by topic
AGE_MARGIN: Final = 0.1  # a message's age is a sum of estimates
REMEMBERED_JUMPS: Final = 4
REMEMBERED_REFUSALS: Final = 1024
UNKNOWN_GAP: Final = GapNotice(GapReason.CUT_OFF)

Accepts = Callable[[Subscription], bool]


@dataclass
class _Jump:
    """Indices that were passed over when a publisher changed brokers. Its old one may still have them."""

    first: int
    last: int
    old_origin: int
    new_origin: int
    seen_by: float  # subscriptions that are so old, and have no filter, have counted the hole themselves


class _Passage(Position):
    __slots__ = ("advanced_at", "has_passed_over", "jumps", "origin", "reaches_to", "refused", "topic")

    def __init__(self) -> None:
        super().__init__()
        self.topic = ""
        self.origin = 0
        self.advanced_at = -NEVER
        self.reaches_to = -NEVER  # a subscription made by then may have had some of it, and is owed the rest
        self.has_passed_over = False  # a subscription that the last batch matched
        self.jumps: tuple[_Jump, ...] = ()
        self.refused: tuple[int, ...] = ()  # the ends of batches for a recipient that was not subscribed

    def advance(self, first: int, last: int, previous: int, origin: int, now: float) -> None:
        if origin != self.origin and first > self.reached + 1:
            jump = _Jump(
                self.reached + 1, first - 1, self.origin, origin, self.advanced_at if previous else -NEVER
            )
            self.jumps = (*self.jumps[1 - REMEMBERED_JUMPS :], jump)
        self.origin, self.reached, self.advanced_at = origin, last, now

    def take_skipped(self, first: int, last: int, origin: int) -> tuple[range, _Jump] | None:
        for jump in self.jumps:
            skipped = range(max(first, jump.first), min(last, jump.last) + 1)
            if skipped and origin != jump.new_origin:
                jump.first = skipped.stop
                return skipped, jump
        return None


class LocalDelivery:
    def __init__(self, core: BrokerCore) -> None:
        self._core = core
        self._passages = Cursors(_Passage, core.context.settings.max_streams)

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
        """Whether anybody got it, now or before. `reaches_to` says how new a subscription `accepts` takes."""
        head, passage = batch.head, self._passages.of(batch.head.stream, now)
        if head.last <= passage.reached:
            self._core.context.trace.note_batch("dropped", topic, batch, why="it has been here before")
            return True
        if head.first <= passage.reached:
            (batch,) = OpenedBatch(batch).parts(range(passage.reached + 1 - head.first, head.messages), True)
        elif passage.has_passed_over or (head.previous > passage.reached and origin == passage.origin):
            # Nobody here wanted those, which is no loss: what one origin loses, it sends as a gap.
            batch = batch._replace(head=head._replace(previous=0), body=without_previous(batch.body))
        passage.topic, passage.has_passed_over = topic, False
        passage.advance(head.first, head.last, head.previous, origin, now)
        passage.reaches_to = now if reaches_to is None else reaches_to
        batch = self._core.log.append_forwarded(topic, batch, receipt)
        return self._core.subscriptions.deliver(topic, batch, now, receipt, accepts)

    def note_passed_over(self, stream: int, now: float) -> None:
        """A subscription may get only some of what was routed before the root knew it. That is no loss."""
        self._passages.of(stream, now).has_passed_over = True

    def deliver_replayed(
        self, topic: str, batch: Batch, origin: int, receipt: Receipt, now: float, accepts: Accepts
    ) -> bool:
        def was_there(subscription: Subscription) -> bool:
            return subscription.since <= reaches_to and accepts(subscription)

        head, passage = batch.head, self._passages.of(batch.head.stream, now)
        published_by = batch.born + head.last_delay_us / 1e6 + AGE_MARGIN
        reaches_to = max(passage.reaches_to, published_by)
        if found := passage.take_skipped(head.first, head.last, origin):
            skipped, jump = found
            positions = range(skipped.start - head.first, skipped.stop - head.first)
            (late,) = OpenedBatch(batch).parts(positions, True)
            for subscription, parts in self._core.subscriptions.match(topic, late).items():
                is_owed = subscription.since <= published_by and accepts(subscription)
                if is_owed and (subscription.where or subscription.since > jump.seen_by):
                    missed = sum(part.head.messages for part in parts)
                    notice = UNKNOWN_GAP._replace(missed=missed, publisher=head.publisher)
                    subscription.report_gap(topic, notice, batch.nice)
        return self.deliver(topic, batch, origin, receipt, now, was_there, reaches_to)

    def deliver_addressed(self, topic: str, batch: Batch, origin: int, receipt: Receipt, now: float) -> Code:
        head, passage = batch.head, self._passages.of(batch.head.stream, now)
        # A batch that comes again has the fate of its first copy, though later ones have passed since.
        if head.last <= passage.reached:
            return Code.NO_SUCH_CLIENT if head.last in passage.refused else Code.OK
        if not self._core.subscriptions.is_subscribed(head.handling.recipient or "", topic):
            passage.refused = (*passage.refused[1 - REMEMBERED_REFUSALS :], head.last)
            return Code.NO_SUCH_CLIENT
        passage.refused = tuple(last for last in passage.refused if last != head.last)
        self.deliver(topic, batch, origin, receipt, now)
        return Code.OK

    def deliver_gap(
        self, topic: str, gap: GapNotice, origin: int, nice: int, born: float, now: float
    ) -> None:
        """The origin could not keep these for as long as this broker was cut off."""
        if not gap.stream:
            self.tell_all(topic)
            return
        passage = self._passages.of(gap.stream, now)
        if gap.last <= passage.reached:
            if passage.take_skipped(gap.first, gap.last, origin):
                self.tell_all(topic)
            return
        lost_until = max(born + gap.offset / 1e6 + AGE_MARGIN, passage.reaches_to) if gap.offset else NEVER
        self._tell_absent(topic, made_before=lost_until)
        first = max(gap.first, passage.reached + 1)
        exact = gap._replace(
            first=first, missed=min(gap.missed, gap.last - passage.reached), previous=0, offset=0
        )
        passage.topic = topic
        passage.advance(gap.first, gap.last, 0, origin, now)
        passage.reaches_to = max(passage.reaches_to, born)
        for subscription in self._core.subscriptions.to(topic):
            if subscription.since > lost_until:
                continue
            is_countable = not subscription.where and subscription.since <= born
            subscription.report_gap(
                topic, exact if is_countable else UNKNOWN_GAP._replace(publisher=gap.publisher), nice
            )

    def tell_of_streams_from(self, origin: int) -> None:
        """Tell of a gap in each stream of a killed broker that has not resumed elsewhere.

        Classic publishers are acknowledged before their messages have left their broker.
        """
        topics = {
            passage.topic: None
            for passage in self._passages
            if passage.origin == origin
            or any(jump.old_origin == origin and jump.first <= jump.last for jump in passage.jumps)
        }
        for topic in topics:
            if not topic.startswith("$"):
                self.tell_all(topic)

    def _tell_absent(self, topic: str, made_before: float = NEVER, made_after: float = -NEVER) -> None:
        topics = None if topic == EVERY_TOPIC else topic
        self._core.log.offsets.report_gap_to_absent(topics, GapReason.CUT_OFF, made_before, made_after)

    def tell_all(self, topic: str, made_before: float = NEVER, made_after: float = -NEVER) -> None:
        """Tell the subscriptions that were made between those times that they may have missed something."""
        subscriptions, is_for_all = self._core.subscriptions, topic == EVERY_TOPIC
        self._tell_absent(topic, made_before, made_after)
        for subscription in subscriptions if is_for_all else subscriptions.to(topic):
            if made_after <= subscription.since <= made_before:
                subscription.report_gap(
                    next(iter(subscription.patterns)) if is_for_all else topic, UNKNOWN_GAP
                )
