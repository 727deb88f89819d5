"""Judges each datagram number in one block of one link: seen or not, arrived or not, in order or late."""

from typing import Final

import numpy as np

from pubsub_udp.analysis.grouping import groups
from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.parcels import Inbox, Key, Outbox
from pubsub_udp.analysis.steps import tables
from pubsub_udp.analysis.steps.tables import BLOCK, AckTotals, BlockTally, sequence_blocks
from pubsub_udp.capture.columns import Column

_NEVER: Final = np.iinfo(np.int64).max


def judge_numbers(inbox: Inbox, outbox: Outbox) -> None:
    block = _Block(inbox)
    for sightings in groups(block.sightings, "view"):
        _send_half_trips(block, sightings["view"][0], block.add_view(sightings), outbox)
    _send_pieces(block, inbox.rows(tables.SENT_PIECES), outbox)
    outbox.note(tables.BLOCK_TALLIES, Key(block.connection), _tally(block))


class _Block:
    """Its columns have a cell for each number, the overlap included."""

    def __init__(self, inbox: Inbox) -> None:
        self.connection, from_listener, self.index = inbox.key
        self.from_listener = bool(from_listener)
        self.sightings = inbox.rows(tables.SIGHTINGS)
        self.acks = inbox.rows(tables.ACKS)
        self.size = 1 + max(
            int(rows["number"].max(initial=0))
            for rows in (self.sightings, self.acks, inbox.rows(tables.SENT_PIECES))
        )
        ranges = inbox.rows(tables.ACK_RANGES)
        self.arrived = self._covered(ranges["start"], ranges["end"])
        self.was_missing = self._covered(ranges["floor"], ranges["start"])
        self.arrived[self.acks["number"]] = True
        self.arrived[0] &= self.index > 0  # there is no datagram 0
        self.late = self.arrived & self.was_missing
        self.seen = np.zeros(self.size, bool)
        self.time_ns = np.zeros(self.size, np.int64)  # in the last view that it passed

    def add_view(self, sightings: Column) -> Column:
        """Returns when this view first saw each number. Further copies tell nothing that ACKs don't."""
        offset = self.least(sightings["number"], sightings["offset"])
        time_ns = self.least(sightings["number"], sightings["time_ns"])
        seen = offset != _NEVER
        first_of_higher = np.minimum.accumulate(offset[::-1])[::-1]
        self.late |= seen & (first_of_higher < offset)
        self.seen |= seen
        np.maximum(self.time_ns, time_ns, out=self.time_ns, where=seen)
        return time_ns

    def least(self, numbers: Column, values: Column) -> Column:
        least = np.full(self.size, _NEVER)
        np.minimum.at(least, numbers.astype(np.intp), np.ascontiguousarray(values))
        return least

    def _covered(self, start: Column, end: Column) -> Column:
        edges = np.bincount(start, minlength=self.size + 1) - np.bincount(end, minlength=self.size + 1)
        return np.cumsum(edges[: self.size]) > 0


def _send_half_trips(block: _Block, view: int, passed_ns: Column, outbox: Outbox) -> None:
    """From the capture point to the receiver and back."""
    acks = block.acks[block.acks["view"] == view]
    answered_ns = block.least(acks["number"], acks["prompt_ns"])[:BLOCK]
    passed_ns = passed_ns[:BLOCK]
    paired = (answered_ns != _NEVER) & (passed_ns != _NEVER)
    ns, weight = Histogram.of(answered_ns[paired] - passed_ns[paired])
    halves = tables.HALF_TRIPS.of(len(ns), view=view, from_listener=block.from_listener, ns=ns, weight=weight)
    outbox.send(tables.HALF_TRIPS, Key(block.connection), halves)


def _send_pieces(block: _Block, sent: Column, outbox: Outbox) -> None:
    if not len(sent):
        return
    fates = np.full(block.size, tables.NOT_ARRIVED, np.int8)
    fates[: block.acks["number"].max(initial=0)] = tables.NOT_REPORTED
    fates[block.was_missing] = tables.NOT_ARRIVED
    fates[block.arrived] = tables.ARRIVED

    rows, blocks = sequence_blocks(sent["sequence"])
    sent = sent.take(rows)
    time_ns = block.time_ns[sent["number"]]
    pieces = tables.PIECES.of(
        len(sent),
        sequence=sent["sequence"] - blocks * BLOCK,
        fate=fates[sent["number"]],
        time_ns=time_ns,
        born_ns=time_ns - sent["age_us"] * 1000,
        **{name: sent[name] for name in tables.PIECE_COLUMNS},
    )
    outbox.scatter(tables.PIECES, pieces, np.full(len(sent), block.connection), sent["topic"], blocks)


def _tally(block: _Block) -> BlockTally:
    base = block.index * BLOCK
    seen, arrived = block.seen[:BLOCK], block.arrived[:BLOCK]
    numbers = np.flatnonzero(seen)
    acks = block.acks[block.acks["number"] < BLOCK]
    sightings = block.sightings[block.sightings["number"] < BLOCK]

    lowest = int(numbers[0]) if len(numbers) else int(acks["number"].min(initial=BLOCK - 1)) + 1
    highest = int(numbers[-1]) if len(numbers) else -1
    first_ack = _extreme_ack(acks[acks["number"] >= lowest - 1], base, latest=False)
    last_ack = _extreme_ack(acks, base, latest=True)
    head = slice(lowest, (first_ack.largest - base if first_ack else highest) + 1)
    missed = arrived & ~seen
    return BlockTally(
        block=block.index,
        from_listener=block.from_listener,
        lowest=base + lowest,
        highest=base + highest if len(numbers) else 0,
        seen=len(numbers),
        seen_above_last_ack=int(seen[last_ack.largest - base + 1 :].sum()) if last_ack else len(numbers),
        missed=int(missed.sum()),
        missed_below_lowest=int(missed[:lowest].sum()),
        retransmitted=len(np.unique(sightings["number"][sightings["resent"]])),
        reordered=int(block.late[lowest:BLOCK].sum()),
        hides_packets=bool(sightings["hides_packets"].any()),
        first_ack=first_ack,
        last_ack=last_ack,
        head_unconfirmed=int((~arrived[head]).sum()),
        head_unconfirmed_holes=int((~arrived[head] & ~seen[head]).sum()),
    )


def _extreme_ack(acks: Column, base: int, latest: bool) -> AckTotals | None:
    """Of several ACKs with the same largest number, the last one written knows most."""
    if not len(acks):
        return None
    number = int(acks["number"].max() if latest else acks["number"].min())
    same = acks[acks["number"] == number]
    return AckTotals(base + number, int(same["holes"].min()), int(same["duplicated"].max()))
