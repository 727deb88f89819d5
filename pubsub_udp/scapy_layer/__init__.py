"""Provides both dialects as scapy layers, made from the construct layouts. See docs/reference/wireshark.md.

Importing this binds them to the default port. Each windowed type with a body has a layer of its name: `Ack`,
`Rts`, `Publication` and so on. A layer of the compact form derives from its like in the long form and has its
fields, so `frame[Windowed]`, `frame[Ack]` and `frame[Publication]` find either.
"""

import struct
from collections.abc import Callable
from typing import Any, Final

from scapy.fields import (
    ByteEnumField,
    Field,
    FieldLenField,
    FieldListField,
    IntField,
    PacketListField,
    StrField,
    XStrField,
    XStrLenField,
)
from scapy.layers.inet import UDP
from scapy.packet import Packet, Raw, bind_bottom_up, bind_top_down

from pubsub_udp import dissection
from pubsub_udp.scapy_layer.fields import fields_of
from pubsub_udp.scapy_layer.varints import VarintField, counts_of
from pubsub_udp.wire import header
from pubsub_udp.wire.batch import BATCH_HEAD, CELL, HAS_DELAYS
from pubsub_udp.wire.control import GAP_HEAD
from pubsub_udp.wire.datagram import PLAIN_HEAD, is_compact, is_windowed
from pubsub_udp.wire.envelope import ENVELOPE_TAIL
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.layout import fields
from pubsub_udp.wire.sealing import READABLE
from pubsub_udp.wire.varint import encode_varint

_LENGTH: Final = fields(header.HEADER, header.EXTENSION)["length"]
_MARKS_LENGTH: Final = fields(ENVELOPE_TAIL)["marks_length"]
_TAIL_SIZE: Final = ENVELOPE_TAIL.sizeof()
_MAX_ITEMS: Final = 1 << 16  # scapy stops at 100 unless it is told otherwise


def _type_field() -> Any:
    return ByteEnumField("type", header.WINDOWED, {kind | header.WINDOWED: kind.name for kind in Kind})


class _Text(StrField):
    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, bytes]:
        text, nul, padding = s.partition(b"\0")
        return nul + padding, text


class Classic(Packet):
    """Dissects a classic datagram. Whatever follows the text is scapy's Padding."""

    name = "pubsub-udp classic"
    fields_desc = [  # noqa: RUF012
        *fields_of(
            dissection.group("classic", header.HEADER),
            ByteEnumField("type", 0, {kind.value: kind.name for kind in Kind if kind <= Kind.MESSAGE}),
        ),
        _Text("text", b""),
    ]

    def extract_padding(self, s: bytes) -> tuple[bytes, bytes]:
        return b"", s

    def mysummary(self) -> str:
        return self.sprintf("Classic %type% topic=%topic% %text%")


class Windowed(Packet):
    """Dissects a windowed packet's head. Its payload is the body, which is Raw for an unsealed fragment."""

    name = "pubsub-udp packet"
    fields_desc = fields_of(dissection.head(), _type_field(), Field("length", None, f"!{_LENGTH.code}"))

    @classmethod
    def dispatch_hook(cls, _pkt: bytes | None = None, *args: Any, **kwargs: Any) -> type[Packet]:
        return Compact if _pkt and is_compact(_pkt) else Windowed

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        packet = bytearray(pkt + pay)
        if self.length is None:
            struct.pack_into(f"!{_LENGTH.code}", packet, _LENGTH.offset, len(packet) - PLAIN_HEAD.size)
        return bytes(packet)

    def extract_padding(self, s: bytes) -> tuple[bytes, bytes]:
        head_size = len(self.original) - len(s)
        size = max(0, PLAIN_HEAD.size + (self.length or 0) - head_size)
        return s[:size], s[size:]

    def guess_payload_class(self, payload: bytes) -> type[Packet]:
        kind, flags = self.type - header.WINDOWED, int(self.flags)
        if flags & header.SEALED:
            readable = _READABLE_STARTS.get(kind)
            # A fragment may end inside the readable start.
            is_whole = kind <= Kind.NAK or len(payload) - _tag_size(self) >= READABLE.get(kind, 0)
            return readable if readable and is_whole and not self.offset else Sealed
        return Raw if flags & header.FRAGMENT else BODIES.get(kind, Raw)


