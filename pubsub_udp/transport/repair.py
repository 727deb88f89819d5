"""Sends redundancy before anything is known to be lost, where a resend would cost a long round trip.

This is forward error correction, in two forms. Copies of a small record are piggybacked on the next
datagrams. Datagrams with larger records are covered by repair symbols (`wire/repair.py`). If nothing follows
soon, a timer sends the repair by itself. The amount follows the measured loss and its bursts, within a budget
of bytes, and all of it counts against the congestion window.

A link that has proved clean gets no repair until an ACK is overdue. There is also none on a short link, in a
long queue, or while a backlog waits. A repaired loss is still a loss to the ACKs and to congestion control,
and delivery never depends on repair, because retransmission goes on as usual.
"""

from math import ceil, comb, log
from typing import Final

from pubsub_udp.transport.delayed_acks import LONG_ROUND_TRIP, DelayedAckPolicy
from pubsub_udp.transport.loss_rate import LossRate
from pubsub_udp.transport.node import NEVER
from pubsub_udp.transport.parameters import TransportParameters
from pubsub_udp.transport.records import Record
from pubsub_udp.transport.rtt import RttEstimator
from pubsub_udp.wire.handshake import Repair
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.repair import WINDOW

LARGEST_COPIED: Final = 160  # bytes; a record up to this size is copied, and a larger datagram can be covered
LARGEST_COVERED: Final = 24_000  # a larger record is bulk
UDP_AND_IP: Final = 28
# Each mode may send this many bytes of repair for each byte of the datagrams that it protects.
SHARES: Final[dict[int, float]] = {Repair.AUTO: 1.5, Repair.MAX: 4.0}
DEEPEST_BUDGET: Final = 16_000
LEAST_LOSS: Final = 0.005
ASSUMED_LOSS: Final = 0.1  # at least, for `max`, and for a path that is untried
VERY_LONG_ROUND_TRIP: Final = 0.2
TRIAL_SAMPLES: Final = 24  # datagrams; on a very long path, copies are sent until so many have had no loss
OWN_SAMPLES: Final = 100  # until then, loss in the other direction counts too
COPY_RESIDUAL_LOSS: Final = 0.0005  # the share of records that may be left to a resend
SYMBOL_RESIDUAL_LOSS: Final = 0.005
COALESCED_RESIDUAL_LOSS: Final = (
    0.04  # It can be higher, since the next datagram's symbol covers this one too.
)
MOST_COPIES: Final = 5
MOST_TIMED: Final = 2  # of them, in datagrams of their own
MOST_SYMBOLS: Final = 8
BURST_REPAIRS: Final = 4  # datagrams of copies, sent when an ACK is overdue on a bursty link
MAX_TRACKED_COPIES: Final = 64
SHORTEST_SPACING: Final = 0.002


class RedundantCopy:
    """Tracks the redundant copies of a small record that is not acknowledged yet."""

    __slots__ = ("copies_left", "first_sent_at", "number", "record", "sent_at", "timed_left")

    def __init__(self, record: Record, number: int, copies_left: int, timed_left: int, now: float) -> None:
        self.record = record
        self.number = number  # of its first datagram
        self.copies_left = copies_left  # copies still to be sent
        self.timed_left = timed_left  # those of them that are worth a datagram of their own
        self.first_sent_at = self.sent_at = now


