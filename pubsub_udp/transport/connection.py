"""One open connection. It only wires its parts together; each rule lives in the part that it belongs to."""

from collections.abc import Callable
from functools import partial
from typing import Final, NamedTuple

from pubsub_udp.errors import MalformedPacket, ProtocolViolation
from pubsub_udp.transport.inbound import Inbound
from pubsub_udp.transport.node import NEVER, Path, Transmit
from pubsub_udp.transport.outbound import Outbound
from pubsub_udp.transport.packer import Packer
from pubsub_udp.transport.path_size import PathSize
from pubsub_udp.transport.reassembly_budget import ReassemblyBudget
from pubsub_udp.transport.received import ReceivedDatagrams
from pubsub_udp.transport.records import Incoming, Record
from pubsub_udp.transport.recovery import Recovery
from pubsub_udp.transport.rtt import RoundTrip
from pubsub_udp.transport.sealed_handshake import Ciphers
from pubsub_udp.transport.turns import weight_of
from pubsub_udp.wire.ack import decode_ack
from pubsub_udp.wire.control import CLOSE, Close, Code, decode_credit, encode_credit
from pubsub_udp.wire.datagram import FRAGMENT_HEAD, Datagram, Packet
from pubsub_udp.wire.header import CONTROL_CHANNEL, FROM_LISTENER, SEQUENCED, TAG_SIZE, Kind
from pubsub_udp.wire.runs import MAX_RUN

KEEPALIVES_OF_SILENCE: Final = 3
MAX_NUMBER_JUMP: Final = 1 << 24  # no outage loses this many datagrams; a damaged number often claims to
LONGEST_FIRST_RTT: Final = 1.0  # a handshake that took longer has more likely met a pause
MIN_CLOSE_WAIT: Final = 0.25
RUNS_PER_BATCH: Final = 8
_NAK: Final = int(Kind.NAK)


class Terms(NamedTuple):
    """What the handshake settled."""

    connection_id: int
    is_listener: bool
    keepalive: float
    rtt: float
    peer_credit: int
    peer_window: int
    datagram_size: int
    datagram_limit: int
    nice: int


