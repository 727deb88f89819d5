"""Works out the correction that turns one connection's delays from `transit.py` into one-way delays.

With send stamps that is the offset between the two ends' clocks. Without them it is the way between the
capture point and each end, of which only the round trip shows. Half of its lowest value is taken for each
direction, and so is half of its jitter. A queue is taken to be in the direction that carries the payload."""

from typing import Final

import numpy as np

from pubsub_udp.analysis.clock_offset import ClockOffset, Delays
from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group, Key
from pubsub_udp.analysis.stages import link_tables, message_tables
from pubsub_udp.analysis.stages.one_way import by_round_trips, by_stamps
from pubsub_udp.analysis.stamps import unwrapped, wrapped
from pubsub_udp.capture.columns import Column

_OFFSET_EVERY_NS: Final = 60 * 10**9
_FASTEST_DRIFT: Final = 1e-3  # The kernel slews a stamping clock by at most half of this.
_MOST_OFFSETS: Final = 64
_FEWEST_STRETCHES: Final = 64
_JITTER_REACH: Final = 3  # times the usual change from one round trip to the next


class PathDelays:
    def __init__(self, group: Group, payloads: tuple[int, int]) -> None:
        """`payloads` are the bytes of messages in each direction, by from_listener."""
        floors, series = group.array(link_tables.LOWEST_DELAYS), group.array(link_tables.HALF_RTT_SERIES)
        self.is_stamped = bool(len(floors))
        self.offset = _listeners_offset(floors)
        self._stretches: dict[bool, Column] = {}
        halves = [series[series["from_listener"] == side] for side in (False, True)]
        if not self.is_stamped and all(map(len, halves)):
            for side in (False, True):
                share = payloads[side] / sum(payloads) if sum(payloads) else 0.5
                self._stretches[side] = np.concatenate(
                    [_one_way(halves[side], share, True), _one_way(halves[not side], share, False)]
                )

    @property
    def is_known(self) -> bool:
        return bool(self.offset or self._stretches)

    def write(self, key: Key, channel: int, from_listener: bool, carried: Column, output: Collector) -> None:
        """Write the corrections that one block of messages needs. `carried` are its rows in CARRIED."""
        first_ns, last_ns = int(carried["first_ns"].min()), int(carried["last_ns"].max())
        if self.offset:
            offsets = self._offsets(channel, from_listener, first_ns, last_ns)
            output.write_array(message_tables.CLOCK_OFFSETS, key, offsets)
        elif self._stretches:
            both = self._stretches[from_listener]
            border = np.searchsorted(~both["is_downstream"], True)
            # Two for each message are enough, and a connection with many topics must not send all to each.
            most = max(_FEWEST_STRETCHES, 2 * int(carried["last"].max() - carried["first"].min() + 1))
            for stretches in (both[:border], both[border:]):
                chosen = _merged(_around(stretches, first_ns, last_ns), most)
                chosen["channel"] = channel
                output.write_array(message_tables.UNSEEN_DELAYS, key, chosen)

    def estimate_ns(self, from_listener: bool, time_ns: Column, raw_ns: Column) -> Column:
        """Return the one-way delays of datagrams that passed at these times, from those of `Transit`."""
        if self.offset:
            offsets = self._offsets(0, from_listener, int(time_ns.min()), int(time_ns.max()))
            return np.maximum(by_stamps(offsets, time_ns, raw_ns)[0], 0)
        return by_round_trips(self._stretches[from_listener], time_ns, raw_ns)[0]

    def _offsets(self, channel: int, from_listener: bool, first_ns: int, last_ns: int) -> Column:
        assert self.offset
        count = min((last_ns - first_ns) // _OFFSET_EVERY_NS + 2, _MOST_OFFSETS)
        time_ns = first_ns + np.arange(count) * ((last_ns - first_ns) // (count - 1))
        low_ns, high_ns = self.offset.bounds_ns(time_ns)
        if from_listener:
            low_ns, high_ns = -high_ns, -low_ns
        return message_tables.CLOCK_OFFSETS.of(
            count, channel=channel, time_ns=time_ns, low_ns=low_ns, high_ns=high_ns
        )


def _listeners_offset(floors: Column) -> ClockOffset | None:
    floors = floors.take(np.lexsort((floors["ns"], floors["time_ns"])))
    up, down = (floors[floors["from_listener"] == side] for side in (False, True))
    if not (len(up) and len(down)):
        return None
    up_ns, down_ns = unwrapped(up["ns"]), unwrapped(down["ns"])
    round_trip_ns = up_ns[:1] + down_ns[:1]
    down_ns = down_ns - round_trip_ns + wrapped(round_trip_ns)
    return ClockOffset(Delays(up["time_ns"], up_ns), Delays(down["time_ns"], down_ns), _FASTEST_DRIFT)


def _one_way(series: Column, share: float, is_downstream: bool) -> Column:
    """Return a direction's part of a half-RTT. Upstream, that part ends when the ACK passes the capture."""
    shift_ns = series["mean_ns"] * (not is_downstream)
    order = np.lexsort((series["longest_ns"], series["mean_ns"], series["first_ns"] + shift_ns))
    series, shift_ns = series.take(order), shift_ns[order]
    mean_ns = series["mean_ns"]
    jitter_ns = _JITTER_REACH * np.median(np.abs(np.diff(mean_ns, prepend=mean_ns[0])))
    queue_ns = np.maximum(mean_ns - mean_ns.min() - jitter_ns, 0)
    return message_tables.UNSEEN_DELAYS.of(
        len(series),
        channel=0,
        is_downstream=is_downstream,
        first_ns=series["first_ns"] + shift_ns,
        last_ns=np.maximum.accumulate(series["last_ns"] + shift_ns),
        ns=(mean_ns - queue_ns) / 2 + share * queue_ns,
        longest_ns=series["longest_ns"],
    )


def _around(stretches: Column, first_ns: int, last_ns: int) -> Column:
    start = np.searchsorted(stretches["last_ns"], first_ns)
    end = np.searchsorted(stretches["first_ns"], last_ns, side="right")
    return stretches[max(start - 1, 0) : end + 1]


def _merged(stretches: Column, most: int) -> Column:
    starts = np.arange(0, len(stretches), -(-len(stretches) // most))
    merged = stretches.take(starts)
    for name in ("last_ns", "longest_ns"):
        merged[name] = np.maximum.reduceat(stretches[name], starts)
    merged["ns"] = np.add.reduceat(stretches["ns"], starts) // np.diff(starts, append=len(stretches))
    return merged
