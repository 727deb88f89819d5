"""Counts how many of one link's datagrams were sent and lost, from the summaries of its blocks.

Each ACK has the receiver's running totals, so the change from the first ACK to the last says exactly how many
were lost. The ACKs' ranges, and the numbers that the capture holds, only say on which side of the capture
point.

A datagram that arrived although the capture lacks it was missed by the capture, and must never count as lost.
One that no ACK reports on is undecided."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from pubsub_udp.analysis.stages.link_tables import AckTotals, BlockSummary

_DUPLICATED_MODULUS: Final = 1 << 32


@dataclass
class Counts:
    """Holds the counts of a link in the report. A count is None if the capture cannot show it."""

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


def count_numbered(blocks: Sequence[BlockSummary], from_start: bool) -> Counts:
    """Count a link's numbered datagrams. `from_start` says that the capture began before the first one."""
    blocks = sorted(blocks, key=lambda summary: summary.block)
    if not from_start:
        begin = next((place for place, summary in enumerate(blocks) if summary.seen), None)
        blocks = [summary for summary in blocks if summary.last_ack] if begin is None else blocks[begin:]
    if not blocks:
        return Counts()
    lowest = 1 if from_start else blocks[0].lowest
    last_ack = max((summary.last_ack for summary in blocks if summary.last_ack), default=None)
    highest = max(last_ack.largest if last_ack else 0, *(summary.highest for summary in blocks))
    counts = Counts(
        sent=highest - lowest + 1,
        retransmitted=sum(summary.retransmitted for summary in blocks),
        reordered=sum(summary.reordered for summary in blocks),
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
    counts.undecided = highest - last_ack.largest + sum(summary.head_unconfirmed for summary in head)

    missed = sum(summary.missed for summary in blocks) - (head[0].missed_below_lowest if head else 0)
    unseen = last_ack.largest - lowest + 1 - _seen_up_to(last_ack, blocks)
    unexplained = max(0, unseen - missed - sum(summary.head_unconfirmed_holes for summary in head))
    counts.lost_before = min(unexplained, counts.lost)
    counts.lost_after = counts.lost - counts.lost_before
    counts.missed_by_capture = missed + unexplained - counts.lost_before

    is_blind = any(summary.hides_packets for summary in blocks) or not any(summary.seen for summary in blocks)
    hides_datagrams = any(summary.hides_datagrams for summary in blocks)
    if counts.lost_before and (hides_datagrams or (is_blind and counts.missed_by_capture)):
        # A datagram that the capture does not show may have passed all the same.
        counts.lost_before = counts.lost_after = None

    repaired = sum(summary.repaired for summary in blocks) - sum(summary.repaired_in_head for summary in head)
    counts.repaired = min(repaired, counts.lost)
    if repaired < counts.lost and _may_hide_repair(blocks, bool(counts.missed_by_capture)):
        counts.repaired = None
    return counts


def _may_hide_repair(blocks: Sequence[BlockSummary], has_missed: bool) -> bool:
    """Return whether the capture may lack repair that was sent.

    Only compact datagrams carry repair. One that the capture has missed matters only if others carry any."""
    if not any(summary.seen for summary in blocks):
        return True
    if any(summary.hides_packets for summary in blocks) and any(summary.is_compact for summary in blocks):
        return True
    return has_missed and any(summary.shows_repair for summary in blocks)


def _head(blocks: Sequence[BlockSummary]) -> Sequence[BlockSummary]:
    """Return the blocks up to the first ACK that can serve as a baseline."""
    end = next((place for place, summary in enumerate(blocks) if summary.first_ack), len(blocks))
    return blocks[: end + 1]


def _seen_up_to(last_ack: AckTotals, blocks: Sequence[BlockSummary]) -> int:
    place = next(place for place, summary in enumerate(blocks) if summary.last_ack == last_ack)
    return sum(summary.seen for summary in blocks[: place + 1]) - blocks[place].seen_above_last_ack
