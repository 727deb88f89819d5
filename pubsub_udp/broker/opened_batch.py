"""Looks inside a batch, for content filters and history. Everything else forwards it unopened."""

from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from itertools import groupby

from pubsub_udp.broker.batch import Batch
from pubsub_udp.matching.filters import Filter
from pubsub_udp.wire.attributes import Attributes, decode_attributes
from pubsub_udp.wire.batch import Contents, decode_batch, decode_batch_head, encode_batch


# The log and then the subscriptions open the same batch, so the last one is remembered.
@lru_cache(maxsize=1)
def _contents_of(body: bytes) -> Contents:
    return decode_batch(body)[1]


@lru_cache(maxsize=1)
def _attributes_of(body: bytes) -> list[Attributes]:
    return list(map(decode_attributes, _contents_of(body).attributes))


class OpenedBatch:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._parts: dict[tuple[int, int, bool], Batch] = {}  # Subscriptions share equal parts.

    def __len__(self) -> int:
        return self._batch.head.messages

    @property
    def is_for_all(self) -> bool:
        """Return whether it concerns filters that it does not match, since it tells of a spool's drops."""
        return self._batch.head.handling.dropped > 0

    @cached_property
    def _contents(self) -> Contents:
        return _contents_of(self._batch.body)

    @cached_property
    def attributes(self) -> list[Attributes]:
        """Return each message's attributes. The list is empty if none has any, so no filter matches."""
        return _attributes_of(self._batch.body)

    @property
    def last_message(self) -> tuple[bytes, bytes]:
        """Return the last message's payload and its encoded attributes."""
        payloads, attributes, _ = self._contents
        return payloads[-1], attributes[-1] if attributes else b""

    def positions_matching(self, where: Filter) -> Sequence[int]:
        if not where:
            return range(self._batch.head.messages)
        return [position for position, attributes in enumerate(self.attributes) if where.matches(attributes)]

    @property
    def is_tombstone(self) -> bool:
        """Return whether a retained copy stands for a message that was cleared."""
        return not self.last_message[0]

    def parts(self, positions: Collection[int], filtered: bool) -> list[Batch]:
        """Return a batch for each stretch of consecutive positions."""
        if not filtered and len(positions) == self._batch.head.messages:
            return [self._batch]
        found = []
        for _, stretch in groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
            members = [position for _, position in stretch]
            bounds = members[0], members[-1] + 1, filtered
            if bounds not in self._parts:
                self._parts[bounds] = self._cut(*bounds)
            found.append(self._parts[bounds])
        return found

    def cut_to(self, size: int) -> list[Batch]:
        """Cut the batch into batches of about so many bytes."""
        count = len(self)
        step = max(1, int(count * size) // len(self._batch.body))
        if step >= count:
            return [self._batch]
        return [self._cut(start, min(start + step, count), False) for start in range(0, count, step)]

    def narrowed(self, where: Filter) -> list[Batch]:
        return self.parts(self.positions_matching(where), bool(where))

    def _cut(self, start: int, end: int, filtered: bool) -> Batch:
        head = self._batch.head
        payloads, attributes, delays_us = self._contents
        shift_us = delays_us[start] if delays_us else 0
        delays_us = [max(0, delay - shift_us) for delay in delays_us[start:end]]
        contents = Contents(payloads[start:end], attributes[start:end], delays_us if any(delays_us) else ())
        # The holes that a filter makes are not loss, so after one no previous index is claimed.
        previous = head.first + start - 1 if head.previous and not filtered else 0
        handling = head.handling
        if handling.dropped and (start or filtered):  # The count holds before the first message, unfiltered.
            handling = handling._replace(dropped=0)
        body = encode_batch(
            head.stream, head.first + start, previous, head.publisher.encode(), contents, handling
        )
        whole, born = self._batch, self._batch.born + shift_us / 1e6
        return Batch(
            decode_batch_head(body), body, born, whole.arrived, whole.nice, whole.log_id, whole.offset + start
        )
