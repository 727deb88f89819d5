"""Hands each message to this broker's subscribers once, however often and by whatever way it comes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.broker.selection import OpenedBatch
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.transport.cursors import Cursors, Position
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


class _Passage(Position):
    __slots__ = ("jumps", "origin", "refused", "topic")

    def __init__(self) -> None:
        super().__init__()
        self.topic = ""
        self.origin = 0
        self.jumps: tuple[_Jump, ...] = ()
        self.refused: tuple[int, ...] = ()  # the ends of batches for a recipient that was not subscribed

    def advance(self, first: int, last: int, origin: int) -> None:
        if origin != self.origin and first > self.reached + 1:
            jump = _Jump(self.reached + 1, first - 1, self.origin, origin)
            self.jumps = (*self.jumps[1 - REMEMBERED_JUMPS :], jump)
        self.origin, self.reached = origin, last

    def take_skipped(self, first: int, last: int, origin: int) -> range:
        for jump in self.jumps:
            skipped = range(max(first, jump.first), min(last, jump.last) + 1)
            if skipped and origin != jump.new_origin:
                jump.first = skipped.stop
                return skipped
        return range(0)


class Arrivals:
    def __init__(self, exchange: Exchange, own: int) -> None:
        self._exchange = exchange
        self._own = own
        self._passages = Cursors(_Passage)

    def deliver(
        self,
        topic: str,
        batch: Batch,
        origin: int,
        receipt: Receipt | None,
        now: float,
        accepts: Accepts | None = None,
    ) -> bool:
        """Whether anybody got it, now or before."""
        head, passage = batch.head, self._passages.of(batch.head.stream, now)
        if head.last <= passage.reached:
            self._exchange.note("dropped", topic, batch, why="it has been here before")
            return True
        if head.first <= passage.reached:
            (batch,) = OpenedBatch(batch).parts(range(passage.reached + 1 - head.first, head.messages), True)
        elif head.previous > passage.reached and (passage.reached or origin != self._own):
            # Nobody here wanted those, which is no loss. What is lost comes as a gap.
            batch = batch._replace(head=head._replace(previous=0), body=without_previous(batch.body))
        passage.topic = topic
        passage.advance(head.first, head.last, origin)
        return self._exchange.deliver(self._exchange.topic(topic), batch, now, receipt, accepts)

    def deliver_replayed(
        self, topic: str, batch: Batch, origin: int, receipt: Receipt, now: float, accepts: Accepts
    ) -> bool:
        def was_there(subscription: Subscription) -> bool:
            return subscription.since <= published_at + AGE_MARGIN and accepts(subscription)

        head, published_at = batch.head, batch.born + batch.head.last_delay_us / 1e6
        if skipped := self._passages.of(head.stream, now).take_skipped(head.first, head.last, origin):
            positions = range(skipped.start - head.first, skipped.stop - head.first)
            (late,) = OpenedBatch(batch).parts(positions, True)
            for subscription, parts in self._exchange.share_out(self._exchange.topic(topic), late).items():
                if was_there(subscription):
                    missed = sum(part.head.messages for part in parts)
                    notice = UNKNOWN_GAP._replace(missed=missed, publisher=head.publisher)
                    subscription.tell(topic, notice, batch.nice)
        return self.deliver(topic, batch, origin, receipt, now, was_there)

    def deliver_addressed(self, topic: str, batch: Batch, origin: int, receipt: Receipt, now: float) -> Code:
        head, passage = batch.head, self._passages.of(batch.head.stream, now)
        # A batch that comes again has the fate of its first copy, though later ones have passed since.
        if head.last <= passage.reached:
            return Code.NO_SUCH_CLIENT if head.last in passage.refused else Code.OK
        if not self._exchange.is_subscribed(head.handling.recipient or "", topic):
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
            self._tell_all(topic)
            return
        passage = self._passages.of(gap.stream, now)
        if gap.last <= passage.reached:
            if passage.take_skipped(gap.first, gap.last, origin):
                self._tell_all(topic)
            return
        exact = gap._replace(missed=min(gap.missed, gap.last - passage.reached), previous=0)
        passage.topic = topic
        passage.advance(gap.first, gap.last, origin)
        for subscription in self._exchange.subscriptions_to(topic):
            is_countable = not subscription.where and subscription.since <= born
            subscription.tell(
                topic, exact if is_countable else UNKNOWN_GAP._replace(publisher=gap.publisher), nice
            )

    def give_up_on(self, origin: int) -> None:
        """It may have gone on confirming messages while we could not hear it."""
        topics = {
            passage.topic: None
            for passage in self._passages
            if passage.origin == origin
            or any(jump.old_origin == origin and jump.first <= jump.last for jump in passage.jumps)
        }
        for topic in topics:
            if not topic.startswith("$"):
                self._tell_all(topic)

    def _tell_all(self, topic: str) -> None:
        if topic != EVERY_TOPIC:
            for subscription in self._exchange.subscriptions_to(topic):
                subscription.tell(topic, UNKNOWN_GAP)
            return
        for by_number in self._exchange.subscriptions.values():
            for subscription in by_number.values():
                subscription.tell(next(iter(subscription.patterns), topic), UNKNOWN_GAP)
