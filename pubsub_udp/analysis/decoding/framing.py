"""Finds the windowed packets in UDP payloads, and tells them from other protocols.

It follows the length fields through all payloads at once. Ours are those that plausible packets of one
connection fill exactly, as far as the capture shows. Offload may have joined datagrams of both forms.
"""

from typing import Final

import numpy as np

from pubsub_udp.analysis.decoding import layouts
from pubsub_udp.analysis.decoding.heads import Heads, first_compact_heads, later_compact_heads, long_heads
from pubsub_udp.analysis.keys import factorize
from pubsub_udp.capture.columns import Column, gather
from pubsub_udp.capture.network import Datagrams
from pubsub_udp.wire import compact, header
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.packet import LAST_ACK_KIND, may_be_sequenced

# No connection gets this far, and other protocols' bytes nearly always do.
MAX_NUMBER: Final = 1 << 48

_HEAD_SIZE: Final = layouts.HEAD.itemsize
_SHORTEST_DATAGRAM: Final = compact.NUMBER_AT + 2
_RANDOM_NUMBER_TYPES: Final = [header.WINDOWED | Kind.CHALLENGE, header.WINDOWED | Kind.RESPONSE]
_MAY_BE_SEQUENCED: Final = np.array([may_be_sequenced(kind) for kind in range(header.COMPACT)])
_NEEDS_SEQUENCE: Final = header.FRAGMENT | header.REDUNDANT | header.ABRIDGED
_MAX_TOPIC: Final = np.iinfo(layouts.HEADER["topic"]).max
# Other protocols, QUIC among them, hardly ever have so small a number in the place of the topic.
_MAX_PLAUSIBLE_TOPIC: Final = 1 << 8
_TELLING_TOPICS_ON_OUR_PORT: Final = 1 << 20

_Places = tuple[Column, Column]  # rows in Datagrams, and a position in each


