"""Decodes ACK and NAK, as far as the capture shows them."""

from typing import Final

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.decoding import layouts
from pubsub_udp.analysis.decoding.bodies import Bodies
from pubsub_udp.analysis.decoding.fields import all_varints
from pubsub_udp.analysis.decoding.schema import ACK_RANGE, CONFIRMATION, Columns, Subset
from pubsub_udp.capture.columns import Column, gather, ragged
from pubsub_udp.wire.ack import COMPACT_ACK, MAX_COUNT
from pubsub_udp.wire.compact import TIME_UNIT_US
from pubsub_udp.wire.header import Kind

_FIELDS: Final = [member.name for member in COMPACT_ACK.subcons]
_TOTALS: Final = _FIELDS[: _FIELDS.index("counts")]
_LONGEST_HELD: Final = 1 << 46  # keeps nanoseconds within 64 bits


def acks(bodies: Bodies) -> Columns:
    is_ack = (bodies.kind == Kind.ACK) | (bodies.kind == Kind.NAK)
    return _compact_acks(bodies, np.flatnonzero(is_ack)) if bodies.is_compact else _long_acks(bodies, is_ack)


def _long_acks(bodies: Bodies, is_ack: Column) -> Columns:
    rows, head = bodies.read(is_ack, layouts.ACK_HEAD)
    first_range = bodies.start[rows] + layouts.ACK_HEAD.itemsize
    counts, positions = bodies.items(rows, first_range, head["range_count"], layouts.ACK_RANGE.itemsize)
    ranges = gather(bodies.data, positions, layouts.ACK_RANGE)
    subset = Subset(rows, len(bodies.kind))
    return {
        "ack_largest": subset.integers(head["largest"]),
        "ack_received": subset.integers(head["received"]),
        "ack_duplicated": subset.integers(head["duplicated"]),
        "ack_held_us": subset.integers(head["held_us"]),
        "ack_ranges": subset.lists(counts, _structs(ACK_RANGE, ranges["arrived"], ranges["missing"])),
    }


def _compact_acks(bodies: Bodies, rows: Column) -> Columns:
    """Decode compact ACKs, whose body is all varints: the totals, the range counts and the confirmations."""
    shown, values = all_varints(bodies.data, bodies.start[rows], bodies.end[rows])
    first = np.cumsum(shown) - shown
    rows, first, shown = (column[shown >= len(_TOTALS)] for column in (rows, first, shown))
    totals = {name: values[first + place] for place, name in enumerate(_TOTALS)}
    first, shown, count = first + len(_TOTALS), shown - len(_TOTALS), bodies.heads.sequence[rows]
    subset = Subset(rows, len(bodies.kind))
    return {
        "ack_largest": subset.integers(totals["largest"]),
        "ack_received": subset.integers(totals["largest"] - totals["missing"]),
        "ack_duplicated": subset.integers(totals["duplicated"] & MAX_COUNT),
        "ack_held_us": subset.integers(np.minimum(totals["held"], _LONGEST_HELD) * TIME_UNIT_US),
        "ack_ranges": subset.lists(*_ranges(values, first, shown, count)),
        "ack_confirmations": subset.lists(
            *_confirmations(values, first + count, shown - count, bodies.heads.topic[rows])
        ),
    }


def _ranges(values: Column, first: Column, shown: Column, count: Column) -> tuple[Column, pa.Array]:
    """Return the number of ranges in each ACK, and all the ranges. The wire leaves out a last count of 0."""
    ranges = np.where(shown >= count, count + 1, shown) // 2
    ack, place = ragged(ranges)
    arrived, has_missing = first[ack] + 2 * place, 2 * place + 1 < count[ack]
    members = values[arrived], values[arrived + has_missing] * has_missing
    return ranges, _structs(ACK_RANGE, *(np.minimum(member, MAX_COUNT) for member in members))


def _confirmations(values: Column, first: Column, shown: Column, topic: Column) -> tuple[Column, pa.Array]:
    """Return the number of confirmations in each ACK, and all the confirmations.

    The channel of an ACK's first confirmation is the fixed header's `topic`, unless that is 0."""
    in_header = topic != 0
    confirmations = np.maximum(shown + in_header, 0) // 2
    ack, place = ragged(confirmations)
    index = first[ack] + 2 * place + ~in_header[ack]
    topics = np.where(index > first[ack], values[index - 1], topic[ack])
    return confirmations, _structs(CONFIRMATION, topics, values[index])


def _structs(kind: pa.StructType, *members: Column) -> pa.Array:
    return pa.StructArray.from_arrays([member.astype(np.int64) for member in members], fields=list(kind))
