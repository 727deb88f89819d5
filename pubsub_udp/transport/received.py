"""Tracks which of the peer's datagrams have arrived, and makes the ACK that says so.

An ACK is never retransmitted, so each arrival is reported in several ACKs in a row. Only so many ranges are
remembered, and a datagram below them counts as a duplicate, so none is ever accepted twice.
"""

from bisect import bisect_right
from typing import Final

from pubsub_udp.transport import numbering
from pubsub_udp.transport.loss_rate import LossRate
from pubsub_udp.transport.node import NEVER
from pubsub_udp.transport.ranges import RangeSet
from pubsub_udp.wire.ack import MAX_RANGES, Ack
from pubsub_udp.wire.header import Kind

REMEMBERED_RANGES: Final = 1024
UNREPORTED_LIMIT: Final = 4
ACK_REPEATS: Final = 4  # ACKs get lost too, so each arrival is reported in this many
LONGEST_REACH: Final = 1 << 30
_ACK: Final = int(Kind.ACK)
_NAK: Final = int(Kind.NAK)


class ReceivedDatagrams:
    def __init__(self, reach: int = LONGEST_REACH, unreported_limit: int = UNREPORTED_LIMIT) -> None:
        """`reach` is how far an ACK goes down an unbroken range beyond the new arrivals."""
        self._reach = reach
        self._unreported_limit = unreported_limit
        self.loss = LossRate(numbering.FIRST_NUMBER)
        self.largest = numbering.FIRST_NUMBER - 1
        self.received = 0
        self.duplicated = 0
        self.ack_due = False
        self.ack_by = NEVER  # when an ACK that is being held is due
        self.peer_awaits_ack = False  # the peer cannot have had an ACK of its latest datagram, and wants one
        self._ranges = RangeSet()
        self._forgotten_below = numbering.FIRST_NUMBER
        self._largest_at = 0.0
        self._fresh_gap = False
        self._reported = 0
        self._lowest_unreported = [numbering.FIRST_NUMBER]  # for the coming ACK, last, and the ones before it

    @property
    def totals_are_stale(self) -> bool:
        """Return whether enough datagrams are unreported that the next one out should carry an ACK.

        ACKs draw no ACK, so without this a capture would learn their fate only at the next heartbeat.
        """
        return self.received - self._reported >= self._unreported_limit

    @property
    def has_unreported(self) -> bool:
        return self.received > self._reported

    def report_soon(self) -> None:
        """Send an ACK with the next datagram."""
        self._reported = self.received - self._unreported_limit

    def hold_ack(self, until: float, despite_gap: bool = False) -> None:
        """Put off the ACK that is due, unless it has a fresh gap to report."""
        if self.ack_due and (despite_gap or not self._fresh_gap):
            self.ack_due, self.ack_by = False, min(self.ack_by, until)

    def add(self, number: int, count: int, wants_ack: bool, now: float) -> bool:
        """Record `count` datagrams from `number` on, and return whether any was new."""
        self.ack_due |= wants_ack
        end = number + count
        start = max(number, self._forgotten_below)
        new = self._ranges.add(start, end) if start < end else 0
        self.duplicated += count - new
        if not new:
            return False
        self.received += new
        if start < self._lowest_unreported[-1]:
            self._lowest_unreported[-1] = start
        if end - 1 > self.largest:
            if start > self.largest + 1:
                self._fresh_gap = True
                self.loss.on_gap(start - self.largest - 1, end - 1)
            self.largest = self.loss.largest = end - 1
            self._largest_at = now
            self.peer_awaits_ack |= wants_ack
        else:
            self.loss.on_spurious_loss(new)
        if len(self._ranges.starts) > REMEMBERED_RANGES:
            self._forgotten_below = self._ranges.drop_lowest()
        return True

    def make_ack(self, now: float) -> tuple[int, Ack]:
        starts, ends = self._ranges.starts, self._ranges.ends
        floor = self.largest
        for each in self._lowest_unreported:
            if each < floor:
                floor = each
        floor = max(floor, self._forgotten_below)
        lowest = bisect_right(ends, floor) if len(ends) > 1 else 0
        if len(ends) - lowest > MAX_RANGES:
            lowest = len(ends) - MAX_RANGES
            floor = ends[lowest - 1]
        # Reaching further down an unbroken range costs next to nothing.
        floor = max(min(floor, starts[lowest]), floor - self._reach)
        ranges = [(max(starts[lowest], floor), ends[lowest])]
        for position in range(lowest + 1, len(ends)):
            ranges.append((starts[position], ends[position]))

        kind = _NAK if self._fresh_gap else _ACK
        self.ack_due = self.peer_awaits_ack = self._fresh_gap = False
        self.ack_by = NEVER
        self._reported = self.received
        self._lowest_unreported.append(self.largest + 1)
        if len(self._lowest_unreported) > ACK_REPEATS:
            self._lowest_unreported.pop(0)
        held_us = int((now - self._largest_at) * 1e6)
        return kind, Ack(self.received, self.duplicated, held_us, floor, ranges)
