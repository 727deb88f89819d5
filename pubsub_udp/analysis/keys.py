"""Groups rows by their keys without sorting them."""

import hashlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Final, TypeVar

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.rows import Rows
from pubsub_udp.capture.columns import Column

NEVER: Final = int(np.iinfo(np.int64).max)
ALWAYS: Final = np.iinfo(np.int64).min
_MULTIPLIER: Final = np.uint64(0x9E37_79B9_7F4A_7C15)
_SHORTEST_MEAN_RUN: Final = 32  # rows

_Rows = TypeVar("_Rows", Column, Rows)


def fingerprint(text: str | bytes) -> int:
    """Return a 64-bit hash that is the same in every process, which that of `hash` is not."""
    data = text.encode() if isinstance(text, str) else text
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


def signed(identifier: int) -> int:
    return identifier - (identifier >> 63 << 64)


def hexadecimal(identifier: int) -> str:
    return f"{identifier % (1 << 64):016x}"


def mix(first: Column, *others: Column) -> Column:
    """Return a 64-bit hash of each row."""
    mixed = first.astype(np.uint64)
    for column in others:
        mixed *= _MULTIPLIER
        mixed ^= mixed >> np.uint64(32)
        mixed *= _MULTIPLIER
        np.add(mixed, column, out=mixed, dtype=np.uint64, casting="unsafe")
    return mixed.view(np.int64)


def key_runs(*keys: Column) -> Column | None:
    """Return where each run of rows with one key starts, or None if the runs are too short to be of use."""
    is_start = run_starts(keys[0])
    for column in keys[1:]:
        is_start[1:] |= column[1:] != column[:-1]
    is_few = np.count_nonzero(is_start) <= 1 + len(is_start) // _SHORTEST_MEAN_RUN
    return np.flatnonzero(is_start) if is_few else None


def factorize(*keys: Column) -> tuple[Column, Column]:
    """Return each row's group, numbered from 0, and one row of each group."""
    if (starts := key_runs(*keys)) is None:
        return _factorize(mix(*keys))
    codes, examples = _factorize(mix(*(column[starts] for column in keys)))
    return np.repeat(codes, np.diff(starts, append=len(keys[0]))), starts[examples]


def _factorize(hashes: Column) -> tuple[Column, Column]:
    encoded = pa.array(hashes).dictionary_encode()
    codes = encoded.indices.to_numpy().astype(np.intp)
    examples = np.empty(len(encoded.dictionary), np.int64)
    examples[codes] = np.arange(len(codes))
    return codes, examples


def stable_order(codes: Column, count: int) -> Column:
    """Return the stable order of codes under `count`.

    numpy sorts 16-bit values by radix, which is much faster."""
    return np.argsort(codes.astype(np.uint16) if count <= 1 << 16 else codes, kind="stable")


def group_order(*keys: Column) -> tuple[Column, list[int]]:
    """Return a stable order of the rows that keeps each group together, and the groups' bounds in it."""
    codes, examples = factorize(*keys)
    return stable_order(codes, len(examples)), [0, *np.cumsum(np.bincount(codes)).tolist()]


def groups(rows: _Rows, *fields: str) -> Iterator[_Rows]:
    """Yield each group of rows that agree in `fields`."""
    if not len(rows):
        return
    if all((rows[field] == rows[field][0]).all() for field in fields):
        yield rows
        return
    order, bounds = group_order(*(rows[field] for field in fields))
    for start, end in pairwise(bounds):
        yield rows.take(order[start:end])


def run_starts(values: Column) -> Column:
    """Return whether each value differs from the one before it."""
    starts = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=starts[1:])
    return starts


def least(size: int, owners: Column, values: Column) -> Column:
    """Return each owner's least value, or NEVER if it has none."""
    found = np.full(size, NEVER)
    np.minimum.at(found, owners, np.ascontiguousarray(values))
    return found


def greatest(size: int, owners: Column, values: Column) -> Column:
    """Return each owner's greatest value, or ALWAYS if it has none."""
    found = np.full(size, ALWAYS)
    np.maximum.at(found, owners, values)
    return found
