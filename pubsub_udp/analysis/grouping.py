"""Groups rows by their keys without sorting them."""

import hashlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Final

import numpy as np
import pyarrow as pa

from pubsub_udp.capture.columns import Column

NEVER: Final = int(np.iinfo(np.int64).max)
ALWAYS: Final = np.iinfo(np.int64).min
_MULTIPLIER: Final = np.uint64(0x9E37_79B9_7F4A_7C15)


def fingerprint(text: str | bytes) -> int:
    """64 bits that are the same in every process, which `hash` is not."""
    data = text.encode() if isinstance(text, str) else text
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


def signed(identifier: int) -> int:
    return identifier - (identifier >> 63 << 64)


def hexadecimal(identifier: int) -> str:
    return f"{identifier % (1 << 64):016x}"


def mix(first: Column, *others: Column) -> Column:
    """A 64-bit hash of each row."""
    mixed = first.astype(np.uint64)
    for column in others:
        mixed *= _MULTIPLIER
        mixed ^= mixed >> np.uint64(32)
        mixed *= _MULTIPLIER
        mixed += column.astype(np.uint64)
    return mixed.view(np.int64)


def factorize(*keys: Column) -> tuple[Column, Column]:
    """Each row's group, numbered from 0, and one row of each group."""
    encoded = pa.array(mix(*keys)).dictionary_encode()
    codes = encoded.indices.to_numpy()
    examples = np.empty(len(encoded.dictionary), np.int64)
    examples[codes] = np.arange(len(codes))
    return codes, examples


def group_order(*keys: Column) -> tuple[Column, list[int]]:
    """An order of the rows that keeps each group together and in its order, and the groups' bounds in it."""
    codes, examples = factorize(*keys)
    # numpy sorts 16-bit keys by radix, several times faster than wider ones.
    order = np.argsort(codes.astype(np.uint16) if len(examples) <= 1 << 16 else codes, kind="stable")
    return order, [0, *np.cumsum(np.bincount(codes)).tolist()]


def groups(rows: Column, *fields: str) -> Iterator[Column]:
    """The rows of a structured array that agree in `fields`."""
    if not len(rows):
        return
    if all((rows[field] == rows[field][0]).all() for field in fields):
        yield rows
        return
    order, bounds = group_order(*(rows[field] for field in fields))
    rows = rows.take(order)
    for start, end in pairwise(bounds):
        yield rows[start:end]


def run_starts(values: Column) -> Column:
    """Whether each value differs from the one before it."""
    starts = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=starts[1:])
    return starts


def least(size: int, owners: Column, values: Column) -> Column:
    """Each owner's least value, or NEVER if it has none."""
    found = np.full(size, NEVER)
    np.minimum.at(found, owners, np.ascontiguousarray(values))
    return found


def greatest(size: int, owners: Column, values: Column) -> Column:
    """Each owner's greatest value, or ALWAYS if it has none."""
    found = np.full(size, ALWAYS)
    np.maximum.at(found, owners, values)
    return found
