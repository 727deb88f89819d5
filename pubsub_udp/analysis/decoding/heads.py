"""Reads all that precedes a packet's body, in the long form and in the compact one, into the same columns."""

from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.analysis.decoding import layouts
from pubsub_udp.analysis.decoding.fields import Fields, read_fields
from pubsub_udp.capture.columns import Column, gather
from pubsub_udp.wire import compact, header

NO_STAMP: Final = -1

_SEALED_AND_TAGGED: Final = header.SEALED | header.TAGGED
_OF_THE_DATAGRAM: Final = header.FROM_LISTENER | header.SEALED | header.ACK_LATER
_FIRST_TYPE_TO_FLAGS: Final = compact.FLAGS_AT + 1
_LENGTH, *_PLACE = compact.COMPACT_EXTENSION.subcons


class Heads(NamedTuple):
    """Holds the heads of packets of one form.

    What follows a packet's length field is valid only if the capture reaches `body_start`."""

    buffer: Column  # the row in Datagrams, which offload may have filled with several datagrams
    start: Column
    body_start: Column
    body_end: Column
    end: Column
    starts_datagram: Column
    shared_size: Column  # These bytes of the packet serve the whole datagram.
    kind: Column
    topic: Column
    sequence: Column  # In a compact ACK, this is the number of its range counts.
    flags: Column  # They include the flags that a compact datagram has only in its first packet.
    connection: Column
    number: Column
    stamp: Column
    age_us: Column
    offset: Column
    total: Column
    distance: Column

    def take(self, rows: Column) -> "Heads":
        return Heads(*(column[rows] for column in self))


def long_heads(data: Column, buffer: Column, start: Column) -> Heads:
    """Read the heads of long-form packets, which must be in order of position."""
    head = gather(data, start, layouts.HEAD)
    flags, number = head["flags"].copy(), head["number"].astype(np.int64)
    extension = start + layouts.HEAD.itemsize
    end = extension + head["length"]
    tag_size = np.uint8(header.TAG_SIZE) * (flags & _SEALED_AND_TAGGED == _SEALED_AND_TAGGED)
    # Offload joins datagrams without a mark, but no two neighbours have the same number.
    starts_datagram = np.ones(len(start), bool)
    starts_datagram[1:] = (start[1:] != end[:-1]) | (buffer[1:] != buffer[:-1]) | (number[1:] != number[:-1])

    age_us, offset, total, distance = np.zeros((4, len(start)), np.int64)
    stamp, body_start = np.full(len(start), NO_STAMP, np.int32), extension

    def read(rows: Column, layout: np.dtype[np.void]) -> Column:
        values = gather(data, body_start[rows], layout)
        body_start[rows] += layout.itemsize
        return values

    rows = np.flatnonzero(flags & header.SEQUENCED)
    age_us[rows] = read(rows, layouts.AGE)["age_us"]
    rows = rows[flags[rows] & header.FRAGMENT != 0]
    place = read(rows, layouts.FRAGMENT_POSITION)
    offset[rows], total[rows] = place["offset"], place["total"]
    rows = rows[flags[rows] & header.STAMPED != 0]
    stamp[rows] = read(rows, layouts.STAMP)["stamp"] & header.STAMP_MASK
    return Heads(
        buffer=buffer,
        start=start,
        body_start=body_start,
        body_end=end - tag_size,
        end=end,
        starts_datagram=starts_datagram,
        shared_size=tag_size,
        kind=(head["type"] - header.WINDOWED).astype(np.int16),
        topic=head["topic"].astype(np.int64),
        sequence=head["sequence_high"].astype(np.int64) << 8 | head["sequence"],
        flags=flags,
        connection=head["connection"].astype(np.int64),
        number=number,
        stamp=stamp,
        age_us=age_us,
        offset=offset,
        total=total,
        distance=distance,
    )


def first_compact_heads(data: Column, buffer: Column, start: Column) -> tuple[Heads, Column]:
    """Return the first packet of each compact datagram, and where its length field ends."""
    fields, position = read_fields(compact.FIRST_HEAD.subcons, data, start)
    return _compact_heads(data, buffer, start, position, fields, position - start - _FIRST_TYPE_TO_FLAGS)


def later_compact_heads(data: Column, before: Heads) -> tuple[Heads, Column]:
    """Return the packets that follow these in their datagrams, and where each one's length field ends."""
    fields, position = read_fields(compact.LATER_HEAD.subcons, data, before.end)
    fields["flags"] = fields["flags"] & ~_OF_THE_DATAGRAM | before.flags & _OF_THE_DATAGRAM
    fields |= {"connection": before.connection, "stamp": before.stamp, "number": before.number}
    return _compact_heads(data, before.buffer, before.end, position, fields, np.zeros_like(position))


def _compact_heads(
    data: Column, buffer: Column, start: Column, position: Column, fields: Fields, shared_size: Column
) -> tuple[Heads, Column]:
    fields, after_length = read_fields([_LENGTH], data, position, fields)
    fields, body_start = read_fields(_PLACE, data, after_length, fields)
    end = after_length + fields["length"]
    heads = Heads(
        buffer=buffer,
        start=start,
        body_start=body_start,
        body_end=end,
        end=end,
        starts_datagram=fields["type"] >= compact.FIRST_TYPE,
        shared_size=shared_size,
        kind=(fields["type"] & ~compact.FIRST_TYPE).astype(np.int16),
        topic=fields["topic"],
        sequence=(fields["sequence_high"] << 8 | fields["sequence"]) & header.SEQUENCE_MASK,
        flags=fields["flags"].astype(np.uint8),
        connection=fields["connection"],
        number=fields["number"],
        stamp=fields["stamp"],
        age_us=fields["age"] * compact.TIME_UNIT_US,
        offset=fields["offset"],
        total=fields["total"],
        distance=fields["distance"],
    )
    return heads, after_length
