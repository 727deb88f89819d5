"""Reassembles the peer's records, and delivers them in each channel's order.

A whole record that is next in its channel is delivered at once. Any other is held until it is complete and
its turn has come, so a loss delays only its own channel. Each record is delivered exactly once. A peer that
exceeds its credit, the reassembly limit or the number of channels causes a ProtocolViolation.
"""

from collections.abc import Callable
from io import BytesIO
from typing import Final

from pubsub_udp.errors import MalformedPacket, ProtocolViolation
from pubsub_udp.transport import numbering
from pubsub_udp.transport.credit import CreditPool, CreditWindow
from pubsub_udp.transport.ranges import RangeSet
from pubsub_udp.transport.records import MAX_CHANNELS, REASSEMBLY_LIMIT, Incoming, cost
from pubsub_udp.wire.abridged import Source, expand
from pubsub_udp.wire.header import ABRIDGED, CONTROL_CHANNEL, SEQUENCE_MASK, Kind
from pubsub_udp.wire.packet import Packet

_PUBLICATION: Final = int(Kind.PUBLICATION)
_END: Final = int(Kind.END)
BYTES_PER_RANGE: Final = 256  # no datagram is so small, and smaller pieces cost more than was reserved
SPARE_RANGES: Final = 8


class _HeldRecord:
    """Holds a record that is incomplete, or ahead of its turn."""

    __slots__ = ("body", "born", "filled", "form", "kind", "missing", "total")

    def __init__(self, kind: int, form: int, total: int, born: float) -> None:
        self.kind = kind
        self.form = form  # ABRIDGED or 0
        self.born = born
        self.body = BytesIO(bytes(total))  # unlike a bytearray, it becomes bytes without a copy
        self.total = total
        self.filled = RangeSet()
        self.missing = total

    def add(self, packet: Packet, born: float) -> None:
        if packet.total != self.total or packet.kind != self.kind or packet.flags & ABRIDGED != self.form:
            raise ProtocolViolation("the fragments of one record disagree on its size or type")
        end = packet.offset + len(packet.body)
        self.body.seek(packet.offset)
        self.body.write(packet.body)
        self.missing -= self.filled.add(packet.offset, end)
        if len(self.filled) > packet.total // BYTES_PER_RANGE + SPARE_RANGES:
            raise ProtocolViolation("a record is cut into too many pieces")
        self.born = min(self.born, born)  # the packet that waited least in queues tells it best


class _Channel:
    __slots__ = ("bindings", "credit", "held", "next_sequence")

    def __init__(self, credit: CreditWindow) -> None:
        self.credit = credit
        self.bindings: dict[int, Source] = {}
        self.next_sequence = numbering.FIRST_SEQUENCE
        self.held: dict[int, _HeldRecord] = {}


class Inbound:
    def __init__(
        self,
        announce_credit: Callable[[int, int], None],
        on_held: Callable[[int], None] | None = None,
        bindings: int = 1,
    ) -> None:
        """`bindings` is how many streams the peer can have bound on one channel."""
        self._bindings = bindings
        self._announce_credit = announce_credit
        self._channels: dict[int, _Channel] = {}
        self._ended = RangeSet()
        self._pool = CreditPool()
        self._held_cost = 0
        self._on_held = on_held

    def accept(self, packet: Packet, born: float, now: float, ready: list[Incoming]) -> None:
        """Take a sequenced packet, and append to `ready` the records whose turn has come."""
        number = packet.topic
        channel = self._channels.get(number) or self._open(number, now)
        if channel is None:
            return
        ahead = packet.sequence - channel.next_sequence & SEQUENCE_MASK
        if ahead > SEQUENCE_MASK // 2:
            return
        if not ahead and len(packet.body) == packet.total and packet.sequence not in channel.held:
            body = self._expanded(channel, packet.body) if packet.flags & ABRIDGED else packet.body
            self._deliver(channel, Incoming(packet.kind, number, body, born, True), now, ready)
        else:
            self._hold(channel, packet, born)
        while (held := channel.held.get(channel.next_sequence)) and not held.missing:
            del channel.held[channel.next_sequence]
            self._account(-cost(held.total))
            body = self._expanded(channel, held.body.getvalue()) if held.form else held.body.getvalue()
            self._deliver(channel, Incoming(held.kind, number, body, held.born, True), now, ready)

    def release(self, number: int, amount: int, now: float, by_application: bool = True) -> None:
        """Give back the credit of consumed publications. Other records give theirs back on delivery."""
        channel = self._channels.get(number)
        if channel and number != CONTROL_CHANNEL and channel.credit.release(amount, now, by_application):
            self._announce_credit(number, channel.credit.limit)

    def drop_held(self) -> None:
        """Free all records in reassembly, because the connection is ending."""
        if self._held_cost:
            self._account(-self._held_cost)
            for channel in self._channels.values():
                channel.held.clear()

    def drop_callbacks(self) -> None:
        self._announce_credit, self._on_held = lambda channel, limit: None, None

    def _expanded(self, channel: _Channel, body: bytes) -> bytes:
        try:
            return expand(body, channel.bindings, self._bindings)
        except MalformedPacket as error:
            raise ProtocolViolation(str(error)) from None

    def _account(self, change: int) -> None:
        self._held_cost += change
        assert self._held_cost >= 0, "more leaves reassembly than entered it"
        if self._on_held:
            self._on_held(change)

    def _open(self, number: int, now: float) -> _Channel | None:
        if number in self._ended:
            return None
        if len(self._channels) > MAX_CHANNELS:
            raise ProtocolViolation(f"more than {MAX_CHANNELS} channels are open")
        channel = self._channels[number] = _Channel(CreditWindow(self._pool, now))
        return channel

    def _hold(self, channel: _Channel, packet: Packet, born: float) -> None:
        held = channel.held.get(packet.sequence)
        if held is None:
            self._account(cost(packet.total))
            if self._held_cost > REASSEMBLY_LIMIT:
                raise ProtocolViolation(f"the records in reassembly exceed {REASSEMBLY_LIMIT} bytes")
            held = channel.held[packet.sequence] = _HeldRecord(
                packet.kind, packet.flags & ABRIDGED, packet.total, born
            )
        held.add(packet, born)

    def _deliver(self, channel: _Channel, record: Incoming, now: float, ready: list[Incoming]) -> None:
        channel.next_sequence = channel.next_sequence + 1 & SEQUENCE_MASK
        ready.append(record)
        if record.channel == CONTROL_CHANNEL:
            return
        if channel.credit.received >= channel.credit.limit:
            raise ProtocolViolation(f"channel {record.channel} went past its credit")
        channel.credit.spend(cost(len(record.body)))
        if record.kind == _END:
            self._end(record.channel)
        elif record.kind != _PUBLICATION:
            self.release(record.channel, cost(len(record.body)), now, by_application=False)

    def _end(self, number: int) -> None:
        channel = self._channels.pop(number)
        if channel.held:
            raise ProtocolViolation(f"channel {number} has records after its END")
        channel.credit.close()
        self._ended.add(number, number + 1)
        if len(self._ended) > MAX_CHANNELS + 1:  # between two ranges lies a channel that is still open
            raise ProtocolViolation(f"more than {MAX_CHANNELS} channels are open")
