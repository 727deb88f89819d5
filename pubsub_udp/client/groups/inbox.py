"""A member's inbox has no cursors, since a message may come again, and what went to others is no gap."""

from collections import deque
from collections.abc import Callable
from functools import partial

from pubsub_udp.client.inbox import Inbox, QueuedBatch, Release, Unpacked, unpack
from pubsub_udp.client.message import Gap, ManualMessage, Message
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.cursors import Position
from pubsub_udp.transport.records import cost
from pubsub_udp.wire.batch import decode_batch_head
from pubsub_udp.wire.control import PACKED_DELIVERY_TAG, GapNotice, GapReason, MessageRange, MessageState
from pubsub_udp.wire.reasons import gap_reason_name

OnDead = Callable[[Message, int, MessageRange], None]


def _tag_of(body: bytes) -> tuple[int, int]:
    """Return the broker's number for the batch, and how often its messages have been delivered."""
    number, deliveries = PACKED_DELIVERY_TAG.unpack(body[-PACKED_DELIVERY_TAG.size :])
    return number, deliveries


class GroupInbox(Inbox):
    def __init__(self, changed: set[object], is_manual: bool, max_deliveries: int) -> None:
        super().__init__(changed)
        self.settled: deque[MessageRange] = deque()  # Any thread may append to this.
        self.on_settled: Callable[[], None] = lambda: None  # Any thread may call this.
        self.on_dead: OnDead | None = None
        self.advanced_at = 0.0
        self._is_manual = is_manual
        self._max_deliveries = max_deliveries
        self._taken: list[MessageRange] = []
        self._number = self._end = self._noted = 0  # of the current batch, and indices in it

    def put_batch(self, topic: str, body: bytes, born: float, release: Release, now: float) -> None:
        decode_batch_head(body)  # A malformed batch is refused now, and not when its turn comes.
        number, deliveries = _tag_of(body)
        if not deliveries:
            raise MalformedPacket("a batch for a group has no count of deliveries")
        batch = QueuedBatch(topic, body, born, 0, 0, release, Position())
        if self.on_dead and deliveries > self._max_deliveries:
            release(cost(len(body)), now)
            for message in unpack(batch, 0.0)[2]:
                done = MessageRange(number, message.index, 1, MessageState.ACKNOWLEDGED)
                self.on_dead(message, deliveries - 1, done)
                self.settled.append(done._replace(state=MessageState.TAKEN))
        else:
            self._waiting.append(batch)
            self._changed.add(self)

    def put_gap(self, topic: str, notice: GapNotice, now: float) -> None:
        is_known = notice.missed or notice.reason == GapReason.TOPIC_DROPPED
        publisher, reason = notice.publisher or None, gap_reason_name(notice.reason)
        self.report(Gap(topic, publisher, reason, notice.missed if is_known else None))
        if notice.log:
            count = notice.last - notice.first + 1
            self.settled.append(MessageRange(notice.log, notice.first, count, MessageState.ACKNOWLEDGED))

    def advance(self, now: float, wall_clock: float) -> bool:
        self.advanced_at = now
        return super().advance(now, wall_clock)

    def clear(self, now: float) -> None:
        self._note_taken()
        self._end = self._noted = 0  # What is discarded was not taken.
        super().clear(now)

    def collect_taken(self) -> list[MessageRange]:
        """Return the messages that the application has taken since the last call."""
        self._note_taken()
        taken, self._taken = self._taken, []
        return taken

    def _note_taken(self) -> None:
        if (count := self._end - self.ready_count - self._noted) > 0:
            self._taken.append(MessageRange(self._number, self._noted, count, MessageState.TAKEN))
            self._noted += count

    def _drop_expired(self, current: QueuedBatch, now: float) -> None:
        self._note_taken()
        before = self.ready_count
        super()._drop_expired(current, now)
        if expired := before - self.ready_count:
            self.settled.append(MessageRange(self._number, self._noted, expired, MessageState.ACKNOWLEDGED))
            self._noted += expired

    def _open(self, batch: QueuedBatch, time: float) -> Unpacked:
        number, deliveries = _tag_of(batch.body)
        if self._is_manual:
            unpacked = unpack(batch, time, ManualMessage, deliveries, False, partial(self._settle, number))
        else:
            unpacked = unpack(batch, time, Message, deliveries)
        self._number, self._noted, self._end = number, unpacked[0].first, unpacked[0].last + 1
        return unpacked

    def _settle(self, number: int, index: int, state: MessageState) -> None:
        self.settled.append(MessageRange(number, index, 1, state))
        self.on_settled()
