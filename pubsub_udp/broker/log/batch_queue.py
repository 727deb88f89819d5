"""Holds a topic's batches in a form that suits a broker with very many topics.

A full garbage collection visits every object that the collector tracks, and stops the broker meanwhile. It
tracks each `Batch` and its head, but neither a msgspec Struct with `gc=False` nor a tuple of those. So the
queue keeps such a Struct for each batch, and decodes the head again when the batch is read.
"""

from collections import deque
from typing import Final

from msgspec import Struct

from pubsub_udp.broker.batch import Batch
from pubsub_udp.wire.batch import decode_batch_head

LONGEST_TUPLE: Final = 64  # batches; a deque is faster beyond that, but takes over 600 bytes even for one


class QueuedBatch(Struct, gc=False):
    body: bytes
    born: float
    arrived: float
    nice: int
    log: int
    offset: int
    messages: int
    weight: int
    is_addressed: bool

    @classmethod
    def of(cls, batch: Batch) -> "QueuedBatch":
        return cls(*batch.without_head())

    def decode(self) -> Batch:
        head = decode_batch_head(self.body)
        return Batch(head, self.body, self.born, self.arrived, self.nice, self.log, self.offset)


class BatchQueue(Struct, gc=False):
    """The oldest batch comes first."""

    batches: tuple[QueuedBatch, ...] | deque[QueuedBatch] = ()
    messages: int = 0
    weight: int = 0

    def append(self, queued: QueuedBatch) -> None:
        if isinstance(self.batches, deque):
            self.batches.append(queued)
        else:
            longer = (*self.batches, queued)
            self.batches = longer if len(longer) <= LONGEST_TUPLE else deque(longer)
        self.messages += queued.messages
        # A lone batch shares its number with the queue, which saves an object for each such topic.
        self.weight = self.weight + queued.weight if self.weight else queued.weight

    def pop_oldest(self) -> QueuedBatch:
        if isinstance(self.batches, deque):
            queued = self.batches.popleft()
        else:
            queued, self.batches = self.batches[0], self.batches[1:]
        self.messages -= queued.messages
        self.weight -= queued.weight
        return queued
