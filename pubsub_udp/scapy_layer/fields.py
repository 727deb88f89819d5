"""Makes scapy fields for the members of a layout."""

import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from scapy import fields as scapy
from scapy.packet import Packet

from pubsub_udp import dissection
from pubsub_udp.dissection import (
    Conditional,
    Confirmations,
    Converted,
    Expression,
    Group,
    Implied,
    ImpliedSizes,
    Member,
    Number,
    Octets,
    Pieces,
    Ranges,
    Repeated,
    Varint,
)
from pubsub_udp.scapy_layer.varints import ConfirmationsField, RangesField, VarintField

Field = Any  # scapy's fields have no common type that says more


def fields_of(group: Group, *given: Field) -> list[Field]:
    """Return the group's fields. Those that are `given` stand for the integers of their names."""
    by_name = {field.name: field for field in given}
    return [field for member in group.members for field in _fields(member, group, by_name)]


def _field_name(name: str) -> str:
    """Add an underscore to a name that every scapy packet already has as an attribute, such as `name`."""
    return f"{name}_" if hasattr(Packet, name) else name


def _fields(member: Member, group: Group, given: Mapping[str, Field]) -> Iterator[Field]:
    name = _field_name(member.name)
    match member:
        case Number() | Varint() if name in given:
            yield given[name]
        case Number():
            yield _measure(member, group) or _number(member)
        case Varint():
            yield VarintField(name, 0)
        case Converted():
            (field,) = _fields(member.number, group, given)
            yield _Converted(field, member)
        case Implied() | ImpliedSizes():
            yield _Implied(member)
        case Octets(prefix=Number() as prefix):
            yield _PrefixedOctets(name, _number(prefix))
        case Octets(size=None):
            yield scapy.StrField(name, b"")
        case Octets(size=int(size)):
            yield scapy.XStrFixedLenField(name, bytes(size), size)
        case Octets():
            yield scapy.StrLenField(name, b"", length_from=_evaluator(member.size))
        case Pieces():
            yield _Pieces(name, _field_name(member.sizes))
        case Ranges(item=Group() as pair):
            yield RangesField(name, [], _part(pair))
        case Confirmations(item=Group() as pair):
            yield ConfirmationsField(name, [], _part(pair))
        case Repeated():
            yield from _repeated(member, group)
        case Group():
            yield scapy.PacketField(name, (part := _part(member))(), part)
        case Conditional():
            holds = _evaluator(member.condition)
            (field,) = _fields(member.member, group, given)
            if member.otherwise:
                yield _Either(field, holds, *_fields(member.otherwise, group, given))
            else:
                yield scapy.ConditionalField(field, lambda packet: bool(holds(packet)))


def _number(number: Number) -> Field:
    name, code = _field_name(number.name), f"!{number.code}"
    if number.is_optional:
        return (_SkippableNumber if number.is_skippable else _OptionalNumber)(
            name, None, number.value_names, code
        )
    if number.bit_names:
        return scapy.FlagsField(
            name, 0, 8 * number.size, {bit: each for each, bit in number.bit_names.items()}
        )
    if number.size < struct.calcsize(code):
        return (_NarrowId if number.is_id else scapy.NBytesField)(name, 0, number.size)
    if number.value_names:
        return scapy.EnumField(name, 0, number.value_names, code)
    return (_Id if number.is_id else scapy.Field)(name, 0, code)


def _measure(number: Number, group: Group) -> Field | None:
    """Return a field that fills itself in, if the number is another member's size or count."""
    name, code = _field_name(number.name), f"!{number.code}"
    for other in group.members:
        if isinstance(other, Octets) and dissection.field_named_by(other.size) == number.name:
            return scapy.FieldLenField(name, None, length_of=_field_name(other.name), fmt=code)
        if isinstance(other, Repeated) and dissection.field_named_by(other.count) == number.name:
            counted = _pieces_sized_by(other, group) or other
            return scapy.FieldLenField(name, None, count_of=_field_name(counted.name), fmt=code)
    return None


def _repeated(member: Repeated, group: Group) -> Iterator[Field]:
    name = _field_name(member.name)
    count_from = None if member.count is None else _evaluator(member.count)
    if prefix := member.prefix:
        yield scapy.FieldLenField(prefix.name, None, count_of=name, fmt=f"!{prefix.code}")
        count_from = _evaluator(lambda values: values[prefix.name])
    most = 1 << 16  # scapy stops at 100 items unless it is told otherwise
    if isinstance(member.item, Group):
        yield scapy.PacketListField(name, [], _part(member.item), count_from=count_from, max_count=most)
        return
    (item,) = _fields(member.item, Group(name, ()), {})
    if pieces := _pieces_sized_by(member, group):
        yield _Sizes(name, item, _field_name(pieces.name), count_from=count_from, max_count=most)
    else:
        yield scapy.FieldListField(name, [], item, count_from=count_from, max_count=most)


def _pieces_sized_by(sizes: Repeated, group: Group) -> Pieces | None:
    return next((one for one in group.members if isinstance(one, Pieces) and one.sizes == sizes.name), None)


def _part(group: Group) -> Any:
    return type(group.name.title(), (_Part,), {"fields_desc": fields_of(group)})


def _evaluator(expression: Expression) -> Callable[[Packet], int]:
    return lambda packet: _evaluate(expression, packet)


def _evaluate(expression: Expression, packet: Packet, **given: int) -> int:
    return int(expression(_Values(packet, given)) if callable(expression) else expression)


