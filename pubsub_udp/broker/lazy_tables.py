"""Tables whose rows are made on demand, so that a large one can be read or encoded a slice at a time.

A document is plain data in which a `LazyList` may stand for a list and a `LazyDict` for a dict. The broker
goes on working between two slices, so whatever makes the rows has to iterate over a copy of its table.
"""

import heapq
import json
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, Final

CHUNK: Final = 200  # rows that go into one call of the JSON encoder
SORTED_RUN: Final = 2000  # names that go into one call of `sorted`

_to_json: Final = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class LazyList:
    """It can be read once. None among its items is no row, but stands for as much work as a row takes."""

    __slots__ = ("items",)

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = items


class LazyDict(LazyList):
    """Its items are pairs of a key and a value."""

    __slots__ = ()


def work_done(amount: int) -> Iterator[None]:
    """Return the items by which a lazy table reports work that has made no row."""
    return repeat(None, amount)


def in_order(names: Sequence[str], is_wanted: Callable[[str], object] | None = None) -> Iterator[str | None]:
    """Sort short runs and merge them, because one call of `sorted` cannot be interrupted."""
    runs = []
    for start in range(0, len(names), SORTED_RUN):
        run = names[start : start + SORTED_RUN]
        runs.append(sorted(filter(is_wanted, run)))
        yield from work_done(len(run))
    yield from heapq.merge(*runs)


def materialize(value: Any) -> Any:
    """Return the document as plain lists and dicts."""
    if isinstance(value, LazyDict):
        return {key: materialize(each) for key, each in filter(None, value.items)}
    if isinstance(value, LazyList):
        return [materialize(each) for each in value.items if each is not None]
    if isinstance(value, dict):
        return {key: materialize(each) for key, each in value.items()}
    return value


def json_pieces(value: Any) -> Generator[tuple[int, str], None, None]:
    """Yield the document's JSON in short pieces, each with the work that it took, counted in rows."""
    if isinstance(value, dict | list):
        value = LazyDict(value.items()) if isinstance(value, dict) else LazyList(value)
    is_dict = isinstance(value, LazyDict)
    yield 0, "{" if is_dict else "["
    separator = ""
    for work, chunk, large in _chunks(value):
        if chunk:
            yield work, separator + _to_json(dict(chunk) if is_dict else chunk)[1:-1]
            separator = ","
        else:
            yield work, ""
        if large is not None:
            yield 0, f"{separator}{_to_json(large[0])}:" if is_dict else separator
            yield from json_pieces(large[1] if is_dict else large)
            separator = ","
    yield 0, "}" if is_dict else "]"


def _chunks(table: LazyList) -> Iterator[tuple[int, list[Any], Any]]:
    """Yield the work done, some small items, and the next item if that is too large to encode at once."""
    is_dict = isinstance(table, LazyDict)
    work = 0
    chunk: list[Any] = []
    for item in table.items:
        size = 1 if item is None else _size(item[1] if is_dict else item)
        is_large = size > CHUNK
        work += 1 if is_large else size
        if item is not None and not is_large:
            chunk.append(item)
        if is_large or work >= CHUNK:
            yield work, chunk, item if is_large else None
            work, chunk = 0, []
    yield work, chunk, None


def _size(value: Any) -> int:
    """Count the rows in a value, or return more than CHUNK if it is lazy or long."""
    if isinstance(value, LazyList):
        return CHUNK + 1
    if not isinstance(value, (dict, list)):
        return 1
    if len(value) > CHUNK:
        return len(value)
    size, members = (1, value.values()) if isinstance(value, dict) else (len(value), value)
    for each in members:
        if isinstance(each, (dict, list, LazyList)) and each:
            size += _size(each)
    return size
