"""Decides what a connection sends next: notices, then lost data, then its channels in turn.

A packer calls `peek` for the next chunk of a record, and `advance` for as much of it as has fitted. Recovery
later reports each chunk as acknowledged or lost. The records that have been started and not yet acknowledged
never cost more than `REASSEMBLY_LIMIT`, so the peer can always hold them.
"""

import math
import sys
from collections import deque
from collections.abc import Callable
from typing import Final

from pubsub_udp.transport.records import (
    REASSEMBLY_LIMIT,
    Chunk,
    Notice,
    Record,
    RecordQueue,
    Source,
    cost,
    notice_key,
)
from pubsub_udp.transport.scheduler import ChannelScheduler
from pubsub_udp.transport.send_channel import PERIODIC_NAMES, NamePolicy, SendChannel
from pubsub_udp.transport.sent_packets import Frames
from pubsub_udp.wire.header import CONTROL_CHANNEL, MIN_NICE, RETRANSMISSION

SMALL_RECORD: Final = 400  # bytes; it fits any datagram


class Outbound:
    def __init__(
        self, first_credit: int, on_work: Callable[[], None], name_policy: NamePolicy = PERIODIC_NAMES
    ) -> None:
        self.control_queue = RecordQueue()
        self.control = SendChannel(CONTROL_CHANNEL, self.control_queue, math.inf, None, MIN_NICE)
        self.due_notices: dict[int, tuple[Notice, int]] = {}  # by key, with their flags
        self.on_record_acked: Callable[[Record, float], None] | None = None
        self.steps_per_poll = sys.maxsize  # each packs a record or a run, or ends a datagram
        self._first_credit = first_credit
        self._name_policy = name_policy
        self.on_work = on_work
        self._channels = {CONTROL_CHANNEL: self.control}
        self._next_channel = 1
        self._unacked_notices: dict[int, Notice] = {}
        self._resends: deque[Chunk] = deque()
        self._small_resends = 0  # they come first
        self._scheduler = ChannelScheduler()
        self._unsent: dict[int, Chunk] = {}  # by channel: the rest of the record that it has started
        self._waiting_for_room: list[SendChannel] = []
        self._open_cost = 0
        self._abandoned = False

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.active) or bool(self.due_notices) or bool(self._resends)

    @property
    def has_resends(self) -> bool:
        return bool(self._resends or self.due_notices)

    def open_channel(self, source: Source, creation: bytes, nice: int = 0) -> SendChannel:
        channel = SendChannel(
            self._next_channel, source, self._first_credit, creation, nice, self._name_policy
        )
        self._channels[channel.number] = channel
        self._next_channel += 1
        self.wake(channel)
        return channel

    def end_channel(self, channel: SendChannel, now: float) -> None:
        channel.end(now)
        self.wake(channel)

    def wake(self, channel: SendChannel) -> None:
        """Schedule the channel, because its source may have something new."""
        if channel.scheduled or self._abandoned:
            return
        channel.scheduled = True
        self._scheduler.add(channel, first=channel is self.control)
        self.on_work()

    def notify(self, kind: int, channel: int, body: bytes) -> None:
        notice = Notice(kind, channel, body)
        self._unacked_notices[notice.key], self.due_notices[notice.key] = notice, (notice, 0)
        self.on_work()

    def is_acked(self, kind: int, channel: int) -> bool:
        return notice_key(kind, channel) not in self._unacked_notices

    def abandon(self) -> None:
        """Send no more records, and stop calling the sources, which may now serve another connection."""
        self._abandoned = True
        self._scheduler.clear()
        for channel in self._channels.values():
            channel.source = None
        for table in (self._channels, self._resends, self._unsent, self._waiting_for_room):
            table.clear()

    def on_credit(self, number: int, limit: int) -> None:
        channel = self._channels.get(number)
        if channel and limit > channel.credit:
            channel.credit = float(limit)
            channel.credit_rises += 1
            self.wake(channel)

    def peek(self, now: float) -> tuple[Chunk, int] | None:
        """Return the chunk to send next and its flags, or None."""
        if self._resends:
            return self._resends[0], RETRANSMISSION
        while self._scheduler.active:
            channel = self._scheduler.current()
            if chunk := self._unsent.get(channel.number) or self._start_record(channel, now):
                return chunk, 0
            self._scheduler.remove(channel)
            channel.scheduled = False
        return None

    def advance(self, chunk: Chunk, position: int) -> None:
        """Note that the chunk which `peek` gave has been sent up to `position`."""
        record, start, end = chunk.record, chunk.start, chunk.end
        if self._resends:
            self._resends.popleft()
            self._small_resends = max(0, self._small_resends - 1)
            if position < end:
                self._resends.appendleft(Chunk(record, position, end))
            return
        del self._unsent[record.channel]
        if position < end:
            self._unsent[record.channel] = Chunk(record, position, end)
        self._scheduler.on_sent(self._channels[record.channel], cost(position - start))

    def _start_record(self, channel: SendChannel, now: float) -> Chunk | None:
        record = channel.next_record(now)
        if record is None:
            return None
        record_cost = cost(len(record.body))
        # Counting it twice leaves room for smaller records, so large ones never block another topic.
        if self._open_cost + 2 * record_cost > REASSEMBLY_LIMIT:
            if channel not in self._waiting_for_room:
                self._waiting_for_room.append(channel)
            return None
        self._open_cost += record_cost
        channel.start(now)
        chunk = self._unsent[channel.number] = Chunk(record, 0, len(record.body))
        return chunk

    def on_acked(self, frames: Frames, now: float) -> None:
        for item in frames:
            if isinstance(item, Notice):
                if self._unacked_notices.get(item.key) is item:
                    del self._unacked_notices[item.key]
            elif channel := self._channels.get(item.record.channel):
                self._on_chunk_acked(channel, item, now)

    def _on_chunk_acked(self, channel: SendChannel, chunk: Chunk, now: float) -> None:
        record, size = chunk.record, chunk.end - chunk.start
        if record.acked:  # by a redundant copy
            return
        channel.acked_bytes += size
        record.unacked_bytes -= size
        if record.unacked_bytes:
            return
        record.acked = True
        if self.on_record_acked:
            self.on_record_acked(record, now)
        self._open_cost -= channel.close_acked(now)
        assert self._open_cost >= 0, "more is acknowledged than was sent"
        if channel.finished:
            self._channels.pop(channel.number, None)  # Its source may have closed the connection just now.
        while self._waiting_for_room:
            self.wake(self._waiting_for_room.pop(0))

    def resend(self, frames: Frames) -> None:
        for item in frames:
            if isinstance(item, Notice):
                if self._unacked_notices.get(item.key) is item:
                    self.due_notices[item.key] = item, RETRANSMISSION
            elif not (self._abandoned or item.is_copy or item.record.acked):
                # On a thin link, a small record would wait for seconds behind the lost parts of a large one.
                is_small = len(item.record.body) <= SMALL_RECORD
                position = self._small_resends if is_small else len(self._resends)
                self._resends.insert(position, item)
                self._small_resends += is_small
