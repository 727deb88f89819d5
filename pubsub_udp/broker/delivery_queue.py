"""One subscription's queue for one topic and one nice value of its publishers. It outlives connections.

The subscriber gets what it has not acknowledged, then the gaps for what was dropped, and then what waits,
which is the order in which they arose. Only what waits can be dropped, and every drop becomes a gap.
"""

from collections import deque
from collections.abc import Callable
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.wire.batch import MAX_INDEX, BatchHead
from pubsub_udp.wire.control import GapNotice, GapReason

MAX_NAMED_GAPS: Final = 10_000

Item = Batch | GapNotice


def _sum_of(missed: int, more: int) -> int:
    """Add the counts of two gaps. The sum is 0, for unknown, if either is or if a GAP cannot hold it."""
    return missed + more if missed and more and missed + more <= MAX_INDEX else 0


class DeliveryQueue:
    def __init__(
        self,
        topic: str,
        nice: int,
        subscription: int,
        on_left: Callable[[Batch, bool, float], None],
        is_durable: bool,
        keeps_expired: bool = False,
    ) -> None:
        """`on_left` hears of each batch that leaves the queue, and whether it was delivered."""
        self.topic = topic
        self.nice = nice
        self.subscription = subscription  # This is the client's number for it.
        self.is_durable = is_durable
        self.waiting: deque[Item] = deque()
        self.used = True
        self.delivered_to = 0, 0  # a log, and the offset in it
        self._dropped_to = 0  # an offset
        self._on_left = on_left
        self._keeps_expired = keeps_expired  # A member's client has to see them, to acknowledge them.
        self._gaps: dict[tuple[int, int], GapNotice] = {}
        self._unacked: deque[Item] = deque()
        self._to_resend: deque[Item] = deque()  # This is the tail of `_unacked` that the sink has not taken.

    @property
    def is_empty(self) -> bool:
        return not (self.waiting or self._gaps or self._unacked)

    @property
    def has_more(self) -> bool:
        """Return whether `take` may give something."""
        return bool(self.waiting or self._gaps or self._to_resend)

    @property
    def gaps(self) -> list[GapNotice]:
        return [
            each
            for each in (*self._unacked, *self._gaps.values(), *self.waiting)
            if isinstance(each, GapNotice)
        ]

    @property
    def has_unlogged_batch(self) -> bool:
        return any(isinstance(each, Batch) and not each.log_id for each in (*self._unacked, *self.waiting))

    def rewind(self) -> None:
        """Make `take` begin again with what has not been acknowledged, for a new connection."""
        self._to_resend = deque(self._unacked)

    def put(self, item: Item) -> None:
        # Gaps weigh nothing against the queue's limit, and one without a count says no more by coming twice.
        is_vague = isinstance(item, GapNotice) and not (item.stream or item.missed)
        if not (is_vague and self.waiting and self.waiting[-1] == item):
            self.waiting.append(item)
        self.used = True

    def drop_oldest(self, reason: GapReason, now: float) -> None:
        item = self.waiting.popleft()
        if isinstance(item, Batch) and item.head.handling.is_retained_copy:
            # A copy stands outside its stream and the log, so its gap must move no cursor and no offset.
            self._gaps[0, reason] = self._merged(GapNotice(reason, missed=1, publisher=item.head.publisher))
            self._on_left(item, False, now)
            return
        if isinstance(item, Batch):
            gap = self._gap_for(item.head, reason)._replace(log=item.log_id)
            if item.head.handling.dropped:
                self._keep_spool_gap(item.head)
                # The batch's own gap goes to the end, since only the last gap carries the new offset.
                self._gaps.pop((gap.stream, gap.reason), None)
        else:
            gap = self._merged(item)._replace(log=item.log)
        self._gaps[gap.stream, gap.reason] = gap
        if isinstance(item, Batch):
            self._dropped_to = item.offset + item.head.messages
            self._on_left(item, False, now)

    def _keep_spool_gap(self, head: BatchHead) -> None:
        """Keep the count of what a spool has dropped, when the batch that bears it is dropped too."""
        gap = spool_gap(head)
        self._gaps[gap.stream, gap.reason] = self._merged(gap)

    def _merged(self, gap: GapNotice) -> GapNotice:
        if (known := self._gaps.get((gap.stream, gap.reason))) is None:
            return gap
        publisher = gap.publisher if gap.publisher == known.publisher else ""
        return known._replace(last=gap.last, missed=_sum_of(known.missed, gap.missed), publisher=publisher)

    def _gap_for(self, head: BatchHead, reason: GapReason) -> GapNotice:
        if known := self._gaps.get((head.stream, reason)):
            return known._replace(last=head.last, missed=_sum_of(known.missed, head.messages))
        if len(self._gaps) >= MAX_NAMED_GAPS:
            return GapNotice(reason)
        return gap_in_place_of(head, reason)

    def _drop_expired(self, now: float) -> None:
        while self.waiting and isinstance(oldest := self.waiting[0], Batch) and oldest.expires_at <= now:
            self.drop_oldest(GapReason.EXPIRED, now)

    def _take_gap(self) -> GapNotice:
        """Gaps of several streams interleave in the log, so only the last may move a mark past them."""
        gap = self._gaps.pop(next(iter(self._gaps)))
        return gap if self._gaps or not gap.stream else gap._replace(offset=self._dropped_to)

    def take(self, now: float) -> Item | None:
        """Return the next batch or gap to send. It stays in the queue until it is acknowledged."""
        # While there are gaps, those of two reasons could merge across each other.
        if not (self._gaps or self._keeps_expired):
            self._drop_expired(now)
        if self._to_resend:
            return self._to_resend.popleft()
        if not (self._gaps or self.waiting):
            return None
        item = self._take_gap() if self._gaps else self.waiting.popleft()
        self._unacked.append(item)
        return item

    def take_same(self, batch: Batch) -> Batch | None:
        """Take the next item only if it has the same messages as this batch of another queue."""
        source = self._to_resend or (None if self._gaps else self.waiting)
        if not source or not isinstance(item := source[0], Batch) or item.head != batch.head:
            return None
        source.popleft()
        if source is self.waiting:
            self._unacked.append(item)
        return item

    def acknowledge(self, now: float) -> None:
        """Note that the client has the oldest item that was taken."""
        if isinstance(item := self._unacked.popleft(), Batch):
            self.delivered_to = item.log_id, item.offset + item.head.messages
            self._on_left(item, True, now)


def gap_in_place_of(head: BatchHead, reason: GapReason) -> GapNotice:
    return GapNotice(
        reason, head.stream, head.first, head.last, head.messages, head.publisher, head.previous_kept
    )


def spool_gap(head: BatchHead) -> GapNotice:
    """Return the gap for what a spool has dropped just before this batch."""
    return GapNotice(GapReason.SPOOL, missed=head.handling.dropped_count, publisher=head.publisher)
