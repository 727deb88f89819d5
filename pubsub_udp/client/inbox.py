"""The inbox holds one subscription's messages from their arrival until the application takes them.

It keeps a cursor for each stream, which is the last index that has arrived. A message at or below the cursor
is a repeat and is dropped. A batch that names a predecessor beyond the cursor shows a gap, which is reported.
So each stream is delivered in order and once.

Batches stay encoded until their turn comes. Credit goes back to the broker only as messages are taken, which
bounds the inbox's size.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, repeat
from operator import length_hint
from typing import Final

from msgspec.structs import replace
from mypy_extensions import mypyc_attr

from pubsub_udp.client.message import Gap, Message
from pubsub_udp.client.stream import DELAY_STEP
from pubsub_udp.transport import cursors
from pubsub_udp.transport.cursors import Cursors, Position
from pubsub_udp.transport.records import cost
from pubsub_udp.wire.attributes import decode_attributes
from pubsub_udp.wire.batch import MAX_INDEX, BatchHead, decode_batch_head, decode_batch_lazily
from pubsub_udp.wire.control import PACKED_LOG_POSITION, ConsumedOffset, GapNotice, GapReason
from pubsub_udp.wire.reasons import gap_reason_name

Release = Callable[[int, float], None]  # It returns that much credit to the sender.
Unpacked = tuple[BatchHead, Iterator[int], Iterator[Message], Sequence[int]]

SHORTEST_RUN: Final = 16  # Shorter runs of one delay are not worth a search.
_REPORTED_BY_OFFSET = (GapReason.RETENTION, GapReason.STORE_DAMAGED)


def log_position(body: bytes) -> tuple[int, int]:
    log, offset = PACKED_LOG_POSITION.unpack(body[-PACKED_LOG_POSITION.size :])
    return log, offset


def _times(first: float, delays_us: Sequence[int]) -> list[float]:
    """Return each message's time. Delays never fall, and a flood of one topic has long runs of the same."""
    if delays_us[-1] * SHORTEST_RUN >= len(delays_us) * DELAY_STEP * 1e6:
        return [first + delay / 1e6 for delay in delays_us]
    times: list[float] = []
    while (start := len(times)) < len(delays_us):
        end = bisect_right(delays_us, delays_us[start], start + 1)
        times += [first + delays_us[start] / 1e6] * (end - start)
    return times


def _with_missed(messages: Iterator[Message], missed: int) -> Iterator[Message]:
    """Return the messages, with `missed` set on the first."""
    return chain(map(partial(replace, missed=missed), islice(messages, 1)), messages)


class QueuedBatch:
    __slots__ = ("body", "born", "missed", "position", "release", "repeats", "topic")

    def __init__(
        self,
        topic: str,
        body: bytes,
        born: float,
        repeats: int,
        missed: int,
        release: Release,
        position: Position,
    ) -> None:
        self.topic, self.body, self.born = topic, body, born
        self.repeats = repeats  # how many of its first messages came before
        self.missed, self.release, self.position = missed, release, position


def unpack(
    batch: QueuedBatch,
    time: float,
    make: Callable[..., Message] = Message,
    *extras: object,
    decodes_ahead: bool = False,
) -> Unpacked:
    """Return the head, the indices that are left, the messages, and their delays.

    `extras` are the values of the fields after `time_uncertain`.
    """
    head, payloads, attributes, delays_us = decode_batch_lazily(batch.body)
    indices, is_uncertain = iter(range(head.first, head.last + 1)), head.handling.time_uncertain
    if head.handling.is_retained_copy and not extras:
        extras = 1, True
    decoded = map(decode_attributes, attributes) if attributes else map(dict.copy, repeat({}))
    messages = map(
        make,
        repeat(batch.topic),
        payloads,
        repeat(head.publisher),
        indices,
        _times(time, delays_us) if delays_us else repeat(time),
        list(decoded) if attributes and decodes_ahead else decoded,
        repeat(0),
        repeat(head.stream),
        *(map(repeat, (is_uncertain, *extras)) if extras or is_uncertain else ()),
    )
    return head, indices, messages, delays_us


