"""Both dialects as scapy layers, made from the construct layouts. See docs/wireshark.md.

Importing this binds them to the default port. Each windowed type with a body has a layer of its name: `Ack`,
`Rts`, `Publication` and so on.
"""

import struct
from typing import Any, Final

from scapy.fields import (
    ByteEnumField,
    Field,
    FieldLenField,
    FlagsField,
    PacketListField,
    StrField,
    XStrField,
    XStrLenField,
)
from scapy.layers.inet import UDP
from scapy.packet import Packet, Raw, bind_bottom_up, bind_top_down

from pubsub_udp import dissection
from pubsub_udp.scapy_layer.fields import fields_of
from pubsub_udp.wire import header
from pubsub_udp.wire.batch import BATCH_HEAD
from pubsub_udp.wire.control import GAP_HEAD
from pubsub_udp.wire.datagram import PLAIN_HEAD, is_windowed
from pubsub_udp.wire.envelope import ENVELOPE_TAIL
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.layout import fields
from pubsub_udp.wire.sealing import READABLE

_LENGTH: Final = fields(header.HEADER, header.EXTENSION)["length"]
_MARKS_LENGTH: Final = fields(ENVELOPE_TAIL)["marks_length"]
_TAIL_SIZE: Final = ENVELOPE_TAIL.sizeof()
_MAX_PACKETS: Final = (1 << 16) // PLAIN_HEAD.size


def _replacing(originals: list[Any], *replacements: Any) -> list[Any]:
    by_name = {field.name: field for field in replacements}
    return [by_name.get(field.name, field) for field in originals]


class _Text(StrField):
    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, bytes]:
        text, nul, padding = s.partition(b"\0")
        return nul + padding, text


class Classic(Packet):
    """A classic datagram. Whatever follows the text is scapy's Padding."""

    name = "pubsub-udp classic"
    fields_desc = [  # noqa: RUF012
        *_replacing(
            fields_of(dissection.group("classic", header.HEADER)),
            ByteEnumField("type", 0, {kind.value: kind.name for kind in Kind if kind <= Kind.MESSAGE}),
        ),
        _Text("text", b""),
    ]

    def extract_padding(self, s: bytes) -> tuple[bytes, bytes]:
        return b"", s

    def mysummary(self) -> str:
        return self.sprintf("Classic %type% topic=%topic% %text%")


class Windowed(Packet):
    """A windowed packet's head. Its payload is the body: Raw for a fragment, unless it is sealed."""

    name = "pubsub-udp packet"
    fields_desc = _replacing(
        fields_of(dissection.head()),
        ByteEnumField("type", header.WINDOWED, {kind | header.WINDOWED: kind.name for kind in Kind}),
        FlagsField("flags", 0, 8, {bit: name for name, bit in dissection.FLAGS.items()}),
        Field("length", None, f"!{_LENGTH.code}"),
    )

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


def _head_of(layer: Any) -> Windowed | None:
    while layer is not None and not isinstance(layer, Windowed):
        layer = layer.underlayer
    return layer


def _tag_size(layer: Packet) -> int:
    """How much of the tag the capture shows at the end of this layer's packet."""
    head = _head_of(layer)
    if head is None or not int(head.flags) & header.TAGGED:
        return 0
    cut_off = max(0, PLAIN_HEAD.size + int(head.length or 0) - len(head.original))
    return max(0, header.TAG_SIZE - cut_off)


class Sealed(Packet):
    """The encrypted part of a body. Only a datagram's last packet has a tag."""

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
    """The readable start of a sealed PUBLICATION."""

    fields_desc = fields_of(dissection.group("publication", BATCH_HEAD))
    guess_payload_class = _sealed_or_raw


class GapHead(Packet):
    """The readable start of a sealed GAP."""

    fields_desc = fields_of(dissection.group("gap", GAP_HEAD))
    guess_payload_class = _sealed_or_raw


class Envelope(Packet):
    """What follows a Publication or a Gap between brokers."""

    fields_desc = [  # noqa: RUF012
        XStrLenField("marks", b"", length_from=lambda envelope: len(envelope.original) - _TAIL_SIZE),
        *_replacing(
            fields_of(dissection.envelope_tail()),
            FieldLenField("marks_length", None, length_of="marks", fmt=f"!{_MARKS_LENGTH.code}"),
        ),
    ]


def _envelope_or_raw(_: Packet, rest: bytes) -> type[Packet]:
    return Envelope if int.from_bytes(rest[-_MARKS_LENGTH.size :]) == len(rest) - _TAIL_SIZE else Raw


class Datagram(Packet):
    """Windowed packets, end to end."""

    name = "pubsub-udp datagram"
    fields_desc = [PacketListField("packets", [], Windowed, max_count=_MAX_PACKETS)]  # noqa: RUF012

    def mysummary(self) -> str:
        kinds = (one.sprintf("%type%") if isinstance(one, Windowed) else "?" for one in self.packets)
        return f"Datagram {', '.join(kinds)}"


class PubSub(Packet):
    """`PubSub(data)` is a UDP payload as a Classic or a Datagram."""

    @classmethod
    def dispatch_hook(cls, _pkt: bytes | None = None, *args: Any, **kwargs: Any) -> type[Packet]:
        return Datagram if _pkt is None or is_windowed(_pkt) else Classic


def bind_port(port: int) -> None:
    """Has scapy dissect UDP from and to this port as pubsub-udp."""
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

bind_port(header.DEFAULT_PORT)
for _layer in (Classic, Windowed, Datagram):
    bind_top_down(UDP, _layer, sport=header.DEFAULT_PORT, dport=header.DEFAULT_PORT)
