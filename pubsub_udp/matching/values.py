"""Represents sets of attribute values as sorted half-open intervals on one line: booleans, numbers, strings.

Every operator gives such a set, so covering and overlapping are exact without a rule for each pair of them.
"""

import math
import sys
from typing import Any, Final

Value = str | int | float | bool
Point = tuple[Any, ...]  # the type's rank first, so that values of two types are never compared
ValueSet = tuple[tuple[Point, Point], ...]

_BOOLEAN, _NUMBER, _STRING = range(3)
_WHOLE_TYPE: Final[dict[int, tuple[Point, Point]]] = {
    _BOOLEAN: ((_BOOLEAN, 0), (_BOOLEAN, 2)),
    _NUMBER: ((_NUMBER, -math.inf), (_NUMBER, math.inf)),
    _STRING: ((_STRING, ""), (_STRING + 1,)),
}
ANY_VALUE: Final[ValueSet] = tuple(_WHOLE_TYPE.values())


def point(value: Value) -> Point:
    """Return the value's position on the line. As a key, it tells True from 1, but not 1 from 1.0."""
    return _STRING if isinstance(value, str) else _BOOLEAN if isinstance(value, bool) else _NUMBER, value


def _just_after(value: Value) -> Point:
    if isinstance(value, str):
        return _STRING, value + "\0"
    return (_BOOLEAN, value + 1) if isinstance(value, bool) else (_NUMBER, value, "after")


def _after_all_that_start_with(prefix: str) -> Point:
    stem = prefix.rstrip(chr(sys.maxunicode))
    return (_STRING, stem[:-1] + chr(ord(stem[-1]) + 1)) if stem else _WHOLE_TYPE[_STRING][1]


def satisfying(operator: str, value: Value) -> ValueSet:
    at, after = point(value), _just_after(value)
    lowest, highest = _WHOLE_TYPE[at[0]]
    intervals = {
        "=": [(at, after)],
        "!=": [(lowest, at), (after, highest)],
        "<": [(lowest, at)],
        "<=": [(lowest, after)],
        ">": [(after, highest)],
        ">=": [(at, highest)],
        "prefix": [(at, _after_all_that_start_with(value))] if isinstance(value, str) else [],
    }[operator]
    return tuple((start, end) for start, end in intervals if start < end)


def intersection(one: ValueSet, other: ValueSet) -> ValueSet:
    pairs = [(max(a[0], b[0]), min(a[1], b[1])) for a in one for b in other]
    return tuple((start, end) for start, end in pairs if start < end)


def contains(values: ValueSet, value: Value) -> bool:
    at = point(value)
    return any(start <= at < end for start, end in values)
