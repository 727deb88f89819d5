"""Joins the parts of one open connection, and decides when an ACK, a record or a repair leaves.

`receive` notes a datagram's number in `ReceivedDatagrams`, gives its ACK to `Recovery`, and gives its records
to `Inbound`, which returns them in order. `poll` runs the timers and has a packer fill datagrams: an ACK
first, then whatever `Outbound` has, as far as `Recovery` allows.

A datagram number is never used twice. Lost data goes again under a new number, so every ACK is unambiguous
and the number can serve as the cipher's nonce.
"""

from collections.abc import Callable
from functools import partial
from typing import Final

from pubsub_udp.errors import MalformedPacket, ProtocolViolation
from pubsub_udp.transport.coalescing import Coalescer
from pubsub_udp.transport.compact_packer import CompactPacker
from pubsub_udp.transport.confirmations import Confirmations
from pubsub_udp.transport.delayed_acks import LONG_ROUND_TRIP, DelayedAckPolicy, ack_delay
from pubsub_udp.transport.inbound import Inbound
from pubsub_udp.transport.liveness import Liveness
from pubsub_udp.transport.node import NEVER, Path, Transmit
from pubsub_udp.transport.outbound import Outbound
from pubsub_udp.transport.packer import Packer
from pubsub_udp.transport.parameters import TransportParameters
from pubsub_udp.transport.path_size import PathSize
from pubsub_udp.transport.queue_delay import QueueDelay
from pubsub_udp.transport.reassembly_budget import ReassemblyBudget
from pubsub_udp.transport.received import ReceivedDatagrams
from pubsub_udp.transport.records import Incoming, Record
from pubsub_udp.transport.recovery import LONGEST_PROBE_WAIT, METERED_ACK_DELAY, Recovery
from pubsub_udp.transport.repair import RepairSender
from pubsub_udp.transport.repair_receiver import RepairReceiver
from pubsub_udp.transport.rtt import RttEstimator
from pubsub_udp.transport.scheduler import weight_of
from pubsub_udp.transport.sealed_handshake import Ciphers
from pubsub_udp.transport.send_channel import PERIODIC_NAMES, NamePolicy, SendChannel
from pubsub_udp.wire.ack import Ack, ack_in
from pubsub_udp.wire.control import (
    CLOSE,
    CREDIT,
    OUTCOME,
    Close,
    Code,
    Outcome,
    decode_idle_probe,
)
from pubsub_udp.wire.datagram import FRAGMENT_HEAD, STAMPED_HEAD
from pubsub_udp.wire.handshake import Repair
from pubsub_udp.wire.header import (
    ACK_LATER,
    CONTROL_CHANNEL,
    FROM_LISTENER,
    SEQUENCED,
    STAMP_MASK,
    STAMPS_PER_SECOND,
    TAG_SIZE,
    Kind,
)
from pubsub_udp.wire.packet import Datagram, Packet
from pubsub_udp.wire.runs import MAX_RUN

MAX_NUMBER_JUMP: Final = 1 << 24  # no outage loses this many datagrams; a damaged number often claims to
LONGEST_FIRST_RTT: Final = 1.0  # a handshake that took longer has more likely met a pause
MIN_CLOSE_WAIT: Final = 0.25
RUNS_PER_BATCH: Final = 8
FEW_CONFIRMATIONS: Final = 2
# The key of the next three tables is whether the link is metered.
NAME_SHARES: Final = {False: 0.01, True: 0.005}  # of a channel's bytes, for repeating its names
# An ACK goes back over at most this many old datagrams, so that the count fits in two bytes, or in one.
ACK_REACHES: Final = {False: 16_000, True: 100}
UNREPORTED_LIMITS: Final = {False: 4, True: 16}
_NAK: Final = int(Kind.NAK)
_MESSAGE: Final = int(Kind.MESSAGE)
_REPAIR: Final = int(Kind.REPAIR)


