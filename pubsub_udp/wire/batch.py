"""Encodes the body of a PUBLICATION, which is a batch of consecutive messages of one stream.

Sizes stand in a column before the contents, so a whole batch is packed or unpacked by a few calls into C.
A lone message, or readings of one fixed size, give a column of equal cells, which is quicker still.
"""

import io
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import repeat
from typing import Final, NamedTuple

from construct import Array, Bytes, If, Int8ub, Int16ub, Int32ub, Int64ub, Struct, this

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire.codec import Codec
from pubsub_udp.wire.control import NAME
from pubsub_udp.wire.layout import fields, struct_of

HAS_DELAYS: Final = 0x01
HAS_ATTRIBUTES: Final = 0x02
HAS_TTL: Final = 0x04
HAS_RECIPIENT: Final = 0x08
# Only a spool sets these two. Earlier releases ignore them, and pass them on unless they cut the batch.
TIME_UNCERTAIN: Final = 0x10
HAS_DROPPED: Final = 0x20
HAS_DELIVERY_FLAGS: Final = 0x40  # Earlier releases treat this one in the same way.
# These are the bits of `delivery_flags`. Its lowest two hold 2 less the QoS, so that 0 is the default.
QOS_REDUCTION: Final = 0x03
RETAIN: Final = 0x04
RETAINED_COPY: Final = 0x08
MAX_QOS: Final = 2
MAX_INDEX: Final = (1 << 64) - 1
UNKNOWN_COUNT: Final = 1 << 40  # This is the highest `dropped`, and says that the spool cannot tell how many.

BATCH_HEAD: Final = Struct(
    "stream" / Int64ub,
    "first" / Int64ub,  # a stream's indices start at 1
    "count" / Int16ub,
    "previous" / Int64ub,  # the last index sent before on this route, or 0 if the route has holes
    "options" / Int8ub,
    "publisher_length" / Int8ub,
)
CELL: Final = Int32ub
TTL: Final = Int64ub
DROPPED: Final = Int64ub
DELIVERY_FLAGS: Final = Int8ub
MAX_CELL: Final = (1 << 8 * CELL.sizeof()) - 1
# A batch's last message is at most so many seconds after its first.
LONGEST_BATCH: Final = MAX_CELL // 1_000_000

BATCH: Final = Struct(
    *BATCH_HEAD.subcons,
    "publisher" / Bytes(this.publisher_length),
    "delays_us" / If(this.options & HAS_DELAYS, Array(this["count"], CELL)),
    "attribute_sizes" / If(this.options & HAS_ATTRIBUTES, Array(this["count"], CELL)),
    "payload_sizes" / Array(this["count"], CELL),
    "attributes" / Bytes(lambda batch: sum(batch.attribute_sizes or ())),
    "payloads" / Bytes(lambda batch: sum(batch.payload_sizes)),
    "ttl_us" / If(this.options & HAS_TTL, TTL),
    "recipient" / If(this.options & HAS_RECIPIENT, NAME),
    "dropped" / If(this.options & HAS_DROPPED, DROPPED),
    "delivery_flags" / If(this.options & HAS_DELIVERY_FLAGS, DELIVERY_FLAGS),
)

_HANDLING_OPTIONS: Final = HAS_TTL | HAS_RECIPIENT | TIME_UNCERTAIN | HAS_DROPPED | HAS_DELIVERY_FLAGS
_HEAD: Final = struct_of(BATCH_HEAD)
_HEAD_SIZE: Final = _HEAD.size
unpack_batch_head: Final[Callable[[bytes], tuple[int, int, int, int, int, int]]] = _HEAD.unpack_from
_PREVIOUS: Final = fields(BATCH_HEAD)["previous"]
_CELL_SIZE: Final[int] = CELL.sizeof()


class DeliveryOptions(NamedTuple):
    """These options apply to all messages of a batch."""

    ttl_us: int | None = None
    recipient: str | None = None
    time_uncertain: bool = False
    # A spool has dropped so many messages just before the batch's first. They had its topic and its
    # recipient, and may have been of earlier streams.
    dropped: int = 0
    qos: int = MAX_QOS  # An MQTT subscriber gets the messages at no higher QoS than this.
    retain: bool = False  # The publisher asks that the last message becomes its topic's retained message.
    is_retained_copy: bool = False  # A broker sends the topic's retained message to a new subscription.

    @property
    def dropped_count(self) -> int:
        """Return `dropped` as a gap counts it, which is 0 if it is unknown."""
        return self.dropped % UNKNOWN_COUNT


PLAIN: Final = DeliveryOptions()
_TTL: Final = struct_of(Struct("ttl_us" / TTL))
_RECIPIENT: Final = Codec(str, Struct("recipient" / NAME))
_DROPPED: Final = struct_of(Struct("dropped" / DROPPED))


