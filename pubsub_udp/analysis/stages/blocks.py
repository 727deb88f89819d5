"""Cuts numbers, sequences and indices into blocks, so that a busy connection or stream is many groups."""

from typing import Final

import numpy as np

from pubsub_udp.capture.columns import Column

BLOCK: Final = 1 << 16  # the datagram numbers, or record sequences, in a block
# Such a block also gets the near end of its neighbour, to see reordering and waiting that cross the border.
OVERLAP: Final = 1 << 12
INDEX_BLOCK: Final = 1 << 15  # the message indices in a block of a stream


def number_blocks(numbers: Column) -> tuple[Column, Column]:
    """Return each row with its block, and the rows at a block's start again with the block before."""
    return _with_overlap(numbers, (numbers & BLOCK - 1 < OVERLAP) & (numbers >= BLOCK), -1)


def sequence_blocks(sequences: Column) -> tuple[Column, Column]:
    """Return each row with its block, and the rows at a block's end again with the block after."""
    return _with_overlap(sequences, sequences & BLOCK - 1 >= BLOCK - OVERLAP, 1)


def _with_overlap(values: Column, shared: Column, step: int) -> tuple[Column, Column]:
    rows = np.concatenate([np.arange(len(values)), np.flatnonzero(shared)])
    blocks = values[rows] // BLOCK
    blocks[len(values) :] += step
    return rows, blocks
