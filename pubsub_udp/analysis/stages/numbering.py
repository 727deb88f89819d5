"""Judges each datagram number in one block of one link, and tells the later stages."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.keys import run_starts
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.stages import link_tables, message_tables
from pubsub_udp.analysis.stages.blocks import BLOCK, sequence_blocks
from pubsub_udp.analysis.stages.bursts import write_lost_runs
from pubsub_udp.analysis.stages.clock_faults import write_clock_signs
from pubsub_udp.analysis.stages.clocks import write_crossings
from pubsub_udp.analysis.stages.link_bins import write_link_bins
from pubsub_udp.analysis.stages.link_tables import AckTotals, BlockSummary, Event, Example
from pubsub_udp.analysis.stages.number_block import NumberBlock
from pubsub_udp.analysis.stages.repairs import Repairs
from pubsub_udp.analysis.stages.round_trips import write_half_rtts
from pubsub_udp.analysis.stages.transit import Transit
from pubsub_udp.analysis.stages.transmissions import write_transmissions
from pubsub_udp.analysis.timeline import Timeline
from pubsub_udp.capture.columns import Column


def classify_datagrams(group: Group, output: Collector) -> None:
    block = NumberBlock(group)
    transit = Transit(block)
    repairs = Repairs(block, transit.left_ns)
    output.write(link_tables.BLOCK_SUMMARIES, (block.connection,), _summary(block, repairs))
    write_half_rtts(block, output)
    transit.write(output)
    write_crossings(block, output)
    write_clock_signs(block, output)
    write_lost_runs(block, output)
    write_link_bins(block, transit, group.timeline.for_plots, output)
    _write_examples(block, output)
    _write_chunks(block, transit, repairs.chunks, output)
    if group.timeline.message is not None:
        write_transmissions(block, repairs.chunks, group.timeline.message, output)
    if group.timeline.interval_ns:
        _write_traffic(block, group.timeline, output)


def _write_examples(block: NumberBlock, output: Collector) -> None:
    """Write a few frames for each kind of event.

    For a datagram that the capture lacks, the next stands in."""
    examples: list[Example] = []
    for event, happened in (
        (Event.LOST_BEFORE, block.lost & ~block.seen),
        (Event.LOST_AFTER, block.lost & block.seen),
        (Event.RETRANSMITTED, block.resent),
        (Event.REORDERED, block.late & block.seen),
    ):
        numbers = np.flatnonzero(happened[block.lowest : BLOCK]) + block.lowest
        if len(numbers):
            shown = block.next_seen[numbers]
            shown = shown[run_starts(shown) & (shown < block.size)][: link_tables.MAX_EXAMPLES]
            columns = [shown + block.base, *block.places(shown).values()]
            examples += [Example(event, *row) for row in zip(*(c.tolist() for c in columns), strict=True)]
    if examples:
        output.write(link_tables.EXAMPLES, block.link, *examples)


def _write_traffic(block: NumberBlock, timeline: Timeline, output: Collector) -> None:
    """Add the datagrams to their intervals, up to the first number that the next block will count from."""
    end = int(block.next_seen[BLOCK]) if block.seen[BLOCK:].any() else min(BLOCK, block.size)
    own = slice(block.lowest, end)
    start_ns = timeline.interval_starts(block.known_ns[own])
    starts = np.flatnonzero(run_starts(start_ns))
    flags = {
        "sent": np.ones(block.size, bool),
        "judged": block.arrived | block.lost,
        "lost": block.lost,
        "retransmitted": block.resent,
        "hiding": block.hides_packets,
    }
    counts = {name: np.add.reduceat(flag[own], starts, dtype=np.int64) for name, flag in flags.items()}
    output.add(message_tables.TRAFFIC, len(starts), start_ns=start_ns[starts], **counts)


def _write_chunks(block: NumberBlock, transit: Transit, recovered: Rows, output: Collector) -> None:
    if not len(sent := Rows.joined([block.chunks, recovered])):
        return
    fates = np.full(block.size, link_tables.NOT_ARRIVED, np.int8)
    fates[: block.last_acked] = link_tables.NOT_REPORTED
    fates[block.lost] = link_tables.NOT_ARRIVED
    fates[block.arrived] = link_tables.ARRIVED
    resent_counts = np.bincount(sent["number"][sent["resent"]], minlength=block.size)
    if sent["start"].any():
        sent = _join_fragments(sent, fates)

    rows, blocks = sequence_blocks(sent["sequence"])
    sent = sent.take(rows) if len(rows) > len(sent) else sent
    number = sent["number"]
    chunks = dict(
        number=number + block.base,
        time_ns=block.time_ns[number],
        left_ns=transit.left_ns[number],
        delay_ns=transit.delay_ns[number],
        crossing_ns=transit.crossing_ns[number],
        uncertainty_ns=transit.uncertainty_ns[number],
        sequence=sent["sequence"] - blocks * BLOCK,
        fate=fates[number],
        **{name: sent[name] for name in link_tables.CHUNK_COLUMNS},
    )
    key = (np.full(len(sent), block.connection), sent["topic"] * np.int64(2) + block.from_listener, blocks)
    output.scatter(link_tables.CHUNKS, chunks, *key)

    if len(again := np.flatnonzero(sent["resent"])):
        number = number[again]
        resent = link_tables.RESENT_DATAGRAMS.of(
            len(again), number=number + block.base, chunks=resent_counts[number], **block.places(number)
        )
        output.scatter(link_tables.RESENT_DATAGRAMS, resent, *(column[again] for column in key))


def _join_fragments(sent: Rows, fates: Column) -> Rows:
    """Join fragments that arrived one after another into one chunk, so that large records stay few rows."""
    sent = sent.sorted_by("topic", "sequence", "start", "number")
    is_plain = ~sent["resent"] & ~sent["redundant"] & (fates[sent["number"]] == link_tables.ARRIVED)
    starts = run_starts(sent["topic"]) | run_starts(sent["sequence"])
    starts[1:] |= ~(is_plain[1:] & is_plain[:-1]) | (sent["start"][1:] > sent["end"][:-1])
    joined = sent.take(np.flatnonzero(starts))
    latest = sent.take(np.flatnonzero(np.roll(starts, -1)))
    for name in ("number", "age_us", "end"):
        joined[name] = latest[name]
    return joined


def _summary(block: NumberBlock, repairs: Repairs) -> BlockSummary:
    base = block.base
    seen, arrived = block.seen[:BLOCK], block.arrived[:BLOCK]
    numbers = np.flatnonzero(seen)
    acked = block.acked[block.acked < BLOCK]
    lowest = block.lowest
    highest = int(numbers[-1]) if len(numbers) else -1
    first_ack = _ack_totals(block, acked[acked >= lowest - 1], np.min)
    last_ack = _ack_totals(block, acked, np.max)
    head = slice(lowest, (first_ack.largest - base if first_ack else highest) + 1)
    missed = arrived & ~seen
    return BlockSummary(
        block=block.index,
        from_listener=block.from_listener,
        lowest=base + lowest,
        highest=base + highest if len(numbers) else 0,
        seen=len(numbers),
        seen_above_last_ack=int(seen[last_ack.largest - base + 1 :].sum()) if last_ack else len(numbers),
        missed=int(missed.sum()),
        missed_below_lowest=int(missed[:lowest].sum()),
        retransmitted=int(block.resent[:BLOCK].sum()),
        reordered=int(block.late[lowest:BLOCK].sum()),
        hides_packets=bool(block.hides_packets[:BLOCK].any()),
        hides_datagrams=block.hides_datagrams,
        first_ack=first_ack,
        last_ack=last_ack,
        head_unconfirmed=int((~arrived[head]).sum()),
        head_unconfirmed_holes=int((~arrived[head] & ~seen[head]).sum()),
        repaired=int(repairs.repaired[:BLOCK].sum()),
        repaired_in_head=int(repairs.repaired[: head.stop if first_ack else BLOCK].sum()),
        is_compact=block.is_compact,
        shows_repair=bool(len(block.repairs)),
        lacks_recovered=repairs.lacks_recovered,
        sizes=block.sizes(),
    )


def _ack_totals(block: NumberBlock, acked: Column, choose: Callable[[Column], Any]) -> AckTotals | None:
    """Return the totals at the number that `choose` picks. Of several ACKs for it, the latest knows most."""
    if not len(acked):
        return None
    number = int(choose(acked))
    same = block.acks.take(np.flatnonzero(block.acked == number))
    return AckTotals(block.base + number, int(same["holes"].min()), int(same["duplicated"].max()))
