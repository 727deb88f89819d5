"""Finds the lost datagrams in one block of one link that copies or symbols made up for."""

from typing import Final

import numpy as np

from pubsub_udp.analysis.keys import greatest
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.stages.blocks import BLOCK
from pubsub_udp.analysis.stages.number_block import NumberBlock
from pubsub_udp.capture.columns import Column
from pubsub_udp.wire.repair import SymbolDecoder, covered_numbers

_NOT_RECOVERED: Final = -1
_SLACK_NS: Final = 1_000_000  # This allows for the rounding of ages, and for a sender's delay before sending.


class Repairs:
    """Finds the repaired datagrams.

    `chunks` are what symbols recovered, as if the symbols had been copies."""

    def __init__(self, block: NumberBlock, left_ns: Column) -> None:
        """`left_ns` is when each datagram left its sender. Unlike a capture's times, it has no jitter."""
        self._block = block
        self._left_ns = left_ns
        self.repaired = np.zeros(block.size, bool)
        self.chunks = block.chunks.take(np.arange(0))
        self.lacks_recovered = False
        if not len(block.repairs) or not block.lost.any():
            return
        # the lost datagrams that any symbol in the capture covers
        self._is_covered = np.zeros(block.size, bool)
        self._recovered_by = np.full(block.size, _NOT_RECOVERED)
        self._replay_symbols()
        is_recovered = self._recovered_by != _NOT_RECOVERED
        if is_recovered.any():
            self.chunks = Rows.joined([self._seen_chunks(), self._unseen_chunks(is_recovered & ~block.seen)])
        copies = block.repairs[(block.arrived | is_recovered)[block.repairs["number"]]]
        originals = copies["number"] - copies["distance"]
        self.repaired[originals[(copies["distance"] > 0) & (originals >= 0)]] = True
        self.repaired = (self.repaired | is_recovered) & block.lost

    def _replay_symbols(self) -> None:
        """Run the receiver's symbol decoder, without the contents, to find which datagrams it recovered."""
        block, decoder = self._block, SymbolDecoder()
        symbols = np.unique(block.repairs[block.repairs["covered"] != 0])
        missing = set(np.flatnonzero(block.lost).tolist())
        for number, bits in symbols[["number", "covered"]].tolist():
            if unknown := [each for each in covered_numbers(number, bits) if each in missing]:
                self._is_covered[unknown] = True
                if block.arrived[number] and block.seen[number]:
                    # The coefficients depend on the full datagram numbers, and not on those within the block.
                    sources = [block.base + each for each in unknown]
                    for source in decoder.add(block.base + number, sources, b"", {}):
                        self._recovered_by[source - block.base] = number
                        missing.discard(source - block.base)

    def _seen_chunks(self) -> Rows:
        chunks = self._block.chunks
        symbols = self._recovered_by[chunks["number"]]
        return self._arriving_with(chunks[symbols != _NOT_RECOVERED], symbols[symbols != _NOT_RECOVERED])

    def _unseen_chunks(self, is_recovered: Column) -> Rows:
        """Return the contents of recovered datagrams that were lost before the capture point.

        The sender does not learn of the recovery, and resends them. A resent chunk first left between its
        neighbours on its channel, and after it was published. It is taken to have been in the first hole
        there that a symbol covers, and to have arrived when all that is covered in that hole was recovered.
        """
        block = self._block
        if not is_recovered.any():
            return block.chunks.take(np.arange(0))
        chunks, after, before = _resent_without_original(block.chunks)
        born_ns = self._left_ns[chunks["number"]] - chunks["age_us"] * 1000
        left_ns = np.maximum.accumulate(self._left_ns)
        earliest = np.maximum(after + 1, np.searchsorted(left_ns, born_ns - _SLACK_NS))
        lost = np.flatnonzero(self._is_covered & ~block.seen)
        # A hole is known by the number of the datagram that ends it.
        holes, hole_of = np.unique(block.next_seen[lost], return_inverse=True)
        symbols = greatest(len(holes), hole_of, self._recovered_by[lost])
        symbols[hole_of[~is_recovered[lost]]] = _NOT_RECOVERED
        hole = np.searchsorted(holes, earliest)
        rows = np.flatnonzero(hole < len(holes))
        rows = rows[holes[hole[rows]] <= before[rows]]
        unclaimed = (
            ~np.isin(hole_of, hole[rows]) & is_recovered[lost] & (lost >= block.lowest) & (lost < BLOCK)
        )
        self.lacks_recovered = bool(unclaimed.any())
        rows = rows[symbols[hole[rows]] != _NOT_RECOVERED]
        return self._arriving_with(chunks[rows], symbols[hole[rows]])

    def _arriving_with(self, chunks: Rows, symbols: Column) -> Rows:
        elapsed_us = (self._left_ns[symbols] - self._left_ns[chunks["number"]]) // 1000
        chunks["age_us"] = np.maximum(chunks["age_us"] + elapsed_us, 0)
        chunks["number"], chunks["resent"], chunks["redundant"] = symbols, False, True
        return chunks


def _resent_without_original(chunks: Rows) -> tuple[Rows, Column, Column]:
    """Return the resent chunks whose first transmission the capture lacks.

    Also return, for each, the datagram numbers between which that transmission must lie."""
    chunks = chunks[~chunks["redundant"]].sorted_by("topic", "sequence", "start", "resent")
    rows, originals = np.flatnonzero(chunks["resent"]), np.flatnonzero(~chunks["resent"])
    resent = chunks[rows]
    if not len(originals):
        return resent, np.full(len(rows), -1), resent["number"]
    place = np.searchsorted(originals, rows)
    earlier, later = (chunks[originals.take(each, mode="clip")] for each in (place - 1, place))
    has_earlier = (place > 0) & (earlier["topic"] == resent["topic"])
    has_later = (place < len(originals)) & (later["topic"] == resent["topic"])
    is_seen = has_earlier & (earlier["sequence"] == resent["sequence"])
    is_seen &= np.maximum(earlier["end"], 1) > resent["start"]
    after = np.where(has_earlier, earlier["number"], -1)
    before = np.where(has_later, np.minimum(later["number"], resent["number"]), resent["number"])
    return resent[~is_seen], after[~is_seen], before[~is_seen]
