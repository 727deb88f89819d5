"""Shortens the head of a batch of one small message, for one hop.

The stream id and the publisher's name are replaced by a *binding*, a small number that counts from 0 on each
channel. A record that BINDS gives both in full. The receiver rebuilds the batch byte for byte, in the
channel's order, so nothing above the transport sees this form.
"""

from typing import Final

from construct import Bytes, GreedyBytes, If, Int8ub, Int64ub, Struct, VarInt, this

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.batch import (
    BATCH_HEAD,
    CELL,
    DELIVERY_FLAGS,
    HAS_ATTRIBUTES,
    HAS_DELIVERY_FLAGS,
    HAS_RECIPIENT,
    HAS_TTL,
    MAX_CELL,
    TTL,
    cell_at,
    unpack_batch_head,
)
from pubsub_udp.wire.control import NAME
from pubsub_udp.wire.layout import struct_of
from pubsub_udp.wire.varint import decode_varint, encode_varint

LARGEST_ABRIDGED: Final = 400  # bytes of a batch; such a record is never cut into fragments

# These options join those of a batch.
HAS_FLAGS: Final = 0x01  # The delivery flags stand before the sizes, so that the payload can end the record.
BINDS: Final = 0x10
HAS_BINDING: Final = 0x20  # else it is 0
HAS_PREVIOUS: Final = 0x40  # else it is the index before `first`
HAS_SIZE: Final = 0x80  # else the payload ends the record

# This part stays readable when it is sealed.
ABRIDGED_HEAD: Final = Struct(
    "options" / Int8ub,
    "binding" / If(this.options & HAS_BINDING, VarInt),
    "stream" / If(this.options & BINDS, Int64ub),
    "first" / VarInt,
    "previous" / If(this.options & HAS_PREVIOUS, VarInt),
)
ABRIDGED_BATCH: Final = Struct(
    *ABRIDGED_HEAD.subcons,
    "publisher" / If(this.options & BINDS, NAME),
    "delivery_flags" / If(this.options & HAS_FLAGS, DELIVERY_FLAGS),
    "attribute_size" / If(this.options & HAS_ATTRIBUTES, VarInt),
    "payload_size" / If(this.options & HAS_SIZE, VarInt),
    "attributes" / If(this.options & HAS_ATTRIBUTES, Bytes(this.attribute_size)),
    "payload" / If(this.options & HAS_SIZE, Bytes(this.payload_size)),
    "rest" / GreedyBytes,  # the payload if it has no size, else all that follows it in a whole batch
)

_HEAD: Final = struct_of(BATCH_HEAD)
_HEAD_SIZE: Final = _HEAD.size
_CELL_SIZE: Final[int] = CELL.sizeof()
_STREAM_SIZE: Final[int] = Int64ub.sizeof()
_TTL_SIZE: Final[int] = TTL.sizeof()
_KEPT_OPTIONS: Final = HAS_ATTRIBUTES | HAS_TTL | HAS_RECIPIENT

Source = tuple[int, bytes]  # a stream id, and its publisher's name