class Framing:
    """Finds the packets. `long` and `compact` hold those of each form, in order of position, or None."""

    def __init__(self, datagrams: Datagrams, candidates: Column, on_our_port: Column) -> None:
        self._datagrams, self._data = datagrams, datagrams.data
        self._foreign = np.zeros(len(datagrams.start), bool)
        self._connection = np.zeros(len(datagrams.start), np.int64)
        self.reached = datagrams.start.copy()  # in each payload, the end of the last packet found
        self._long: list[_Places] = []
        self._compact: list[Heads] = []

        buffer = candidates[self._data[datagrams.start[candidates]] >= header.WINDOWED]
        start, is_first = datagrams.start[buffer], True
        while len(buffer):
            is_compact = self._data[start] >= compact.FIRST_TYPE
            following = [
                step(buffer[chosen], start[chosen], is_first)
                for step, chosen in ((self._step_long, ~is_compact), (self._step_compact, is_compact))
                if chosen.any()
            ]
            buffer, start = map(np.concatenate, zip(*following, strict=True))
            is_first = False
        self.compact = self._compact_packets(on_our_port)
        self.long = self._long_packets()

    def _step_long(self, buffer: Column, start: Column, is_first: bool) -> _Places:
        """Take one packet in each payload, and return the places at which the capture shows more."""
        if not (shown := self._shows(buffer, start + _HEAD_SIZE)).all():
            buffer, start = buffer[shown], start[shown]
        head = gather(self._data, start, layouts.HEAD)
        end = start + _HEAD_SIZE + head["length"]
        left = self._datagrams.end[buffer] - end
        sound = (
            _is_plausible_long(head)
            & self._has_connection(buffer, head["connection"].astype(np.int64), is_first)
            & ((left == 0) | (left >= _SHORTEST_DATAGRAM))
        )
        self._long.append((buffer, start))
        more = self._advance(buffer, end, sound)
        return buffer[more], end[more]

    def _step_compact(self, buffer: Column, start: Column, is_first: bool) -> _Places:
        """Take one whole datagram in each payload, and return the places at which the capture shows more."""
        heads, after_length = first_compact_heads(self._data, buffer, start)
        following = [(buffer[:0], start[:0])]
        while len(heads.start):
            if not (shown := self._shows(heads.buffer, after_length)).all():
                heads = heads.take(shown)
            is_cut = self._datagrams.captured_end[heads.buffer] < np.minimum(heads.body_start, heads.end)
            sound = (
                _is_plausible_compact(heads)
                & self._has_connection(heads.buffer, heads.connection, is_first)
                & ((heads.body_start <= heads.end) | is_cut)
                & (heads.end <= self._datagrams.end[heads.buffer])
            )
            self._compact.append(heads)
            more = self._advance(heads.buffer, heads.end, sound)
            goes_on = self._data[heads.end[more]] & compact.FIRST_TYPE == header.COMPACT
            following.append((heads.buffer[more[~goes_on]], heads.end[more[~goes_on]]))
            heads, after_length = later_compact_heads(self._data, heads.take(more[goes_on]))
        buffer, start = map(np.concatenate, zip(*following, strict=True))
        return buffer, start

    def _shows(self, buffer: Column, head_end: Column) -> Column:
        """Return which heads the capture has. One that overruns a payload that is whole is not ours."""
        shown: Column = head_end <= self._datagrams.captured_end[buffer]
        short = buffer[~shown]
        self._foreign[short] |= self._datagrams.captured_end[short] == self._datagrams.end[short]
        return shown

    def _has_connection(self, buffer: Column, connection: Column, is_first: bool) -> Column:
        if is_first:
            self._connection[buffer] = connection
        same: Column = self._connection[buffer] == connection
        return same

    def _advance(self, buffer: Column, end: Column, sound: Column) -> Column:
        """Return the rows after which the capture shows more of the payload."""
        self._foreign[buffer[~sound]] = True
        self.reached[buffer] = end
        return np.flatnonzero(sound & (end < self._datagrams.captured_end[buffer]))

    def _long_packets(self) -> Heads | None:
        if not self._long:
            return None
        buffer, start = map(np.concatenate, zip(*self._long, strict=True))
        rows = self._ours_in_order(buffer, start)
        return long_heads(self._data, buffer[rows], start[rows]) if len(rows) else None

    def _compact_packets(self, on_our_port: Column) -> Heads | None:
        if not self._compact:
            return None
        self._reject_strays(self._compact[0], on_our_port)
        heads = self._compact[0]
        if len(self._compact) > 1:
            heads = Heads(*map(np.concatenate, zip(*self._compact, strict=True)))
        elif not self._foreign.any():  # One round found them all, in order.
            return heads
        rows = self._ours_in_order(heads.buffer, heads.start)
        return heads.take(rows) if len(rows) else None

    def _reject_strays(self, first: Heads, on_our_port: Column) -> None:
        """Mark payloads as foreign if they may be noise, which can pass as a short compact head.

        A payload that starts with a large topic number counts only if its connection has another datagram."""
        limit = np.where(on_our_port[first.buffer], _TELLING_TOPICS_ON_OUR_PORT, _MAX_PLAUSIBLE_TOPIC)
        is_doubtful = (first.topic >= limit) & (first.start == self._datagrams.start[first.buffer])
        is_ours = ~self._foreign[first.buffer]
        if (is_doubtful & is_ours).any():
            first, is_doubtful = first.take(is_ours), is_doubtful[is_ours]
            codes, examples = factorize(first.connection)
            is_proof = ~is_doubtful | (first.number != first.number[examples][codes])
            self._foreign[first.buffer[np.bincount(codes, is_proof)[codes] == 0]] = True

    def _ours_in_order(self, buffer: Column, start: Column) -> Column:
        order = np.argsort(start, kind="stable")
        ours: Column = order[~self._foreign[buffer[order]]]
        return ours


def _is_plausible_long(head: Column) -> Column:
    number = head["number"].astype(np.uint64)
    counts = (number > 0) & (number < MAX_NUMBER)
    counts[~counts] = np.isin(head["type"][~counts], _RANDOM_NUMBER_TYPES)
    fits = head["length"] <= header.MAX_DATAGRAM - _HEAD_SIZE
    plausible: Column = counts & fits & (head["type"] >= header.WINDOWED)
    return plausible


def _is_plausible_compact(heads: Heads) -> Column:
    is_plain = np.where(
        heads.kind <= LAST_ACK_KIND, heads.starts_datagram & (heads.sequence > 0), heads.sequence == 0
    )
    is_abridged = heads.flags & header.ABRIDGED != 0
    plausible: Column = (
        np.where(
            heads.flags & header.SEQUENCED != 0,
            _MAY_BE_SEQUENCED[heads.kind] & (~is_abridged | (heads.kind == Kind.PUBLICATION)),
            is_plain & (heads.flags & _NEEDS_SEQUENCE == 0),
        )
        & (heads.number > 0)
        & (heads.number < MAX_NUMBER)
        & (heads.topic <= _MAX_TOPIC)
        & (heads.end - heads.start <= header.MAX_DATAGRAM)
    )
    return plausible
