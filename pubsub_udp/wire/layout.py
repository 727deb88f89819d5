"""Provides helpers for writing construct layouts, and for finding their fields of fixed size.

Each layout is written down once. The codecs (`codec.py`), the heads of datagrams, the analysis, the scapy
layer and the Wireshark dissector are all derived from it.
"""

import struct
from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple

from construct import ExprAdapter, Flag, FormatField, Optional

Layout = Any  # construct ships no type information


class Field(NamedTuple):
    offset: int
    size: int
    code: str  # as in the struct module, and always big-endian


def format_code(layout: Layout) -> str | None:
    """Return the struct module's code for a big-endian number or a flag, and None for any other layout."""
    if isinstance(layout, FormatField) and layout.fmtstr[0] == ">":
        return str(layout.fmtstr[1:])
    return "?" if layout is Flag else None


def fields(*layouts: Layout) -> dict[str, Field]:
    """Return where each field lies when layouts of fixed-size numbers follow one another."""
    found = {}
    offset = 0
    for layout in layouts:
        for member in layout.subcons:
            code = format_code(member.subcon)
            assert code, f"the field {member.name!r} is not a number of fixed size"
            found[member.name] = Field(offset, member.sizeof(), code)
            offset += member.sizeof()
    return found


def offset_of(layout: Layout, name: str) -> int:
    """Return the offset of a field. All fields before it must have a fixed size."""
    return sum(member.sizeof() for member in takewhile(lambda member: member.name != name, layout.subcons))


def struct_of(*layouts: Layout) -> struct.Struct:
    """Return one struct for these layouts, for code that reads or writes a head inside a larger buffer."""
    return struct.Struct(">" + "".join(field.code for field in fields(*layouts).values()))


def as_tuple(value_type: Any, layout: Layout) -> Layout:
    """Wrap a Struct for use inside another layout, so that its value is this type of named tuple."""
    adapter = ExprAdapter(
        layout,
        lambda parsed, _: value_type._make(parsed[name] for name in value_type._fields),
        lambda value, _: value._asdict(),
    )
    adapter.value_type = value_type
    return adapter


def converted(layout: Layout, decode: Callable[[Any], Any], encode: Callable[[Any], Any]) -> Layout:
    """Wrap a layout so that `decode` converts each parsed value, and `encode` each value to build."""
    adapter = ExprAdapter(layout, lambda value, _: decode(value), lambda value, _: encode(value))
    adapter.conversions = decode, encode
    return adapter


def trailing(field: Layout) -> Layout:
    """Return the layout of a field that was added to a body's end.

    It is 0, or False for a flag, if the body ends before it.
    """
    absent = False if field is Flag else 0
    return converted(Optional(field), lambda value: value or absent, lambda value: value)
