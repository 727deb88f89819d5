"""Generates an encoder and a decoder from a construct layout.

Construct interprets a layout anew for each body, which is too slow. So a `Codec` walks its layout once and
writes two Python functions, as `dataclasses` does for `__init__`. Each run of fixed-size fields becomes one
call of the struct module. For `Struct("code" / Int8ub, "text" / NAME)` the decoder is in effect:

    code, size = unpack_from(body, 0)
    if 2 + size > len(body): raise ValueError
    return Close(code, body[2 : 2 + size].decode())

The functions are generated at their first use, so that a short-lived command pays only for those it needs.
Their source comes from the layout alone, and never from received bytes. They must give exactly the bytes and
the values that construct gives, and refuse the same bodies; `tests/wire/test_codec.py` checks every codec.
"""

import struct
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from construct import (
    Bytes,
    ConstructError,
    FocusedSeq,
    GreedyBytes,
    Pass,
    Prefixed,
    Select,
    StringEncoded,
    VarInt,
)

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.layout import Layout, format_code
from pubsub_udp.wire.varint import decode_varint, encode_varint

Value = TypeVar("Value")


class Codec(Generic[Value]):
    """Converts between a value and the bytes of its layout, which is a Struct.

    The value is a named tuple with the layout's field names, in any order. With any other `value_type`, it is
    the layout's only field, or a plain tuple of its fields. `decode` ignores bytes after the last field, and
    raises MalformedPacket for a bad body. The error's text comes from `explain`, or else from construct.
    """

    def __init__(
        self, value_type: type[Value], layout: Layout, explain: Callable[[bytes], str] | None = None
    ) -> None:
        self.value_type = value_type
        self.layout = layout
        self._explain = explain or self._ask_construct
        # The generated functions replace these two, so that a call costs no method in between.
        self.encode: Callable[[Value], bytes] = self._generate_and_encode
        self.decode: Callable[[bytes], Value] = self._generate_and_decode

    def _generate_and_encode(self, value: Value) -> bytes:
        if self.encode == self._generate_and_encode:  # a caller may have kept this method
            writer = _EncoderWriter()
            writer.write_struct(self.value_type, self.layout, "value")
            self.encode = writer.finish()
        return self.encode(value)

    def _generate_and_decode(self, body: bytes) -> Value:
        if self.decode == self._generate_and_decode:
            writer = _DecoderWriter()
            self.decode = writer.finish(writer.read_struct(self.value_type, self.layout), self._refuse)
        return self.decode(body)

    def _refuse(self, body: bytes) -> NoReturn:
        raise MalformedPacket(self._explain(body)) from None

    def _ask_construct(self, body: bytes) -> str:
        try:
            self.layout.parse(body)
        except (ConstructError, UnicodeDecodeError) as error:
            return f"bad {self.value_type.__name__} body: {' '.join(str(error).split())}"
        raise AssertionError("the generated decoder refuses a body that construct accepts")


