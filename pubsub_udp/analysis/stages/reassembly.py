"""Reassembles the records in one block of one channel as their receiver did, and hands them on in order.

Chunks may be lost, resent or overlap, so each record is cut into segments at the edges of its chunks. A
record is complete when every segment has arrived in some chunk. It is handed on only after all complete
records before it, so its age then includes the wait for their retransmissions. The result must not depend on
the order in which the chunks were read."""

from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.analysis.keys import ALWAYS, NEVER, greatest, least, run_starts
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.stages import link_tables, message_tables
from pubsub_udp.analysis.stamps import ROUNDING_NS, unwrapped
from pubsub_udp.capture.columns import Column, ragged
from pubsub_udp.wire.header import MAX_RECORD

_RECORD_BITS: Final = (MAX_RECORD + 1).bit_length()


class _Segments(NamedTuple):
    """Holds the pieces of records between the edges of chunks.

    `chunk` and `segment` list which covers which."""

    chunk: Column
    segment: Column
    record: Column  # of each segment
    size: Column


class Records:
    """Holds columns with a value for each record that the capture shows any part of, in order."""

    def __init__(self, chunks: Rows) -> None:
        """`chunks` are in order of sequence."""
        self._chunks = chunks
        is_first = run_starts(chunks["sequence"])
        self.of_chunk = np.cumsum(is_first) - 1
        self._first_chunk = np.flatnonzero(is_first)
        self.sequence = chunks["sequence"][self._first_chunk]
        self.size = chunks["size"][self._first_chunk]
        self.kind = chunks["kind"][self._first_chunk]
        self._fate = chunks["fate"]
        # These two are by the sender's and the receiver's clocks, if the datagrams have stamps.
        self._left_ns = chunks["time_ns"] - unwrapped(chunks["time_ns"] - chunks["left_ns"])
        self._arrived_ns = self._left_ns + _known_or_first(chunks["delay_ns"])
        self._is_repeat = chunks["resent"] | chunks["redundant"]
        self._segments = self._cut()
        self.complete, completed_ns = self._completion()
        last_chunk = self._first_chunk.copy()
        is_last = (self._arrived_ns == completed_ns[self.of_chunk]) & (self._fate != link_tables.NOT_ARRIVED)
        # Of several that seem to arrive at once, the first that was sent counts, in whatever order they come.
        first_number = least(len(last_chunk), self.of_chunk[is_last], chunks["number"][is_last])
        completing = np.flatnonzero(is_last & (chunks["number"] == first_number[self.of_chunk]))
        last_chunk[self.of_chunk[completing]] = completing
        # A record waits for all before it on its channel.
        completed_ns = np.where(self.complete, completed_ns, ALWAYS)
        held_ns = np.where(self.complete, np.maximum.accumulate(completed_ns) - completed_ns, 0)
        if (chunks["left_ns"] != chunks["time_ns"]).any():
            held_ns[held_ns <= ROUNDING_NS] = 0
        self.handed_on_ns = chunks["time_ns"][last_chunk] + held_ns  # as the capture point sees it
        self.first_sent_ns = chunks["time_ns"][self._first_chunk]
        self.crossing_ns = chunks["crossing_ns"][last_chunk]
        self.delay_ns, self.uncertainty_ns = (
            chunks["delay_ns"][last_chunk],
            chunks["uncertainty_ns"][last_chunk],
        )
        # The doubt about a record's arrival is also one about the wait of those behind it.
        latest_ns = np.maximum.accumulate(np.where(self.complete, completed_ns + self.uncertainty_ns, ALWAYS))
        self.uncertainty_ns = np.maximum(
            self.uncertainty_ns, (latest_ns - completed_ns - held_ns) * self.complete
        )
        self.age_ns, self.resend_ns = self._ages(self._left_ns[last_chunk] + held_ns)
        self.resent = np.logical_or.reduceat(chunks["resent"], self._first_chunk)
        self.saw_departure = ~np.logical_and.reduceat(self._is_repeat, self._first_chunk)

    def needless_chunks(self) -> Column:
        """Return the resent chunks of which every byte had arrived in an earlier datagram."""
        chunk, segment, record, _ = self._segments
        number = self._chunks["number"][chunk]
        arrived = self._fate[chunk] == link_tables.ARRIVED
        first_arrival = least(len(record), segment[arrived], number[arrived])
        needless = self._chunks["resent"].copy()
        needless[chunk[first_arrival[segment] >= number]] = False
        return np.flatnonzero(needless)

    def _cut(self) -> _Segments:
        chunks, record = self._chunks, self.of_chunk
        if not chunks["start"].any() and (chunks["end"] == chunks["size"]).all():
            return _Segments(
                np.arange(len(chunks)), record, np.arange(len(self.size)), np.maximum(self.size, 1)
            )
        start = (record << _RECORD_BITS) + chunks["start"]
        end = (record << _RECORD_BITS) + np.maximum(chunks["end"], 1)  # an empty record has to arrive too
        edges = np.sort(np.concatenate([start, end]), kind="stable")
        edges = edges[run_starts(edges)]
        first_segment = np.searchsorted(edges, start)
        chunk, place = ragged(np.searchsorted(edges, end) - first_segment)
        return _Segments(chunk, first_segment[chunk] + place, edges[:-1] >> _RECORD_BITS, np.diff(edges))

    def _completion(self) -> tuple[Column, Column]:
        """Return whether all of each record arrived, and when the last part did."""
        chunk, segment, record, size = self._segments
        time_ns, fate = self._arrived_ns[chunk], self._fate[chunk]
        certain, possible = fate == link_tables.ARRIVED, fate == link_tables.NOT_REPORTED
        arrived_ns = least(len(record), segment[certain], time_ns[certain])
        # If no ACK reports on a segment, the copy that arrived is taken to be the last one sent.
        last_sent_ns = greatest(len(record), segment[possible], time_ns[possible])
        arrived_ns = np.where(arrived_ns != NEVER, arrived_ns, last_sent_ns)
        covered_bytes = np.bincount(record, size * (arrived_ns != ALWAYS), len(self.size))
        return covered_bytes >= np.maximum(self.size, 1), greatest(len(self.size), record, arrived_ns)

    def _ages(self, handed_on_ns: Column) -> tuple[Column, Column]:
        """Return each record's age at these times of its sender, and the time since it was first sent."""
        count, record, age_ns = len(self.size), self.of_chunk, self._chunks["age_us"] * 1000
        # Lost chunks may have been timed at an earlier capture point than the others.
        born_ns = least(
            count, record, np.where(self._fate == link_tables.NOT_ARRIVED, NEVER, self._left_ns - age_ns)
        )
        born_ns[~self.complete] = ALWAYS // 2
        sent_age_ns = greatest(count, record, np.where(self._is_repeat, message_tables.UNKNOWN, age_ns))
        unseen = np.flatnonzero(sent_age_ns < 0)
        if len(unseen):
            # A first transmission that the capture lacks left as soon as it could: after the record before.
            sent_ns = np.maximum.accumulate(born_ns + np.maximum(sent_age_ns, 0))
            sent_age_ns[unseen] = (sent_ns - born_ns)[unseen]
        handed_on_age_ns = np.maximum(handed_on_ns - born_ns, 0)
        resend_ns = np.maximum(handed_on_age_ns - sent_age_ns, 0)
        return np.where(self.complete, handed_on_age_ns, message_tables.UNKNOWN), resend_ns * self.complete


def _known_or_first(delay_ns: Column) -> Column:
    is_known = delay_ns != NEVER
    return unwrapped(np.where(is_known, delay_ns, delay_ns[is_known.argmax()] * is_known.any()))
