"""Handles sets of message indices, as spans from a first to a last index."""

import numpy as np

from pubsub_udp.capture.columns import Column


def merge_spans(first: Column, last: Column) -> tuple[Column, Column]:
    """Return the same indices in as few spans as possible."""
    if not len(first):
        return first, last
    order = np.argsort(first, kind="stable")
    first, reach = first[order], np.maximum.accumulate(last[order])
    breaks = np.flatnonzero(first[1:] > reach[:-1] + 1)
    return first[np.append(0, breaks + 1)], reach[np.append(breaks, -1)]


def count_indices(first: Column, last: Column) -> int:
    first, last = merge_spans(first, last)
    return int((last - first + 1).sum())


def cut_at_border(
    first: Column, last: Column, low_block: Column, high_block: Column, block_size: int
) -> tuple[Column, Column, Column, Column]:
    """Split each span whose two blocks differ. Return each part's row, block, first index and last index."""
    crossing = np.flatnonzero(low_block != high_block)
    if not len(crossing):
        return np.arange(len(first)), low_block, first, last
    border = np.clip(high_block[crossing] * block_size, first[crossing], last[crossing] + 1)
    rows = np.concatenate([np.arange(len(first)), crossing])
    blocks = np.concatenate([low_block, high_block[crossing]])
    first, last = np.concatenate([first, border]), last[rows]
    last[crossing] = border - 1
    kept = first <= last
    return rows[kept], blocks[kept], first[kept], last[kept]
