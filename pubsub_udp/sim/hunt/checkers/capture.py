"""A capture tells the truth: what the analysis reads from headers and ACKs is so, sealed or not."""

from typing import Final

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.sim.hunt.context import Checker, TrialContext
from pubsub_udp.sim.network import Sent
from pubsub_udp.transport import numbering
from pubsub_udp.wire import compact
from pubsub_udp.wire.ack import Ack, ack_in, decode_ack
from pubsub_udp.wire.datagram import PLAIN_HEAD, is_compact, read_head
from pubsub_udp.wire.header import FROM_LISTENER, HEADER, MAX_DATAGRAM, SEALED, TAG_SIZE, UNNUMBERED, Kind
from pubsub_udp.wire.layout import struct_of
from pubsub_udp.wire.packet import IS_COMPACT, Packet
from pubsub_udp.wire.varint import decode_varint

_HEADER: Final = struct_of(HEADER)


class Capture(Checker):
    promise = "a capture tells the truth"

    def __init__(self, context: TrialContext) -> None:
        super().__init__(context)
        self._first = numbering.FIRST_NUMBER
        self._last: dict[tuple[int, int], int] = {}  # by connection and direction
        self._arrived: dict[tuple[int, int], set[int]] = {}
        self._accepted_by: dict[int, object] = {}  # by connection
        context.overlay.on_send = self._on_send
        context.overlay.on_arrival = self._on_arrival

    def _on_send(self, sent: Sent) -> None:
        kind, flags, connection, number = read_head(sent.data)
        self.require(len(sent.data) <= MAX_DATAGRAM, "a datagram is too large")
        if kind in UNNUMBERED:
            return
        way = connection, flags & FROM_LISTENER
        # A client whose handshake a restart has cut short is accepted anew, under the same connection id.
        broker = self.context.overlay.brokers.get(sent.source[0])
        if way[1] and self._accepted_by.setdefault(connection, broker) is not broker:
            self._accepted_by[connection] = broker
            del self._last[way]
        before, self._last[way] = self._last.get(way, self._first - 1), number
        self.require(number == before + 1, "datagram numbers have a hole or a repeat")
        if kind <= Kind.NAK:
            try:
                ack = _ack_of(sent.data)
            except MalformedPacket as error:
                self.require(False, f"an ACK cannot be read: {error}")
            arrived = self._arrived.get((connection, FROM_LISTENER - way[1]), set())
            self.require(ack.received <= len(arrived), "an ACK counts more than has arrived")
            self.require(
                all(start in arrived and end - 1 in arrived for start, end in ack.ranges),
                "an ACK names a datagram that has not arrived",
            )

    def _on_arrival(self, data: bytes) -> None:
        kind, flags, connection, number = read_head(data)
        if kind not in UNNUMBERED:
            self._arrived.setdefault((connection, flags & FROM_LISTENER), set()).add(number)


def _ack_of(data: bytes) -> Ack:
    """Read a datagram's ACK as somebody without the key does."""
    if not is_compact(data):
        return decode_ack(data[PLAIN_HEAD.size :])
    kind, flags, _, _, position = compact.read_first_head(data)
    length, start = decode_varint(data, position + (TAG_SIZE if flags & SEALED else 0))
    _, count, topic = _HEADER.unpack_from(data)
    return ack_in(Packet(kind, topic, count, IS_COMPACT, 0, 0, length, data[start : start + length]))
