"""Finds the readable part of each packet's body, and decodes the small bodies."""

from typing import Any, Final, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.decoding import layouts
from pubsub_udp.analysis.decoding.fields import LARGEST_VARINT, varints
from pubsub_udp.analysis.decoding.heads import NO_STAMP, Heads
from pubsub_udp.analysis.decoding.schema import Columns, Subset
from pubsub_udp.analysis.keys import signed
from pubsub_udp.capture.columns import Column, gather, ragged
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.codec import Codec
from pubsub_udp.wire.control import CREATION
from pubsub_udp.wire.handshake import CTS, RTS, Cts, Rts
from pubsub_udp.wire.header import ABRIDGED, MAX_DATAGRAM, SEALED, Kind
from pubsub_udp.wire.sealing import READABLE, READABLE_IF_COMPACT

# The readable bytes of a sealed body are looked up by whether the form is compact, and then by kind.
_READABLE: Final = [
    np.array([sizes.get(kind, 0) for kind in range(256)]) for sizes in (READABLE, READABLE_IF_COMPACT)
]
_Handshake = TypeVar("_Handshake", Rts, Cts)


class Bodies(NamedTuple):
    """Says where each body lies in `data`. A sealed body looks like one that the capture cut at `end`."""

    data: Column
    heads: Heads
    is_compact: bool
    is_abridged: Column
    kind: Column  # -1 for the later fragments of a record
    start: Column
    end: Column  # The bytes that are captured and not encrypted end here.
    captured_end: Column  # This limits the heads of variable size, which are never encrypted.
    # This limits a batch's delays, which are encrypted only in a packet without a send stamp.
    delays_end: Column

    @classmethod
    def of(
        cls, data: Column, heads: Heads, opens: Column, captured_end: Column, is_compact: bool
    ) -> "Bodies":
        """Locate the bodies. `opens` says whether a body's content begins in the packet."""
        kind, start = np.where(opens, heads.kind, -1), heads.body_start
        is_abridged = heads.flags & ABRIDGED * is_compact != 0
        end = delays_end = captured_end
        if (is_sealed := heads.flags & SEALED != 0).any():
            readable_end = np.minimum(end, start + _READABLE[is_compact][kind] * ~is_abridged)
            end = np.where(is_sealed, readable_end, end)
            delays_end = np.where(heads.stamp == NO_STAMP, end, captured_end)
        return cls(data, heads, is_compact, is_abridged, kind, start, end, captured_end, delays_end)

    def read(self, wanted: Column, layout: np.dtype[np.void]) -> tuple[Column, Column]:
        """Return the wanted rows that show all of `layout`, and its values in them."""
        rows = np.flatnonzero(wanted & (self.start + layout.itemsize <= self.end))
        return rows, gather(self.data, self.start[rows], layout)

    def items(self, rows: Column, start: Column, counts: Column, item_size: int) -> tuple[Column, Column]:
        """Return how many items of an array are visible in each of `rows`, and the positions of them all."""
        counts = np.clip((self.end[rows] - start) // item_size, 0, counts)
        owner, place = ragged(counts)
        return counts, start[owner] + place * item_size


def notices(bodies: Bodies) -> Columns:
    """Return the limit of each CREDIT, and the datagrams that each REPAIR covers."""
    size, columns = len(bodies.kind), {}
    rows, credit = bodies.read(bodies.kind == Kind.CREDIT, layouts.CREDIT)
    if len(rows):
        columns["credit_limit"] = Subset(rows, size).integers(np.minimum(credit["limit"], LARGEST_VARINT))
    if bodies.is_compact and len(rows := np.flatnonzero(bodies.kind == Kind.REPAIR)):
        covered, end = varints(bodies.data, bodies.start[rows])
        shown = end <= bodies.captured_end[rows]
        columns["covered"] = Subset(rows[shown], size).integers(covered[shown])
    return columns


def names(bodies: Bodies) -> Columns:
    """Return the columns of handshakes and CREATIONs. They are few, so the wire's own decoders read them."""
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
        "incarnation": pa.int64(),
        "keepalive_ms": pa.int64(),
    }
    return {name: subset.objects([row.get(name) for row in decoded], kind) for name, kind in types.items()}


def _decode_named(kind: int, body: bytes) -> dict[str, Any]:
    try:
        if kind == Kind.RTS:
            rts = _decode_handshake(RTS, body)
            return {
                "name": rts.name or None,
                "instance": signed(rts.instance),
                "routing": rts.routing,
                "keepalive_ms": rts.keepalive_ms,
            }
        if kind == Kind.CTS:
            cts = _decode_handshake(CTS, body)
            return {
                "name": cts.name or None,
                "verdict": cts.verdict,
                "incarnation": signed(cts.incarnation) or None,
                "keepalive_ms": cts.keepalive_ms or None,
            }
        creation = CREATION.decode(body)
        return {"name": creation.name, "subscription": creation.subscription}
    except MalformedPacket:
        return {}


def _decode_handshake(codec: Codec[_Handshake], body: bytes) -> _Handshake:
    """Decode a handshake, even if a snap length has cut its long Noise message, which is not needed here."""
    try:
        return codec.decode(body)
    except MalformedPacket:
        padded = codec.decode(body.ljust(MAX_DATAGRAM, b"\0"))
        if padded.noise:
            return padded
        raise