class RepairSender:
    def __init__(
        self,
        parameters: TransportParameters,
        rtt: RttEstimator,
        ack_policy: DelayedAckPolicy,
        outgoing: LossRate,
        incoming: LossRate,
    ) -> None:
        self.deadline = NEVER
        self.is_bursty = False
        self.sources: dict[int, bytes] = {}  # the covered datagrams whose fate is not known, by number
        self._mode = parameters.repair_in_force
        self._rtt = rtt
        self._ack_policy = ack_policy
        self._outgoing = outgoing
        self._incoming = incoming
        self._loss = self._loss_after_loss = 0.0
        self._is_guessing = False
        self._is_metered = parameters.is_metered
        self._may_coalesce = parameters.may_coalesce
        self._budget = 0.0
        self._bulk_until = -NEVER
        self._copies: list[RedundantCopy] = []
        self._uncovered = 0  # sources since the last symbols
        self._uncovered_since = NEVER
        self._burst_repairs_left = BURST_REPAIRS
        self._burst_repair_sent_at = -NEVER

    def is_wanted(self, now: float) -> bool:
        """Measure the link anew, and return whether what leaves now should be watched or protected."""
        rtt, is_max = self._rtt, self._mode == Repair.MAX
        if now < self._bulk_until:
            return False
        if not is_max and (rtt.minimum < LONG_ROUND_TRIP or rtt.smoothed > 2 * rtt.minimum):
            return False
        rate = self._outgoing
        if rate.samples < OWN_SAMPLES and self._incoming.chance > rate.chance:
            rate = self._incoming
        self._is_guessing = not (is_max or rate.has_lost) and self._is_untried
        self._loss = max(rate.chance, ASSUMED_LOSS if is_max or self._is_guessing else 0.0)
        self._loss_after_loss = max(rate.chance_after_loss, self._loss)
        self.is_bursty = self._outgoing.may_be_bursty or self._incoming.may_be_bursty
        self.is_bursty &= self._is_lossy
        return self._is_lossy or not self._is_metered

    def on_backlog(self, now: float) -> None:
        """Stop repairing for a while. Where data waits for the window, repair only takes its place."""
        self._bulk_until, self.deadline = now + 2 * self._rtt.smoothed, NEVER
        self._copies, self.sources, self._uncovered, self._uncovered_since = [], {}, 0, NEVER

    def protect(self, record: Record, number: int, now: float) -> None:
        """Take a small record that has just left for the first time."""
        if not self._is_lossy:
            self._copies.append(RedundantCopy(record, number, 0, 0, now))
            return
        loss, again = min(self._loss, 0.9), min(self._loss_after_loss, 0.9)
        if self.saves_bytes and record.kind == Kind.RECEIPT:  # No message waits for it.
            return
        copies = min(max(1, ceil(log(COPY_RESIDUAL_LOSS / loss) / log(again))), MOST_COPIES)
        timed_left = 0 if self._is_piggyback_only else min(copies, MOST_TIMED)
        self._copies.append(
            RedundantCopy(
                record, number, max(copies, timed_left + (self._mode == Repair.MAX)), timed_left, now
            )
        )

    @property
    def saves_bytes(self) -> bool:
        """Return whether small records should share a datagram and its symbol, which costs less than copies.

        That holds between brokers, where repair is needed and the link is metered or very long.
        """
        is_worth_a_wait = self._is_metered or self._rtt.minimum >= VERY_LONG_ROUND_TRIP
        return self._may_coalesce and is_worth_a_wait and self._is_lossy and not self._is_guessing

    @property
    def sends_symbols(self) -> bool:
        return self._is_lossy and not self._is_piggyback_only

    def cover(self, number: int, datagram: bytes, now: float) -> None:
        self.sources[number] = datagram
        self._uncovered, self._uncovered_since = self._uncovered + 1, min(self._uncovered_since, now)

    def earn(self, size: int) -> None:
        self._budget = min(self._budget + SHARES[self._mode] * (size + UDP_AND_IP), DEEPEST_BUDGET)

    def spend(self, size: int) -> bool:
        """Return whether the budget has so many bytes, and take them if so."""
        if is_affordable := size <= self._budget:
            self._budget -= size
        return is_affordable

    def on_ack(self, largest: int) -> None:
        if self._copies:
            # On a clean link, a record that the ACK shows to be lost is left to its resend.
            count, resent_below = len(self._copies), 0 if self._is_lossy else largest
            self._copies = [
                each for each in self._copies if not each.record.acked and each.number >= resent_below
            ]
            self._burst_repairs_left = (
                BURST_REPAIRS if len(self._copies) < count else self._burst_repairs_left
            )
        if self.sources:
            self.sources = {number: each for number, each in self.sources.items() if number > largest}
        self.set_timer()

    def take_piggybacked(self, now: float) -> list[RedundantCopy]:
        """Return the copies for a datagram that leaves anyway, the newest first."""
        return self._taken([each for each in self._copies if each.copies_left and each.sent_at < now], now)

    def take_timed(self, now: float) -> list[RedundantCopy]:
        """Return the copies for a datagram of their own, if one is due."""
        if now >= self._burst_repair_at():
            self._burst_repairs_left, self._burst_repair_sent_at = self._burst_repairs_left - 1, now
            return self._copies[::-1]
        return self.take_piggybacked(now) if now >= self._copies_at() else []

    def take_symbols(self, number: int, now: float) -> int:
        """Return how many symbols are due. The first would have this number."""
        if now < self._symbols_at():
            return 0
        count, self._uncovered, self._uncovered_since = self._uncovered, 0, NEVER
        loss, residual = (
            min(self._loss, 0.5),
            COALESCED_RESIDUAL_LOSS if self.saves_bytes else SYMBOL_RESIDUAL_LOSS,
        )
        symbols = next(
            (
                each
                for each in range(self.saves_bytes, MOST_SYMBOLS)
                if _more_lost(count + each, each, loss) <= residual
            ),
            MOST_SYMBOLS,
        )
        self.sources = {
            each: data for each, data in self.sources.items() if number + symbols - each <= WINDOW
        }
        return symbols if self.sources else 0

    def follows_at_once(self, now: float, is_covered: bool = False) -> bool:
        """Return whether a timer will send more repair in a moment, so that the ACK can wait for that."""
        if is_covered and not self._gathers_sources:
            return True
        return min(self._copies_at(), self._symbols_at()) <= now + self._spacing

    def set_timer(self) -> None:
        del self._copies[:-MAX_TRACKED_COPIES]
        self.deadline = min(self._copies_at(), self._burst_repair_at(), self._symbols_at())

    @property
    def _is_lossy(self) -> bool:
        return self._loss >= LEAST_LOSS

    @property
    def _is_untried(self) -> bool:
        """Return whether little is known of a path on which waiting for the first loss would cost much."""
        is_very_long = self._rtt.minimum >= VERY_LONG_ROUND_TRIP
        return is_very_long and self._outgoing.samples < TRIAL_SAMPLES and not self._is_metered

    @property
    def _is_piggyback_only(self) -> bool:
        """Return whether repair may only be piggybacked, and gets no datagram of its own."""
        return self._is_guessing or (self._is_metered and self._mode == Repair.AUTO)

    @property
    def _gathers_sources(self) -> bool:
        """Return whether symbols wait for further datagrams, which are expected soon."""
        return self._mode == Repair.AUTO and self._ack_policy.expected_within <= self._rtt.minimum / 4

    @property
    def _spacing(self) -> float:
        return max(SHORTEST_SPACING, self._rtt.minimum / 50)

    def _taken(self, copies: list[RedundantCopy], now: float) -> list[RedundantCopy]:
        for each in copies:
            each.copies_left, each.timed_left, each.sent_at = (
                max(0, each.copies_left - 1),
                max(0, each.timed_left - 1),
                now,
            )
        return copies[::-1]

    def _copies_at(self) -> float:
        """Return when copies need their own datagram. `auto` waits for a record that is expected soon."""
        sent_at = min((each.sent_at for each in self._copies if each.timed_left), default=NEVER)
        wait = self._ack_policy.expected_within
        is_worth_waiting = self._mode == Repair.AUTO and wait <= 0.75 * self._rtt.minimum
        return sent_at + (max(wait, self._spacing) if is_worth_waiting else self._spacing)

    def _burst_repair_at(self) -> float:
        """Return when to resend all copies. A burst loses piggybacked ones, and shows as a late ACK."""
        copies, rtt = self._copies, self._rtt
        if not (self._burst_repairs_left and copies) or self._is_piggyback_only:
            return NEVER
        if self.is_bursty:
            overdue_at = copies[0].first_sent_at + 1.1 * rtt.minimum + rtt.variation
        elif not self._is_lossy and len(copies) > 2 and copies[-1].number > copies[0].number:
            # A flow keeps putting its probe off, so the first burst on a clean link would go on for long.
            # The wait counts from the second datagram, because the first may share its ACK.
            second = next(each for each in copies if each.number > copies[0].number)
            overdue_at = second.first_sent_at + rtt.probe_timeout + rtt.minimum / 8
        else:
            return NEVER
        return max(overdue_at, self._burst_repair_sent_at + self._spacing)

    def _symbols_at(self) -> float:
        if self._uncovered >= WINDOW // 2:
            return self._uncovered_since
        if self._gathers_sources:
            return self._uncovered_since + self._rtt.minimum / 4
        return self._uncovered_since + self._spacing


def _more_lost(sent: int, spare: int, loss: float) -> float:
    """Return the chance that more than `spare` of so many datagrams are lost."""
    return 1 - sum(comb(sent, lost) * loss**lost * (1 - loss) ** (sent - lost) for lost in range(spare + 1))
