"""Defines the units that a connection carries, and the limits that both ends apply to them."""

from collections import deque
from typing import Final, Protocol

from mypy_extensions import mypyc_attr

RECORD_OVERHEAD: Final = 128  # so that empty records also count against credit and memory
REASSEMBLY_LIMIT: Final = 64 << 20
MAX_CHANNELS: Final = 1 << 20  # open at once, in each direction of a connection


def cost(size: int) -> int:
    return size + RECORD_OVERHEAD


class Record:
    """A record is bytes that arrive once, whole and in their channel's order."""

    __slots__ = (
        "abridged",
        "acked",
        "body",
        "born",
        "channel",
        "kind",
        "sequence",
        "started_at",
        "unacked_bytes",
    )

    def __init__(self, kind: int, body: bytes, born: float) -> None:
        self.kind = kind
        self.body = body
        self.abridged = b""  # what stands for the body on the wire, if anything does
        self.born = born
        self.channel = 0
        self.sequence = 0
        self.started_at = 0.0
        self.unacked_bytes = len(body)
        self.acked = False

    def expire(self, ttl_us: int) -> None:
        """Make the record older than its time to live, so that what is still to be sent arrives expired.

        A record cannot be taken back once it has a sequence, but each packet of it tells its age anew.
        """
        self.born -= ttl_us / 1e6


class Chunk:
    """A chunk is part of a record. Each unacknowledged byte is in exactly one, so counting bytes is enough.

    A redundant copy is the exception. It is always of a whole record that is too small to be cut.
    """

    __slots__ = ("end", "is_copy", "record", "start")

    def __init__(self, record: Record, start: int, end: int, is_copy: bool = False) -> None:
        self.record = record
        self.start = start
        self.end = end
        self.is_copy = is_copy


class Notice:
    """A notice is an unsequenced packet, which is resent until it is acknowledged or superseded."""

    __slots__ = ("body", "channel", "key", "kind")

    def __init__(self, kind: int, channel: int, body: bytes) -> None:
        self.kind = kind
        self.channel = channel
        self.body = body
        self.key = notice_key(kind, channel)


def notice_key(kind: int, channel: int) -> int:
    """Return what a notice has in common with those that it supersedes."""
    return channel << 8 | kind


class Incoming:
    """Holds a whole record or a notice from the peer."""

    __slots__ = ("body", "born", "channel", "kind", "sequenced")

    def __init__(self, kind: int, channel: int, body: bytes, born: float, sequenced: bool) -> None:
        self.kind = kind
        self.channel = channel
        self.body = body
        self.born = born  # on our clock
        self.sequenced = sequenced


class Source(Protocol):
    """Gives a channel its records. It is asked as late as possible, and can batch or drop until then."""

    def take(self, now: float) -> Record | None: ...

    def delivered(self, record: Record, now: float) -> None:
        """Note that the peer has this record and all before it."""


@mypyc_attr(allow_interpreted_subclasses=True)
class RecordQueue:
    """This is the plainest source, which gives its records first in, first out."""

    def __init__(self) -> None:
        self.undelivered_cost = 0
        self._records: deque[Record] = deque()

    def put(self, record: Record) -> None:
        self._records.append(record)
        self.undelivered_cost += cost(len(record.body))

    def take(self, now: float) -> Record | None:
        return self._records.popleft() if self._records else None

    def delivered(self, record: Record, now: float) -> None:
        self.undelivered_cost -= cost(len(record.body))
