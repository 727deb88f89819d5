"""Finds and decodes the windowed dialect's packets."""

from typing import Final, NamedTuple

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.decoding import bodies, layouts
from pubsub_udp.analysis.decoding.schema import Columns, Subset, labels
from pubsub_udp.analysis.grouping import factorize, hexadecimal
from pubsub_udp.capture.columns import Column, gather
from pubsub_udp.capture.network import Datagrams
from pubsub_udp.wire import header
from pubsub_udp.wire.header import Kind

# No connection gets this far, and other protocols' bytes nearly always do.
MAX_NUMBER: Final = 1 << 48

_HEAD_SIZE: Final = layouts.HEAD.itemsize
_SEALED_AND_TAGGED: Final = header.SEALED | header.TAGGED
_RANDOM_NUMBER_TYPES: Final = [header.WINDOWED | Kind.CHALLENGE, header.WINDOWED | Kind.RESPONSE]


class Found(NamedTuple):
    datagram: Column  # the row in Datagrams
    start: Column
    columns: Columns


def decode_windowed(data: Column, datagrams: Datagrams, candidates: Column) -> Found:
    datagram, start = _find_packets(data, datagrams, candidates)
    head = gather(data, start, layouts.HEAD)
    kind = (head["type"] - header.WINDOWED).astype(np.int16)
    flags = head["flags"].copy()
    number = head["number"].astype(np.int64)
    connection = head["connection"].astype(np.int64)
    end = start + _HEAD_SIZE + head["length"]
    captured_end = datagrams.captured_end[datagram]

    # Offload joins datagrams without a mark, but no two neighbours have the same number.
    starts_datagram = np.ones(len(start), bool)
    starts_datagram[1:] = (datagram[1:] != datagram[:-1]) | (number[1:] != number[:-1])
    hides_packets = (end < datagrams.end[datagram]) & (end + _HEAD_SIZE > captured_end)
    is_offloaded = (datagrams.end - datagrams.start > header.MAX_DATAGRAM)[datagram]
    codes, examples = factorize(connection)
    columns = {
        "kind": pa.array(kind),
        "topic": pa.array(head["topic"].astype(np.int64)),
        "sequence": pa.array(head["sequence_high"].astype(np.int64) << 8 | head["sequence"]),
        "size": pa.array((end - start).astype(np.int32)),
        "starts_datagram": pa.array(starts_datagram),
        "hides_packets": pa.array(hides_packets),
        "hides_datagrams": pa.array(hides_packets & is_offloaded),
        "connection": labels(codes, map(hexadecimal, connection[examples].tolist())),
        "from_listener": pa.array(flags & header.FROM_LISTENER != 0),
        "number": pa.array(number),
        "retransmission": pa.array(flags & header.RETRANSMISSION != 0),
        "sealed": pa.array(flags & header.SEALED != 0),
    }
    body_end = end - header.TAG_SIZE * (flags & _SEALED_AND_TAGGED == _SEALED_AND_TAGGED)
    visible_end = np.minimum(body_end, captured_end)
    places, body_start, opens = _record_places(data, flags, start + _HEAD_SIZE, body_end, visible_end)
    packets = bodies.Bodies(data, np.where(opens, kind, -1), body_start, visible_end).without_ciphertext(
        flags
    )
    columns |= places | bodies.acks(packets) | bodies.messages(packets) | bodies.names(packets)
    return Found(datagram, start, columns)


def _find_packets(data: Column, datagrams: Datagrams, candidates: Column) -> tuple[Column, Column]:
    """Follows the length fields through all payloads at once. Ours are those that packets fill exactly."""
    start = datagrams.start[candidates]
    active = candidates[
        (data[start] >= header.WINDOWED) & (start + _HEAD_SIZE <= datagrams.captured_end[candidates])
    ]
    start = datagrams.start[active]
    connection = None
    foreign = np.zeros(len(datagrams.start), bool)
    found_in, found_at = [active[:0]], [start[:0]]
    while len(active):
        head = gather(data, start, layouts.HEAD)
        if connection is None:
            connection = head["connection"].copy()
        size = head["length"].astype(np.int64) + _HEAD_SIZE
        left = datagrams.end[active] - start - size
        next_is_visible = start + size + _HEAD_SIZE <= datagrams.captured_end[active]
        sound = (
            _is_plausible(head)
            & (head["connection"] == connection)
            & (size <= header.MAX_DATAGRAM)
            & ((left == 0) | (left >= _HEAD_SIZE))
        )
        foreign[active[~sound]] = True
        found_in.append(active)
        found_at.append(start)
        more = np.flatnonzero(sound & next_is_visible)
        active, start, connection = active[more], (start + size)[more], connection[more]
    datagram, start = np.concatenate(found_in), np.concatenate(found_at)
    order = np.argsort(start, kind="stable")
    order = order[~foreign[datagram[order]]]
    return datagram[order], start[order]


def _is_plausible(head: Column) -> Column:
    number = head["number"].astype(np.uint64)
    counts = (number > 0) & (number < MAX_NUMBER)
    counts[~counts] = np.isin(head["type"][~counts], _RANDOM_NUMBER_TYPES)
    plausible: Column = counts & (head["type"] >= header.WINDOWED)
    return plausible


def _record_places(
    data: Column, flags: Column, start: Column, end: Column, visible_end: Column
) -> tuple[Columns, Column, Column]:
    """The columns of sequenced packets; where each body starts; and whether its content begins there."""
    is_sequenced = flags & header.SEQUENCED != 0
    is_fragment = is_sequenced & (flags & header.FRAGMENT != 0)
    body_start = start + is_sequenced * layouts.AGE.itemsize + is_fragment * layouts.FRAGMENT_PLACE.itemsize
    rows = np.flatnonzero(is_sequenced & (body_start <= visible_end))
    age_us = gather(data, start[rows], layouts.AGE)["age_us"]
    place = gather(data, start[rows] + layouts.AGE.itemsize, layouts.FRAGMENT_PLACE)
    body_size = (end - body_start)[rows]
    record_start = np.where(is_fragment[rows], place["offset"], 0)
    record_size = np.where(is_fragment[rows], place["total"], body_size)
    sound = (record_start + body_size <= record_size) & (record_size <= header.MAX_RECORD)
    records = Subset(rows[sound], len(flags))
    columns = {
        "age_us": records.integers(age_us[sound]),
        "record_start": records.integers(record_start[sound]),
        "record_end": records.integers((record_start + body_size)[sound]),
        "record_size": records.integers(record_size[sound]),
    }
    opens = ~is_sequenced
    opens[rows[sound & (record_start == 0)]] = True
    return columns, body_start, opens
