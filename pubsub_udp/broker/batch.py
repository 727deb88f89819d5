"""A batch as the broker holds it: checked once, then shared by every queue and never unpacked."""

from typing import Final, NamedTuple

from pubsub_udp.wire.batch import BatchHead

_BOOKKEEPING: Final = 512  # about what Python needs for these objects


class Batch(NamedTuple):
    head: BatchHead
    body: bytes
    born: float
    arrived: float

    @property
    def weight(self) -> int:
        """What it counts against a limit in bytes."""
        return len(self.body) + _BOOKKEEPING