@dataclass(init=False, slots=True, unsafe_hash=True)
class BatchHead:
    stream: int
    first: int
    last: int
    previous: int
    publisher: str
    handling: DeliveryOptions
    last_delay_us: int

    def __init__(
        self,
        stream: int,
        first: int,
        last: int,
        previous: int,
        publisher: str,
        handling: DeliveryOptions = PLAIN,
        last_delay_us: int = 0,
    ) -> None:
        self.stream, self.first, self.last = stream, first, last
        self.previous, self.publisher = previous, publisher
        self.handling, self.last_delay_us = handling, last_delay_us

    @property
    def messages(self) -> int:
        return self.last - self.first + 1

    @property
    def previous_kept(self) -> int:
        """Return `previous` without what a spool has dropped, so that no gap is counted twice."""
        return max(0, self.previous - self.handling.dropped)


class Contents(NamedTuple):
    payloads: Sequence[bytes]
    attributes: Sequence[bytes] = ()  # a JSON object or nothing for each message; empty if none has any
    delays_us: Sequence[int] = ()  # since the first message; empty if all were published together


def encode_batch(
    stream: int,
    first: int,
    previous: int,
    publisher: bytes,
    contents: Contents,
    handling: DeliveryOptions = PLAIN,
) -> bytes:
    payloads, attributes, delays_us = contents
    options = (HAS_DELAYS if delays_us else 0) | (HAS_ATTRIBUTES if attributes else 0)
    trailer = b""
    if handling is not PLAIN:
        handling_options, trailer = _encode_handling(handling)
        options |= handling_options
    head = _HEAD.pack(stream, first, len(payloads), previous, options, len(publisher))
    sizes = [*map(len, attributes), *map(len, payloads)]
    delays = _swapped(cells(delays_us)).tobytes() if delays_us else b""
    return b"".join([head, publisher, delays, _encode_sizes(sizes), *attributes, *payloads, trailer])


def _encode_sizes(sizes: list[int]) -> bytes:
    if sizes and sizes.count(sizes[0]) == len(sizes):
        return sizes[0].to_bytes(_CELL_SIZE, "big") * len(sizes)
    column = cells()
    column.fromlist(sizes)
    return _swapped(column).tobytes()


def _encode_handling(handling: DeliveryOptions) -> tuple[int, bytes]:
    """Return the options that stand for the handling, and the bytes that follow the payloads."""
    options, trailer = TIME_UNCERTAIN if handling.time_uncertain else 0, b""
    if handling.ttl_us is not None:
        options, trailer = options | HAS_TTL, _TTL.pack(handling.ttl_us)
    if handling.recipient is not None:
        options, trailer = options | HAS_RECIPIENT, trailer + _RECIPIENT.encode(handling.recipient)
    if handling.dropped:
        options, trailer = options | HAS_DROPPED, trailer + _DROPPED.pack(handling.dropped)
    flags = MAX_QOS - handling.qos | RETAIN * handling.retain | RETAINED_COPY * handling.is_retained_copy
    if flags:
        options, trailer = options | HAS_DELIVERY_FLAGS, trailer + flags.to_bytes()
    return options, trailer


def cells(values: Iterable[int] = ()) -> "array[int]":
    """Return an array of cells, which is packed without a step for each. Bytes are taken as raw cells."""
    return array("I", values)


def cell_at(body: bytes, start: int) -> int:
    return body[start] << 24 | body[start + 1] << 16 | body[start + 2] << 8 | body[start + 3]


def _swapped(column: "array[int]") -> "array[int]":
    """Turn the cells, in place, from this machine's byte order to the network's or back."""
    if sys.byteorder == "little":
        column.byteswap()
    return column


def stream_id(salt: int, publisher: bytes, topic: str) -> int:
    """Derive a stream's id from its publisher and topic.

    An id stays readable in a sealed datagram. The hash keeps anyone from using it under another name or
    topic.
    """
    text = salt.to_bytes(8) + bytes([len(publisher)]) + publisher + topic.encode()
    return int.from_bytes(blake2b(text, digest_size=8).digest()) or 1


def without_previous(body: bytes) -> bytes:
    offset, size, _ = _PREVIOUS
    return b"".join([body[:offset], bytes(size), body[offset + size :]])


def decode_batch_head(body: bytes) -> BatchHead:
    """Check the whole batch and return its head, without copying any message."""
    return _parse(body)[0]


def decode_batch(body: bytes) -> tuple[BatchHead, Contents]:
    head, payloads, attributes, delays_us = decode_batch_lazily(body)
    return head, Contents(list(payloads), attributes, tuple(delays_us))


