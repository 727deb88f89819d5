"""Implements the classic dialect's recovery: it sends one packet at a time, again until it is answered."""

from typing import Final

from pubsub_udp.transport.node import NEVER
from pubsub_udp.transport.rtt import RttEstimator
from pubsub_udp.wire.classic import ClassicPacket

# The Java clients cannot tell a repeat from a new message, so a needless one must be rare.
SHORTEST_WAIT: Final = 0.2
LONGEST_WAIT: Final = 1.0


class StopAndWait:
    def __init__(self) -> None:
        self.packet: ClassicPacket | None = None
        self.started_at = 0.0
        self.deadline = NEVER
        self.tries = 0
        self._rtt: RttEstimator | None = None

    def start(self, packet: ClassicPacket, now: float) -> None:
        self.packet, self.started_at, self.deadline, self.tries = packet, now, now, 0

    def due(self, now: float) -> ClassicPacket | None:
        """Return the packet if it is to be sent now, and set the time of its next repeat."""
        if now < self.deadline:
            return None
        wait = max(SHORTEST_WAIT, self._rtt.probe_timeout if self._rtt else 0)
        self.deadline = now + min(wait * 1.5 ** min(self.tries, 10), max(wait, LONGEST_WAIT))
        self.tries += 1
        return self.packet

    def finish(self, now: float) -> None:
        sample = now - self.started_at
        if self._rtt is None:
            self._rtt = RttEstimator(min(sample, LONGEST_WAIT))
        elif self.tries == 1:  # after a repeat there is no telling which copy was answered
            self._rtt.update(sample, 0)
        self.packet, self.deadline = None, NEVER
