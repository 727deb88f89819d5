"""Tells a dead peer from one behind a lossy link.

On a clean link a peer is given up after three keep-alives of silence. Two things keep a lossy link from
looking like that. A client is given time for as many retries as the measured loss calls for. And shortly
before the time is up, the side that waits sends a burst of heartbeats, of which one is almost sure to be
answered; that also covers a link whose loss has not been measured yet.

The extension is bounded, and a link between brokers gets none, because other brokers count on a cut being
noticed within a known time.
"""

from math import ceil, log
from typing import Final

from pubsub_udp.transport.node import NEVER
from pubsub_udp.transport.parameters import TransportParameters
from pubsub_udp.transport.rtt import TIMER_GRANULARITY, RttEstimator

KEEPALIVES_OF_SILENCE: Final = 3
OVERDUE: Final = 1.25  # keep-alives
FALSE_TIMEOUT_CHANCE: Final = 1e-5  # the chance that all the retries are lost
LONGEST_EXTENSION: Final = 12.0
BURST_PROBES: Final = 14
BURST_SPAN: Final = 1.15  # keep-alives
# With a shorter round trip or a longer keep-alive, the ordinary retries are many enough.
BURST_ROUND_TRIP: Final = 0.01
BURST_KEEPALIVE: Final = 5.0


class Liveness:
    __slots__ = ("_burst_for", "_burst_probe_at", "_is_fixed", "_keepalive", "_may_burst", "_rtt")

    def __init__(self, parameters: TransportParameters, rtt: RttEstimator) -> None:
        self._keepalive = parameters.keepalive
        self._rtt = rtt
        self._is_fixed = parameters.is_between_brokers
        self._may_burst = parameters.keepalive <= BURST_KEEPALIVE and not parameters.is_metered
        self._burst_for = -NEVER  # the start of the silence that the last heartbeat of a burst was for
        self._burst_probe_at = NEVER

    @property
    def needs_probe_bursts(self) -> bool:
        return self._may_burst and self._rtt.smoothed >= BURST_ROUND_TRIP

    def silence_timeout(self, loss: float) -> float:
        """Return how long to wait for a datagram that is due, if each try is lost with this chance."""
        usual = (KEEPALIVES_OF_SILENCE - 1) * self._keepalive
        if self._is_fixed or (not loss and self._rtt.smoothed < self._keepalive / 2):
            return usual
        tries = ceil(log(FALSE_TIMEOUT_CHANCE) / log(min(loss, 0.9))) if loss > FALSE_TIMEOUT_CHANCE else 1
        wait = 1.25 * self._rtt.smoothed + TIMER_GRANULARITY
        retries, longest = 0.0, max(wait, 1.0)
        for _ in range(min(tries - 1, 32)):
            retries, wait = retries + wait, min(2 * wait, longest)
        return min(max(usual, retries, 2.5 * self._rtt.smoothed), usual + LONGEST_EXTENSION)

    def burst_probe_at(self, silent_since: float, overdue_at: float, given_up_at: float) -> float:
        """Return when the next heartbeat of a burst is due."""
        if not self.needs_probe_bursts:
            return NEVER
        if silent_since == self._burst_for:
            return self._burst_probe_at
        return max(overdue_at, given_up_at - self._rtt.smoothed - BURST_SPAN * self._keepalive)

    def on_burst_probe(self, silent_since: float, given_up_at: float, now: float) -> None:
        """Note that a heartbeat of the burst has left. The last one leaves in time for its answer."""
        self._burst_for, self._burst_probe_at = (
            silent_since,
            now + BURST_SPAN * self._keepalive / BURST_PROBES,
        )
        if self._burst_probe_at + self._rtt.smoothed > given_up_at:
            self._burst_probe_at = NEVER
