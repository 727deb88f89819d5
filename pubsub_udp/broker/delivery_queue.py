"""One subscription's queue for one topic and one nice value of its publishers. It outlives connections."""

from collections import deque
from collections.abc import Callable
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.transport.outbound import Outbound
from pubsub_udp.transport.records import Record
from pubsub_udp.transport.send_channel import SendChannel
from pubsub_udp.wire.batch import BatchHead
from pubsub_udp.wire.control import CREATION, GAP, PACKED_LOG_POSITION, Creation, GapNotice, GapReason
from pubsub_udp.wire.header import Kind

MAX_NAMED_GAPS: Final = 10_000

Item = Batch | GapNotice


class DeliveryQueue:
    """The subscriber gets `_unacked`, then `_gaps`, then `waiting`: the order in which they arose."""

    def __init__(
        self,
        topic: str,
        nice: int,
        subscription_id: int,
        on_left: Callable[[Batch, bool, float], None],
        is_durable: bool,
    ) -> None:
        """`on_left` hears of each batch that leaves the queue, and whether it was delivered."""
        self.waiting: deque[Item] = deque()  # may still be dropped
        self.used = True
        self.delivered_to = 0, 0  # a log, and the offset in it
        self._dropped_to = 0  # an offset
        self._is_durable = is_durable
        self._nice = nice
        self._creation = CREATION.encode(Creation(topic, subscription=subscription_id))
        self._on_left = on_left
        self._gaps: dict[tuple[int, int], GapNotice] = {}
        self._unacked: deque[Item] = deque()
        self._to_resend: deque[Item] = deque()  # the tail of `_unacked` that this connection has not taken
        self._link: tuple[Outbound, SendChannel] | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.waiting or self._gaps or self._unacked)

    @property
    def channel(self) -> SendChannel | None:
        return self._link[1] if self._link else None

    @property
    def gaps(self) -> list[GapNotice]:
        return [
            each
            for each in (*self._unacked, *self._gaps.values(), *self.waiting)
            if isinstance(each, GapNotice)
        ]

    def attach(self, outbound: Outbound) -> None:
        self._to_resend = deque(self._unacked)
        self._link = outbound, outbound.open_channel(self, self._creation, self._nice)

    def detach(self, now: float) -> None:
        if self._link:
            outbound, channel = self._link
            outbound.end_channel(channel, now)
            self._link = None

    def put(self, item: Item) -> None:
        # Gaps weigh nothing against the queue's limit, and one without a count says no more by coming twice.
        is_vague = isinstance(item, GapNotice) and not (item.stream or item.missed)
        if not (is_vague and self.waiting and self.waiting[-1] == item):
            self.waiting.append(item)
        self.used = True
        if self._link:
            self._link[0].wake(self._link[1])

    def drop_oldest(self, reason: GapReason, now: float) -> None:
        item = self.waiting.popleft()
        gap = self._gap_for(item.head, reason) if isinstance(item, Batch) else self._merged(item)
        self._gaps[gap.stream, gap.reason] = gap._replace(log=item.log)
        if isinstance(item, Batch):
            self._dropped_to = item.offset + item.head.messages
            self._on_left(item, False, now)

    def _merged(self, gap: GapNotice) -> GapNotice:
        if (known := self._gaps.get((gap.stream, gap.reason))) is None:
            return gap
        missed = known.missed + gap.missed if known.missed and gap.missed else 0
        publisher = gap.publisher if gap.publisher == known.publisher else ""
        return known._replace(last=gap.last, missed=missed, publisher=publisher)

    def _gap_for(self, head: BatchHead, reason: GapReason) -> GapNotice:
        if known := self._gaps.get((head.stream, reason)):
            return known._replace(last=head.last, missed=known.missed + head.messages)
        if len(self._gaps) >= MAX_NAMED_GAPS:
            return GapNotice(reason)
        return GapNotice(
            reason, head.stream, head.first, head.last, head.messages, head.publisher, head.previous
        )

    def _drop_expired(self, now: float) -> None:
        while self.waiting and isinstance(oldest := self.waiting[0], Batch) and oldest.expires_at <= now:
            self.drop_oldest(GapReason.EXPIRED, now)

    def _take_gap(self) -> GapNotice:
        """Gaps of several streams interleave in the log, so only the last may move a mark past them."""
        gap = self._gaps.pop(next(iter(self._gaps)))
        return gap if self._gaps or not gap.stream else gap._replace(offset=self._dropped_to)

    def take(self, now: float) -> Record | None:
        if not self._gaps:  # or gaps of two reasons could merge across each other
            self._drop_expired(now)
        item: Item
        if self._to_resend:
            item = self._to_resend.popleft()
        elif self._gaps or self.waiting:
            item = self._take_gap() if self._gaps else self.waiting.popleft()
            self._unacked.append(item)
        else:
            return None
        if isinstance(item, Batch):
            body = (
                item.body + PACKED_LOG_POSITION.pack(item.log, item.offset) if self._is_durable else item.body
            )
            return Record(Kind.PUBLICATION, body, item.born)
        return Record(Kind.GAP, GAP.encode(item), now)

    def delivered(self, record: Record, now: float) -> None:
        if isinstance(item := self._unacked.popleft(), Batch):
            self.delivered_to = item.log, item.offset + item.head.messages
            self._on_left(item, True, now)
