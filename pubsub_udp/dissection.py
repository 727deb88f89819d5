"""Describes the construct layouts in plain terms, for making the scapy layer and the Wireshark dissector.

A packet type's body is the Codec or Struct of the same name in any module of `wire`. An integer's values are
named by the IntEnum there whose name ends with the field's.

The compact form is described with the names, values and units of the long one, so that one display filter or
one scapy program serves both.
"""

import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cache
from typing import Any, Final

import construct as c

from pubsub_udp import wire
from pubsub_udp.wire import (
    abridged,
    ack,
    batch,
    compact,
    control,
    copies,
    envelope,
    handshake,
    header,
    repair,
)
from pubsub_udp.wire.codec import Codec
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.layout import Layout

Expression = Any  # an integer, or a construct expression of earlier fields

_SHARED_FLAGS: Final = ("FROM_LISTENER", "FRAGMENT", "RETRANSMISSION", "SEQUENCED", "SEALED")
FLAGS: Final[dict[str, int]] = {name: getattr(header, name) for name in (*_SHARED_FLAGS, "TAGGED", "STAMPED")}
COMPACT_FLAGS: Final[dict[str, int]] = {
    name: getattr(header, name) for name in (*_SHARED_FLAGS, "ACK_LATER", "REDUNDANT", "ABRIDGED")
}
KIND_MASK: Final = header.COMPACT - 1
# Only the first packet of a compact datagram has these flags.
_DATAGRAM_FLAGS: Final = header.FROM_LISTENER | header.SEALED
_BIT_NAMES: Final = {
    "flags": FLAGS,
    "capabilities": {name: int(bit) for name, bit in handshake.Capability.__members__.items()},
}
_TEXTS: Final = ("publisher", "text", "attributes")  # UTF-8, though their layouts say bytes
_SKIPPABLE: Final = ("since_us",)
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

    @property
    def is_id(self) -> bool:
        return self.name in _RANDOM_IDS


@dataclass(frozen=True, eq=False)
class Number(Member):
    code: str  # as in the struct module
    size: int  # it may be less than the code's
    value_names: dict[int, str]
    bit_names: dict[str, int] = field(default_factory=dict)
    is_optional: bool = False  # earlier releases end the body before it
    is_skippable: bool = False  # Shorter fields may follow without it.


@dataclass(frozen=True, eq=False)
class Varint(Member):
    pass


@dataclass(frozen=True, eq=False)
class Converted(Member):
    """Describes an integer that is shown otherwise than it is sent. Each expression has its input by name."""

    number: Member
    shown: Expression
    sent: Expression


@dataclass(frozen=True, eq=False)
class Implied(Member):
    """Describes an integer that takes no bytes, since other fields give its value."""

    value: Expression


@dataclass(frozen=True, eq=False)
class ImpliedSizes(Member):
    """Describes a list of one size that takes no bytes: the rest of the packet, less the sizes in `less`."""

    less: str


@dataclass(frozen=True, eq=False)
class Octets(Member):
    """Describes a byte string. With neither a size nor a prefix, it takes all that is left."""

    is_text: bool
    size: Expression = None
    prefix: Number | None = None


@dataclass(frozen=True, eq=False)
class Pieces(Member):
    """Describes byte strings that lie end to end, and whose sizes an earlier member lists."""

    is_text: bool
    sizes: str


@dataclass(frozen=True, eq=False)
class Repeated(Member):
    """Describes a list. With neither a count nor a prefix, it has as many items as are left."""

    item: Member
    count: Expression = None
    prefix: Number | None = None


@dataclass(frozen=True, eq=False)
class Ranges(Repeated):
    """Describes pairs of varints. `count` counts the varints, and if it is odd the last pair ends with 0."""


@dataclass(frozen=True, eq=False)
class Confirmations(Repeated):
    """Describes pairs of varints. The very first is not here: it is the head's topic, unless that is 0."""


@dataclass(frozen=True, eq=False)
class Group(Member):
    members: tuple[Member, ...]


@dataclass(frozen=True, eq=False)
class Conditional(Member):
    member: Member
    condition: Expression
    otherwise: Member | None = None


