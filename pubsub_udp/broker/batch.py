"""A batch as the broker holds it: checked once, then shared by every queue."""

from typing import Final, NamedTuple

from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.batch import BatchHead, Contents, decode_batch_head, encode_batch

BOOKKEEPING: Final = 512  # about what Python needs for these objects


class Batch(NamedTuple):
    head: BatchHead
    body: bytes
    born: float
    arrived: float
    nice: int = 0  # its publisher's
    log: int = 0  # where a journal keeps it
    offset: int = 0

    @classmethod
    def of_one(cls, stream: int, index: int, publisher: str, contents: Contents, now: float) -> "Batch":
        """A message that the broker publishes, for itself or for a client."""
        body = encode_batch(stream or 1, index, index - 1, publisher.encode(), contents)
        return cls(decode_batch_head(body), body, now, now)

    @property
    def weight(self) -> int:
        """What it counts against a limit in bytes."""
        return len(self.body) + BOOKKEEPING

    @property
    def expires_at(self) -> float:
        """When its last message does. The subscriber judges each by itself."""
        ttl_us = self.head.handling.ttl_us
        return NEVER if ttl_us is None else self.born + (self.head.last_delay_us + ttl_us) / 1e6
