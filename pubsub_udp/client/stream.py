"""A stream holds one publisher's messages on one topic, from `publish` until the broker confirms them.

Messages wait in lists until the connection can send, and only then become a batch, so batches grow with the
load. A batch keeps its indices and its bytes when it is sent again, which lets receivers drop repeats.

A message's weight is its size plus `MESSAGE_OVERHEAD`. The send windows count weight.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, takewhile, zip_longest
from typing import Final

from pubsub_udp.client.outgoing_topic import OutgoingTopic
from pubsub_udp.errors import UnconfirmedMessage
from pubsub_udp.matching.filters import Filter
from pubsub_udp.transport.records import Record
from pubsub_udp.wire.attributes import decode_attributes
from pubsub_udp.wire.batch import (
    BATCH_HEAD,
    CELL,
    LONGEST_BATCH,
    PLAIN,
    BatchHead,
    Contents,
    DeliveryOptions,
    cells,
    decode_batch,
    encode_batch,
    stream_id,
)
from pubsub_udp.wire.control import Creation
from pubsub_udp.wire.header import Kind

MESSAGE_OVERHEAD: Final = 64  # bytes that Python needs to hold a message
MESSAGES_PER_BATCH: Final = 2048  # A subscriber takes this many in about one turn of its event loop.
SAME_TIME: Final = 0.001  # A batch that spans less time carries no delays.
DELAY_STEP: Final = 0.0001
_HEAD_SIZE: Final[int] = BATCH_HEAD.sizeof()
_CELL_SIZE: Final[int] = CELL.sizeof()


class SentBatch:
    __slots__ = ("body", "born", "first_sent", "last", "weight")

    def __init__(self, last: int, body: bytes, born: float, first_sent: float, weight: int) -> None:
        self.last, self.body, self.weight = last, body, weight
        self.born, self.first_sent = born, first_sent


def delays_us_of(times: list[float]) -> Sequence[int]:
    """Return each message's delay after the first.

    Messages within one `DELAY_STEP` share a delay, so in a flood both ends compute once per step and not once
    per message.
    """
    first = times[0]
    if times[-1] - first >= len(times) * DELAY_STEP:  # Few would share a delay.
        return [int((time - first) * 1e6) for time in times]
    delays = cells()
    while (start := len(delays)) < len(times):
        end = bisect_right(times, times[start] + DELAY_STEP, start + 1)
        delays += cells([int((times[start] - first) * 1e6)]) * (end - start)
    return delays


class Stream(OutgoingTopic):
    def __init__(self, topic: str, salt: int, publisher: bytes) -> None:
        super().__init__(topic)
        # These hold the messages that wait for a batch. `attributes` may be shorter than the other two.
        self.payloads: list[bytes] = []
        self.times: list[float] = []
        self.attributes: list[bytes] = []
        self.has_rules = False  # whether `publish` has to look at filters, handling or failures
        self.last_to_retain = 0  # the index of the last message that was published with `retain`
        self._handlings: deque[tuple[int, DeliveryOptions]] = deque([(1, PLAIN)])  # each from that index on
        self.id = stream_id(salt, publisher, topic)
        self.creation = Creation(topic, request=salt)
        self._publisher = publisher
        self._batched = 0
        self._sent: deque[SentBatch] = deque()
        self._to_resend: deque[SentBatch] = deque()
        self._batched_weight = 0

    @property
    def published(self) -> int:
        return self._batched + len(self.payloads)

    @property
    def has_sent_batches(self) -> bool:
        return bool(self._sent or self._to_resend)

    def restrict(self, filters: Sequence[Filter], has_strength: bool) -> None:
        super().restrict(filters, has_strength)
        self.has_rules |= bool(filters)

    def handle_next(self, handling: DeliveryOptions) -> None:
        """Set the handling of the next message that is published, and of those after it."""
        if handling != self._handlings[-1][1]:
            self._handlings.append((self.published + 1, handling))
        self.has_holes |= handling.recipient is not None
        self.has_rules = bool(self.filters) or handling != PLAIN

    def add_attributes(self, encoded: bytes) -> None:
        """Set the attributes of the next message that is published."""
        self.attributes += [b""] * (len(self.payloads) - len(self.attributes))
        self.attributes.append(encoded)

    def add_batch(self, batch: SentBatch) -> None:
        """Queue a batch that was made elsewhere. Such a stream takes no single messages."""
        self._to_resend.append(batch)
        self._batched = batch.last
        self._batched_weight += batch.weight
        self.weight += batch.weight

    def rewind(self) -> None:
        """Queue every unconfirmed batch to be sent again."""
        self._to_resend.extendleft(reversed(self._sent))
        self._sent.clear()

    def take(self, now: float) -> Record | None:
        if not self._to_resend and not self.payloads:
            return None
        batch = self._to_resend.popleft() if self._to_resend else self._make_batch(now)
        self._sent.append(batch)
        return Record(Kind.PUBLICATION, batch.body, batch.born)

    def confirm(self, index: int) -> int:
        """Drop the batches up to this index, and return the weight that this frees."""
        freed = 0
        for batches in (self._sent, self._to_resend):
            while batches and batches[0].last <= index:
                batch = batches.popleft()
                self.confirmed = batch.last
                freed += batch.weight
        self.weight -= freed
        self._batched_weight -= freed
        return freed

    def unconfirmed(self) -> list[UnconfirmedMessage]:
        sent = [decode_batch(batch.body)[1] for batch in chain(self._sent, self._to_resend)]
        return self._as_messages([*sent, Contents(self.payloads, self.attributes)])

    def oldest_batch(self) -> tuple[BatchHead, list[UnconfirmedMessage]]:
        head, contents = decode_batch(next(chain(self._sent, self._to_resend)).body)
        return head, self._as_messages([contents])

    def sent_before(self, time: float) -> tuple[int, list[UnconfirmedMessage]]:
        """Return the last index and the unconfirmed messages of the batches first sent before `time`."""
        old = list(takewhile(lambda batch: batch.first_sent < time, chain(self._sent, self._to_resend)))
        last = old[-1].last if old else self.confirmed
        return last, self._as_messages([decode_batch(batch.body)[1] for batch in old])

    def _as_messages(self, batches: Iterable[Contents]) -> list[UnconfirmedMessage]:
        return [
            UnconfirmedMessage(self.topic, payload, decode_attributes(attributes))
            for contents in batches
            for payload, attributes in zip_longest(contents.payloads, contents.attributes, fillvalue=b"")
        ]

    def _make_batch(self, now: float) -> SentBatch:
        first, handlings = self._batched + 1, self._handlings
        while len(handlings) > 1 and handlings[1][0] <= first:
            handlings.popleft()
        alike = handlings[1][0] - first if len(handlings) > 1 else MESSAGES_PER_BATCH
        count, content_size = self._measure_batch(min(alike, MESSAGES_PER_BATCH))
        payloads, times, attributes = self.payloads, self.times, self.attributes
        if count == len(payloads):
            self.payloads, self.times, self.attributes = [], [], []
        else:
            payloads, times, attributes = payloads[:count], times[:count], attributes[:count]
            del self.payloads[:count], self.times[:count], self.attributes[:count]
        if attributes:
            attributes = attributes + [b""] * (count - len(attributes)) if any(attributes) else []
        born = times[0]
        delays = delays_us_of(times) if times[-1] - born > SAME_TIME else []
        contents = Contents(payloads, attributes, delays)
        previous = 0 if self.has_holes else self._batched
        body = encode_batch(self.id, first, previous, self._publisher, contents, handlings[0][1])
        weight = content_size + count * MESSAGE_OVERHEAD
        self._batched += count
        self._batched_weight += weight
        return SentBatch(self._batched, body, born, now, weight)

    def _measure_batch(self, most: int) -> tuple[int, int]:
        """Return how many waiting messages make the next batch, and the size of their contents."""
        waiting = len(self.payloads)
        waiting_size = self.weight - self._batched_weight - waiting * MESSAGE_OVERHEAD
        if waiting == 1:
            return 1, waiting_size
        room = (self.connection.batch_size if self.connection else 0) - _HEAD_SIZE - len(self._publisher)
        # Guessing from the average size spares a pass over all that is waiting.
        count = min(waiting, most, int(room / (waiting_size / waiting + self._cell_bytes(waiting))))
        count = max(1, min(count, bisect_right(self.times, self.times[0] + LONGEST_BATCH)))
        size = waiting_size if count == waiting else self._content_size(count)
        room -= count * self._cell_bytes(count)
        if size > room and count > 1:
            pairs = zip_longest(self.payloads[:count], self.attributes[:count], fillvalue=b"")
            ends = list(accumulate([len(one) + len(other) for one, other in pairs]))
            count = max(1, bisect_right(ends, room))
            size = self._content_size(count)
        return count, size

    def _content_size(self, count: int) -> int:
        return sum(map(len, self.payloads[:count])) + sum(map(len, self.attributes[:count]))

    def _cell_bytes(self, count: int) -> int:
        has_delays = self.times[count - 1] - self.times[0] > SAME_TIME
        return _CELL_SIZE * (1 + has_delays + bool(self.attributes))
