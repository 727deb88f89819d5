"""Derives codecs from construct layouts, so that each layout is written down only once."""

import struct
from itertools import takewhile
from typing import Any, Generic, NamedTuple, TypeVar

from construct import ConstructError, ExprAdapter, Optional

from pubsub_udp.errors import MalformedPacket

Layout = Any  # construct ships no type information
Value = TypeVar("Value", bound=NamedTuple)


class Field(NamedTuple):
    offset: int
    size: int
    code: str  # as in the struct module, and always big-endian


def fields(*layouts: Layout) -> dict[str, Field]:
    """Where each field lies when layouts of fixed-size integers follow one another."""
    found = {}
    offset = 0
    for layout in layouts:
        for member in layout.subcons:
            found[member.name] = Field(offset, member.sizeof(), member.subcon.fmtstr[1:])
            offset += member.sizeof()
    return found


def offset_of(layout: Layout, name: str) -> int:
    """For a field that only fields of fixed size precede."""
    return sum(member.sizeof() for member in takewhile(lambda member: member.name != name, layout.subcons))


def packer(*layouts: Layout) -> struct.Struct:
    """The same layouts for the hot path, where construct is too slow."""
    return struct.Struct(">" + "".join(field.code for field in fields(*layouts).values()))


def as_tuple(value_type: type[Value], layout: Layout) -> Layout:
    """The layout, for use inside another, with a named tuple as its value."""
    return ExprAdapter(
        layout,
        lambda parsed, _: value_type._make(parsed[name] for name in value_type._fields),
        lambda value, _: value._asdict(),
    )


def trailing(field: Layout) -> Layout:
    """Return the layout of an integer that was added to a body's end. It is 0 if the body ends before it."""
    return ExprAdapter(Optional(field), lambda value, _: value or 0, lambda value, _: value)


class Codec(Generic[Value]):
    """Converts between a named tuple and its layout. Bytes after the last field are ignored."""

    def __init__(self, value_type: type[Value], layout: Layout) -> None:
        self.value_type = value_type
        self.layout = layout

    def encode(self, value: Value) -> bytes:
        return bytes(self.layout.build(value._asdict()))

    def decode(self, body: bytes) -> Value:
        try:
            parsed = self.layout.parse(body)
        except (ConstructError, UnicodeDecodeError) as error:
            reason = " ".join(str(error).split())
            raise MalformedPacket(f"bad {self.value_type.__name__} body: {reason}") from None
        return self.value_type._make(parsed[name] for name in self.value_type._fields)