def decode_batch_lazily(body: bytes) -> tuple[BatchHead, Iterator[bytes], list[bytes], Sequence[int]]:
    """Return the head and the fields of `Contents`. Each payload is copied out only when it is asked for."""
    head, delay_count, sizes_start, contents_start = _parse(body)
    count, delays_us = head.messages, _cells(body, sizes_start - delay_count * _CELL_SIZE, sizes_start)
    if contents_start - sizes_start == _CELL_SIZE:
        return head, iter([body[contents_start : contents_start + cell_at(body, sizes_start)]]), [], delays_us
    reader, payload_sizes_start = io.BytesIO(body), contents_start - count * _CELL_SIZE
    reader.seek(contents_start)
    attributes = list(map(reader.read, _cells(body, sizes_start, payload_sizes_start)))
    if _are_equal(body, payload_sizes_start, contents_start):
        return (
            head,
            map(reader.read, repeat(cell_at(body, payload_sizes_start), count)),
            attributes,
            delays_us,
        )
    return head, map(reader.read, _cells(body, payload_sizes_start, contents_start)), attributes, delays_us


def _cells(body: bytes, start: int, end: int) -> Sequence[int]:
    return _swapped(cells(body[start:end])) if start < end else ()


def _are_equal(body: bytes, start: int, end: int) -> bool:
    """Return whether all cells of a column are the same."""
    return body[start : end - _CELL_SIZE] == body[start + _CELL_SIZE : end]


def _parse(body: bytes) -> tuple[BatchHead, int, int, int]:
    """Return the head, the number of delays, and where the sizes and the contents start."""
    if len(body) < _HEAD_SIZE:
        raise MalformedPacket("a PUBLICATION is too short for its batch header")
    stream, first, count, previous, options, publisher_length = unpack_batch_head(body)
    last = first + count - 1
    if not stream or not previous < first <= last <= MAX_INDEX:
        raise MalformedPacket("a batch is empty, has no stream, or its indices are out of order")
    columns_start = _HEAD_SIZE + publisher_length
    delay_count, size_count = (
        count if options & HAS_DELAYS else 0,
        2 * count if options & HAS_ATTRIBUTES else count,
    )
    sizes_start = columns_start + delay_count * _CELL_SIZE
    contents_start = sizes_start + size_count * _CELL_SIZE
    if contents_start > len(body):
        raise MalformedPacket("a batch ends inside its columns")
    if size_count == 1 or _are_equal(body, sizes_start, contents_start):
        contents_end = contents_start + size_count * cell_at(body, sizes_start)
    else:
        contents_end = contents_start + sum(_cells(body, sizes_start, contents_start))
    if contents_end > len(body):
        raise MalformedPacket("a batch ends inside its messages")
    try:
        publisher = body[_HEAD_SIZE:columns_start].decode()
    except UnicodeDecodeError:
        raise MalformedPacket("a batch's publisher name is not UTF-8") from None
    handling = _parse_handling(body[contents_end:], options) if options & _HANDLING_OPTIONS else PLAIN
    last_delay_us = cell_at(body, sizes_start - _CELL_SIZE) if delay_count else 0
    head = BatchHead(stream, first, last, previous, publisher, handling, last_delay_us)
    return head, delay_count, sizes_start, contents_start


def _parse_handling(trailer: bytes, options: int) -> DeliveryOptions:
    ttl_us, recipient, dropped, flags = None, None, 0, 0
    if options & HAS_TTL:
        if len(trailer) < _TTL.size:
            raise MalformedPacket("a batch ends inside its time to live")
        (ttl_us,), trailer = _TTL.unpack_from(trailer), trailer[_TTL.size :]
    if options & HAS_RECIPIENT:
        recipient, trailer = _RECIPIENT.decode(trailer), trailer[1 + trailer[0] :]
    if options & HAS_DROPPED:
        if len(trailer) < _DROPPED.size:
            raise MalformedPacket("a batch ends inside its count of dropped messages")
        (dropped,), trailer = _DROPPED.unpack_from(trailer), trailer[_DROPPED.size :]
        if dropped > UNKNOWN_COUNT:
            raise MalformedPacket("a batch's count of dropped messages is too large")
    if options & HAS_DELIVERY_FLAGS:
        if not trailer:
            raise MalformedPacket("a batch ends before its delivery flags")
        flags = trailer[0]
        if flags & QOS_REDUCTION > MAX_QOS:
            raise MalformedPacket("a batch's QoS is out of range")
    return DeliveryOptions(
        ttl_us,
        recipient,
        bool(options & TIME_UNCERTAIN),
        dropped,
        MAX_QOS - (flags & QOS_REDUCTION),
        bool(flags & RETAIN),
        bool(flags & RETAINED_COPY),
    )
