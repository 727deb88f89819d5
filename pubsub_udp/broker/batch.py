"""A batch is consecutive messages of one publisher on one topic. All queues share the same bytes."""

from dataclasses import dataclass
from typing import Final

from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.batch import BatchHead, Contents, decode_batch_head, encode_batch

BOOKKEEPING: Final = 512  # Python needs about so many bytes for a batch's objects.


@dataclass(init=False, slots=True, unsafe_hash=True)
class Batch:
    head: BatchHead
    body: bytes
    born: float  # This is when its first message was published, on the broker's clock.
    arrived: float
    nice: int  # This is its publisher's priority; a lower value goes first.
    log_id: int  # It is 0 unless a topic's log keeps the batch.
    offset: int  # This is where its first message is in that log.

    def __init__(
        self,
        head: BatchHead,
        body: bytes,
        born: float,
        arrived: float,
        nice: int = 0,
        log_id: int = 0,
        offset: int = 0,
    ) -> None:
        self.head, self.body, self.nice = head, body, nice
        self.born, self.arrived = born, arrived
        self.log_id, self.offset = log_id, offset

    def in_log(self, log_id: int, offset: int) -> "Batch":
        """Return a copy that knows its place in a log. Many queues share a batch, so none is ever changed."""
        return Batch(self.head, self.body, self.born, self.arrived, self.nice, log_id, offset)

    def without_head(self) -> tuple[bytes, float, float, int, int, int, int, int, bool]:
        """Return the fields of a `QueuedBatch`."""
        messages, is_addressed = self.head.messages, self.head.handling.recipient is not None
        return (
            self.body,
            self.born,
            self.arrived,
            self.nice,
            self.log_id,
            self.offset,
            messages,
            self.weight,
            is_addressed,
        )

    @classmethod
    def of_one(cls, stream: int, index: int, publisher: str, contents: Contents, now: float) -> "Batch":
        """Make a batch of one message, for a client whose protocol has none or for the broker itself.

        `stream` is a random id of this publisher's messages on the topic, and `index` counts them from 1.
        """
        body = encode_batch(stream or 1, index, index - 1, publisher.encode(), contents)
        return cls(decode_batch_head(body), body, now, now)

    @property
    def weight(self) -> int:
        """Return how much the batch counts against a limit in bytes."""
        return len(self.body) + BOOKKEEPING

    @property
    def expires_at(self) -> float:
        """Return when its last message expires. The subscriber checks the earlier ones itself."""
        ttl_us = self.head.handling.ttl_us
        return NEVER if ttl_us is None else self.born + (self.head.last_delay_us + ttl_us) / 1e6

    def is_newer_than(self, other: "Batch") -> bool:
        """Compare two batches of one topic. Ages are estimates, so within a stream the index decides."""
        if self.head.stream == other.head.stream:
            return self.head.last > other.head.last
        return self.born > other.born