def head() -> Group:
    """Describe what a packet in the long form has before its body."""
    stamped = header.FRAGMENT | header.STAMPED
    optional = [
        (header.AGE, c.this.flags & header.SEQUENCED),
        (header.FRAGMENT_POSITION, c.this.flags & header.FRAGMENT),
        (header.STAMP, c.this.flags & stamped == stamped),
    ]
    layout = c.Struct(
        *header.HEADER.subcons,
        *header.EXTENSION.subcons,
        *(each.name / c.If(condition, each) for part, condition in optional for each in part.subcons),
    )
    return group("head", layout)


def first_head() -> Group:
    """Describe what the first packet of a compact datagram has before its body."""
    return _compact_head(compact.FIRST_HEAD, compact.FIRST_TYPE)


def later_head() -> Group:
    """Describe the head of a later packet, which takes the datagram's fields from the packet before."""
    described = _compact_head(compact.LATER_HEAD, header.COMPACT)
    own, shared = c.this.flags, c.this._.flags & _DATAGRAM_FLAGS
    flags = Converted("flags", _member(described, "flags"), own | shared, own & ~_DATAGRAM_FLAGS)
    inherited = [Implied(name, c.this._[name]) for name in ("connection", "stamp", "number")]
    return _with(described, flags=[flags], topic=[_member(described, "topic"), *inherited])


def _compact_head(start: Layout, form: int) -> Group:
    described = group("head", c.Struct(*start.subcons, *compact.COMPACT_EXTENSION.subcons))
    kind, age = c.this.type & KIND_MASK, _member(described, "age")
    return _with(
        described,
        type=[Converted("type", _member(described, "type"), kind | header.WINDOWED, kind | form)],
        flags=[replace(_member(described, "flags"), bit_names=COMPACT_FLAGS)],
        sequence_high=[_or_implied(described, "sequence_high", 0)],
        age=[Conditional("age_us", _microseconds("age_us"), age.condition)],
    )


