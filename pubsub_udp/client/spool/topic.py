"""A spooled topic is all that a spool holds for one topic, and the source of that topic's channel.

It counts in keys where a `Stream` counts in indices. It keeps no message in memory: rows are read when the
connection can send, and read again after a reconnection.

It may span the streams of many openings. Only the oldest is sent, each on a channel of its own, so the next
begins when that one is confirmed and cannot overtake it.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from math import inf
from typing import Final, NamedTuple, Protocol

from pubsub_udp.client.outgoing_topic import OutgoingTopic
from pubsub_udp.client.spool.boots import Shift
from pubsub_udp.client.spool.storage import LAST_INDEX, Row, SpoolStorage, StoredStream
from pubsub_udp.client.stream import MESSAGES_PER_BATCH, SAME_TIME, delays_us_of
from pubsub_udp.errors import SpoolError
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.records import Record
from pubsub_udp.wire.batch import (
    LONGEST_BATCH,
    UNKNOWN_COUNT,
    Contents,
    DeliveryOptions,
    encode_batch,
    stream_id,
)
from pubsub_udp.wire.control import Creation
from pubsub_udp.wire.header import Kind

SURELY_EXPIRED: Final = 60.0  # So long after its time to live, no receiver takes a message for fresh.
FIRST_PAGE_ROWS: Final = 4
PAGE_ROWS: Final = 64
PAGE_SIZE: Final = 8 << 10


class Owner(Protocol):
    """A topic calls its publisher from within the transport, so these must not open or end a channel."""

    def window(self) -> float:
        """Return how much one topic may have sent and unconfirmed."""

    def batch_size(self, connection: Connection) -> float:
        """Return how much one topic may put into a batch."""

    def shift_of(self, stream: StoredStream) -> Shift: ...

    def on_damaged(self, topic: "SpooledTopic") -> None: ...

    def on_error(self, error: SpoolError) -> None: ...

    def on_sending_retained(self, topic: "SpooledTopic") -> None: ...


class SentRows(NamedTuple):
    last: int  # a key
    messages: int
    weight: int


class SpooledTopic(OutgoingTopic):
    def __init__(self, topic: str, storage: SpoolStorage, owner: Owner) -> None:
        super().__init__(topic)
        self.streams: OrderedDict[int, StoredStream] = OrderedDict()  # by number, oldest first
        self.current: StoredStream | None = None  # New messages join this one.
        self.count = 0
        self.waiting_since = 0, 0.0  # None of its messages is older than this boot and time.
        self.refusal = ""  # why the broker has refused the topic since its last confirmation
        self.is_forbidden = False  # That refusal lasts until somebody changes the broker or the key.
        self.is_probing = False  # It sends one message at a time, since the link may be paid for by the byte.
        self.has_warned_of_retaining = False
        self.sent_earlier = 0  # Earlier channels have sent the oldest stream up to this index.
        self.in_flight: deque[SentRows] = deque()
        self.name = ""  # The oldest stream is sent under this name.
        self.id = 0
        self._storage = storage
        self._owner = owner
        self._weight_in_flight = 0

    @property
    def oldest(self) -> StoredStream:
        return next(iter(self.streams.values()))

    @property
    def published(self) -> int:
        newest = next((each for each in reversed(self.streams.values()) if each.count), None)
        return newest.key(newest.last) if newest else self.confirmed

    def add_stream(self, stream: StoredStream) -> None:
        if stream.count and not self.count:
            self.waiting_since = stream.boot, stream.first_time
        self.streams[stream.number] = stream
        self.count += stream.count
        self.weight += stream.weight
        if len(self.streams) == 1:
            self.prepare_oldest()

    def prepare_oldest(self) -> None:
        """Take the name and the id under which the oldest stream has been sent so far."""
        stream = self.oldest
        self.name, self.sent_earlier = stream.new_name or stream.publisher, stream.sent
        self.creation = Creation(self.topic, request=stream.salt, spooled=1)
        self.id = stream_id(stream.salt, self.name.encode(), self.topic)

    def rename_oldest(self, name: str) -> None:
        """Give the oldest stream another name and id for good. None of its rows may have arrived before."""
        stream = self.oldest
        stream.new_name, stream.sent = name, 0
        self._storage.save_stream(stream)
        self.prepare_oldest()

    def note_added(self, stream: StoredStream, weight: int, now: float) -> None:
        if not self.count:
            self.waiting_since = stream.boot, now
        stream.last += 1
        stream.count += 1
        stream.weight += weight
        self.count += 1
        self.weight += weight
        self.used_at = now

    def subtract(self, stream: StoredStream, count: int, weight: int) -> None:
        stream.count -= count
        stream.weight -= weight
        self.count -= count
        self.weight -= weight

    def rows(self, is_unsent: bool = False) -> Iterator[tuple[StoredStream, Row]]:
        """Yield the unconfirmed rows, or only those that the broker cannot have. Few are read at a time."""
        count = FIRST_PAGE_ROWS
        for stream in self.streams.values():
            after = max(self.confirmed, stream.key(stream.sent if is_unsent else 0))
            while page := self._storage.read(stream, after, count, PAGE_SIZE):
                yield from ((stream, row) for row in page)
                after, count = page[-1].key, PAGE_ROWS

    def first_rows(self, count: int, size: float = inf) -> list[Row]:
        return self._storage.read(self.oldest, self.confirmed, count, size)

    def rewind(self) -> None:
        self.in_flight.clear()
        self._weight_in_flight = 0
        self.sent_earlier = self.oldest.sent if self.streams else 0

    def confirm(self, index: int) -> int:
        """Remove the batches up to this index, and return the weight that this frees."""
        before = self.confirmed, self.weight
        while self.in_flight and self.in_flight[0].last & LAST_INDEX <= index:
            self.confirmed, count, weight = self.in_flight.popleft()
            self._weight_in_flight -= weight
            self.subtract(self.oldest, count, weight)
        if self.confirmed != before[0]:
            self.refusal, self.is_refused, self.is_forbidden, self.is_probing = "", False, False, False
            self._storage.remove_rows(self.oldest, self.confirmed)
        return before[1] - self.weight

    def take(self, now: float) -> Record | None:
        try:
            return self._take(now) if self.count else None
        except SpoolError as error:
            self._owner.on_error(error)
            return None

    def _take(self, now: float) -> Record | None:
        stream, room = self.oldest, self._owner.window() - self._weight_in_flight
        after = self.in_flight[-1].last if self.in_flight else self.confirmed
        if after >= stream.key(stream.last) or (self.in_flight and (room <= 0 or self.is_probing)):
            return None
        size = min(room, self._owner.batch_size(self.connection) if self.connection else 0)
        rows = self._read_batch(stream, after, 1 if self.is_probing else MESSAGES_PER_BATCH, size)
        if not rows or rows[0].is_damaged:
            if not self.in_flight:
                self._owner.on_damaged(self)
            return None
        if (last := rows[-1].key & LAST_INDEX) > stream.sent:
            stream.sent = last
            self._storage.save_stream(stream)
        sent = SentRows(rows[-1].key, len(rows), sum(row.weight for row in rows))
        self.in_flight.append(sent)
        self._weight_in_flight += sent.weight
        return self._record_of(stream, rows, now)

    def _read_batch(self, stream: StoredStream, after: int, most: int, size: float) -> list[Row]:
        """Read the rows that can go as one batch. It reads more and more, since a batch may end early."""
        rows: list[Row] = []
        while len(rows) < most and (size > 0 or not rows):
            page = self._storage.read(
                stream, after, min(most - len(rows), FIRST_PAGE_ROWS + 16 * len(rows)), size
            )
            for row in page:
                size -= row.weight
                if rows and (size < 0 or not _may_follow(rows[0], len(rows), row)):
                    return rows
                rows.append(row)
            if not page or rows[0].recipient or (after := page[-1].key) == stream.key(stream.last):
                break
        return rows

    def _record_of(self, stream: StoredStream, rows: Sequence[Row], now: float) -> Record:
        first, (shift, is_uncertain) = rows[0], self._owner.shift_of(stream)
        times, attributes = [row.time for row in rows], [row.attributes for row in rows]
        if first.retain:
            self._owner.on_sending_retained(self)
        # An expired message goes without its payload, so that its subscribers get their gap at little cost.
        ttl_us = first.ttl_us
        kept_from = -inf if ttl_us is None else now - shift - ttl_us / 1e6 - SURELY_EXPIRED
        contents = Contents(
            [row.payload if row.time >= kept_from else b"" for row in rows],
            attributes if any(attributes) else (),
            delays_us_of(times) if times[-1] - times[0] > SAME_TIME else (),
        )
        handling = DeliveryOptions(
            ttl_us,
            first.recipient.decode() or None,
            is_uncertain,
            min(first.dropped, UNKNOWN_COUNT),
            retain=bool(first.retain),
        )
        index = first.key & LAST_INDEX
        previous = 0 if stream.has_holes else index - 1
        body = encode_batch(self.id, index, previous, self.name.encode(), contents, handling)
        return Record(Kind.PUBLICATION, body, first.time + shift)


def _may_follow(first: Row, position: int, row: Row) -> bool:
    """Return whether the row can have that position in the batch that begins with `first`.

    A message with a recipient goes alone. Its recipient's broker may refuse it after the publisher's broker
    has taken it, and in a longer batch the next sending would be trimmed of it as a repeat, and confirmed.
    """
    return (
        row.key == first.key + position
        and not (row.dropped or row.is_damaged or row.recipient or first.recipient)
        and row.ttl_us == first.ttl_us
        and row.retain == first.retain
        and 0 <= row.time - first.time < LONGEST_BATCH
    )
