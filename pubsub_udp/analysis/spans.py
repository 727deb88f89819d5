"""Sets of message indices, as spans from a first to a last index."""

import numpy as np

from pubsub_udp.capture.columns import Column


def merge_spans(first: Column, last: Column) -> tuple[Column, Column]:
    """The same indices in as few spans as possible."""
    if not len(first):
        return first, last
    order = np.argsort(first, kind="stable")
    first, reach = first[order], np.maximum.accumulate(last[order])
    breaks = np.flatnonzero(first[1:] > reach[:-1] + 1)
    return first[np.append(0, breaks + 1)], reach[np.append(breaks, -1)]


def count_indices(first: Column, last: Column) -> int:
    first, last = merge_spans(first, last)
    return int((last - first + 1).sum())