class _Values:
    """Shows a packet as a construct expression wants it. `_` is the layer below it, or else its parent."""

    def __init__(self, packet: Packet | None, given: Mapping[str, int]) -> None:
        self._packet = packet
        self._given = given

    def __getitem__(self, name: str) -> "int | _Values":
        if name in self._given or self._packet is None:
            return self._given.get(name, 0)
        if name == "_":
            return _Values(self._packet.underlayer or self._packet.parent, {})
        return int(self._packet.getfieldval(_field_name(name)) or 0)


class _Part(Packet):
    def extract_padding(self, s: bytes) -> tuple[bytes, bytes]:
        return b"", s


class _Id(scapy.Field[int, int]):
    def i2repr(self, pkt: Packet | None, x: int) -> str:
        return f"{x:016x}"


class _NarrowId(scapy.NBytesField):
    def i2repr(self, pkt: Packet | None, x: int) -> str:
        return f"{x:016x}"


class _Implied(scapy.Field[Any, Any]):
    """This field is worked out when a packet is read, and adds no bytes when one is built."""

    __slots__ = ("member",)

    def __init__(self, member: Implied | ImpliedSizes) -> None:
        super().__init__(_field_name(member.name), None)
        self.member = member

    def addfield(self, pkt: Packet, s: bytes, val: Any) -> bytes:
        return s

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, Any]:
        if isinstance(self.member, Implied):
            return s, _evaluate(self.member.value, pkt)
        return s, [max(0, len(s) - sum(getattr(pkt, self.member.less) or ()))]

    def i2repr(self, pkt: Packet | None, x: Any) -> str:
        return f"{x:016x}" if x is not None and self.member.is_id else repr(x)


class _Wrapper(scapy.ConditionalField):
    """Wraps another field. ConditionalField is the only public class of scapy's that passes calls on."""

    def __init__(self, inner: Field) -> None:
        super().__init__(inner, lambda _: True)


class _Converted(_Wrapper):
    def __init__(self, inner: Field, member: Converted) -> None:
        super().__init__(inner)
        self._member = member

    def addfield(self, pkt: Packet, s: bytes, val: Any) -> bytes:
        return super().addfield(pkt, s, _evaluate(self._member.sent, pkt, **{self._member.name: int(val)}))

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, Any]:
        s, sent = super().getfield(pkt, s)
        return s, self.any2i(pkt, _evaluate(self._member.shown, pkt, **{self._member.name: int(sent)}))


class _Either(_Wrapper):
    """This field is sent if the condition holds, and is implied otherwise."""

    def __init__(self, inner: Field, is_sent: Callable[[Packet], int], implied: Field) -> None:
        super().__init__(inner)
        self._is_sent = is_sent
        self._implied = implied

    def addfield(self, pkt: Packet, s: bytes, val: Any) -> bytes:
        return super().addfield(pkt, s, val) if self._is_sent(pkt) else s

    def getfield(self, pkt: Packet, s: bytes) -> Any:
        return (self.fld if self._is_sent(pkt) else self._implied).getfield(pkt, s)


class _OptionalNumber(scapy.EnumField[Any]):
    """This number is at the end of a body, and is None where the body ends before it."""

    def addfield(self, pkt: Packet, s: bytes, val: Any) -> bytes:
        names = [field.name for field in pkt.fields_desc]
        is_left_out = all(pkt.getfieldval(name) is None for name in names[names.index(self.name) :])
        return s if is_left_out else super().addfield(pkt, s, val or 0)

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, Any]:
        return super().getfield(pkt, s) if s else (s, None)


class _SkippableNumber(scapy.EnumField[Any]):
    """This number is None where too few bytes are left for it. They belong to the fields after it."""

    def addfield(self, pkt: Packet, s: bytes, val: Any) -> bytes:
        return s if val is None else super().addfield(pkt, s, val)

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, Any]:
        return super().getfield(pkt, s) if len(s) >= self.sz else (s, None)


class _PrefixedOctets(scapy.StrField):
    __slots__ = ("prefix",)

    def __init__(self, name: str, prefix: Field) -> None:
        super().__init__(name, b"")
        self.prefix = prefix

    def addfield(self, pkt: Packet, s: bytes, val: bytes | None) -> bytes:
        octets = self.i2m(pkt, val)
        return bytes(self.prefix.addfield(pkt, s, len(octets))) + octets

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, bytes]:
        s, size = self.prefix.getfield(pkt, s)
        return s[size:], s[:size]


class _Sizes(scapy.FieldListField):
    """This list is filled in with the sizes of the pieces, unless it is given."""

    __slots__ = ("pieces",)

    def __init__(self, name: str, item: Field, pieces: str, **options: Any) -> None:
        super().__init__(name, [], item, **options)
        self.pieces = pieces

    def addfield(self, pkt: Packet, s: bytes, val: list[Any] | None = None) -> bytes:
        return super().addfield(pkt, s, val or [len(piece) for piece in pkt.getfieldval(self.pieces)])


class _Pieces(scapy.FieldListField):
    __slots__ = ("sizes",)

    def __init__(self, name: str, sizes: str) -> None:
        super().__init__(name, [], scapy.StrField(name, b""))
        self.sizes = sizes

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, list[bytes]]:
        pieces, start = [], 0
        for size in getattr(pkt, self.sizes) or ():
            pieces.append(s[start : start + size])
            start += size
        return s[start:], pieces
