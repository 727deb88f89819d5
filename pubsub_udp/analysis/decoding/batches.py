"""Decodes which messages a PUBLICATION holds, whole or abridged, and which a GAP gives up."""

from typing import Final

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.decoding import layouts
from pubsub_udp.analysis.decoding.bodies import Bodies
from pubsub_udp.analysis.decoding.fields import LARGEST_VARINT, read_fields
from pubsub_udp.analysis.decoding.schema import Columns, Subset, labels, masked
from pubsub_udp.analysis.keys import factorize
from pubsub_udp.capture.columns import integers
from pubsub_udp.wire.abridged import ABRIDGED_BATCH, ABRIDGED_HEAD, BINDS, HAS_FLAGS, HAS_PREVIOUS, HAS_SIZE
from pubsub_udp.wire.batch import (
    DROPPED,
    HAS_ATTRIBUTES,
    HAS_DELAYS,
    HAS_DELIVERY_FLAGS,
    HAS_DROPPED,
    HAS_TTL,
    TTL,
)
from pubsub_udp.wire.header import Kind

_BEFORE_CONTENTS: Final = ("delivery_flags", "attribute_size", "payload_size")
_SIZES: Final = [each for each in ABRIDGED_BATCH.subcons if each.name in _BEFORE_CONTENTS]
_TTL_SIZE: Final[int] = TTL.sizeof()
_OPTIONS: Final = np.arange(256)
# These three arrays are indexed by a batch's options byte.
_CELLS_SIZE: Final = layouts.BATCH_CELL.itemsize * (
    1 + (_OPTIONS & HAS_DELAYS != 0) + (_OPTIONS & HAS_ATTRIBUTES != 0)
)
_TAIL_SIZE: Final = (
    _TTL_SIZE * (_OPTIONS & HAS_TTL != 0)
    + DROPPED.sizeof() * (_OPTIONS & HAS_DROPPED != 0)
    + (_OPTIONS & HAS_DELIVERY_FLAGS != 0)
)
_SHORTEST_SIZES: Final = (
    (_OPTIONS & HAS_ATTRIBUTES != 0).astype(np.int64)
    + (_OPTIONS & HAS_SIZE != 0)
    + (_OPTIONS & HAS_FLAGS != 0)
)


class Batches:
    """Decodes the heads of batches and GAPs into `columns`.

    For each packet that starts a batch, `overhead` counts the batch's bytes that are not payloads or
    attributes."""

    def __init__(self, bodies: Bodies) -> None:
        self._bodies = bodies
        self._size = size = len(bodies.kind)
        self._stream, self._first, self._last, self._previous = np.zeros((4, size), np.int64)
        self._name_start, self._name_end, self.overhead = np.zeros((3, size), np.int64)
        self._is_batch, self._is_bound = np.zeros((2, size), bool)
        self.columns = self._gaps() | self._whole()
        if bodies.is_compact:
            self.columns |= self._abridged()
        first, last = self._first, self._last
        counts = (first > 0) & (first <= last) & (last < LARGEST_VARINT)
        is_named = counts & (self._stream != 0)
        counts &= is_named | self._is_bound
        self.columns |= {
            "stream": masked(self._stream, is_named),
            "first_index": masked(first, counts),
            "last_index": masked(last, counts),
            "previous_index": masked(self._previous, self._is_batch),
            "publisher": self._publishers(),
        }

    def _gaps(self) -> Columns:
        rows, gap = self._bodies.read(self._bodies.kind == Kind.GAP, layouts.GAP_HEAD)
        self._stream[rows], self._first[rows], self._last[rows] = gap["stream"], gap["first"], gap["last"]
        gaps = Subset(rows, self._size)
        return {
            "missed": gaps.integers(np.minimum(gap["missed"], LARGEST_VARINT)),
            "reason": gaps.integers(gap["reason"]),
        }

    def _whole(self) -> Columns:
        bodies = self._bodies
        rows, batch = bodies.read((bodies.kind == Kind.PUBLICATION) & ~bodies.is_abridged, layouts.BATCH_HEAD)
        first, count, options = batch["first"].astype(np.int64), batch["count"], batch["options"].copy()
        self._stream[rows], self._previous[rows] = batch["stream"], batch["previous"]
        self._first[rows], self._last[rows], self._is_batch[rows] = first, first + count - 1, True
        start = bodies.start[rows]
        name_end = start + layouts.BATCH_HEAD.itemsize + batch["publisher_length"]
        self._name_start[rows], self._name_end[rows] = start + layouts.BATCH_HEAD.itemsize, name_end
        self.overhead[rows] = name_end - start + count * _CELLS_SIZE[options] + _TAIL_SIZE[options]

        delayed = np.flatnonzero(options & HAS_DELAYS)
        counts, positions = bodies._replace(end=bodies.delays_end).items(
            rows[delayed], name_end[delayed], count[delayed], layouts.BATCH_CELL.itemsize
        )
        delays_us = pa.array(integers(bodies.data, positions, layouts.BATCH_CELL))
        return {"delays_us": Subset(rows[delayed], self._size).lists(counts, delays_us)}

    def _abridged(self) -> Columns:
        bodies = self._bodies
        rows = np.flatnonzero((bodies.kind == Kind.PUBLICATION) & bodies.is_abridged)
        head, position = read_fields(ABRIDGED_HEAD.subcons, bodies.data, bodies.start[rows])
        if not (shown := position <= bodies.captured_end[rows]).all():
            rows, position = rows[shown], position[shown]
            head = {name: column[shown] for name, column in head.items()}
        options, first = head["options"], head["first"]
        self._stream[rows], self._first[rows], self._last[rows] = head["stream"], first, first
        self._previous[rows] = np.where(options & HAS_PREVIOUS, head["previous"], first - 1)
        self._is_batch[rows] = self._is_bound[rows] = True

        # The remaining fields may be cut off or encrypted. Those are assumed to have their smallest size.
        binds, end = options & BINDS != 0, bodies.end[rows]
        shows_name = binds & (position < end)
        name_end = position + binds + bodies.data[position] * shows_name
        self._name_start[rows], self._name_end[rows] = position + 1, name_end * shows_name
        sizes, contents = read_fields(_SIZES, bodies.data, np.minimum(name_end, end), head)
        shows_sizes = (name_end < end) & (contents <= end)
        contents = np.where(shows_sizes, contents, name_end + _SHORTEST_SIZES[options])
        rest = bodies.heads.body_end[rows] - contents - sizes["attribute_size"] - sizes["payload_size"]
        least_tail = _TAIL_SIZE[options & HAS_TTL]  # The bit of `dropped` stands for a binding here.
        tail = np.where(shows_sizes & (options & HAS_SIZE != 0), np.maximum(rest, 0), least_tail)
        self.overhead[rows] = contents - bodies.start[rows] + tail
        return {"binding": Subset(rows, self._size).integers(head["binding"])}

    def _publishers(self) -> pa.Array:
        """Return the `publisher` column. A stream has one publisher, so the name is read from one batch."""
        rows = np.flatnonzero((self._name_end > 0) & (self._name_end <= self._bodies.end))
        codes, examples = factorize(self._stream[rows])
        start, end = (column[rows[examples]].tolist() for column in (self._name_start, self._name_end))
        data = self._bodies.data
        names = [data[a:b].tobytes().decode(errors="replace") for a, b in zip(start, end, strict=True)]
        return labels(Subset(rows, self._size).integers(codes), names)