class Connection:
    def __init__(
        self,
        terms: Terms,
        path: Path,
        now: float,
        on_work: Callable[[], None],
        budget: ReassemblyBudget | None = None,
    ) -> None:
        """`on_work` is called when there is something new to send."""
        self.ciphers: Ciphers | None = None
        self.id = terms.connection_id
        self.keepalive = terms.keepalive
        self.path = path
        self.last_heard = now
        self.closed_by_peer: Close | None = None
        self.rtt = RoundTrip(min(max(terms.rtt, 1e-6), LONGEST_FIRST_RTT))
        self.path_size = PathSize(terms.datagram_size, terms.datagram_limit, now)
        self.received = ReceivedDatagrams()
        self.inbound = Inbound(
            self._announce_credit, partial(budget.change, self._give_up_reassembly) if budget else None
        )
        self.outbound = Outbound(terms.peer_credit, on_work)
        self.recovery = Recovery(
            self.outbound, self.path_size, self.rtt, max(1, terms.peer_window), weight_of(terms.nice), now
        )
        self._direction = FROM_LISTENER if terms.is_listener else 0
        self.closing = False
        self._close_deadline = NEVER

    def finished(self, now: float) -> bool:
        """Whether the connection can be forgotten. Ask after `poll`."""
        if now >= self._close_deadline:
            return True
        # After the peer's CLOSE we linger, to acknowledge it again if it is repeated.
        lingering = self.closed_by_peer is not None
        return self.closing and not lingering and self.outbound.is_acked(Kind.CLOSE, CONTROL_CHANNEL)

    @property
    def batch_size(self) -> int:
        """The largest record worth making: it fills a few runs, and does not hog a slow path."""
        size = self.path_size.size
        piece_size = size - FRAGMENT_HEAD.size - (TAG_SIZE if self.ciphers else 0)
        return min(RUNS_PER_BATCH * MAX_RUN, int(self.recovery.window.size / 2 / size)) * piece_size

    def send_control(self, kind: int, body: bytes, now: float) -> Record:
        record = Record(kind, body, now)
        self.outbound.control_queue.put(record)
        self.outbound.wake(self.outbound.control)
        return record

    def close(self, code: Code, now: float, text: str = "") -> None:
        if self.closing:
            return
        self._begin_closing(now)
        self.outbound.notify(Kind.CLOSE, CONTROL_CHANNEL, CLOSE.encode(Close(code, text)))

    def _begin_closing(self, now: float) -> None:
        wait = max(MIN_CLOSE_WAIT, 4 * self.rtt.probe_timeout)
        self.closing = True
        self._close_deadline = min(self._close_deadline, now + wait)
        self.abandon()

    def abandon(self) -> None:
        self.outbound.abandon()
        self.inbound.drop_held()

    def _give_up_reassembly(self, now: float) -> None:
        self.close(Code.LIMIT, now, "the broker reassembles no more than total_reassembly_bytes")
        self.abandon()

    def receive(self, datagram: Datagram, now: float) -> list[Incoming]:
        """Returns what is ready for the layer above. A MalformedPacket leaves the connection as it was."""
        if not 0 < datagram.number <= self.received.largest + MAX_NUMBER_JUMP:
            raise MalformedPacket("a datagram number is out of range")
        packets, ack = datagram.packets, None
        if packets[0].kind <= _NAK:
            packets, ack = packets[1:], decode_ack(packets[0].body)
            if ack.largest >= self.recovery.next_number:
                raise MalformedPacket("an ACK names a datagram that was never sent")
        credits, close = _decode_own_notices(packets) if packets else ((), None)
        if not self.received.add(datagram.number, datagram.run_length, bool(packets), now):
            return []
        if now - self.last_heard > self.keepalive:
            self.recovery.probe_soon()
        self.last_heard = now
        if ack:
            self.recovery.on_ack(ack, now)
        for channel, limit in credits:
            self.outbound.on_credit(channel, limit)
        ready = [] if self.closing or not packets else self._accept(packets, now)
        if close:
            self.closed_by_peer = close
            self._begin_closing(now)
        return ready

    def _accept(self, packets: list[Packet], now: float) -> list[Incoming]:
        ready: list[Incoming] = []
        sent_at = now - self.rtt.minimum / 2
        try:
            for packet in packets:
                if packet.flags & SEQUENCED:
                    self.inbound.accept(packet, sent_at - packet.age_us / 1e6, now, ready)
                elif packet.kind not in _OWN_NOTICES:
                    ready.append(Incoming(packet.kind, packet.topic, packet.body, sent_at, False))
        except ProtocolViolation as violation:
            self.close(Code.PROTOCOL_VIOLATION, now, str(violation))
            return []
        return ready

    def poll(self, now: float) -> list[Transmit]:
        if self.closed_by_peer is None:
            self.recovery.run_timer(now)
        has_work = self.outbound.has_work
        if not has_work and not self.received.ack_due:
            return []
        cipher = self.ciphers.sending if self.ciphers else None
        packer = Packer(self.id, self._direction, self.path, self.path_size.size, self.recovery, cipher, now)
        # Each copy of a CLOSE brings the final totals for a capture, since any may be the only one to arrive.
        is_farewell = self.closing and self.received.received > 0
        if self.received.ack_due or self.received.totals_are_stale or is_farewell:
            packer.add_ack(*self.received.make_ack(now))
        if has_work:
            packer.allowance = self.recovery.allowance(now)
            if self.outbound.due_notices:
                packer.add_notices(self.outbound)
            packer.add_records(self.outbound)
        packer.finish_datagram()
        if packer.allowance <= 0 and has_work and self.outbound.has_work:
            self.recovery.window.on_filled(self.recovery.next_number)
        if not self.closing and self.path_size.take_probe(now):
            packer.add_size_probe(self.path_size.ceiling)
        return packer.transmits

    def deadline(self) -> float:
        return min(NEVER if self.closed_by_peer else self.recovery.deadline(), self._close_deadline)

    def _announce_credit(self, channel: int, limit: int) -> None:
        self.outbound.notify(Kind.CREDIT, channel, encode_credit(limit))


_OWN_NOTICES: Final = frozenset({Kind.CREDIT, Kind.CLOSE, Kind.HEARTBEAT})


def _decode_own_notices(packets: list[Packet]) -> tuple[list[tuple[int, int]], Close | None]:
    credits, close = [], None
    for packet in packets:
        if packet.flags & SEQUENCED:
            continue
        if packet.kind == Kind.CREDIT:
            credits.append((packet.topic, decode_credit(packet.body)))
        elif packet.kind == Kind.CLOSE:
            close = CLOSE.decode(packet.body)
    return credits, close
