"""Encodes the envelope that brokers add to a batch or a gap on its way between them.

It follows the body, and is read from the end. So the start of a PUBLICATION is the same on every link.

With the capability LEAN_LINKS, a batch of one message may go without its envelope, if that is the same as the
last one on its channel. The receiver can tell, because nothing then follows the batch's own fields.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple

from construct import Int8sb, Int8ub, Int16ub, Int64ub, Struct

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.batch import (
    BATCH_HEAD,
    CELL,
    DELIVERY_FLAGS,
    HAS_ATTRIBUTES,
    HAS_DELIVERY_FLAGS,
    HAS_TTL,
    TTL,
)
from pubsub_udp.wire.header import MAX_NICE, MIN_NICE
from pubsub_udp.wire.layout import struct_of

DESCENDING: Final = 0x01  # it has passed the rendezvous broker, or needs none
REPLAYED: Final = 0x02  # sent again, for brokers that were cut off
RECENT: Final = 0x04  # with REPLAYED: from the replay buffer, for brokers that nothing was kept for
UNNOTICED: Final = 0x08  # with RECENT: a gap only for subscriptions made before a cut was noticed
BACKLOG: Final = 0x10  # from its origin's store, for the one broker in its marks
LEAVES_OUT: Final = 0x20  # its marks end with brokers that are behind on its topic, and their count
LATE: Final = 0x40  # its marks end with `lateness_us`, after those brokers
MAX_MARKS: Final = 32 << 10

ENVELOPE_TAIL: Final = Struct(
    "epoch" / Int64ub,
    "origin" / Int64ub,
    "stage" / Int8ub,
    "nice" / Int8sb,
    "marks_length" / Int16ub,  # the marks come just before this tail
)
_TAIL: Final = struct_of(ENVELOPE_TAIL)
_COUNT: Final = struct_of(Struct("count" / Int16ub))
_LATENESS: Final = struct_of(Struct("lateness_us" / Int64ub))
_BROKER: Final = struct_of(Struct("broker" / Int64ub))
_BATCH_HEAD: Final = struct_of(BATCH_HEAD)
_CELL: Final = struct_of(Struct("cell" / CELL))
# These are the options that a bare batch may have, and the size of what follows its payload with each set of
# them. Both ends of a link must agree on this table, so a further option needs a capability of its own.
_TRAILER_SIZES: Final[dict[int, int]] = {
    attributes | ttl | flags: bool(ttl) * TTL.sizeof() + bool(flags) * DELIVERY_FLAGS.sizeof()
    for attributes in (0, HAS_ATTRIBUTES)
    for ttl in (0, HAS_TTL)
    for flags in (0, HAS_DELIVERY_FLAGS)
}


class Envelope(NamedTuple):
    epoch: int
    origin: int  # the publisher's broker
    stage: int
    nice: int
    marks: bytes = b""  # a batch's Bloom filter, or the brokers that a gap or a backlog is for
    lateness_us: int = 0  # how long after its publication the origin took a replayed batch


def wrap(body: bytes, envelope: Envelope) -> bytes:
    epoch, origin, stage, nice, marks, lateness_us = envelope
    if lateness_us:
        stage, marks = stage | LATE, marks + _LATENESS.pack(lateness_us)
    return b"".join([body, marks, _TAIL.pack(epoch, origin, stage, nice, len(marks))])


def unwrap(record: bytes) -> tuple[bytes, Envelope]:
    marks_end = len(record) - _TAIL.size
    if marks_end >= 0:
        epoch, origin, stage, nice, marks_length = _TAIL.unpack_from(record, marks_end)
        if marks_length <= marks_end and MIN_NICE <= nice <= MAX_NICE:
            body_end = marks_end - marks_length
            marks, lateness_us = record[body_end:marks_end], 0
            if stage & LATE and marks_length >= _LATENESS.size:
                (lateness_us,) = _LATENESS.unpack(marks[-_LATENESS.size :])
                stage, marks = stage & ~LATE, marks[: -_LATENESS.size]
            return record[:body_end], Envelope(epoch, origin, stage, nice, marks, lateness_us)
    raise MalformedPacket("a record from a broker has no valid envelope")


def is_bare_batch(record: bytes) -> bool:
    """Return whether the record is a batch of one message and nothing more, so that it has no envelope."""
    if len(record) < _BATCH_HEAD.size:
        return False
    _, _, count, _, options, name_length = _BATCH_HEAD.unpack_from(record)
    cells_start = _BATCH_HEAD.size + name_length
    contents_start = cells_start + (2 if options & HAS_ATTRIBUTES else 1) * _CELL.size
    if count != 1 or options not in _TRAILER_SIZES or contents_start > len(record):
        return False
    contents_size: int = sum(size for (size,) in _CELL.iter_unpack(record[cells_start:contents_start]))
    return bool(contents_start + contents_size + _TRAILER_SIZES[options] == len(record))


def mark_brokers(brokers: Sequence[int]) -> bytes:
    return b"".join(map(_BROKER.pack, brokers))


def leaving_out(envelope: Envelope, brokers: Sequence[int]) -> Envelope:
    """Return the envelope of a batch that these brokers pass on, but do not deliver."""
    marks = envelope.marks + mark_brokers(brokers) + _COUNT.pack(len(brokers))
    return envelope._replace(stage=envelope.stage | LEAVES_OUT, marks=marks)


def split_left_out(envelope: Envelope) -> tuple[Envelope, list[int]]:
    """Undo `leaving_out`."""
    marks, end = envelope.marks, len(envelope.marks) - _COUNT.size
    if end < 0 or (start := end - _COUNT.unpack_from(marks, end)[0] * _BROKER.size) < 0:
        raise MalformedPacket("an envelope is shorter than its list of brokers")
    plain = envelope._replace(stage=envelope.stage & ~LEAVES_OUT, marks=marks[:start])
    return plain, marked_brokers(marks[start:end])


def marked_brokers(marks: bytes) -> list[int]:
    return [broker for (broker,) in _BROKER.iter_unpack(marks[: len(marks) - len(marks) % _BROKER.size])]
