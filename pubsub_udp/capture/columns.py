"""Read the same field from many places in a buffer at once."""

from typing import Any, Final

import numpy as np
from numpy.typing import DTypeLike, NDArray

Column = NDArray[Any]

# Buffers end with this many zeros, so a header can be read first and checked against its frame's end after.
SLACK: Final = 256


def gather(data: Column, positions: Column, dtype: DTypeLike) -> Column:
    """Return the value of `dtype` at each byte position of `data`, aligned or not."""
    size = np.dtype(dtype).itemsize
    # Indexing opaque cells is one memcpy each, where a structured dtype would go field by field.
    cells: Column = np.ndarray((len(data) - size + 1,), f"V{size}", data, strides=(1,))
    return cells[positions].view(dtype)


def integers(data: Column, positions: Column, dtype: DTypeLike) -> Column:
    return gather(data, positions, dtype).astype(np.int64)


def ragged(counts: Column) -> tuple[Column, Column]:
    """Given rows that hold `counts` items each, return every item's row and its position in that row."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