class _CompactHead(Windowed):
    """Holds what the two heads of the compact form share."""

    match_subclass = True

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        if self.length is not None:
            return pkt + pay
        after = self._after_length()
        return pkt[: -len(after) - 1] + encode_varint(len(after) + len(pay)) + after + pay

    def extract_padding(self, s: bytes) -> tuple[bytes, bytes]:
        size = max(0, (self.length or 0) - len(self._after_length()))
        return s[:size], s[size:]

    def _after_length(self) -> bytes:
        after = b""
        for field in self.fields_desc[self.fields_desc.index(self.get_field("length")) + 1 :]:
            after = field.addfield(self, after, self.getfieldval(field.name))
        return after

    def guess_payload_class(self, payload: bytes) -> type[Packet]:
        kind, flags = self.type - header.WINDOWED, int(self.flags)
        if kind <= Kind.NAK:
            return CompactNak if kind else CompactAck
        if flags & header.ABRIDGED:
            return AbridgedHead if flags & header.SEALED else AbridgedPublication
        if flags & header.SEALED and kind in (Kind.CREDIT, Kind.REPAIR):
            return RepairHead if kind == Kind.REPAIR else BODIES[kind]
        return super().guess_payload_class(payload)


class _FromAck(Field[int | None, int]):
    """A compact ACK uses this field of the fixed header. Unless it is given, the ACK's body fills it in."""

    __slots__ = ("value_for",)

    def __init__(self, name: str, value_for: Callable[[Any], int]) -> None:
        super().__init__(name, None, f"!{fields(header.HEADER)[name].code}")
        self.value_for = value_for

    def i2m(self, pkt: Packet | None, x: int | None) -> int:
        if x is None and pkt is not None and isinstance(pkt.payload, CompactAck | CompactNak):
            return self.value_for(pkt.payload)
        return x or 0


class Compact(_CompactHead):
    """Dissects the head of a compact datagram's first packet."""

    name = "pubsub-udp compact packet"
    fields_desc = fields_of(
        dissection.first_head(),
        _type_field(),
        _FromAck("sequence", lambda ack: len(counts_of(ack.ranges))),
        _FromAck("topic", lambda ack: ack.confirmations[0].topic if ack.confirmations else 0),
        VarintField("length", None),
    )


class CompactLater(_CompactHead):
    """Dissects a later packet's head. It also shows the datagram's fields and flags, which it lacks."""

    name = "pubsub-udp later compact packet"
    fields_desc = fields_of(dissection.later_head(), _type_field(), VarintField("length", None))


def _head_of(layer: Any) -> Windowed | None:
    while layer is not None and not isinstance(layer, Windowed):
        layer = layer.underlayer
    return layer


def _tag_size(layer: Packet) -> int:
    """Return how much of the tag the capture shows at the end of this layer's packet."""
    head = _head_of(layer)
    if head is None or isinstance(head, _CompactHead) or not int(head.flags) & header.TAGGED:
        return 0
    cut_off = max(0, PLAIN_HEAD.size + int(head.length or 0) - len(head.original))
    return max(0, header.TAG_SIZE - cut_off)


class Sealed(Packet):
    """Holds the encrypted part of a body. In the long form, a datagram's last packet ends with the tag."""

    fields_desc = [  # noqa: RUF012
        XStrLenField(
            "ciphertext", b"", length_from=lambda part: max(0, len(part.original) - _tag_size(part))
        ),
        XStrField("tag", b""),
    ]


def _sealed_or_raw(self: Packet, payload: bytes) -> type[Packet]:
    head = _head_of(self)
    return Sealed if head is not None and int(head.flags) & header.SEALED else Raw


class PublicationHead(Packet):
    """Dissects the readable start of a sealed PUBLICATION."""

    fields_desc = fields_of(dissection.group("publication", BATCH_HEAD))

    def guess_payload_class(self, payload: bytes) -> type[Packet]:
        head = _head_of(self)
        has_delays = self.options & HAS_DELAYS and len(payload) - _tag_size(self) > self.publisher_length
        return Delays if has_delays and head and head.stamp is not None else _sealed_or_raw(self, payload)


def _name_length(delays: Any) -> int:
    return int(delays.underlayer.publisher_length)


