"""A codec that walks its construct layout once, and not for each body. A ring sends some for every topic."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from construct import ExprAdapter, Flag, FocusedSeq, FormatField, GreedyBytes, Prefixed, StringEncoded

from pubsub_udp.wire.layout import Codec, Layout, Value


class _Part(NamedTuple):
    write: Callable[[Any], bytes]
    read: Callable[[bytes, int], tuple[Any, int]]  # the value at an offset, and the offset after it


class DerivedCodec(Codec[Value]):
    def __init__(self, value_type: type[Value], layout: Layout) -> None:
        super().__init__(value_type, layout)
        self._write, self._read = _record(value_type, layout)

    def encode(self, value: Value) -> bytes:
        return self._write(value)

    def decode(self, body: bytes) -> Value:
        try:
            value: Value = self._read(body, 0)[0]
        except (struct.error, ValueError):
            return super().decode(body)  # which says what is wrong with it
        return value


def _derive(layout: Layout) -> _Part:
    if layout is Flag or isinstance(layout, FormatField):
        return _number("?" if layout is Flag else layout.fmtstr)
    if isinstance(layout, StringEncoded):
        return _text(_derive(layout.subcon), layout.encoding)
    if isinstance(layout, Prefixed) and layout.subcon is GreedyBytes:
        return _bytes(_derive(layout.lengthfield))
    if isinstance(layout, FocusedSeq):  # a PrefixedArray
        count, items = (member.subcon.subcon for member in layout.subcons)
        return _array(_derive(count), _derive(items))
    if isinstance(layout, ExprAdapter):  # from `as_tuple`
        blank = {member.name: None for member in layout.subcon.subcons}
        return _record(type(layout._decode(blank, None, "")), layout.subcon)
    raise TypeError(f"no codec can be derived from {layout!r}")


def _number(code: str) -> _Part:
    packer = struct.Struct(code)
    unpack, size = packer.unpack_from, packer.size
    return _Part(packer.pack, lambda body, at: (unpack(body, at)[0], at + size))


def _bytes(length: _Part) -> _Part:
    def read(body: bytes, at: int) -> tuple[bytes, int]:
        size, at = length.read(body, at)
        if at + size > len(body):
            raise ValueError
        return body[at : at + size], at + size

    return _Part(lambda value: length.write(len(value)) + value, read)


def _text(data: _Part, encoding: str) -> _Part:
    def read(body: bytes, at: int) -> tuple[str, int]:
        value, at = data.read(body, at)
        return str(value, encoding), at

    return _Part(lambda value: data.write(value.encode(encoding)), read)


def _array(count: _Part, item: _Part) -> _Part:
    def read(body: bytes, at: int) -> tuple[list[Any], int]:
        size, at = count.read(body, at)
        values = []
        for _ in range(size):
            value, at = item.read(body, at)
            values.append(value)
        return values, at

    return _Part(lambda values: count.write(len(values)) + b"".join(map(item.write, values)), read)


def _record(value_type: type[Value], layout: Layout) -> _Part:
    members = [(value_type._fields.index(each.name), *_derive(each.subcon)) for each in layout.subcons]

    def read(body: bytes, at: int) -> tuple[Value, int]:
        values = [None] * len(members)
        for index, _, read_member in members:
            values[index], at = read_member(body, at)
        return value_type._make(values), at

    return _Part(lambda value: b"".join([write(value[index]) for index, write, _ in members]), read)
