"""scapy fields for the members of a layout."""

from collections.abc import Callable, Iterator
from typing import Any

from scapy import fields as scapy
from scapy.packet import Packet

from pubsub_udp import dissection
from pubsub_udp.dissection import Conditional, Expression, Group, Member, Number, Octets, Pieces, Repeated

Field = Any  # scapy's fields have no common type that says more


def fields_of(group: Group) -> list[Field]:
    return [field for member in group.members for field in _fields(member, group)]


def _field_name(name: str) -> str:
    """Every scapy packet has some attributes already, such as `name`."""
    return f"{name}_" if hasattr(Packet, name) else name


def _fields(member: Member, group: Group) -> Iterator[Field]:
    name = _field_name(member.name)
    match member:
        case Number():
            yield _measure(member, group) or _number(member)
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
        case Repeated():
            yield from _repeated(member, group)
        case Group():
            yield scapy.PacketField(name, (part := _part(member))(), part)
        case Conditional():
            holds = _evaluator(member.condition)
            for field in _fields(member.member, group):
                yield scapy.ConditionalField(field, lambda packet: bool(holds(packet)))


def _number(number: Number) -> Field:
    name, code = _field_name(number.name), f"!{number.code}"
    if number.is_optional:
        return _OptionalNumber(name, None, code)
    if number.value_names:
        return scapy.EnumField(name, 0, number.value_names, code)
    return (_Id if number.is_id else scapy.Field)(name, 0, code)


def _measure(number: Number, group: Group) -> Field | None:
    """A number that is another member's size or count is filled in when the packet is built."""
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
    (item,) = _fields(member.item, Group(name, ()))
    if pieces := _pieces_sized_by(member, group):
        yield _Sizes(name, item, _field_name(pieces.name), count_from=count_from, max_count=most)
    else:
        yield scapy.FieldListField(name, [], item, count_from=count_from, max_count=most)


def _pieces_sized_by(sizes: Repeated, group: Group) -> Pieces | None:
    return next((one for one in group.members if isinstance(one, Pieces) and one.sizes == sizes.name), None)


def _part(group: Group) -> Any:
    return type(group.name.title(), (_Part,), {"fields_desc": fields_of(group)})


def _evaluator(expression: Expression) -> Callable[[Packet], int]:
    return lambda packet: int(expression(_Values(packet)) if callable(expression) else expression)


class _Values:
    """A packet, as a construct expression wants to see it."""

    def __init__(self, packet: Packet) -> None:
        self._packet = packet

    def __getitem__(self, name: str) -> int:
        return int(self._packet.getfieldval(_field_name(name)) or 0)


class _Part(Packet):
    def extract_padding(self, s: bytes) -> tuple[bytes, bytes]:
        return b"", s


class _Id(scapy.Field[int, int]):
    def i2repr(self, pkt: Packet | None, x: int) -> str:
        return f"{x:016x}"


class _OptionalNumber(scapy.Field[int | None, int | None]):
    """A number at the end of a body, which is None where the body ends before it."""

    def addfield(self, pkt: Packet, s: bytes, val: int | None) -> bytes:
        return s if val is None else super().addfield(pkt, s, val)

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, int | None]:
        return super().getfield(pkt, s) if s else (s, None)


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
    """Unless they are given, the sizes of the pieces."""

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
