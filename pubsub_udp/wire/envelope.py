"""Encodes the envelope that brokers add to a batch or a gap on its way between them.

It follows the body, and is read from the end. So the start of a PUBLICATION is the same on every link.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple

from construct import Int8sb, Int8ub, Int16ub, Int64ub, Struct

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.header import MAX_NICE, MIN_NICE
from pubsub_udp.wire.layout import struct_of

DESCENDING: Final = 0x01  # it has passed the rendezvous broker, or needs none
REPLAYED: Final = 0x02  # sent again, for brokers that were cut off
RECENT: Final = 0x04  # with REPLAYED: from the replay buffer, for brokers that nothing was kept for
UNNOTICED: Final = 0x08  # with RECENT: a gap only for subscriptions made before a cut was noticed
MAX_MARKS: Final = 32 << 10

ENVELOPE_TAIL: Final = Struct(
    "epoch" / Int64ub,
    "origin" / Int64ub,
    "stage" / Int8ub,
    "nice" / Int8sb,
    "marks_length" / Int16ub,  # the marks come just before this tail
)
_TAIL: Final = struct_of(ENVELOPE_TAIL)
_BROKER: Final = struct_of(Struct("broker" / Int64ub))


class Envelope(NamedTuple):
    epoch: int
    origin: int  # the publisher's broker
    stage: int
    nice: int
    marks: bytes = b""  # a batch's Bloom filter, or the brokers that a gap is for


def wrap(body: bytes, envelope: Envelope) -> bytes:
    epoch, origin, stage, nice, marks = envelope
    return b"".join([body, marks, _TAIL.pack(epoch, origin, stage, nice, len(marks))])


def unwrap(record: bytes) -> tuple[bytes, Envelope]:
    marks_end = len(record) - _TAIL.size
    if marks_end >= 0:
        epoch, origin, stage, nice, marks_length = _TAIL.unpack_from(record, marks_end)
        if marks_length <= marks_end and MIN_NICE <= nice <= MAX_NICE:
            body_end = marks_end - marks_length
            return record[:body_end], Envelope(epoch, origin, stage, nice, record[body_end:marks_end])
    raise MalformedPacket("a record from a broker has no valid envelope")


def mark_brokers(brokers: Sequence[int]) -> bytes:
    return b"".join(map(_BROKER.pack, brokers))


def marked_brokers(marks: bytes) -> list[int]:
    return [broker for (broker,) in _BROKER.iter_unpack(marks[: len(marks) - len(marks) % _BROKER.size])]
