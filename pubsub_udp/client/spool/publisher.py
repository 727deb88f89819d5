"""The spooled publisher writes each message to storage, and sends from there until the broker confirms it.

Each opening begins new streams. A power cut can roll the spool back, and if an old stream went on, its new
messages would get indices that the broker has seen and drops as repeats. No message fails for its age, since
a broker with a store keeps the cursors of spooled streams.

A topic that the broker refuses is *parked*: its messages stay, the other topics go on, and it asks again from
time to time. A message that can never be delivered, since it is damaged or its recipient is not there, is
*set aside* on the disk, and its topic goes on. Both are logged, and make `flush` fail.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from math import inf
from random import Random
from typing import Final, NamedTuple

from pubsub_udp.client.checks import Payload, as_body, check_advertised, handling_of
from pubsub_udp.client.failures import FlushMark, unconfirmed
from pubsub_udp.client.outcomes import explain
from pubsub_udp.client.publisher import MAX_STREAMS, Publisher
from pubsub_udp.client.requests import Requests
from pubsub_udp.client.settings import ClientSettings
from pubsub_udp.client.spool.backlog import Backlog
from pubsub_udp.client.spool.boots import Shift
from pubsub_udp.client.spool.clock import SpoolClock
from pubsub_udp.client.spool.dropping import drop_oldest
from pubsub_udp.client.spool.options import SpoolOptions
from pubsub_udp.client.spool.storage import (
    LAST_INDEX,
    STREAM_OVERHEAD,
    Row,
    SpoolStorage,
    StoredStream,
    weight_of,
)
from pubsub_udp.client.stream import MESSAGES_PER_BATCH, Stream
from pubsub_udp.errors import SpoolError, SpoolFull, Unconfirmed, UnconfirmedMessage
from pubsub_udp.text import counted
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.node import NEVER, Logger
from pubsub_udp.wire.attributes import Value, decode_attributes, encode_attributes
from pubsub_udp.wire.control import Code, Outcome
from pubsub_udp.wire.header import MAX_DATAGRAM, MAX_MESSAGE, MAX_NICE

RETRY_INTERVAL: Final = 60.0
WARNING_INTERVAL: Final = 600.0
SENT_SHARE: Final = 1 / 4  # What is sent cannot be dropped, so it may take only this share of the spool.
# A full spool frees this share of itself at a time, but at most so many bytes, which saves commits.
DROPPED_SHARE: Final = 1 / 64
MOST_DROPPED: Final = 64 << 10
DAMAGED_AT_ONCE: Final = 1 << 20  # bytes


class Spool(NamedTuple):
    """This is an open spool, and what it needs to know of its machine."""

    storage: SpoolStorage
    options: SpoolOptions
    boot_id: str
    wall_clock: Callable[[], float]
    opened_at: float


class SpooledPublisher(Publisher):
    def __init__(
        self,
        settings: ClientSettings,
        spool: Spool,
        requests: Requests,
        random: Random,
        changed: set[object],
        log: Logger,
    ) -> None:
        super().__init__(settings.name, random, changed)
        self.failure: SpoolError | None = None  # This is set when the spool cannot be used any more.
        self.deadline = NEVER
        self.opened_at = spool.opened_at
        self.title = spool.storage.title
        self._settings = settings
        self._storage = storage = spool.storage
        self._options = spool.options
        self._requests = requests
        self._log = log
        self._backlogs: dict[str, Backlog] = {}
        self._parked: dict[Backlog, None] = {}
        self._damaged: dict[Backlog, None] = {}
        self._retry_at = NEVER
        self._warned_at = -inf
        contents = storage.load()
        self._clock = SpoolClock(storage, contents, spool.boot_id, spool.wall_clock, spool.opened_at)
        self._clock.on_dated = self._wake_all
        self._set_aside_weight = self._weight = contents.set_aside_weight
        self._last_number = max((stream.number for stream in contents.streams), default=0)
        storage.save_name(settings.name)
        for stream in contents.streams:
            if stream.count:
                backlog = self._backlogs.get(stream.topic) or self._add_backlog(stream.topic)
                backlog.add_stream(stream)
                self._weight += stream.weight + STREAM_OVERHEAD
                self.busy[backlog] = None
            else:
                storage.remove_stream(stream)

    @property
    def spooled(self) -> int:
        return sum(backlog.count for backlog in list(self._backlogs.values()))  # Any thread may ask.

    # Taking messages

    def publish(
        self,
        topic: str,
        payload: Payload,
        attributes: Mapping[str, Value] | None,
        now: float,
        ttl: float | None = None,
        to: str | None = None,
    ) -> bool:
        """Write the message to the spool, and return False if it has to wait for room."""
        backlog = self._backlogs.get(topic) if isinstance(topic, str) else None
        backlog = backlog or self._open_backlog(topic, now)
        body = (
            payload if type(payload) is bytes and len(payload) <= MAX_MESSAGE else as_body(payload, "message")
        )
        encoded = encode_attributes(attributes) if attributes else b""
        if backlog.filters:
            check_advertised(topic, backlog.filters, attributes or {})
        ttl_us = None if ttl is None and to is None else handling_of(ttl, to).ttl_us
        recipient = to.encode() if to else b""
        stream = backlog.current
        if stream is None or stream.last == LAST_INDEX:
            stream = self._begin_stream(backlog, now)
        weight = weight_of(recipient, encoded, body)
        if self._weight + weight > self._options.size and not self._make_room(backlog, weight, now):
            return False
        if (to or backlog.has_holes) and not stream.has_holes:
            stream.has_holes = True
            self._storage.save_stream(stream)
        dropped = 0 if to else backlog.lost
        self._storage.add(
            stream, Row(stream.key(stream.last + 1), now, ttl_us, recipient, encoded, body, dropped, weight)
        )
        backlog.note_added(stream, weight)
        backlog.lost -= dropped
        backlog.used_at = now
        self._weight += weight
        if backlog not in self._parked:
            self.busy[backlog] = None
            self._wake(backlog)
        return True

    def _open_backlog(self, topic: str, now: float) -> Backlog:
        self.check_topic(topic)
        if len(self._backlogs) >= MAX_STREAMS:
            idle = [each for each in self._backlogs.values() if not each.count]
            if not idle:
                raise SpoolFull(f"{self.title} holds {MAX_STREAMS:,} topics, its limit; use fewer topics")
            self._close_backlogs(sorted(idle, key=lambda each: each.used_at)[: MAX_STREAMS // 4], now)
        return self._add_backlog(topic)

    def _add_backlog(self, topic: str) -> Backlog:
        backlog = self._streams[topic] = self._backlogs[topic] = Backlog(topic, self._storage, self)
        self._apply_advertisement(backlog)
        return backlog

    def _close_backlogs(self, idle: Sequence[Backlog], now: float) -> None:
        for backlog in idle:
            backlog.current = None
            self._tidy(backlog, now)
            self._retire(backlog, now)
            del self._backlogs[backlog.topic]

    def _begin_stream(self, backlog: Backlog, now: float) -> StoredStream:
        self._last_number += 1
        salt, boot = self._random.getrandbits(63), self._clock.boot.number
        stream = backlog.current = StoredStream(
            self._last_number, backlog.topic, self._settings.name, salt, boot
        )
        self._storage.save_stream(stream)
        backlog.add_stream(stream)
        self._weight += STREAM_OVERHEAD
        self._tidy(backlog, now)
        return stream

    # The size limit

    def _make_room(self, backlog: Backlog, weight: int, now: float) -> bool:
        """Return whether there is room now. Raise `SpoolFull` unless it makes sense to wait for it."""
        size, overflow = self._options.size, self._options.overflow
        if weight + STREAM_OVERHEAD > size:
            raise SpoolFull(
                f"the message is larger than {self.title}, which holds {size:,.0f} bytes;"
                " raise --spool-size (spool_size=)"
            )
        others = [each for each in self._backlogs.values() if each is not backlog]
        self._close_backlogs([each for each in others if not each.count and not each.lost], now)
        room, spare = size - weight, min(size * DROPPED_SHARE, MOST_DROPPED)
        if self._weight > room and self._set_aside_weight:
            self._discard_set_aside(self._weight - room + spare)
        # What the broker refuses would never leave, so it has to give way under any choice.
        if self._weight > room and (overflow == "drop" or not backlog.refusal):
            self._drop([each for each in others if each.refusal], self._weight - room + spare, now)
        if self._weight > room and overflow == "drop":
            self._drop(list(self._backlogs.values()), self._weight - room + spare, now)
        if self._weight <= room:
            return True
        if overflow == "wait" and not backlog.refusal:
            return False
        if overflow == "drop" and any(
            each.in_flight and not each.refusal for each in self._backlogs.values()
        ):
            return False
        cause = f", and {backlog.refusal}" if backlog.refusal else ""
        raise SpoolFull(
            f"{self.title} is full, with {counted(self.spooled, 'message')}{cause};"
            " send them to a broker, or raise --spool-size (spool_size=)"
        )

    def _discard_set_aside(self, weight: float) -> None:
        count, freed = self._storage.discard_set_aside(weight)
        self._set_aside_weight -= freed
        self._weight -= freed
        self._log.warning("%s is full, and deletes %s set aside", self.title, counted(count, "message"))

    def _drop(self, backlogs: Sequence[Backlog], weight: float, now: float) -> None:
        dropped = drop_oldest(self._storage, backlogs, weight)
        self._weight -= sum(each.weight for each in dropped)
        for backlog, stream in {(each.backlog, each.stream): None for each in dropped}:
            if stream.number in backlog.streams and stream is not backlog.oldest:
                self._remove_if_finished(backlog, stream)
            self._tidy(backlog, now)
        if dropped and now >= self._warned_at + WARNING_INTERVAL:
            self._warned_at = now
            self._log.warning("%s is full, and drops its oldest messages; subscribers get a gap", self.title)

    # Sending

    def window(self) -> float:
        return self._options.size * SENT_SHARE / max(1, len(self.busy))

    def shift_of(self, stream: StoredStream) -> Shift:
        return self._clock.shifts[stream.boot]

    def on_damaged(self, backlog: Backlog) -> None:
        self._damaged[backlog], self.deadline = None, -inf

    def on_error(self, error: SpoolError) -> None:
        self.failure, self.deadline = self.failure or error, -inf

    def poll(self, now: float) -> None:
        try:
            self._clock.poll(self._requests, now)
            while self._damaged:
                self._set_aside_damaged(self._damaged.popitem()[0], now)
        except SpoolError as error:
            self.on_error(error)
        if now >= self._retry_at:
            self._retry_at = NEVER
            self._unpark(None)
        self.deadline = self._retry_at

    def on_outcome(self, connection: Connection, channel: int, outcome: Outcome, now: float) -> None:
        if stream := self._by_channel.get((connection, channel)):
            try:
                self._on_outcome(self._backlogs[stream.topic], outcome, now)
            except SpoolError as error:
                self.on_error(error)

    def _on_outcome(self, backlog: Backlog, outcome: Outcome, now: float) -> None:
        if freed := backlog.confirm(outcome.request):
            self._weight -= freed
            self.confirmations += 1
            backlog.is_refused, backlog.refusal = False, ""
            self._changed.add(self)
        if outcome.code != Code.OK:
            refused = backlog.in_flight[0].messages if backlog.in_flight else 0
            self._end_channel(backlog, now)
            backlog.rewind()
            cause = str(explain(outcome, backlog.topic))
            if outcome.code == Code.UNAVAILABLE:
                backlog.is_refused, self._refused[backlog] = True, None
            elif outcome.code == Code.NO_SUCH_CLIENT and refused:
                self._set_aside(backlog, backlog.first_rows(refused), cause)
            elif outcome.code == Code.INVALID and backlog.name != self._settings.name:
                # The broker is of an earlier release, or the key may not go by the name of that opening.
                backlog.send_as(self._settings.name, keeps_id=self._settings.secret is None)
            elif backlog.count:
                self._park(backlog, cause, now)
        self._tidy(backlog, now)

    def _tidy(self, backlog: Backlog, now: float) -> None:
        """Go on with the next stream if the oldest is finished, and wake the channel or let it rest."""
        while backlog.streams and self._remove_if_finished(backlog, backlog.oldest):
            self._end_channel(backlog, now)
            if backlog.streams:
                backlog.send_as(backlog.oldest.publisher)
        if not backlog.count:
            self.busy.pop(backlog, None)
            self._parked.pop(backlog, None)
            if backlog.nice:  # The topic's next message is fresh, and gets a channel of the usual priority.
                self._end_channel(backlog, now)
        elif backlog in self.busy:
            self._wake(backlog)

    def _remove_if_finished(self, backlog: Backlog, stream: StoredStream) -> bool:
        if stream.count or stream is backlog.current:
            return False
        del backlog.streams[stream.number]
        self._weight -= STREAM_OVERHEAD
        self._storage.remove_stream(stream)
        return True

    def _wake(self, stream: Stream) -> None:
        if stream.channel is None:
            backlog = self._backlogs[stream.topic]
            if backlog.oldest.boot not in self._clock.shifts:
                return
            # A long backlog gives way, so that a fresh message does not wait even for many of them.
            backlog.nice = MAX_NICE if backlog.count > 1 and backlog.weight > MAX_DATAGRAM else 0
        super()._wake(stream)

    def _wake_all(self) -> None:
        for stream in self.busy:
            self._wake(stream)

    def reroute(self, now: float) -> None:
        self._unpark(None)
        super().reroute(now)

    def close(self, now: float) -> None:
        """Record how the clocks stand. Nothing is lost without this."""
        with suppress(SpoolError):
            self._clock.note_wall_clock(now)
            self._clock.save(now)

    # What cannot be sent

    def mark(self, topic: str | None = None) -> FlushMark:
        self._unpark(topic)  # Only the broker can say whether it still refuses them.
        return super().mark(topic)

    def give_up(self, mark: FlushMark, cause: str) -> Unconfirmed:
        return self._failures.report(mark, self._still_spooled(self.spooled, cause))

    def _still_spooled(self, count: int, cause: str) -> Unconfirmed:
        """Return an error that lists no messages, since publishing them again would deliver them twice."""
        return Unconfirmed(f"{self.title} keeps {counted(count, 'unconfirmed message')}: {cause}")

    def _park(self, backlog: Backlog, cause: str, now: float) -> None:
        error = self._still_spooled(backlog.count, cause)
        if cause != backlog.refusal:
            self._log.warning("%s", error)
        self._failures.tell_flushes(backlog, None, error)
        backlog.refusal, self._parked[backlog] = cause, None
        self.busy.pop(backlog, None)
        self._retry_at = min(self._retry_at, now + RETRY_INTERVAL)
        self.deadline = min(self.deadline, self._retry_at)
        self._changed.add(self)

    def _unpark(self, topic: str | None) -> None:
        for backlog in [each for each in self._parked if topic in (None, each.topic)]:
            del self._parked[backlog]
            self.busy[backlog] = None
            self._wake(backlog)

    def _set_aside(self, backlog: Backlog, rows: Sequence[Row], cause: str) -> None:
        """Set aside these rows, which are the backlog's first."""
        weight = sum(row.weight for row in rows)
        self._storage.set_aside(backlog.oldest, rows[0].key, rows[-1].key, cause)
        self._set_aside_weight += weight
        messages = [
            UnconfirmedMessage(backlog.topic, row.payload, decode_attributes(row.attributes)) for row in rows
        ]
        error = unconfirmed(messages, f"{cause}; set aside in {self.title}, which `pubsub-udp spool` shows")
        self._log.warning("%s", error)
        self._failures.replace(backlog, error)
        backlog.subtract(backlog.oldest, len(rows), weight)
        backlog.confirmed = rows[-1].key
        self._changed.add(self)

    def _set_aside_damaged(self, backlog: Backlog, now: float) -> None:
        first = backlog.first_rows(MESSAGES_PER_BATCH, DAMAGED_AT_ONCE)
        if not first:
            raise self._storage.damage("it lacks messages that it had")
        if rows := list(takewhile(lambda row: row.is_damaged, first)):
            self._set_aside(backlog, rows, f"damaged on the disk, on {backlog.topic!r}")
            backlog.lost += len(rows)
            if later := next(
                (row for _, row in backlog.rows() if not (row.is_damaged or row.recipient)), None
            ):
                self._storage.drop((), {later.key: backlog.lost})
                backlog.lost = 0
        self._tidy(backlog, now)
