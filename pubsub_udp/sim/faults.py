"""The simulator and the relay share this model of what a bad link does to datagrams."""

import math
from dataclasses import dataclass
from random import Random
from typing import Final

from pubsub_udp.errors import InvalidArgument

UDP_AND_IP_HEADERS: Final = 28
MIN_REORDER_DELAY: Final = 0.003


@dataclass(frozen=True, kw_only=True)
class Faults:
    """These faults apply to one direction. Chances are from 0 to 1, and times are in seconds."""

    loss: float = 0.0
    burst: float = 1.0  # the mean number of datagrams lost in a row; at 1 each is lost on its own
    duplicate: float = 0.0
    duplicate_delay: float = 0.0  # A copy arrives up to this much later.
    reorder: float = 0.0
    delay: float = 0.0
    jitter: float = 0.0  # up to this much more or less delay; it does not reorder
    bandwidth: float = math.inf  # bits a second, with UDP and IPv4 headers
    queue_time: float = 0.1  # how much the queue before the bottleneck holds
    mtu: float = math.inf  # Larger UDP payloads vanish.

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not value >= 0 or (name in ("loss", "duplicate", "reorder") and value > 1):
                raise InvalidArgument(f"{name} is out of range: {value}")
        if self.burst < 1 or not self.bandwidth or math.isinf(self.delay + self.jitter + self.burst):
            raise InvalidArgument("burst must be at least 1, bandwidth above 0, and delays finite")
        if self.burst > 1 and self.loss > self.burst / (self.burst + 1):
            raise InvalidArgument(f"a loss of {self.loss:.0%} needs longer bursts than {self.burst:g}")


@dataclass
class LinkCounts:
    received: int = 0
    dropped: int = 0
    duplicated: int = 0
    reordered: int = 0


class FaultyLink:
    def __init__(self, faults: Faults, random: Random) -> None:
        self.faults = faults
        self.counts = LinkCounts()
        self.cut = False
        self._random = random
        self._in_burst = False
        self._free_at = 0.0
        self._last_arrival = 0.0

    def arrivals(self, size: int, now: float, has_room: bool = True) -> list[float]:
        """Return the times at which a datagram that enters now comes out. There may be none, one or two."""
        faults, random = self.faults, self._random
        self.counts.received += 1
        has_room &= self._free_at - now <= faults.queue_time
        if self.cut or size > faults.mtu or not has_room or self._is_lost():
            self.counts.dropped += 1
            return []
        # Every simulated datagram comes by here, and conditions cost less than calls of `max` and `uniform`.
        start = now if now > self._free_at else self._free_at
        arrival = self._free_at = start + (size + UDP_AND_IP_HEADERS) * 8 / faults.bandwidth
        if (delay := faults.delay + (2 * faults.jitter * random.random() - faults.jitter)) > 0:
            arrival += delay
        if arrival < self._last_arrival:
            arrival = self._last_arrival
        self._last_arrival = arrival
        if random.random() < faults.reorder:
            self.counts.reordered += 1
            arrival += random.uniform(0.5, 1) * max(MIN_REORDER_DELAY, faults.delay / 2)
        if random.random() < faults.duplicate:
            self.counts.duplicated += 1
            return [arrival, arrival + random.uniform(0, faults.duplicate_delay)]
        return [arrival]

    def _is_lost(self) -> bool:
        loss, burst = self.faults.loss, self.faults.burst
        if burst == 1:
            return self._random.random() < loss
        # This is Gilbert's two-state model. The chance of entering a burst makes the mean loss equal `loss`.
        chance = 1 - 1 / burst if self._in_burst else loss / (1 - loss) / burst
        self._in_burst = self._random.random() < chance
        return self._in_burst