@mypyc_attr(allow_interpreted_subclasses=True)
class Inbox:
    def __init__(self, changed: set[object], is_durable: bool = False) -> None:
        # These are the messages of the current batch. Each is made as it is taken, which keeps it in
        # the processor's cache and out of the garbage collector's way.
        self.ready: Iterator[Message] = iter(())
        # With this, taking a message runs no Python code, so neither Ctrl-C nor a thread can interrupt it.
        self.decodes_ahead = False
        self.gaps: deque[Gap] = deque()
        self.missed = 0
        self.cursors = Cursors(Position)
        self._clock = self._heard_at = 0.0  # `_clock` is the cursors' time, which leaves out long silences.
        self._changed = changed
        self._waiting: deque[QueuedBatch] = deque()
        self._current: QueuedBatch | None = None
        self._messages: Iterator[Message] = iter(())  # `ready`, without the count of missed messages
        self._indices: Iterator[int] = iter(())  # of the messages that are ready
        self._deadlines: list[float] = []  # of the current batch's messages, if they have a time to live
        self._is_durable = is_durable
        self.on_unlogged: Callable[[], None] | None = None  # It hears of the first batch that is in no log.
        self._arrived: dict[str, ConsumedOffset] = {}  # by topic: the end of all that has arrived
        self._replaced: dict[str, int] = {}  # by topic: how far a log had arrived when another took its place
        self._latest_marks: dict[str, ConsumedOffset] = {}  # those of them that have not been taken
        # The shift turns an index of the current batch into the log offset after it.
        self._log_and_shift = 0, 0
        # by topic: messages that were reported missing without their stream
        self._unattributed: dict[str, int] = {}
        self._retained: dict[str, tuple[int, int]] = {}  # by topic: the stream and index of its copy
        self._owed_credit = 0
        self._owed_for = 0  # messages

    @property
    def waiting_batches(self) -> int:
        return len(self._waiting)

    @property
    def ready_count(self) -> int:
        return length_hint(self._indices)

    @property
    def is_empty(self) -> bool:
        return not self.ready_count and not self._waiting

    def mark_of(self, message: Message) -> ConsumedOffset:
        """Return the log position after the message, which must be the one that was taken last."""
        log, shift = self._log_and_shift
        return ConsumedOffset(message.topic, log, message.index + shift)

    def take_latest_marks(self) -> dict[str, ConsumedOffset]:
        marks, self._latest_marks = self._latest_marks, {}
        return marks

    def put_batch(self, topic: str, body: bytes, born: float, release: Release, now: float) -> None:
        head = decode_batch_head(body)
        position = self._position_of(head.stream, now)
        if head.handling.is_retained_copy:
            self._put_retained(head, QueuedBatch(topic, body, born, 0, 0, release, Position()), position, now)
            return
        if self._is_durable:
            log, offset = log_position(body)
            if not log and (on_unlogged := self.on_unlogged):
                self.on_unlogged = None
                on_unlogged()
            mark = ConsumedOffset(topic, log, min(offset + head.messages, MAX_INDEX))
            self._note_arrived(mark, is_fresh=head.last > position.reached)
        if head.last <= position.reached:
            release(cost(len(body)), now)
            return
        repeats, dropped = max(0, position.reached + 1 - head.first), head.handling.dropped
        self._check_previous(
            topic, head.publisher, head.previous_kept if dropped else head.previous, position
        )
        if dropped and not repeats:
            count = head.handling.dropped_count
            position.missed += count
            self.report(Gap(topic, head.publisher, gap_reason_name(GapReason.SPOOL), count or None))
        self._waiting.append(QueuedBatch(topic, body, born, repeats, position.missed, release, position))
        position.reached, position.missed = head.last, 0
        self._changed.add(self)

    def _put_retained(self, head: BatchHead, copy: QueuedBatch, position: Position, now: float) -> None:
        """Take a retained copy. It moves no cursor, since what its stream has sent after it is no gap."""
        if head.last <= position.reached or self._retained.get(copy.topic) == (head.stream, head.last):
            copy.release(cost(len(copy.body)), now)
            return
        self._retained[copy.topic] = head.stream, head.last
        self._waiting.append(copy)
        self._changed.add(self)

    def put_gap(self, topic: str, notice: GapNotice, now: float) -> None:
        reason = gap_reason_name(notice.reason)
        # After a restart the broker goes on from what was consumed, and more than that may have arrived.
        ahead = self._note_arrived(ConsumedOffset(topic, notice.log, notice.offset)) if notice.log else None
        if not notice.stream:
            if ahead is not None and notice.reason in _REPORTED_BY_OFFSET:
                if ahead <= 0:
                    return
                notice = notice._replace(missed=min(notice.missed, ahead))
            is_new = notice.offset - notice.missed >= self._replaced.get(topic, 0)
            if notice.reason == GapReason.STORE_DAMAGED and not is_new:
                # A damaged store renames its logs, so these may have arrived before.
                notice = notice._replace(missed=0)
            if notice.reason in _REPORTED_BY_OFFSET and notice.missed:
                self._unattributed[topic] = self._unattributed.get(topic, 0) + notice.missed
            known = notice.missed or notice.reason == GapReason.TOPIC_DROPPED
            self.report(Gap(topic, notice.publisher or None, reason, notice.missed if known else None))
            return
        position = self._position_of(notice.stream, now)
        count = min(notice.missed, notice.last - position.reached)
        if count > 0:
            # A ring's former owner may have delivered a part of the gap. With a filter, it is then unknown
            # how many of the missed messages lie in the rest.
            overlaps = notice.first <= position.reached
            is_filtered = notice.missed < notice.last - notice.first + 1
            if overlaps and is_filtered:
                count = 0
            self._check_previous(topic, notice.publisher, notice.previous, position)
            position.reached = notice.last
            position.missed += count
            self.report(Gap(topic, notice.publisher, reason, count or None))

    def _position_of(self, stream: int, now: float) -> Position:
        """Return the stream's cursor.

        An outage does not age the cursors, since a broker with a log may send again what came before it.
        """
        self._clock += min(now - self._heard_at, cursors.CURSOR_LIFETIME / 8)
        self._heard_at = now
        return self.cursors.of(stream, self._clock)

    def _note_arrived(self, mark: ConsumedOffset, is_fresh: bool = False) -> int | None:
        """Record a durable subscription's log position.

        Return how far it is beyond the last, if that is known.
        """
        if not self._is_durable:
            return None
        before = self._arrived.get(mark.topic)
        ahead = mark.offset - before.offset if before and before.log == mark.log else None
        if before and ahead is None:
            self._replaced[mark.topic] = before.offset
        # Offsets start lower with fresh messages only where a ring has lost copies.
        if is_fresh or ahead is None or ahead > 0:
            self._arrived[mark.topic] = mark
        self._latest_marks[mark.topic] = self._arrived[mark.topic]
        return ahead

    def _check_previous(self, topic: str, publisher: str, previous: int, position: Position) -> None:
        """Report a gap if the stream's previous message is missing and no earlier gap has covered it."""
        if 0 < position.reached < previous:
            count, told = previous - position.reached, self._unattributed.pop(topic, 0)
            position.missed += count
            if told > count:
                self._unattributed[topic] = told - count
            elif told < count:
                self.report(Gap(topic, publisher, "lost upstream", count - told))

    def report(self, gap: Gap) -> None:
        self.missed += gap.count or 0
        self.gaps.append(gap)
        self._changed.add(self)

    def advance(self, now: float, wall_clock: float) -> bool:
        """Return credit for what was taken, refill `ready`, and report whether there is anything to take."""
        while True:
            if self._current:
                self._drop_expired(self._current, now)
                self._return_credit(self._current, now)
            if self.ready_count:
                return True
            self._current = self._waiting.popleft() if self._waiting else None
            if self._current is None:
                return False
            self._unpack(self._current, wall_clock - (now - self._current.born))

    def _drop_expired(self, current: QueuedBatch, now: float) -> None:
        expired = []
        while self._deadlines and self.ready_count and self._deadlines[-self.ready_count] <= now:
            expired.append(next(self.ready))
        if expired:
            current.position.untold += len(expired) + expired[0].missed
            reason = gap_reason_name(GapReason.EXPIRED)
            self.report(Gap(current.topic, expired[0].publisher, reason, len(expired)))
        if current.position.untold and self.ready_count:
            self.ready = _with_missed(self._messages, current.position.untold)
            current.position.untold = 0

    def _return_credit(self, current: QueuedBatch, now: float) -> None:
        if (count := self.ready_count) < self._owed_for:
            # Return a share for each message, so that the broker sees even a very slow consumer move.
            still_owed = self._owed_credit * count // self._owed_for
            current.release(self._owed_credit - still_owed, now)
            self._owed_credit, self._owed_for = still_owed, count

    def clear(self, now: float) -> None:
        while self._waiting:
            waiting = self._waiting.popleft()
            waiting.release(cost(len(waiting.body)), now)
        self.ready, self._messages, self._indices = iter(()), iter(()), iter(())
        self.advance(now, 0)

    def start_over(self, now: float) -> None:
        """Reset the inbox as if nothing had arrived."""
        self.clear(now)
        self.cursors.clear()
        self.gaps.clear()
        self._unattributed.clear()
        self._retained.clear()
        self.missed = 0

    def _open(self, batch: QueuedBatch, time: float) -> Unpacked:
        return unpack(batch, time, decodes_ahead=self.decodes_ahead)

    def _unpack(self, waiting: QueuedBatch, time: float) -> None:
        head, self._indices, self._messages, delays_us = self._open(waiting, time)
        if self._is_durable:
            log, offset = log_position(waiting.body)
            self._log_and_shift = log, offset + 1 - head.first
        self.ready = self._messages
        ttl_us = head.handling.ttl_us
        delays = () if ttl_us is None else delays_us or [0] * head.messages
        self._deadlines = [waiting.born + (delay + (ttl_us or 0)) / 1e6 for delay in delays]
        for _ in range(waiting.repeats):
            next(self.ready)
        waiting.position.untold += waiting.missed
        self._owed_credit, self._owed_for = cost(len(waiting.body)), self.ready_count