class _Function:
    """Collects the lines of one generated function, and the objects that they refer to."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._globals: dict[str, Any] = {}
        self._variables = 0

    def variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def constant(self, value: object) -> str:
        name = f"c{len(self._globals)}"
        self._globals[name] = value
        return name

    def compile(self, parameter: str) -> Any:
        exec("\n    ".join([f"def generated({parameter}):", *self.lines]), self._globals)
        return self._globals["generated"]


class _DecoderWriter:
    """Writes a decoder, in which `at` is the position in `body`. Each `read` returns an expression."""

    def __init__(self) -> None:
        self._function = _Function()
        self._function.lines += "at = 0", "try:"
        self._depth = 1
        self._run: dict[str, str] = {}  # the fixed-size fields that are still to unpack: codes by variable

    def finish(self, result: str, refuse: Callable[[bytes], NoReturn]) -> Any:
        self._emit(f"return {result}")
        constant = self._function.constant
        self._function.lines.append(
            f"except {constant((struct.error, ValueError, IndexError))}: {constant(refuse)}(body)"
        )
        return self._function.compile("body")

    def read_struct(self, value_type: Any, layout: Layout) -> str:
        values = {member.name: self._read(member.subcon) for member in layout.subcons}
        if not hasattr(value_type, "_fields"):
            return f"({', '.join(values.values())})"
        in_order, constant = ", ".join(values[name] for name in value_type._fields), self._function.constant
        return f"{constant(tuple.__new__)}({constant(value_type)}, ({in_order},))"

    def _read(self, layout: Layout) -> str:
        value = self._function.variable()
        if code := format_code(layout):
            self._run[value] = code
        elif isinstance(layout, Bytes) and isinstance(layout.length, int):
            self._run[value] = f"{layout.length}s"
        elif layout is Pass:
            return "None"
        elif layout is VarInt:
            self._emit(f"{value}, at = {self._function.constant(decode_varint)}(body, at)")
        elif layout is GreedyBytes:
            self._emit(f"{value} = body[at:]", "at = len(body)")
        elif isinstance(layout, Prefixed) and layout.subcon is GreedyBytes and not layout.includelength:
            self._emit(f"end = at + {self._read(layout.lengthfield)}", "if end > len(body): raise ValueError")
            self._emit(f"{value} = body[at:end]", "at = end")
        elif isinstance(layout, StringEncoded):
            return f"{self._read(layout.subcon)}.decode({layout.encoding!r})"
        elif isinstance(layout, FocusedSeq):
            count, item = _parts_of_array(layout)
            self._emit(f"{value} = []", f"for _ in range({self._read(count)}):")
            self._depth += 1
            self._emit(f"{value}.append({self._read(item)})")
            self._depth -= 1
        elif optional := _optional_number(layout):
            self._emit(f"{value} = None", f"if at + {optional.size} <= len(body):")
            self._depth += 1
            self._emit(f"{value} = {self._read(layout.subcons[0])}")
            self._depth -= 1
        elif hasattr(layout, "value_type"):
            return self.read_struct(layout.value_type, layout.subcon)
        elif hasattr(layout, "conversions"):
            return f"{self._function.constant(layout.conversions[0])}({self._read(layout.subcon)})"
        else:
            raise TypeError(f"no codec can be generated for {layout!r}")
        return value

    def _emit(self, *lines: str) -> None:
        """Add lines, after those that unpack the run of fixed-size fields before them."""
        if self._run:
            run = struct.Struct(">" + "".join(self._run.values()))
            unpack = f"{', '.join(self._run)}, = {self._function.constant(run.unpack_from)}(body, at)"
            lines, self._run = (unpack, f"at += {run.size}", *lines), {}
        self._function.lines += ["    " * self._depth + line for line in lines]


class _EncoderWriter:
    """Writes an encoder, which takes its `value` apart and then joins the parts of the body."""

    def __init__(self) -> None:
        self._function = _Function()
        self._parts: list[str] = []  # expressions that give bytes
        self._run: list[tuple[str, str]] = []  # the fixed-size fields still to pack, with their codes

    def finish(self) -> Any:
        self._end_run()
        parts = self._parts
        joined = " + ".join(parts) if len(parts) <= 2 else f"b''.join(({', '.join(parts)}))"
        self._function.lines.append(f"return {joined}")
        return self._function.compile("value")

    def write_struct(self, value_type: Any, layout: Layout, value: str) -> None:
        variables = {member.name: self._function.variable() for member in layout.subcons}
        if hasattr(value_type, "_fields"):
            # Indexing is quicker than unpacking, which has a fast path only for a plain tuple.
            self._function.lines += [
                f"{variables[name]} = {value}[{index}]" for index, name in enumerate(value_type._fields)
            ]
        else:
            self._function.lines.append(f"{', '.join(variables.values())} = {value}")
        for member in layout.subcons:
            self.write(member.subcon, variables[member.name])

    def write(self, layout: Layout, value: str) -> None:
        constant = self._function.constant
        if code := format_code(layout):
            self._run.append((value, code))
        elif isinstance(layout, Bytes) and isinstance(layout.length, int):
            self._function.lines.append(f"if len({value}) != {layout.length}: raise ValueError('wrong size')")
            self._run.append((value, f"{layout.length}s"))
        elif layout is VarInt:
            self._add_part(f"{constant(encode_varint)}({value})")
        elif layout is GreedyBytes:
            self._add_part(value)
        elif isinstance(layout, Prefixed) and layout.subcon is GreedyBytes and not layout.includelength:
            self.write(layout.lengthfield, f"len({value})")
            self._add_part(value)
        elif isinstance(layout, StringEncoded):
            self.write(layout.subcon, self._assign(f"{value}.encode({layout.encoding!r})"))
        elif isinstance(layout, FocusedSeq):
            count, item = _parts_of_array(layout)
            item_writer = _EncoderWriter()
            item_writer.write(item, "value")
            self.write(count, f"len({value})")
            self._add_part(f"b''.join(map({constant(item_writer.finish())}, {value}))")
        elif optional := _optional_number(layout):
            self._add_part(f"{constant(_pack_optional)}({constant(optional)}, {value})")
        elif hasattr(layout, "value_type"):
            self.write_struct(layout.value_type, layout.subcon, value)
        elif hasattr(layout, "conversions"):
            self.write(layout.subcon, self._assign(f"{constant(layout.conversions[1])}({value})"))
        elif layout is not Pass:
            raise TypeError(f"no codec can be generated for {layout!r}")

    def _assign(self, expression: str) -> str:
        variable = self._function.variable()
        self._function.lines.append(f"{variable} = {expression}")
        return variable

    def _add_part(self, expression: str) -> None:
        self._end_run()
        self._parts.append(expression)

    def _end_run(self) -> None:
        if self._run:
            values, codes = zip(*self._run, strict=True)
            pack = self._function.constant(struct.Struct(">" + "".join(codes)).pack)
            self._parts.append(f"{pack}({', '.join(values)})")
            self._run = []


def _parts_of_array(layout: Layout) -> tuple[Layout, Layout]:
    """Return the layouts of a PrefixedArray's count and of one item."""
    count, items = layout.subcons
    return count.subcon.subcon, items.subcon.subcon


def _optional_number(layout: Layout) -> struct.Struct | None:
    """Return the struct of the number in an Optional, or None for any other layout."""
    is_optional = isinstance(layout, Select) and layout.subcons[1:] == [Pass]
    code = format_code(layout.subcons[0]) if is_optional else None
    return struct.Struct(f">{code}") if code else None


def _pack_optional(number: struct.Struct, value: object) -> bytes:
    """Leave out None, and as construct does, any other value that does not fit."""
    try:
        return number.pack(value)
    except struct.error:
        return b""
