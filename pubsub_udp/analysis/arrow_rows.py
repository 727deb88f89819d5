"""Gives named tuples their Arrow types, and reads them back. Arrow itself converts the other way."""

from enum import IntEnum
from functools import cache
from itertools import islice
from types import NoneType
from typing import Any, Final, get_args, get_origin, get_type_hints

import pyarrow as pa

_SCALARS: Final = {
    int: pa.int64(),
    bool: pa.bool_(),
    float: pa.float64(),
    str: pa.string(),
    bytes: pa.binary(),
}


def arrow_type(annotation: Any) -> pa.DataType:
    """Return the Arrow type of a scalar, an IntEnum, a named tuple or `tuple[X, ...]`, optional or not."""
    kind = _required(annotation)
    if get_origin(kind) is tuple:
        return pa.list_(arrow_type(get_args(kind)[0]))
    if issubclass(kind, tuple):
        return pa.struct([(name, arrow_type(field)) for name, field in _fields(kind).items()])
    return _SCALARS[int if issubclass(kind, IntEnum) else kind]


def from_arrow(annotation: Any, column: pa.Array) -> list[Any]:
    kind = _required(annotation)
    if get_origin(kind) is tuple:
        items = iter(from_arrow(get_args(kind)[0], column.flatten()))
        return [tuple(islice(items, count)) for count in column.value_lengths().to_pylist()]
    if issubclass(kind, tuple):
        rows = map(kind, *map(from_arrow, _fields(kind).values(), column.flatten()))
        return [
            row if is_valid else None
            for row, is_valid in zip(rows, column.is_valid().to_pylist(), strict=True)
        ]
    values: list[Any] = column.to_pylist()
    return [None if each is None else kind(each) for each in values] if issubclass(kind, IntEnum) else values


def _required(annotation: Any) -> Any:
    return get_args(annotation)[0] if NoneType in get_args(annotation) else annotation


_fields = cache(get_type_hints)
