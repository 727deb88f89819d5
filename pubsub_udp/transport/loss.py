"""Decides which datagrams are lost (RFC 9002, section 6.1), and learns how far the path reorders.

A datagram is lost once a later one has been acknowledged, and it is either three numbers behind or a little
over a round trip old. If a datagram that was declared lost is acknowledged after all, the path reorders. Then
only time counts, with an allowance for the lateness seen, until many losses in a row have been real.
"""

from bisect import bisect_left
from collections import deque
from typing import Final

from pubsub_udp.transport.node import NEVER
from pubsub_udp.transport.rtt import TIMER_GRANULARITY, RttEstimator
from pubsub_udp.transport.sent_packets import SentPacket, SentPackets
from pubsub_udp.wire.ack import Ack

PACKET_THRESHOLD: Final = 3
TIME_THRESHOLD: Final = 9 / 8
REMEMBERED_LOSSES: Final = 64
LOSSES_TO_FORGET_REORDERING: Final = 32
MIN_REORDER_CAP: Final = 0.01


class LossDetector:
    def __init__(self, sent_packets: SentPackets, rtt: RttEstimator) -> None:
        self.deadline = NEVER
        self._sent_packets = sent_packets
        self._rtt = rtt
        self._largest_acked = 0
        self._declared_lost: deque[tuple[int, int, float]] = deque(maxlen=REMEMBERED_LOSSES)
        self._reorder_allowance = 0.0
        self._losses_since_reordering = 0

    def on_ack(self, ack: Ack, now: float) -> int:
        """Return how many of the entries that were declared lost turn out to have arrived."""
        self._largest_acked = max(self._largest_acked, ack.largest)
        if not self._declared_lost:
            return 0
        found = []
        for entry in reversed(self._declared_lost):
            first, end, _ = entry
            if end <= ack.floor:
                break
            position = bisect_left(ack.ranges, (end,))
            if position and ack.ranges[position - 1][1] > first:
                found.append(entry)
        for entry in found:
            self._declared_lost.remove(entry)
            lateness = max(now - entry[2] - self._rtt.smoothed, TIMER_GRANULARITY)
            cap = max(2 * self._rtt.smoothed, MIN_REORDER_CAP)
            self._reorder_allowance = min(max(self._reorder_allowance, lateness), cap)
            self._losses_since_reordering = 0
        return len(found)

    def take_lost(self, now: float) -> list[SentPacket]:
        lost = []
        self.deadline = NEVER
        while (sent := self._sent_packets.oldest) and sent.first < self._largest_acked:
            rtt = max(self._rtt.smoothed, self._rtt.latest)
            overdue_at = sent.sent_at + max(TIME_THRESHOLD * rtt, TIMER_GRANULARITY) + self._reorder_allowance
            outnumbered_below = self._largest_acked - PACKET_THRESHOLD + 1
            if now >= overdue_at:
                sent = self._sent_packets.take_oldest(self._largest_acked)
            elif sent.first < outnumbered_below and not self._reorder_allowance:
                sent = self._sent_packets.take_oldest(outnumbered_below)
            else:
                self.deadline = overdue_at
                break
            lost.append(sent)
            self._declared_lost.append((sent.first, sent.first + sent.count, sent.sent_at))
        self._losses_since_reordering += bool(lost)
        if self._losses_since_reordering >= LOSSES_TO_FORGET_REORDERING:
            self._reorder_allowance = 0.0
        return lost
