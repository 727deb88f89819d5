"""What the capture and the ACKs say of each number in one block of one link."""

from functools import cached_property, reduce
from itertools import permutations

import numpy as np

from pubsub_udp.analysis.decoding.schema import BYTE_USES
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.keys import NEVER, groups, least
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.stages import link_tables
from pubsub_udp.analysis.stages.blocks import BLOCK
from pubsub_udp.capture.columns import Column


class NumberBlock:
    """Its columns have a cell for each number, the overlap included."""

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
        self.time_ns = np.zeros(self.size, np.int64)  # in the last flow that it passed
        self.passed_ns: dict[int, Column] = {}  # by flow
        self.frames: dict[int, Column] = {}  # by flow
        self.stamps = np.full(self.size, link_tables.NO_STAMP)
        np.maximum.at(self.stamps, observations["number"], observations["stamp"])
        self._flow, self._frame = np.zeros((2, self.size), np.int64)
        for of_flow in sorted(groups(observations, "flow"), key=lambda rows: int(rows["flow"][0])):
            self._add_flow(of_flow)
        self.first_ns = reduce(np.minimum, self.passed_ns.values(), self.time_ns.copy())  # in the first flow
        for earlier_ns, later_ns in permutations(self.passed_ns.values(), 2):
            self._time_missed(earlier_ns, later_ns)
        first_seen = int(self.seen.argmax())
        shows_any = self.seen[first_seen] and first_seen < BLOCK
        self.lowest = first_seen if shows_any else int(self.acked.min(initial=BLOCK - 1)) + 1

    def places(self, numbers: Column) -> dict[str, Column]:
        return {"flow": self._flow[numbers], "frame": self._frame[numbers], "time_ns": self.time_ns[numbers]}

    def sizes(self) -> tuple[int, ...]:
        """Return the IP bytes by their use. A datagram that was seen several times counts as it was first."""
        observations = self._observations
        rows = np.flatnonzero(
            (observations["marks"] & link_tables.STARTS_DATAGRAM != 0) & (observations["number"] < BLOCK)
        )
        numbers = observations["number"][rows]
        if len(self.passed_ns) > 1:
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
    def half_rtts_ns(self) -> dict[int, Column]:
        """By flow: each datagram's time from the capture point to its receiver and back, or NEVER."""
        halves = {}
        for flow, passed_ns in self.passed_ns.items():
            in_flow = self.acks["flow"] == flow
            answered_ns = least(self.size, self.acked[in_flow], self.acks["prompt_ns"][in_flow])
            is_paired = (answered_ns != NEVER) & (passed_ns != NEVER)
            halves[flow] = np.where(is_paired, answered_ns - passed_ns, NEVER)
        return halves

    @cached_property
    def half_rtt_ns(self) -> Column:
        """The half-RTTs from the capture point that is nearest to the receiver."""
        return reduce(np.minimum, self.half_rtts_ns.values(), np.full(self.size, NEVER))

    @cached_property
    def next_seen(self) -> Column:
        """The nearest number, from each one up, that the capture holds; `size` if there is none."""
        return self._next_of(self.seen)

    @cached_property
    def known_ns(self) -> Column:
        """A time for every number: its own, or else that of the next datagram or ACK."""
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

    def _time_missed(self, earlier_ns: Column, later_ns: Column) -> None:
        """Time the datagrams that one of two capture points has missed, by their neighbours."""
        both = np.flatnonzero((earlier_ns != NEVER) & (later_ns != NEVER))
        if not len(both) or np.median(crossings_ns := later_ns[both] - earlier_ns[both]) <= 0:
            return
        is_missed = ((earlier_ns == NEVER) != (later_ns == NEVER)) & self.arrived
        missed = both[0] + np.flatnonzero(is_missed[both[0] : both[-1]])
        seen_ns = np.minimum(earlier_ns[missed], later_ns[missed])
        crossing_ns = np.interp(missed, both, crossings_ns).astype(np.int64)
        left_ns = seen_ns - crossing_ns * (earlier_ns[missed] == NEVER)
        self.first_ns[missed] = np.minimum(self.first_ns[missed], left_ns)
        self.time_ns[missed] = np.maximum(self.time_ns[missed], left_ns + crossing_ns)

    def _add_flow(self, observations: Rows) -> None:
        """Only a flow's first copy of a number counts. Further ones tell nothing that ACKs don't."""
        flow, numbers = int(observations["flow"][0]), observations["number"]
        frame = self.frames[flow] = least(self.size, numbers, observations["frame"])
        time_ns = self.passed_ns[flow] = least(self.size, numbers, observations["time_ns"])
        seen = frame != NEVER
        self.late[seen] |= _is_overtaken(time_ns[seen], frame[seen])
        is_last = seen & (~self.seen | (time_ns > self.time_ns))
        for column, values in ((self.time_ns, time_ns), (self._flow, flow), (self._frame, frame)):
            np.copyto(column, values, where=is_last)
        self.seen |= seen


def _is_overtaken(time_ns: Column, frame: Column) -> Column:
    """Return which datagrams passed after a later one. Frames only break ties, since files can be joined."""
    if (np.diff(time_ns) >= 0).all() and (np.diff(frame) >= 0).all():
        return np.zeros(len(frame), bool)
    rank = np.empty(len(frame), np.int64)
    rank[np.lexsort((frame, time_ns))] = np.arange(len(frame))
    is_overtaken: Column = np.minimum.accumulate(rank[::-1])[::-1] < rank
    return is_overtaken
