"""Works out what the capture and the ACKs say of each number in one block of one link."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pubsub_udp.analysis.decoding.schema import BYTE_USES
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.keys import NEVER, groups, least
from pubsub_udp.analysis.results import Fate
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.stages import link_tables
from pubsub_udp.analysis.stages.blocks import BLOCK
from pubsub_udp.capture.columns import Column


class CaptureTimes(NamedTuple):
    """Says when each number from `start` on passed in one flow or file, or NEVER.

    It covers only its own range of numbers, because a block may be spread over thousands of rotated files."""

    id: int
    start: int
    time_ns: Column
    frame: Column

    @property
    def numbers(self) -> slice:
        return slice(self.start, self.start + len(self.time_ns))


def overlaps(
    passages: Iterable[CaptureTimes],
) -> Iterator[tuple[CaptureTimes, CaptureTimes, int, Column, Column]]:
    """Yield the pairs whose numbers overlap, with the first of those numbers and both times for them."""
    earlier: list[CaptureTimes] = []
    for each in sorted(passages, key=lambda each: (each.start, each.id)):
        earlier = [other for other in earlier if other.numbers.stop > each.start]
        for other in earlier:
            one, two = sorted([each, other], key=lambda either: either.id)
            end = min(each.numbers.stop, other.numbers.stop)
            times = (either.time_ns[each.start - either.start : end - either.start] for either in (one, two))
            yield one, two, each.start, next(times), next(times)
        earlier.append(each)


class NumberBlock:
    """Holds columns with a value for each datagram number in the block, and in its overlap with the next."""

    def __init__(self, group: Group) -> None:
        self.connection, from_listener, self.index = group.key
        self.from_listener = bool(from_listener)
        self.link = (self.connection, from_listener)
        self.base = self.index * BLOCK
        self.acks = group.columns(link_tables.ACKS)
        self.chunks = group.columns(link_tables.SENT_CHUNKS)
        self.repairs = group.array(link_tables.REPAIRS)
        observations = self._observations = group.columns(link_tables.OBSERVATIONS)
        self.acked = self.acks["number"]
        self.last_acked = int(self.acked.max(initial=0))
        self.size = 1 + max(
            self.last_acked,
            *(int(rows["number"].max(initial=0)) for rows in (observations, self.chunks, self.repairs)),
        )

        ranges = group.columns(link_tables.ACK_RANGES)
        floor, start, end = (
            np.bincount(ranges[edge], minlength=self.size + 1) for edge in link_tables.ACK_RANGES.columns
        )
        self.arrived = np.cumsum(start - end)[: self.size] > 0
        was_missing = np.cumsum(floor - start)[: self.size] > 0
        self.arrived[self.acked] = True
        self.arrived[0] &= self.index > 0  # there is no datagram 0
        was_missing[0] &= self.index > 0
        self.lost = was_missing & ~self.arrived
        self.late = was_missing & self.arrived

        self.resent, self.hides_packets, self.wants_ack = (
            self._marked(observations, mark)
            for mark in (link_tables.RESENT, link_tables.HIDES_PACKETS, link_tables.WANTS_ACK)
        )
        self.hides_datagrams = bool((observations["marks"] & link_tables.HIDES_DATAGRAMS).any())
        self.is_compact = bool((observations["marks"] & link_tables.IS_COMPACT).any())
        self.seen = np.zeros(self.size, bool)
        self.time_ns = np.zeros(self.size, np.int64)  # when it passed in the last flow
        self.first_ns = np.full(self.size, NEVER)  # when it passed in the first flow
        self.flows: list[CaptureTimes] = []
        self.stamps = np.full(self.size, link_tables.NO_STAMP)
        np.maximum.at(self.stamps, observations["number"], observations["stamp"])
        self._flow, self._frame = np.zeros((2, self.size), np.int64)
        for of_flow in sorted(groups(observations, "flow"), key=lambda rows: int(rows["flow"][0])):
            self._add_flow(of_flow)
        self.first_ns *= self.seen
        for _, _, first, one_ns, other_ns in overlaps(self.flows):
            self._time_missed(first, one_ns, other_ns)
            self._time_missed(first, other_ns, one_ns)
        first_seen = int(self.seen.argmax())
        shows_any = self.seen[first_seen] and first_seen < BLOCK
        self.lowest = first_seen if shows_any else int(self.acked.min(initial=BLOCK - 1)) + 1

    def places(self, numbers: Column) -> dict[str, Column]:
        return {"flow": self._flow[numbers], "frame": self._frame[numbers], "time_ns": self.time_ns[numbers]}

    def fates(self) -> Column:
        return np.select([self.arrived, self.lost], [Fate.ARRIVED, Fate.LOST], Fate.UNDECIDED)

    def sizes(self) -> tuple[int, ...]:
        """Return the IP bytes by their use. A datagram that was seen several times counts as it was first."""
        observations = self._observations
        rows = np.flatnonzero(
            (observations["marks"] & link_tables.STARTS_DATAGRAM != 0) & (observations["number"] < BLOCK)
        )
        numbers = observations["number"][rows]
        if len(self.flows) > 1:
            order = np.lexsort((observations["flow"][rows], observations["time_ns"][rows]))
            rows, numbers = rows[order], numbers[order]
        first = least(self.size, numbers, np.arange(len(rows)))
        if len(counted := first.compress(first != NEVER)) < len(observations):
            observations = observations.take(rows[counted])
        return tuple(int(observations[use].sum(dtype=np.int64)) for use in BYTE_USES)

    def datagram_sizes(self) -> Column:
        """Return each number's IP bytes. One that the capture lacks is taken to be of the mean size."""
        sizes, observations = np.zeros(self.size, np.int64), self._observations
        np.maximum.at(
            sizes, observations["number"], sum(observations[use].astype(np.int64) for use in BYTE_USES)
        )
        return np.where(self.seen, sizes, sizes.sum() // np.count_nonzero(self.seen))

    @cached_property
    def half_rtts_ns(self) -> list[Column]:
        """Return each flow's times from the capture point to the receiver and back, or NEVER."""
        acks, halves = {int(own["flow"][0]): own for own in groups(self.acks, "flow")}, []
        for flow in self.flows:
            own, size = acks.get(flow.id) or self.acks.take(np.arange(0)), len(flow.time_ns)
            own = own[(own["number"] >= flow.start) & (own["number"] < flow.start + size)]
            answered_ns = least(size, own["number"] - flow.start, own["prompt_ns"])
            is_paired = (answered_ns != NEVER) & (flow.time_ns != NEVER)
            halves.append(np.where(is_paired, answered_ns - flow.time_ns, NEVER))
        return halves

    @cached_property
    def half_rtt_ns(self) -> Column:
        """Return the half-RTTs from the capture point that is nearest to the receiver."""
        nearest = np.full(self.size, NEVER)
        for flow, half_rtt_ns in zip(self.flows, self.half_rtts_ns, strict=True):
            np.minimum(nearest[flow.numbers], half_rtt_ns, out=nearest[flow.numbers])
        return nearest

    @cached_property
    def next_seen(self) -> Column:
        """Return for each number the first captured one at or after it, or `size` if there is none."""
        return self._next_of(self.seen)

    @cached_property
    def known_ns(self) -> Column:
        """Return a time for every number: its own, or else that of the next datagram or ACK."""
        time_ns = np.where(self.seen, self.time_ns, least(self.size, self.acked, self.acks["prompt_ns"]))
        is_known = time_ns != NEVER
        known_ns: Column = np.append(time_ns, self.time_ns.max())[self._next_of(is_known)]
        return known_ns

    def _next_of(self, chosen: Column) -> Column:
        return np.minimum.accumulate(np.where(chosen, np.arange(self.size), self.size)[::-1])[::-1]

    def _marked(self, observations: Rows, mark: int) -> Column:
        marked = np.zeros(self.size, bool)
        marked[observations["number"].compress(observations["marks"] & mark != 0)] = True
        return marked

    def _time_missed(self, start: int, earlier_ns: Column, later_ns: Column) -> None:
        """Time the datagrams that one of two capture points has missed, by their neighbours."""
        both = np.flatnonzero((earlier_ns != NEVER) & (later_ns != NEVER))
        if not len(both) or np.median(crossings_ns := later_ns[both] - earlier_ns[both]) <= 0:
            return
        is_missed = ((earlier_ns == NEVER) != (later_ns == NEVER)) & self.arrived[start:][: len(later_ns)]
        missed = both[0] + np.flatnonzero(is_missed[both[0] : both[-1]])
        seen_ns = np.minimum(earlier_ns[missed], later_ns[missed])
        crossing_ns = np.interp(missed, both, crossings_ns).astype(np.int64)
        left_ns = seen_ns - crossing_ns * (earlier_ns[missed] == NEVER)
        missed += start
        self.first_ns[missed] = np.minimum(self.first_ns[missed], left_ns)
        self.time_ns[missed] = np.maximum(self.time_ns[missed], left_ns + crossing_ns)

    def _add_flow(self, observations: Rows) -> None:
        """Add one flow's datagrams.

        Only the first copy of a number counts, since ACKs report the duplicates."""
        start = int(observations["number"].min())
        places = observations["number"] - start
        time_ns, frame = (
            least(int(places.max()) + 1, places, observations[name]) for name in ("time_ns", "frame")
        )
        self.flows.append(flow := CaptureTimes(int(observations["flow"][0]), start, time_ns, frame))
        seen, own = frame != NEVER, flow.numbers
        self.late[own][seen] |= _is_overtaken(time_ns[seen], frame[seen])
        is_last = seen & (~self.seen[own] | (time_ns > self.time_ns[own]))
        for column, values in ((self.time_ns, time_ns), (self._flow, flow.id), (self._frame, frame)):
            np.copyto(column[own], values, where=is_last)
        np.minimum(self.first_ns[own], time_ns, out=self.first_ns[own])
        self.seen[own] |= seen


def _is_overtaken(time_ns: Column, frame: Column) -> Column:
    """Return which datagrams passed after a later one. Frames only break ties, since files can be joined."""
    if (np.diff(time_ns) >= 0).all() and (np.diff(frame) >= 0).all():
        return np.zeros(len(frame), bool)
    rank = np.empty(len(frame), np.int64)
    rank[np.lexsort((frame, time_ns))] = np.arange(len(frame))
    is_overtaken: Column = np.minimum.accumulate(rank[::-1])[::-1] < rank
    return is_overtaken
