"""One topic's queue for one subscription. It outlives connections."""

from collections import deque
from collections.abc import Callable
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.transport.outbound import Outbound
from pubsub_udp.transport.records import Record
from pubsub_udp.transport.send_channel import SendChannel
from pubsub_udp.wire.control import CREATION, GAP, Creation, GapNotice, GapReason
from pubsub_udp.wire.header import Kind

MAX_NAMED_GAPS: Final = 10_000

Item = Batch | GapNotice


class Feed:
    """The subscriber gets `_unacked`, then `_gaps`, then `waiting`: the order in which they arose."""

    def __init__(
        self, topic: str, subscription_id: int, on_delivered: Callable[["Feed", Item, float], None]
    ) -> None:
        self.topic = topic
        self.waiting: deque[Item] = deque()  # may still be dropped
        self._creation = CREATION.encode(Creation(topic, subscription=subscription_id))
        self._on_delivered = on_delivered
        self._gaps: dict[tuple[int, int], GapNotice] = {}
        self._unacked: deque[Item] = deque()
        self._to_resend: deque[Item] = deque()  # the tail of `_unacked` that this connection has not taken
        self._link: tuple[Outbound, SendChannel] | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.waiting or self._gaps or self._unacked)

    @property
    def progress(self) -> float:
        """Changes whenever the subscriber acknowledges or consumes anything."""
        return self._link[1].acked_bytes + self._link[1].credit if self._link else 0

    def attach(self, outbound: Outbound) -> None:
        self._to_resend = deque(self._unacked)
        self._link = outbound, outbound.open_channel(self, self._creation)

    def detach(self, now: float) -> None:
        if self._link:
            outbound, channel = self._link
            outbound.end_channel(channel, now)
            self._link = None

    def put(self, item: Item) -> None:
        self.waiting.append(item)
        if self._link:
            self._link[0].wake(self._link[1])

    def drop_oldest(self) -> Item:
        item = gap = self.waiting.popleft()
        if isinstance(gap, Batch):
            head = gap.head
            count = head.last - head.first + 1
            if known := self._gaps.get((head.stream, GapReason.OVERFLOW)):
                gap = known._replace(last=head.last, missed=known.missed + count)
            elif len(self._gaps) < MAX_NAMED_GAPS:
                gap = GapNotice(GapReason.OVERFLOW, head.stream, head.first, head.last, count, head.publisher)
            else:
                gap = GapNotice(GapReason.OVERFLOW)
        self._gaps[gap.stream, gap.reason] = gap
        return item

    def take(self, now: float) -> Record | None:
        item: Item
        if self._to_resend:
            item = self._to_resend.popleft()
        elif self._gaps or self.waiting:
            item = self._gaps.pop(next(iter(self._gaps))) if self._gaps else self.waiting.popleft()
            self._unacked.append(item)
        else:
            return None
        if isinstance(item, Batch):
            return Record(Kind.PUBLICATION, item.body, item.born)
        return Record(Kind.GAP, GAP.encode(item), now)

    def delivered(self, record: Record, now: float) -> None:
        self._on_delivered(self, self._unacked.popleft(), now)
