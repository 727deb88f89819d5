"""Measures when each datagram in one block of one link left its sender, and how long it was under way.

With send stamps, both times are by the two ends' own clocks, so the capture's clock and place do not matter.
A datagram has its sender's stamp, and an ACK tells when the largest number in it arrived. The delay still
includes the offset between those clocks, which `path_delays.py` finds for the whole connection.

Without stamps, the delay covers only the way between the capture points. The rest is estimated later.
"""

from typing import Final

import numpy as np

from pubsub_udp.analysis.clock_offset import Delays
from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.keys import NEVER, least
from pubsub_udp.analysis.stages import link_tables
from pubsub_udp.analysis.stages.number_block import NumberBlock
from pubsub_udp.analysis.stamps import TICK_NS, unwrapped
from pubsub_udp.capture.columns import Column

_FLOORS_PER_BLOCK: Final = 256
_HALF_RTTS_PER_BLOCK: Final = 4096


class Transit:
    """Holds columns with a value for each number. `delay_ns` is NEVER where the capture does not show it."""

    def __init__(self, block: NumberBlock) -> None:
        self._block = block
        self._floors = Delays(*np.zeros((2, 0), np.int64))
        self.left_ns = block.time_ns
        self.delay_ns = np.full(block.size, NEVER)
        self.uncertainty_ns = np.zeros(block.size, np.int64)  # how far an interpolated delay may be off
        stamped = np.flatnonzero(block.stamps != link_tables.NO_STAMP)
        arrived_ns = least(block.size, block.acked, block.acks["arrived_ns"])
        self._is_stamped = bool(len(stamped) or (arrived_ns != NEVER).any())
        self.crossing_ns = block.time_ns - block.first_ns  # from the first capture point to the last
        if not self._is_stamped:
            self.left_ns, self.delay_ns = block.first_ns, self.crossing_ns
        elif len(stamped):
            upstream_ns = unwrapped(block.time_ns[stamped] - block.stamps[stamped] * TICK_NS)
            self.left_ns = block.time_ns - self._interpolated(stamped, upstream_ns)
            if len(acked := np.flatnonzero((arrived_ns != NEVER) & block.seen)):
                self._time_arrivals(acked, unwrapped(arrived_ns[acked] - block.time_ns[acked]))

    def write(self, output: Collector) -> None:
        """Tell the connection what it needs to complete the delays."""
        block = self._block
        key = (block.connection,)
        if self._is_stamped:
            time_ns, ns = self._floors.lowest(_FLOORS_PER_BLOCK)
            floors = link_tables.LOWEST_DELAYS.of(
                len(ns), from_listener=block.from_listener, time_ns=time_ns, ns=ns
            )
            output.write_array(link_tables.LOWEST_DELAYS, key, floors)
        elif len(paired := np.flatnonzero(block.half_rtt_ns != NEVER)):
            output.write_array(link_tables.HALF_RTT_SERIES, key, self._half_rtt_series(paired))

    def _interpolated(self, numbers: Column, ns: Column) -> Column:
        """Return a value for every number. Only those of datagrams in the capture are of use."""
        values = np.zeros(self._block.size, np.int64)
        others = self._block.seen.copy()
        others[numbers], values[numbers] = False, ns
        if len(between := np.flatnonzero(others)):
            values[between] = np.interp(between, numbers, ns)
        return values

    def _time_arrivals(self, acked: Column, downstream_ns: Column) -> None:
        """Set the delays.

        Between two datagrams that ACKs have timed, interpolate the delay after the capture point."""
        block = self._block
        arrived_ns = block.time_ns + self._interpolated(acked, downstream_ns)
        between = np.setdiff1d(np.flatnonzero(block.seen), acked, assume_unique=True)
        place = np.searchsorted(acked, between)
        before, after = acked.take(place - 1, mode="clip"), acked.take(place, mode="clip")
        earliest_ns = np.where(place > 0, arrived_ns[before], arrived_ns[between])
        is_bounded = (place < len(acked)) & ~block.late[between]
        latest_ns = np.where(is_bounded, arrived_ns[after], NEVER)
        estimate_ns = arrived_ns[between] = np.minimum(
            np.maximum(arrived_ns[between], earliest_ns), latest_ns
        )
        # Near the receiver, the capture's own times leave no doubt.
        half_rtt_ns = np.where(block.half_rtt_ns == NEVER, 0, block.half_rtt_ns)
        reach_ns = np.maximum(np.maximum(half_rtt_ns[before], half_rtt_ns[after]), 0)
        latest_ns = np.minimum(latest_ns, estimate_ns + reach_ns)
        self.uncertainty_ns[between] = np.minimum(
            np.maximum(estimate_ns - earliest_ns, latest_ns - estimate_ns), reach_ns
        )
        self.delay_ns = arrived_ns - self.left_ns
        exact = acked[block.stamps[acked] != link_tables.NO_STAMP]
        self._floors = Delays(block.time_ns[exact], self.delay_ns[exact])

    def _half_rtt_series(self, paired: Column) -> Column:
        passed_ns, ns = self._block.time_ns[paired], np.maximum(self._block.half_rtt_ns[paired], 0)
        starts = np.arange(0, len(ns), -(-len(ns) // _HALF_RTTS_PER_BLOCK))
        return link_tables.HALF_RTT_SERIES.of(
            len(starts),
            from_listener=self._block.from_listener,
            first_ns=np.minimum.reduceat(passed_ns, starts),
            last_ns=np.maximum.reduceat(passed_ns, starts),
            mean_ns=np.add.reduceat(ns, starts) // np.diff(starts, append=len(ns)),
            longest_ns=np.maximum.reduceat(ns, starts),
        )