class Connection:
    def __init__(
        self,
        parameters: TransportParameters,
        path: Path,
        now: float,
        on_work: Callable[[], None],
        budget: ReassemblyBudget | None = None,
    ) -> None:
        """The connection calls `on_work` when it has something new to send."""
        self.ciphers: Ciphers | None = None
        self.parameters = parameters
        self.id = parameters.connection_id
        self.keepalive = parameters.keepalive
        self.path = path
        self.last_heard = now
        self.closed_by_peer: Close | None = None
        self.rtt = RttEstimator(min(max(parameters.rtt, 1e-6), LONGEST_FIRST_RTT))
        self.liveness = Liveness(parameters, self.rtt)
        self.idle_probe_after = NEVER  # the silence after which the peer wants to hear from us
        self.path_size = PathSize(
            parameters.datagram_size, parameters.datagram_limit, now, parameters.is_metered
        )
        is_compact, is_metered, repair = (
            parameters.is_compact,
            parameters.is_metered,
            parameters.repair_in_force,
        )
        self.received = (
            ReceivedDatagrams(ACK_REACHES[is_metered], UNREPORTED_LIMITS[is_metered])
            if is_compact
            else ReceivedDatagrams()
        )
        self.inbound = Inbound(
            self._announce_credit,
            partial(budget.change, self._give_up_reassembly) if budget else None,
            parameters.bindings_from(not parameters.is_listener),
        )
        name_policy = NamePolicy(NAME_SHARES[is_metered], parameters.bindings_from(parameters.is_listener))
        self.outbound = Outbound(
            parameters.peer_credit, on_work, name_policy if is_compact else PERIODIC_NAMES
        )
        self.recovery = Recovery(
            self.outbound,
            self.path_size,
            self.rtt,
            max(1, parameters.peer_window),
            weight_of(parameters.nice),
            now,
            is_metered,
        )
        self._is_compact = is_compact
        self._opened_at = now
        self._queue_delay = QueueDelay(self.rtt, now)
        self._confirmations = Confirmations()
        self._coalescer = (
            Coalescer(self.outbound, self.path_size, self.rtt) if parameters.may_coalesce else None
        )
        self._holds_ack = False  # for a confirmation
        self._ack_policy = DelayedAckPolicy(self.rtt)
        self._long_round_trip = 0.0 if repair == Repair.MAX else LONG_ROUND_TRIP
        self._repair: RepairSender | None = None  # made when the path turns out to be long
        is_repaired = repair != Repair.OFF and self.rtt.minimum >= self._long_round_trip / 2
        self._repair_receiver = RepairReceiver(self.parameters.is_lean) if is_repaired else None
        self._direction = FROM_LISTENER if parameters.is_listener else 0
        self.closing = False
        self._close_deadline = NEVER

    def finished(self, now: float) -> bool:
        """Return whether the connection can be forgotten. Call this after `poll`."""
        if now >= self._close_deadline:
            return True
        # After the peer's CLOSE we linger, to acknowledge it again if it is repeated.
        lingering = self.closed_by_peer is not None
        return self.closing and not lingering and self.outbound.is_acked(Kind.CLOSE, CONTROL_CHANNEL)

    @property
    def worked_both_ways_at(self) -> float:
        """Return the last time at which we heard the peer, and had no sign that it does not hear us."""
        return min(
            self.last_heard, self.recovery.unanswered_since(UNREPORTED_LIMITS[self.parameters.is_metered])
        )

    @property
    def batch_size(self) -> int:
        """Return the largest size worth giving a record: a few runs, and less on a slow path."""
        size = self.path_size.size
        piece_size = (
            size
            - (STAMPED_HEAD if self._is_compact else FRAGMENT_HEAD).size
            - (TAG_SIZE if self.ciphers else 0)
        )
        return min(RUNS_PER_BATCH * MAX_RUN, int(self.recovery.window.size / 2 / size)) * piece_size

    def send_control(self, kind: int, body: bytes, now: float) -> Record:
        record = Record(kind, body, now)
        self.outbound.control_queue.put(record)
        self.outbound.wake(self.outbound.control)
        return record

    def send_soon(self, channel: SendChannel, size: int) -> None:
        """Wake a channel that has a new record of this size. It may wait for others."""
        if self._coalescer and (self.parameters.is_metered or (self._repair and self._repair.saves_bytes)):
            self._coalescer.add(channel, size)
            self.outbound.on_work()
        else:
            self.outbound.wake(channel)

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
        self._repair = self._coalescer = None
        self._ack_policy.on_ack_asked()
        self.outbound.abandon()
        self.inbound.drop_held()

    def dispose(self) -> None:
        """Abandon the connection for good, and break its reference cycles, so that it is freed at once.

        Otherwise it would wait for a full garbage collection, which a quiet broker may not run for hours.
        """
        self.abandon()
        self.outbound.on_work = lambda: None
        self.inbound.drop_callbacks()

    def _give_up_reassembly(self, now: float) -> None:
        self.close(Code.LIMIT, now, "the broker reassembles no more than total_reassembly_bytes")
        self.abandon()

    def confirm(self, channel: int, index: int) -> None:
        """Confirm a publisher's messages up to this index, in an ACK if it is waiting for one."""
        received = self.received
        if (
            self._is_compact
            and received.peer_awaits_ack
            and self._confirmations.add(channel, index, self.recovery.next_number)
        ):
            received.ack_due |= self._holds_ack
            self.outbound.on_work()
        else:
            self.outbound.notify(Kind.MESSAGE, channel, OUTCOME.encode(Outcome(index)))

    @property
    def saves_datagrams(self) -> bool:
        """Return whether the path is long or metered, so that a datagram less is worth a short wait."""
        return self._is_compact and (self.parameters.is_metered or self.rtt.minimum >= LONG_ROUND_TRIP)

    def hold_ack(self, now: float) -> None:
        """On a long or metered path, let the ACK wait for a confirmation, which saves two datagrams."""
        if self.received.ack_due and self.saves_datagrams:
            wait = METERED_ACK_DELAY if self.parameters.is_metered else self.rtt.minimum / 8
            self.received.hold_ack(now + wait, despite_gap=self._coalescer is not None)
            self._holds_ack = True

    def ping(self) -> None:
        """Send a heartbeat at the next poll, even if the window is full."""
        self.outbound.notify(Kind.HEARTBEAT, CONTROL_CHANNEL, b"")
        self.recovery.allow_probe()
        if self._is_compact and self.received.has_unreported:
            self.received.report_soon()

    def receive(self, datagram: Datagram, now: float) -> list[Incoming]:
        """Return what is ready for the layer above. A MalformedPacket leaves the connection as it was."""
        received, packets, ack = self.received, datagram.packets, None
        if not 0 < datagram.number <= received.largest + MAX_NUMBER_JUMP:
            raise MalformedPacket("a datagram number is out of range")
        if packets[0].kind <= _NAK:
            packets, ack = packets[1:], ack_in(packets[0])
            if ack.largest >= self.recovery.next_number:
                raise MalformedPacket("an ACK names a datagram that was never sent")
        credits: list[tuple[int, int]] = []
        close = _decode_transport_notices(packets, credits) if packets else None
        was_ack_due = received.ack_due
        if not received.add(datagram.number, datagram.run_length, bool(packets), now):
            return []
        if datagram.compact and datagram.packets[0].flags & ACK_LATER and not was_ack_due:
            received.hold_ack(now + ack_delay(self.rtt))
        if now - self.last_heard > LONGEST_PROBE_WAIT or now - self.last_heard > self.keepalive:
            self.recovery.probe_soon()
        self.last_heard = now
        ready = self._on_ack(ack, datagram.stamp, now) if ack else []
        for channel, limit in credits:
            self.outbound.on_credit(channel, limit)
        if packets and not self.closing:
            self._accept(packets, datagram.stamp, now, ready)
            if packets[-1].kind == _REPAIR and self._repair_receiver is None:  # the path has become longer
                self._repair_receiver = RepairReceiver(self.parameters.is_lean)
            if datagram.compact and self._repair_receiver:
                for lost in self._repair_receiver.receive(datagram):
                    self._accept(
                        [each for each in lost.packets if each.flags & SEQUENCED], lost.stamp, now, ready
                    )
        if self.closing:
            ready.clear()
        if close:
            self.closed_by_peer = close
            self._begin_closing(now)
        return ready

    def _on_ack(self, ack: Ack, stamp: int | None, now: float) -> list[Incoming]:
        """Return the confirmations in the ACK, as if each had come by itself."""
        sent_at = self.recovery.on_ack(ack, now)
        if stamp is None:
            return []
        if sent_at is not None:
            self._queue_delay.on_round_trip(now - sent_at - ack.held_us / 1e6, ack.held_us / 1e6, stamp, now)
        if self._confirmations.piggybacked:
            self._confirmations.on_ack(ack.ranges)
        if self._repair:
            self._repair.on_ack(ack.largest)
        if len(ack.confirmations) > FEW_CONFIRMATIONS:
            self.received.report_soon()  # so that the peer stops repeating them
        return [
            Incoming(_MESSAGE, channel, OUTCOME.encode(Outcome(index)), now, False)
            for channel, index in ack.confirmations
        ]

    def _accept(self, packets: list[Packet], stamp: int | None, now: float, ready: list[Incoming]) -> None:
        sent_at = now - self.rtt.minimum / 2 - (0.0 if stamp is None else self._queue_delay.of(stamp, now))
        try:
            for packet in packets:
                if packet.flags & SEQUENCED:
                    self.inbound.accept(packet, sent_at - packet.age_us / 1e6, now, ready)
                elif packet.kind == Kind.IDLE_PROBE:
                    self.idle_probe_after = decode_idle_probe(packet.body) or NEVER
                elif packet.kind not in _TRANSPORT_NOTICES:
                    ready.append(Incoming(packet.kind, packet.topic, packet.body, sent_at, False))
        except ProtocolViolation as violation:
            self.close(Code.PROTOCOL_VIOLATION, now, str(violation))

    def poll(self, now: float) -> list[Transmit]:
        received, outbound, repair = self.received, self.outbound, self._repair
        if self.closed_by_peer is None:
            self.recovery.run_timer(now)
        received.ack_due |= now >= received.ack_by
        is_repair_due = repair is not None and now >= repair.deadline
        if now >= self._ack_policy.ack_wanted_at:
            self._ack_policy.on_ack_asked()
            if not is_repair_due:
                outbound.notify(Kind.HEARTBEAT, CONTROL_CHANNEL, b"")
        if self._coalescer:
            self._coalescer.release_due(now)
        has_work = outbound.has_work
        if not (has_work or received.ack_due or is_repair_due):
            return []
        packer = self._new_packer(now)
        # Each copy of a CLOSE brings the final totals for a capture, since any may be the only one to arrive.
        is_final_ack = self.closing and received.received > 0
        if (
            received.ack_due
            or is_final_ack
            or (has_work and (received.totals_are_stale or received.peer_awaits_ack))
        ):
            self._add_ack(packer, now)
        if has_work or is_repair_due:
            packer.allowance = self.recovery.allowance(now)
            if outbound.due_notices:
                packer.add_notices(outbound)
            packer.add_records(outbound)
        packer.finish_datagram()
        if packer.allowance <= 0 and has_work and outbound.has_work:
            self.recovery.window.on_window_limited(self.recovery.next_number)
            if self._repair:
                self._repair.on_backlog(now)
        if (repair := self._repair) and isinstance(packer, CompactPacker):
            if is_repair_due:
                packer.add_timed_repair(repair)
                if packer.allowance <= 0:  # so that the window grows to hold the repair too
                    self.recovery.window.on_window_limited(self.recovery.next_number)
            repair.set_timer()
        self.path_size.should_search |= packer.has_fragmented
        if not self.closing and (size := self.path_size.take_probe(now)):
            self.recovery.expect_size_probe()
            packer.add_size_probe(size)
        return packer.transmits

    def deadline(self) -> float:
        if self.closed_by_peer:
            return min(self._close_deadline, self.received.ack_by)
        deadline = min(self.recovery.deadline(), self.received.ack_by)
        if self.closing:
            deadline = min(deadline, self._close_deadline)
        if self._ack_policy.ack_wanted_at < deadline:
            deadline = self._ack_policy.ack_wanted_at
        if self._repair:
            deadline = min(deadline, self._repair.deadline)
        return min(deadline, self._coalescer.deadline) if self._coalescer else deadline

    def _new_packer(self, now: float) -> Packer:
        cipher = self.ciphers.sending if self.ciphers else None
        size, recovery = self.path_size.size, self.recovery
        if not self._is_compact:
            return Packer(self.id, self._direction, self.path, size, recovery, cipher, now)
        stamp = int((now - self._opened_at) * STAMPS_PER_SECOND) & STAMP_MASK
        packer = CompactPacker(self.id, self._direction, self.path, size, recovery, cipher, now, stamp)
        if self.rtt.minimum >= self._long_round_trip and not self.closing:
            if self._repair is None and self.parameters.repair_in_force != Repair.OFF:
                self._repair = RepairSender(
                    self.parameters, self.rtt, self._ack_policy, self.recovery.loss, self.received.loss
                )
            packer.enable_delayed_acks(
                self._ack_policy, self._repair if self._repair and self._repair.is_wanted(now) else None
            )
        return packer

    def _add_ack(self, packer: Packer, now: float) -> None:
        kind, ack = self.received.make_ack(now)
        if self._confirmations.piggybacked:
            ack.confirmations = self._confirmations.take(self.recovery.next_number)
        self._holds_ack = False
        packer.add_ack(kind, ack)

    def _announce_credit(self, channel: int, limit: int) -> None:
        self.outbound.notify(Kind.CREDIT, channel, CREDIT.encode(limit))


_TRANSPORT_NOTICES: Final = frozenset({Kind.CREDIT, Kind.CLOSE, Kind.HEARTBEAT, Kind.REPAIR})


def _decode_transport_notices(packets: list[Packet], credits: list[tuple[int, int]]) -> Close | None:
    """Append each channel and its new limit to `credits`, and return the peer's CLOSE if there is one."""
    close = None
    for packet in packets:
        if packet.flags & SEQUENCED:
            continue
        if packet.kind == Kind.CREDIT:
            credits.append((packet.topic, CREDIT.decode(packet.body)))
        elif packet.kind == Kind.CLOSE:
            close = CLOSE.decode(packet.body)
    return close
