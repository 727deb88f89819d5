"""Finds out whether a NAT forgets a client's mapping sooner than the client's keep-alive renews it.

A client that waits for messages asks its broker for a probe shortly before each heartbeat is due. If the
probe comes, its ACK stands in for that heartbeat. If it does not, the heartbeat opens the way again, and the
answer shows that datagrams were missed meanwhile or that the client has a new address.
"""

from typing import Final

from pubsub_udp.transport.node import NEVER

INTERVALS: Final = (25.0, 12.0, 5.0)  # below the usual time-outs of 30, 15 and 10 s
PROBE_SHARE: Final = 0.9  # of the interval; the rest is for the probe's retries
# The broker's probe and one retry must both be missing, because a single loss may be chance.
MISSED_AT_LEAST: Final = 2
RETRY_LONGER_AFTER: Final = 6 * 3600.0


class NatTimeout:
    def __init__(self) -> None:
        self._interval = NEVER
        self._former = NEVER
        self._shortened_at = 0.0
        self._strikes = 0

    def interval(self, keepalive: float, now: float) -> float:
        """Return the longest silence that keeps the mapping. The next longer one is tried now and then."""
        if now >= self._shortened_at + RETRY_LONGER_AFTER:
            self._interval, self._shortened_at = self._former, now
            self._former = min((each for each in INTERVALS if each > self._former), default=NEVER)
        return min(keepalive, self._interval)

    def on_reached(self) -> None:
        """Note that a datagram has come unasked after a long silence."""
        self._strikes = 0

    def on_forgotten(self, silence: float, is_certain: bool, now: float) -> None:
        """Take evidence that the mapping did not outlast this silence."""
        shorter = next((each for each in INTERVALS if each < PROBE_SHARE * silence), NEVER)
        self._strikes += 1
        # A short interval leaves a probe few retries, so missing them once proves too little.
        if shorter >= self._interval or not (is_certain or shorter == INTERVALS[0] or self._strikes > 1):
            return
        self._former = min((each for each in INTERVALS if each > shorter), default=NEVER)
        self._interval, self._shortened_at, self._strikes = shorter, now, 0
