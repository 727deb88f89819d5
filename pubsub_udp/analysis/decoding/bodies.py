"""Decodes what the analysis needs of packet bodies, as far as the capture shows them."""

from typing import Any, Final, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.decoding import layouts
from pubsub_udp.analysis.decoding.schema import ACK_RANGE, Columns, Subset, labels
from pubsub_udp.analysis.grouping import factorize, signed
from pubsub_udp.capture.columns import Column, gather, integers, ragged
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.batch import HAS_DELAYS
from pubsub_udp.wire.control import CREATION
from pubsub_udp.wire.handshake import CTS, RTS, Cts, Rts
from pubsub_udp.wire.header import MAX_DATAGRAM, SEALED, Kind
from pubsub_udp.wire.layout import Codec
from pubsub_udp.wire.sealing import READABLE

_MAX_INDEX: Final = 1 << 62  # leaves room for sums in signed 64-bit columns
_READABLE: Final = np.array([READABLE.get(kind, 0) for kind in range(256)])
_Handshake = TypeVar("_Handshake", Rts, Cts)


class Bodies(NamedTuple):
    data: Column
    kind: Column  # -1 for the later fragments of a record
    start: Column
    end: Column  # of what is visible

    def without_ciphertext(self, flags: Column) -> "Bodies":
        """To every reader, a sealed body then looks like one that the capture cut short."""
        if not (is_sealed := flags & SEALED != 0).any():
            return self
        readable_end = np.minimum(self.end, self.start + _READABLE[self.kind])
        return self._replace(end=np.where(is_sealed, readable_end, self.end))

    def read(self, wanted: Column, layout: np.dtype[np.void]) -> tuple[Column, Column]:
        """The wanted rows that show all of `layout`, and its values in them."""
        rows = np.flatnonzero(wanted & (self.start + layout.itemsize <= self.end))
        return rows, gather(self.data, self.start[rows], layout)

    def items(self, rows: Column, start: Column, counts: Column, item_size: int) -> tuple[Column, Column]:
        """Of an array in each of `rows`: how many items are visible, and where all those lie."""
        counts = np.clip((self.end[rows] - start) // item_size, 0, counts)
        owner, place = ragged(counts)
        return counts, start[owner] + place * item_size


def acks(bodies: Bodies) -> Columns:
    rows, head = bodies.read((bodies.kind == Kind.ACK) | (bodies.kind == Kind.NAK), layouts.ACK_HEAD)
    first_range = bodies.start[rows] + layouts.ACK_HEAD.itemsize
    counts, positions = bodies.items(rows, first_range, head["range_count"], layouts.ACK_RANGE.itemsize)
    ranges = gather(bodies.data, positions, layouts.ACK_RANGE)
    members = [ranges[field.name].astype(np.int64) for field in ACK_RANGE]
    subset = Subset(rows, len(bodies.kind))
    return {
        "ack_largest": subset.integers(head["largest"]),
        "ack_received": subset.integers(head["received"]),
        "ack_duplicated": subset.integers(head["duplicated"]),
        "ack_held_us": subset.integers(head["held_us"]),
        "ack_ranges": subset.lists(counts, pa.StructArray.from_arrays(members, fields=list(ACK_RANGE))),
    }


def messages(bodies: Bodies) -> Columns:
    """Which messages a PUBLICATION holds, or a GAP gives up."""
    size = len(bodies.kind)
    stream, first, last = np.zeros((3, size), np.int64)

    gap_rows, gap = bodies.read(bodies.kind == Kind.GAP, layouts.GAP_HEAD)
    stream[gap_rows], first[gap_rows], last[gap_rows] = gap["stream"], gap["first"], gap["last"]
    rows, batch = bodies.read(bodies.kind == Kind.PUBLICATION, layouts.BATCH_HEAD)
    stream[rows], first[rows] = batch["stream"], batch["first"]
    last[rows] = first[rows] + batch["count"] - 1
    named = Subset(np.flatnonzero((stream != 0) & (first > 0) & (first <= last) & (last < _MAX_INDEX)), size)

    delayed = batch["options"] & HAS_DELAYS != 0
    first_delay = bodies.start[rows] + layouts.BATCH_HEAD.itemsize + batch["publisher_length"]
    counts, positions = bodies.items(
        rows[delayed], first_delay[delayed], batch["count"][delayed], layouts.BATCH_CELL.itemsize
    )
    delays_us = pa.array(integers(bodies.data, positions, layouts.BATCH_CELL))
    gaps = Subset(gap_rows, size)
    return {
        "stream": named.integers(stream[named.rows]),
        "first_index": named.integers(first[named.rows]),
        "last_index": named.integers(last[named.rows]),
        "previous_index": Subset(rows, size).integers(batch["previous"]),
        "missed": gaps.integers(np.minimum(gap["missed"], _MAX_INDEX)),
        "reason": gaps.integers(gap["reason"]),
        "publisher": _publishers(bodies, rows, batch),
        "delays_us": Subset(rows[delayed], size).lists(counts, delays_us),
    }


def _publishers(bodies: Bodies, rows: Column, batch: Column) -> pa.Array:
    """A stream has one publisher, so one of its batches is enough to read the name from."""
    start = bodies.start[rows] + layouts.BATCH_HEAD.itemsize
    end = start + batch["publisher_length"]
    shown = np.flatnonzero(end <= bodies.end[rows])
    codes, examples = factorize(batch["stream"][shown])
    places = zip(start[shown[examples]].tolist(), end[shown[examples]].tolist(), strict=True)
    names = [bodies.data[first:last].tobytes().decode(errors="replace") for first, last in places]
    return labels(Subset(rows[shown], len(bodies.kind)).integers(codes), names)


def names(bodies: Bodies) -> Columns:
    """Handshakes and CREATIONs are few, so the wire's own decoders read them."""
    wanted = np.isin(bodies.kind, [Kind.RTS, Kind.CTS, Kind.CREATION]) & (bodies.start < bodies.end)
    subset = Subset(np.flatnonzero(wanted), len(bodies.kind))
    decoded = [
        _decode_named(bodies.kind[row], bodies.data[bodies.start[row] : bodies.end[row]].tobytes())
        for row in subset.rows
    ]
    types = {
        "name": pa.string(),
        "subscription": pa.int64(),
        "instance": pa.int64(),
        "verdict": pa.int16(),
        "routing": pa.int16(),
    }
    return {name: subset.objects([row.get(name) for row in decoded], kind) for name, kind in types.items()}


def _decode_named(kind: int, body: bytes) -> dict[str, Any]:
    try:
        if kind == Kind.RTS:
            rts = _decode_handshake(RTS, body)
            return {"name": rts.name or None, "instance": signed(rts.instance), "routing": rts.routing}
        if kind == Kind.CTS:
            cts = _decode_handshake(CTS, body)
            return {"name": cts.name or None, "verdict": cts.verdict}
        creation = CREATION.decode(body)
        return {"name": creation.name, "subscription": creation.subscription}
    except MalformedPacket:
        return {}


def _decode_handshake(codec: Codec[_Handshake], body: bytes) -> _Handshake:
    """A snap length may cut the long Noise message, which is of no use here, and leave all before it."""
    try:
        return codec.decode(body)
    except MalformedPacket:
        padded = codec.decode(body.ljust(MAX_DATAGRAM, b"\0"))
        if padded.noise:
            return padded
        raise