class Abridger:
    """Abridges the batches of one channel. Beyond `capacity` bindings, both ends forget the oldest."""

    __slots__ = ("_bindings", "_capacity", "_count", "_told", "size_of_names")

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._bindings: dict[Source, int] = {}
        self._count = 0
        self._told: set[int] = set()
        self.size_of_names = 0  # the bytes that it takes to give all bindings again

    def repeat_bindings(self) -> None:
        """Give each binding again at its next use, for captures that have started since."""
        self._told.clear()

    def abridge(self, body: bytes) -> bytes | None:
        """Return the abridged form of the batch, or None if it has to stay as it is."""
        if not _HEAD_SIZE <= len(body) <= LARGEST_ABRIDGED:
            return None
        stream, first, count, previous, options, name_length = unpack_batch_head(body)
        cells_start = _HEAD_SIZE + name_length
        contents_start = cells_start + (2 if options & HAS_ATTRIBUTES else 1) * _CELL_SIZE
        if count != 1 or options & ~(_KEPT_OPTIONS | HAS_DELIVERY_FLAGS) or contents_start > len(body):
            return None
        flags = b""
        if options & HAS_DELIVERY_FLAGS:
            sizes = [cell_at(body, each) for each in range(cells_start, contents_start, _CELL_SIZE)]
            at = _flags_position(body, contents_start + sum(sizes), options)
            if at >= len(body):
                return None
            flags, body = body[at : at + 1], body[:at] + body[at + 1 :]
            options ^= HAS_DELIVERY_FLAGS | HAS_FLAGS
        name = body[_HEAD_SIZE:cells_start]
        binding = self._bindings.get((stream, name))
        if binding is None:
            binding = self._bind((stream, name))
        fields, attribute_size = encode_varint(first), 0
        if previous != first - 1:
            options, fields = options | HAS_PREVIOUS, fields + encode_varint(previous)
        if binding not in self._told:
            self._told.add(binding)
            options |= BINDS
            fields = stream.to_bytes(_STREAM_SIZE) + fields + name_length.to_bytes() + name
        if binding:
            options, fields = options | HAS_BINDING, encode_varint(binding) + fields
        fields += flags
        if options & HAS_ATTRIBUTES:
            attribute_size = cell_at(body, cells_start)
            fields += encode_varint(attribute_size)
        payload_size = cell_at(body, contents_start - _CELL_SIZE)
        if contents_start + attribute_size + payload_size != len(body):
            options, fields = options | HAS_SIZE, fields + encode_varint(payload_size)
        return options.to_bytes(1, "big") + fields + body[contents_start:]

    def _bind(self, source: Source) -> int:
        if len(self._bindings) == self._capacity:
            oldest = next(iter(self._bindings))
            self._told.discard(self._bindings.pop(oldest))
            self.size_of_names -= _STREAM_SIZE + 1 + len(oldest[1])
        self.size_of_names += _STREAM_SIZE + 1 + len(source[1])
        self._bindings[source] = self._count
        self._count += 1
        return self._count - 1


def expand(body: bytes, bindings: dict[int, Source], capacity: int) -> bytes:
    """Return the batch as it was. `bindings` are the receiver's for that channel, and are updated."""
    try:
        options, binding, stream, first, previous, position = read_abridged_head(body)
        if options & BINDS:
            start, position = position + 1, position + 1 + body[position]
            if binding not in bindings and len(bindings) == capacity:
                del bindings[next(iter(bindings))]
            bindings[binding] = stream, body[start:position]
        attribute_size, cells, flags = 0, b"", b""
        if options & HAS_FLAGS:
            flags, position = body[position].to_bytes(), position + 1
        if options & HAS_ATTRIBUTES:
            attribute_size, position = decode_varint(body, position)
            cells = min(attribute_size, MAX_CELL).to_bytes(_CELL_SIZE, "big")
        payload_size = len(body) - position - attribute_size
        if options & HAS_SIZE:
            payload_size, position = decode_varint(body, position)
    except IndexError:
        raise MalformedPacket("an abridged batch ends inside its head") from None
    if binding not in bindings or previous < 0 or not 0 <= payload_size <= MAX_CELL:
        raise MalformedPacket("an abridged batch has an unknown binding, or its index or its sizes are wrong")
    stream, name = bindings[binding]
    options, rest = options & _KEPT_OPTIONS, body[position:]
    if flags:
        at = _flags_position(rest, attribute_size + payload_size, options)
        options, rest = options | HAS_DELIVERY_FLAGS, rest[:at] + flags + rest[at:]
    head = _HEAD.pack(stream, first, 1, previous, options, len(name))
    return head + name + cells + payload_size.to_bytes(_CELL_SIZE, "big") + rest


def _flags_position(data: bytes, payload_end: int, options: int) -> int:
    """Return where a whole batch has its delivery flags, which is after its time to live and recipient."""
    position = payload_end + (_TTL_SIZE if options & HAS_TTL else 0)
    if options & HAS_RECIPIENT:
        position += 1 + (data[position] if position < len(data) else 0)
    return position


def read_abridged_head(data: bytes, start: int = 0) -> tuple[int, int, int, int, int, int]:
    """Return the options, the binding, the stream or 0, `first`, `previous`, and the position after them.

    Raise IndexError if the data end before that.
    """
    options, binding, stream, position = data[start], 0, 0, start + 1
    if options & HAS_BINDING:
        binding, position = decode_varint(data, position)
    if options & BINDS:
        stream, position = int.from_bytes(data[position : position + _STREAM_SIZE]), position + _STREAM_SIZE
    first, position = decode_varint(data, position)
    previous = first - 1
    if options & HAS_PREVIOUS:
        previous, position = decode_varint(data, position)
    return options, binding, stream, first, previous, position
