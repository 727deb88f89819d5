"""Measures the interval between new records, and decides which datagrams can do without their own ACK."""

from typing import Final

from pubsub_udp.transport.node import NEVER
from pubsub_udp.transport.rtt import RttEstimator

LONG_ROUND_TRIP: Final = 0.02  # on a shorter path, a resend is as quick as a repair, and an ACK is cheap
LATENESS: Final = 1.25  # times the usual interval, after which no record is expected any more
SLACK: Final = 0.004  # for the timers of both ends
LONGEST_ACK_DELAY: Final = 0.25


def ack_delay(rtt: RttEstimator) -> float:
    """Return how long a receiver holds the ACK of a datagram that has ACK_LATER."""
    return min(0.75 * rtt.minimum, LONGEST_ACK_DELAY) + 2 * SLACK


class DelayedAckPolicy:
    """In a steady flow of small datagrams on a long path, every second one goes without an ACK of its own."""

    __slots__ = ("_gaps", "_rtt", "_sent_at", "ack_wanted_at")

    def __init__(self, rtt: RttEstimator) -> None:
        self.ack_wanted_at = NEVER  # when to ask for an ACK that was put off, if nothing has followed by then
        self._rtt = rtt
        self._sent_at = -NEVER
        self._gaps = NEVER, NEVER

    @property
    def expected_within(self) -> float:
        """Return the time within which the next record should come, or infinity."""
        return LATENESS * max(self._gaps) + SLACK

    def on_new_records(self, now: float) -> None:
        if now > self._sent_at:
            self._gaps, self._sent_at = (self._gaps[1], now - self._sent_at), now

    def take_ack_later(self, now: float) -> bool:
        """Return whether the datagram that leaves now can share the ACK of the next one."""
        may_wait = self.ack_wanted_at == NEVER and self.expected_within <= ack_delay(self._rtt) - SLACK
        if may_wait:
            self.ack_wanted_at = now + self.expected_within
        return may_wait

    def on_ack_asked(self) -> None:
        self.ack_wanted_at = NEVER
