"""The construct layouts as plain descriptions, for making the scapy layer and the Wireshark dissector.

A packet type's body is the Codec or Struct of the same name in any module of `wire`. An integer's values are
named by the IntEnum there whose name ends with the field's.
"""

import importlib
import pkgutil
from collections import defaultdict
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from typing import Any, Final

import construct as c

from pubsub_udp import wire
from pubsub_udp.wire import ack, batch, control, envelope, header
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.layout import Codec, Layout

Expression = Any  # an integer, or a construct expression of earlier fields

FLAGS: Final[dict[str, int]] = {
    name: getattr(header, name)
    for name in ("FROM_LISTENER", "FRAGMENT", "RETRANSMISSION", "SEQUENCED", "SEALED", "TAGGED")
}
_TEXTS: Final = ("publisher", "text", "attributes")  # UTF-8, though their layouts say bytes
_RANDOM_IDS: Final = (
    "ring",
    "log",
    "key",
    "proposer",
    "connection",
    "stream",
    "instance",
    "incarnation",
    "session",
    "broker",
    "epoch",
    "query",
    "origin",
    "links",
)
ENVELOPED: Final = (Kind.PUBLICATION, Kind.GAP)  # between brokers


@dataclass(frozen=True, eq=False)
class Member:
    name: str


@dataclass(frozen=True, eq=False)
class Number(Member):
    code: str  # as in the struct module
    size: int
    value_names: dict[int, str]
    is_optional: bool = False  # earlier releases end the body before it

    @property
    def is_id(self) -> bool:
        return self.name in _RANDOM_IDS


@dataclass(frozen=True, eq=False)
class Octets(Member):
    """With neither a size nor a prefix, all that is left."""

    is_text: bool
    size: Expression = None
    prefix: Number | None = None


@dataclass(frozen=True, eq=False)
class Pieces(Member):
    """Byte strings end to end, whose sizes an earlier member lists."""

    is_text: bool
    sizes: str


@dataclass(frozen=True, eq=False)
class Repeated(Member):
    """With neither a count nor a prefix, as many as are left."""

    item: Member
    count: Expression = None
    prefix: Number | None = None


@dataclass(frozen=True, eq=False)
class Group(Member):
    members: tuple[Member, ...]


@dataclass(frozen=True, eq=False)
class Conditional(Member):
    member: Member
    condition: Expression


def head() -> Group:
    """What a windowed packet has before its body."""
    layout = c.Struct(
        *header.HEADER.subcons,
        *header.EXTENSION.subcons,
        *(field.name / c.If(c.this.flags & header.SEQUENCED, field) for field in header.AGE.subcons),
        *(
            field.name / c.If(c.this.flags & header.FRAGMENT, field)
            for field in header.FRAGMENT_PLACE.subcons
        ),
    )
    return group("head", layout)


def bodies() -> dict[Kind, Group]:
    """Of the types that have one. Types with the same layout share a description."""
    acknowledgement = c.Struct(*ack.ACK_HEAD.subcons, "ranges" / c.Array(c.this.range_count, ack.ACK_RANGE))
    named_otherwise = {
        Kind.ACK: acknowledgement,
        Kind.NAK: acknowledgement,
        Kind.PUBLICATION: batch.BATCH,
        Kind.MESSAGE: c.Struct(*control.OUTCOME_HEAD.subcons, "text" / c.Bytes(c.this.text_length)),
    }
    named = {name: value for name, value in _wire_members() if isinstance(value, Codec | c.Struct)}
    described: dict[int, Group] = {}
    found = {}
    for kind in Kind:
        body = named_otherwise.get(kind, control.REQUEST_CODECS.get(kind, named.get(kind.name)))
        if body is not None:
            layout = body.layout if isinstance(body, Codec) else body
            found[kind] = described.setdefault(id(layout), group(_body_name(kind), layout))
    return found


def _body_name(kind: Kind) -> str:
    """Wireshark has one namespace for bodies and the head's fields."""
    name = kind.name.lower()
    return f"{name}_body" if any(member.name == name for member in head().members) else name


def envelope_tail() -> Group:
    """It ends a record between brokers, and its last field is the size of the marks before it."""
    return group("envelope", envelope.ENVELOPE_TAIL)


def group(name: str, layout: Layout) -> Group:
    return Group(name, tuple(_describe(member.name or "reserved", member) for member in layout.subcons))


def field_named_by(expression: Expression) -> str | None:
    """The field's name, if the expression is no more than a field."""
    return str(expression.__getfield__()) if isinstance(expression, c.expr.Path) else None


def _describe(name: str, layout: Layout) -> Member:
    match layout:
        case c.FormatField():
            return Number(name, layout.fmtstr[1:], layout.length, _value_names(name))
        case _ if layout is c.Flag:
            return Number(name, "B", 1, {0: "no", 1: "yes"})
        case _ if layout is c.GreedyBytes:
            return Octets(name, name in _TEXTS)
        case c.Bytes() if isinstance(layout.length, int | c.expr.ExprMixin):
            return Octets(name, name in _TEXTS, layout.length)
        case c.Bytes():
            return Pieces(name, name in _TEXTS, _summed_field(name, layout.length))
        case c.StringEncoded() if isinstance(octets := _describe(name, layout.subcon), Octets):
            return replace(octets, is_text=True)
        case c.Prefixed() if not layout.includelength:
            return Octets(name, name in _TEXTS, prefix=_prefix(name, layout.lengthfield))
        case c.FocusedSeq() if layout.parsebuildfrom == "items":  # a PrefixedArray
            count, items = layout.subcons
            return Repeated(name, _describe(name, items.subcon.subcon), prefix=_prefix(name, count))
        case c.Array():
            return Repeated(name, _describe(name, layout.subcon), layout.count)
        case c.GreedyRange():
            return Repeated(name, _describe(name, layout.subcon))
        case c.Struct():
            return group(name, layout)
        case c.IfThenElse() if layout.elsesubcon is c.Pass:
            return Conditional(name, _describe(name, layout.thensubcon), layout.condfunc)
        case c.Select():  # an Optional
            member = _describe(name, layout.subcons[0])
            return replace(member, is_optional=True) if isinstance(member, Number) else member
        case c.Renamed() | c.Adapter() | c.Default() | c.Rebuild() | c.Const():
            return _describe(name, layout.subcon)
    raise TypeError(f"the field {name!r} is a {type(layout).__name__}, which {__name__} cannot describe")


def _prefix(name: str, layout: Layout) -> Number:
    number = _describe(f"{name}_prefix", layout)
    assert isinstance(number, Number)
    return number


def _summed_field(name: str, size_of: Any) -> str:
    """A function cannot be translated, but trying it shows which list it sums."""
    sizes = (3, 4)
    asked: defaultdict[str, tuple[int, ...]] = defaultdict(lambda: sizes)

    class Context:
        def __getattr__(self, field: str) -> tuple[int, ...]:
            return asked[field]

    if size_of(Context()) != sum(sizes) or len(asked) != 1:
        raise TypeError(f"the size of the field {name!r} must be a `this` expression, or the sum of a list")
    return next(iter(asked))


def _value_names(field: str) -> dict[int, str]:
    for name, value in _wire_members():
        is_enum = isinstance(value, type) and issubclass(value, IntEnum)
        if is_enum and name.endswith(field.title().replace("_", "")):
            return {member.value: member.name for member in value}
    return {}


@cache
def _wire_members() -> list[tuple[str, Any]]:
    names = [module.name for module in pkgutil.iter_modules(wire.__path__, f"{wire.__name__}.")]
    return [member for name in names for member in vars(importlib.import_module(name)).items()]
