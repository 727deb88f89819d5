"""Implements the sending end of one channel: its sequence, its credit and its unacknowledged records."""

from collections import deque
from typing import Final, NamedTuple

from pubsub_udp.transport import numbering
from pubsub_udp.transport.records import Record, Source, cost
from pubsub_udp.wire.abridged import Abridger
from pubsub_udp.wire.header import SEQUENCE_MASK, Kind

NAME_INTERVAL: Final = 10.0  # so that a capture that starts late learns the topic's name
RECORD_COST: Final = 50  # bytes; about what a record in a datagram of its own takes beyond its body
_PUBLICATION: Final = int(Kind.PUBLICATION)


class NamePolicy(NamedTuple):
    """Says how often a connection's channels repeat their names, and how many streams they can abridge."""

    share: float  # of a channel's bytes, for repeating its topic's name, and as much for its bindings
    bindings: int  # how many streams of a channel can be bound at a time; 0 abridges nothing


PERIODIC_NAMES: Final = NamePolicy(float("inf"), 0)


class SendChannel:
    __slots__ = (
        "_abridger",
        "_creation",
        "_name_at",
        "_name_policy",
        "_next_sequence",
        "_open",
        "_sent_since_bindings",
        "_sent_since_name",
        "_spent",
        "_taken",
        "acked_bytes",
        "credit",
        "credit_rises",
        "nice",
        "number",
        "scheduled",
        "source",
    )

    def __init__(
        self,
        number: int,
        source: Source,
        credit: float,
        creation: bytes | None,
        nice: int,
        name_policy: NamePolicy = PERIODIC_NAMES,
    ) -> None:
        self.number = number
        self.nice = nice
        self.source: Source | None = source  # None once the channel is ending
        self.credit = credit
        self.acked_bytes = 0
        self.credit_rises = 0
        self.scheduled = False
        self._creation = creation
        self._name_policy = name_policy
        self._abridger: Abridger | None = None
        self._name_at = 0.0
        self._sent_since_name = self._sent_since_bindings = 0
        self._next_sequence = numbering.FIRST_SEQUENCE
        self._spent = 0
        self._taken: deque[Record] = deque()  # from the source, and not yet started
        self._open: deque[Record] = deque()

    @property
    def out_of_credit(self) -> bool:
        return self._spent >= self.credit

    @property
    def has_unacked(self) -> bool:
        return bool(self._open)

    def next_record(self, now: float) -> Record | None:
        """Return the record that `start` would start, or None if there is none or the credit is spent."""
        if self._spent >= self.credit:
            return None
        if not self._taken:
            record = self.source.take(now) if self.source else None
            if record is None:
                return None
            if self._creation is not None and (
                not self._spent
                or (
                    now >= self._name_at
                    and len(self._creation) <= self._name_policy.share * self._sent_since_name
                )
            ):
                self._taken.append(Record(Kind.CREATION, self._creation, now))
                self._name_at, self._sent_since_name = now + NAME_INTERVAL, 0
            self._taken.append(record)
        return self._taken[0]

    def start(self, now: float) -> None:
        record = self._taken.popleft()
        record.channel = self.number
        record.started_at = now
        record.sequence = self._next_sequence
        self._next_sequence = self._next_sequence + 1 & SEQUENCE_MASK
        self._spent += cost(len(record.body))
        self._open.append(record)
        if record.kind == _PUBLICATION and self._name_policy.bindings:
            self._abridge(record)
        self._sent_since_name += RECORD_COST + len(record.abridged or record.body)

    def _abridge(self, record: Record) -> None:
        abridger = self._abridger = self._abridger or Abridger(self._name_policy.bindings)
        if abridger.size_of_names <= self._name_policy.share * self._sent_since_bindings:
            abridger.repeat_bindings()
            self._sent_since_bindings = 0
        record.abridged = abridger.abridge(record.body) or b""
        self._sent_since_bindings += RECORD_COST + len(record.abridged or record.body)

    def end(self, now: float) -> None:
        self.source = None
        self._taken.append(Record(Kind.END, b"", now))

    @property
    def finished(self) -> bool:
        return self.source is None and not self._taken and not self._open

    def close_acked(self, now: float) -> int:
        """Tell the source of the records that the peer has in order, and return their cost."""
        freed = 0
        while self._open and self._open[0].acked:
            record = self._open.popleft()
            freed += cost(len(record.body))
            is_name = record.body is self._creation
            if self.source and not is_name:
                self.source.delivered(record, now)
        return freed
