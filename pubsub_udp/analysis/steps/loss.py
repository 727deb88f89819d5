"""Adds up one link's datagrams.

The ACKs' totals say exactly how many were lost. Their ranges, and the numbers that the capture holds, only
say on which side of the capture point.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from pubsub_udp.analysis.steps.link_tables import AckTotals, BlockTally

_DUPLICATED_MODULUS: Final = 1 << 32


@dataclass
class Counts:
    """The counts of a link in the report. None is what the capture cannot show."""

    sent: int = 0
    lost: int | None = 0
    lost_before: int | None = 0
    lost_after: int | None = 0
    undecided: int = 0
    missed_by_capture: int | None = 0
    retransmitted: int = 0
    duplicated: int | None = 0
    reordered: int | None = 0
    repaired: int | None = 0


def count_numbered(blocks: Sequence[BlockTally], from_start: bool) -> Counts:
    """`from_start` says that the capture began before the link's first datagram."""
    blocks = sorted(blocks, key=lambda tally: tally.block)
    if not from_start:
        begin = next((place for place, tally in enumerate(blocks) if tally.seen), None)
        blocks = [tally for tally in blocks if tally.last_ack] if begin is None else blocks[begin:]
    if not blocks:
        return Counts()
    lowest = 1 if from_start else blocks[0].lowest
    last_ack = max((tally.last_ack for tally in blocks if tally.last_ack), default=None)
    highest = max(last_ack.largest if last_ack else 0, *(tally.highest for tally in blocks))
    counts = Counts(
        sent=highest - lowest + 1,
        retransmitted=sum(tally.retransmitted for tally in blocks),
        reordered=sum(tally.reordered for tally in blocks),
    )
    head = [] if from_start else _head(blocks)
    first_ack = head[-1].first_ack if head else AckTotals(0, 0, 0)
    if first_ack is None or last_ack is None:
        counts.undecided = counts.sent
        counts.lost = counts.lost_before = counts.lost_after = None
        counts.missed_by_capture = counts.duplicated = counts.repaired = None
        return counts

    # Only the change in the totals belongs to this capture.
    counts.lost = max(0, last_ack.holes - first_ack.holes)
    counts.duplicated = (last_ack.duplicated - first_ack.duplicated) % _DUPLICATED_MODULUS
    counts.undecided = highest - last_ack.largest + sum(tally.head_unconfirmed for tally in head)

    missed = sum(tally.missed for tally in blocks) - (head[0].missed_below_lowest if head else 0)
    unseen = last_ack.largest - lowest + 1 - _seen_up_to(last_ack, blocks)
    unexplained = max(0, unseen - missed - sum(tally.head_unconfirmed_holes for tally in head))
    counts.lost_before = min(unexplained, counts.lost)
    counts.lost_after = counts.lost - counts.lost_before
    counts.missed_by_capture = missed + unexplained - counts.lost_before

    is_blind = any(tally.hides_packets for tally in blocks) or not any(tally.seen for tally in blocks)
    hides_datagrams = any(tally.hides_datagrams for tally in blocks)
    if counts.lost_before and (hides_datagrams or (is_blind and counts.missed_by_capture)):
        # A datagram that the capture does not show may have passed all the same.
        counts.lost_before = counts.lost_after = None

    repaired = sum(tally.repaired for tally in blocks) - sum(tally.repaired_in_head for tally in head)
    counts.repaired = min(repaired, counts.lost)
    if repaired < counts.lost and _may_hide_repair(blocks, bool(counts.missed_by_capture)):
        counts.repaired = None
    return counts


def _may_hide_repair(blocks: Sequence[BlockTally], has_missed: bool) -> bool:
    """Only compact datagrams have repair. One that the capture has missed matters if others have any."""
    if not any(tally.seen for tally in blocks):
        return True
    if any(tally.hides_packets for tally in blocks) and any(tally.is_compact for tally in blocks):
        return True
    return has_missed and any(tally.shows_repair for tally in blocks)


def _head(blocks: Sequence[BlockTally]) -> Sequence[BlockTally]:
    """The blocks up to the first ACK that can serve as a baseline."""
    end = next((place for place, tally in enumerate(blocks) if tally.first_ack), len(blocks))
    return blocks[: end + 1]


def _seen_up_to(last_ack: AckTotals, blocks: Sequence[BlockTally]) -> int:
    place = next(place for place, tally in enumerate(blocks) if tally.last_ack == last_ack)
    return sum(tally.seen for tally in blocks[: place + 1]) - blocks[place].seen_above_last_ack