def _readable_delays(delays: Any) -> int:
    """Return how many whole delays the packet has. A fragment may end before the last."""
    size = len(delays.original) - _tag_size(delays) - _name_length(delays)
    return int(min(delays.underlayer.count, size // CELL.sizeof()))


class Delays(Packet):
    """Dissects the encrypted name and the readable delays of a sealed batch, in a datagram with a stamp."""

    fields_desc = [  # noqa: RUF012
        XStrLenField("sealed_publisher", b"", length_from=_name_length),
        FieldListField("delays_us", [], IntField("", 0), count_from=_readable_delays, max_count=_MAX_ITEMS),
    ]
    guess_payload_class = _sealed_or_raw


class AbridgedHead(PublicationHead):
    """Dissects the readable start of a sealed, abridged PUBLICATION."""

    match_subclass = True
    fields_desc = fields_of(dissection.abridged_head())
    guess_payload_class = _sealed_or_raw


class RepairHead(Packet):
    """Dissects the readable start of a sealed REPAIR."""

    fields_desc = fields_of(dissection.repair_head())
    guess_payload_class = _sealed_or_raw


class GapHead(Packet):
    """Dissects the readable start of a sealed GAP."""

    fields_desc = fields_of(dissection.group("gap", GAP_HEAD))
    guess_payload_class = _sealed_or_raw


class Envelope(Packet):
    """Dissects what follows a Publication or a Gap between brokers."""

    fields_desc = [  # noqa: RUF012
        XStrLenField("marks", b"", length_from=lambda envelope: len(envelope.original) - _TAIL_SIZE),
        *fields_of(
            dissection.envelope_tail(),
            FieldLenField("marks_length", None, length_of="marks", fmt=f"!{_MARKS_LENGTH.code}"),
        ),
    ]


def _envelope_or_raw(_: Packet, rest: bytes) -> type[Packet]:
    return Envelope if int.from_bytes(rest[-_MARKS_LENGTH.size :]) == len(rest) - _TAIL_SIZE else Raw


def _next_packet(datagram: Packet, _: list[Any], before: Packet | None, rest: bytes) -> Any:
    """Return what reads the packet at the start of `rest`."""

    def read_later(data: bytes, **_: Any) -> Packet:
        later = CompactLater(data, _parent=before)
        later.parent = datagram
        return later

    is_later = isinstance(before, _CompactHead) and rest and header.COMPACT <= rest[0] < header.WINDOWED
    return read_later if is_later else Windowed


class Datagram(Packet):
    """Holds windowed packets, end to end. They are those of several datagrams if offload has joined them."""

    name = "pubsub-udp datagram"
    fields_desc = [  # noqa: RUF012
        PacketListField("packets", [], next_cls_cb=_next_packet, max_count=_MAX_ITEMS)
    ]

    def mysummary(self) -> str:
        kinds = (one.sprintf("%type%") if isinstance(one, Windowed) else "?" for one in self.packets)
        return f"Datagram {', '.join(kinds)}"


class PubSub(Packet):
    """`PubSub(data)` is a UDP payload as a Classic or a Datagram."""

    @classmethod
    def dispatch_hook(cls, _pkt: bytes | None = None, *args: Any, **kwargs: Any) -> type[Packet]:
        return Datagram if _pkt is None or is_windowed(_pkt) else Classic


def bind_port(port: int) -> None:
    """Make scapy dissect UDP from and to this port as pubsub-udp."""
    bind_bottom_up(UDP, PubSub, sport=port)
    bind_bottom_up(UDP, PubSub, dport=port)


def _body_layer(kind: Kind, body: dissection.Group) -> Any:
    members: dict[str, Any] = {"fields_desc": fields_of(body), "__module__": __name__}
    if kind in dissection.ENVELOPED:
        members["guess_payload_class"] = _envelope_or_raw
    elif kind <= Kind.NAK:
        members["guess_payload_class"] = _sealed_or_raw
    layer: Any = type(kind.name.title().replace("_", ""), (Packet,), members)
    bind_top_down(Windowed, layer, type=kind | header.WINDOWED)
    return layer


BODIES: Final[dict[int, type[Packet]]] = {
    kind: _body_layer(kind, body) for kind, body in dissection.bodies().items()
}
globals().update({layer.__name__: layer for layer in BODIES.values()})
_READABLE_STARTS: Final[dict[int, type[Packet]]] = {
    Kind.ACK: BODIES[Kind.ACK],
    Kind.NAK: BODIES[Kind.NAK],
    Kind.PUBLICATION: PublicationHead,
    Kind.GAP: GapHead,
}


def _compact_layer(name: str, kind: Kind, body: dissection.Group) -> Any:
    members = {"fields_desc": fields_of(body), "match_subclass": True, "__module__": __name__}
    return type(name, (BODIES[kind],), members)


CompactAck: Final[type[Packet]] = _compact_layer("CompactAck", Kind.ACK, dissection.compact_ack())
CompactNak: Final[type[Packet]] = _compact_layer("CompactNak", Kind.NAK, dissection.compact_ack())
AbridgedPublication: Final[type[Packet]] = _compact_layer(
    "AbridgedPublication", Kind.PUBLICATION, dissection.abridged_batch()
)
bind_top_down(
    Windowed,
    AbridgedPublication,
    type=Kind.PUBLICATION | header.WINDOWED,
    flags=header.SEQUENCED | header.ABRIDGED,
)
_ACK_FIELDS: Final[dict[str, Any]] = {field.name: field for field in CompactAck.fields_desc}
Range: Final = _ACK_FIELDS["ranges"].cls
Confirmation: Final = _ACK_FIELDS["confirmations"].cls

bind_port(header.DEFAULT_PORT)
for _layer in (Classic, Windowed, Datagram):
    bind_top_down(UDP, _layer, sport=header.DEFAULT_PORT, dport=header.DEFAULT_PORT)