def compact_ack() -> Group:
    described = group("ack", ack.COMPACT_ACK)
    counts, others = _member(described, "counts").count, c.this.largest - c.this.received
    pair = Group("ranges", tuple(Varint(each.name) for each in ack.ACK_RANGE.subcons))
    return _with(
        described,
        missing=[Converted("received", Varint("received"), others, others)],
        held=[_microseconds("held_us")],
        counts=[Implied("range_count", (counts + 1) // 2), Ranges("ranges", pair, counts)],
        confirmed=[],
        confirmations=[Confirmations("confirmations", _member(described, "confirmations").item)],
    )


def abridged_head() -> Group:
    """Describe the part of an abridged batch that stays readable when it is sealed."""
    return _with_batch_head(group("publication", abridged.ABRIDGED_HEAD))


def abridged_batch() -> Group:
    described, whole = group("publication", abridged.ABRIDGED_BATCH), group("publication", batch.BATCH)

    def sizes(of: str, otherwise: Member | None = None) -> list[Member]:
        name, condition = f"{of}_sizes", _member(described, f"{of}_size").condition
        return [Conditional(name, Repeated(name, Varint(name), 1), condition, otherwise)]

    return _with(
        _with_batch_head(described),
        attribute_size=sizes("attribute"),
        payload_size=sizes("payload", ImpliedSizes("payload_sizes", "attribute_sizes")),
        attributes=[_member(whole, "attributes")],
        payload=[_member(whole, "payloads")],
        # The bit of `dropped` means another thing here, and no batch with that field is abridged.
        rest=[_member(whole, "ttl_us"), _member(whole, "recipient")],
    )


def _with_batch_head(described: Group) -> Group:
    return _with(
        described,
        binding=[_or_implied(described, "binding", 0)],
        previous=[Implied("count", 1), _or_implied(described, "previous", c.this.first - 1)],
    )


def repair_head() -> Group:
    """Describe the part of a REPAIR that stays readable when it is sealed."""
    return _with(group("repair", repair.REPAIR), symbol=[])


def _member(described: Group, name: str) -> Any:
    return next(member for member in described.members if member.name == name)


def _with(described: Group, **replacements: Sequence[Member]) -> Group:
    """Return the group with these members in place of those that are named."""
    assert replacements.keys() <= {member.name for member in described.members}
    members = (new for old in described.members for new in replacements.get(old.name, [old]))
    return Group(described.name, tuple(members))


def _or_implied(described: Group, name: str, value: Expression) -> Member:
    conditional: Conditional = _member(described, name)
    return replace(conditional, otherwise=Implied(name, value))


def _microseconds(name: str) -> Member:
    value = c.this[name]
    return Converted(name, Varint(name), value * compact.TIME_UNIT_US, value // compact.TIME_UNIT_US)


def bodies() -> dict[Kind, Group]:
    """Describe the body of each type that has one. Types with the same layout share a description."""
    acknowledgement = c.Struct(*ack.ACK_HEAD.subcons, "ranges" / c.Array(c.this.range_count, ack.ACK_RANGE))
    named_otherwise = {
        Kind.ACK: acknowledgement,
        Kind.NAK: acknowledgement,
        Kind.PUBLICATION: batch.BATCH,
        Kind.MESSAGE: _shown_as_text(control.OUTCOME.layout, "body", "text_length"),
        Kind.COPY: _shown_as_text(copies.COPY.layout, "topic", "topic_length"),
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


def _shown_as_text(layout: Layout, name: str, length_name: str) -> Layout:
    """Return the layout with one prefixed field split into the two that users see: its length, and `text`."""
    members = list(layout.subcons)
    position = [member.name for member in members].index(name)
    prefixed = members[position]
    while not isinstance(prefixed, c.Prefixed):
        prefixed = prefixed.subcon
    members[position : position + 1] = (
        length_name / prefixed.lengthfield,
        "text" / c.Bytes(c.this[length_name]),
    )
    return c.Struct(*members)


def _body_name(kind: Kind) -> str:
    """Return a name that no field of the head has, because Wireshark has one namespace for both."""
    name = kind.name.lower()
    return f"{name}_body" if any(member.name == name for member in head().members) else name


def envelope_tail() -> Group:
    """Describe the end of a record between brokers. Its last field is the size of the marks before it."""
    return group("envelope", envelope.ENVELOPE_TAIL)


def group(name: str, layout: Layout) -> Group:
    return Group(name, tuple(_describe(member.name or "reserved", member) for member in layout.subcons))


def field_named_by(expression: Expression) -> str | None:
    """Return the field's name if the expression is no more than a field, or else None."""
    return str(expression.__getfield__()) if isinstance(expression, c.expr.Path) else None


def _describe(name: str, layout: Layout) -> Member:
    match layout:
        case c.FormatField():
            return Number(
                name, layout.fmtstr[1:], layout.length, _value_names(name), _BIT_NAMES.get(name, {})
            )
        case c.BytesInteger() if not layout.signed:
            return Number(name, "Q" if layout.length > 4 else "I", layout.length, {})
        case _ if layout is c.VarInt:
            return Varint(name)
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
            if not isinstance(member, Number):
                return member
            return replace(member, is_optional=True, is_skippable=name in _SKIPPABLE)
        case c.Renamed() | c.Adapter() | c.Default() | c.Rebuild() | c.Const():
            return _describe(name, layout.subcon)
    raise TypeError(f"the field {name!r} is a {type(layout).__name__}, which {__name__} cannot describe")


def _prefix(name: str, layout: Layout) -> Number:
    number = _describe(f"{name}_prefix", layout)
    if not isinstance(number, Number):
        raise TypeError(f"the prefix of the field {name!r} must have a fixed size")
    return number


def _summed_field(name: str, size_of: Any) -> str:
    """Return the name of the list that a size function sums. It cannot be translated, so it is tried out."""
    sizes = (3, 4)
    asked: defaultdict[str, tuple[int, ...]] = defaultdict(lambda: sizes)

    class Context:
        def __getattr__(self, attribute: str) -> tuple[int, ...]:
            return asked[attribute]

    if size_of(Context()) != sum(sizes) or len(asked) != 1:
        raise TypeError(f"the size of the field {name!r} must be a `this` expression, or the sum of a list")
    return next(iter(asked))


def _value_names(field_name: str) -> dict[int, str]:
    for name, value in _wire_members():
        is_enum = isinstance(value, type) and issubclass(value, IntEnum)
        if is_enum and name.endswith(field_name.title().replace("_", "")):
            return {member.value: member.name for member in value}
    return {}


@cache
def _wire_members() -> list[tuple[str, Any]]:
    names = [module.name for module in pkgutil.iter_modules(wire.__path__, f"{wire.__name__}.")]
    return [member for name in names for member in vars(importlib.import_module(name)).items()]
