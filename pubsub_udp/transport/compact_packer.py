"""Fills datagrams in the compact form, and adds their repair. Only a run of fragments keeps the long form."""

from typing import Final

from pubsub_udp.transport.delayed_acks import DelayedAckPolicy
from pubsub_udp.transport.node import Path
from pubsub_udp.transport.packer import Packer
from pubsub_udp.transport.records import Chunk, Record
from pubsub_udp.transport.recovery import Recovery
from pubsub_udp.transport.repair import (
    LARGEST_COPIED,
    LARGEST_COVERED,
    UDP_AND_IP,
    RedundantCopy,
    RepairSender,
)
from pubsub_udp.wire import compact
from pubsub_udp.wire.ack import Ack, encode_compact_ack
from pubsub_udp.wire.compact import encode_first_head, encode_later_head, plain_tail, record_tail
from pubsub_udp.wire.header import ABRIDGED, ACK_LATER, CONTROL_CHANNEL, FRAGMENT, REDUNDANT, SEQUENCED, Kind
from pubsub_udp.wire.repair import encode_repair
from pubsub_udp.wire.sealing import Cipher
from pubsub_udp.wire.varint import encode_varint

# The first packet's head is at most this much longer than the shortest head of a later packet.
FIRST_HEAD_EXTRA: Final = compact.NUMBER_AT + 8 - 4
# A symbol's datagram is at most this much longer than the largest datagram that it covers.
SYMBOL_EXTRA: Final = compact.NUMBER_AT + 8 + 2 + 5 + 2
LARGEST_UNACKED: Final = 300  # bytes of a datagram that may go without an ACK of its own
MAX_DISTANCE: Final = 0x3FFF


class CompactPacker(Packer):
    __slots__ = ("_ack_policy", "_first", "_has_new", "_is_covered", "_repair", "_small")

    def __init__(
        self,
        connection: int,
        direction: int,
        path: Path,
        size: int,
        recovery: Recovery,
        cipher: Cipher | None,
        now: float,
        stamp: int,
    ) -> None:
        super().__init__(connection, direction, path, size, recovery, cipher, now)
        self._stamp = stamp
        self._plain_head_size = compact.LARGEST_PLAIN_HEAD
        self._record_head_size = compact.LARGEST_RECORD_HEAD
        self._room = self._empty_room = self._size - FIRST_HEAD_EXTRA
        self._first = 0, 0, 0, 0  # the type, topic, sequence byte and flags of the datagram's first packet
        self._ack_policy: DelayedAckPolicy | None = None
        self._repair: RepairSender | None = None
        self._has_new = self._is_covered = False
        self._small: list[Record] = []  # the datagram's new records that are small enough to be copied

    def enable_delayed_acks(self, ack_policy: DelayedAckPolicy, repair: RepairSender | None) -> None:
        """Let ACKs be delayed, and add repair if there is a `repair`. Call this before adding anything."""
        self._ack_policy, self._repair = ack_policy, repair
        if repair and (repair.sends_symbols or repair.saves_bytes):
            self._room = self._empty_room = self._empty_room - SYMBOL_EXTRA

    def add_ack(self, kind: int, ack: Ack) -> None:
        topic, count, body = encode_compact_ack(ack)
        self._add(kind, topic, count, 0, plain_tail(body))

    def add_timed_repair(self, repair: RepairSender) -> None:
        """Send the repair whose timer has run out, in datagrams of its own."""
        self.finish_datagram()
        self._repair = None
        if copies := repair.take_timed(self._now):
            if self.allowance > 0 and repair.spend(self._datagram_cost):
                self._add_copies(copies, repair)
            self._finish(ACK_LATER * repair.follows_at_once(self._now), is_ack_eliciting=True)
        for left in reversed(range(repair.take_symbols(self._recovery.next_number, self._now))):
            body = encode_repair(self._recovery.next_number, repair.sources)
            if self.allowance <= 0 or not repair.spend(self._datagram_cost + len(body)):
                return
            self._add_plain(Kind.REPAIR, CONTROL_CHANNEL, 0, body)
            self._finish(ACK_LATER if left else 0, is_ack_eliciting=True)

    def add_size_probe(self, size: int) -> None:
        self.finish_datagram()
        room = size - self._tag_size - compact.NUMBER_AT - len(encode_varint(self._recovery.next_number))
        self._add_plain(Kind.HEARTBEAT, CONTROL_CHANNEL, 0, bytes(room - len(encode_varint(room))))
        self._finish(0, is_ack_eliciting=True)

    def finish_datagram(self) -> None:
        if not self._parts:
            return
        ack_policy, repair, now = self._ack_policy, self._repair, self._now
        if ack_policy is None or not self._frames:
            self._finish(0)
            return
        size = self._empty_room - self._room + FIRST_HEAD_EXTRA
        number, is_coalesced = self._recovery.next_number, False
        if repair:
            is_coalesced = len(self._small) > 1 and repair.saves_bytes
            for record in () if is_coalesced else self._small:
                repair.protect(record, number, now)
            self._small.clear()
            repair.earn(size + self._tag_size)
            self._add_copies(repair.take_piggybacked(now), repair)
        is_followed = bool(repair and repair.follows_at_once(now, is_coalesced))
        may_wait = self._has_new and size <= LARGEST_UNACKED and not (repair and repair.is_bursty)
        data = self._finish(ACK_LATER * (is_followed or (may_wait and ack_policy.take_ack_later(now))))
        if repair and (is_coalesced or (self._is_covered and repair.sends_symbols)):
            repair.cover(number, data, now)
        self._has_new = self._is_covered = False

    @property
    def _datagram_cost(self) -> int:
        return UDP_AND_IP + self._tag_size + compact.NUMBER_AT

    def _finish(self, flag: int, is_ack_eliciting: bool = False) -> bytes:
        """Send the datagram, and return it unsealed."""
        if not self._parts:
            return b""
        kind, topic, low, flags = self._first
        flags |= flag | self._direction
        number = self._recovery.next_number
        assert self._stamp is not None
        data = encode_first_head(kind, topic, low, flags, self._connection, self._stamp, number)
        data += b"".join(self._parts)
        if flag:
            self._recovery.expect_late_ack()
        elif self._ack_policy and (self._frames or is_ack_eliciting):
            self._ack_policy.on_ack_asked()
        self._send_datagram(data, is_ack_eliciting)
        return data

    def _add(self, kind: int, topic: int, low: int, flags: int, tail: bytes) -> None:
        if self._parts:
            self._append(encode_later_head(kind, topic, low, flags) + tail)
        else:
            self._first = kind, topic, low, flags
            self._parts.append(tail)
            self._room -= len(tail) + 4

    def _add_plain(self, kind: int, channel: int, flags: int, body: bytes) -> None:
        self._add(kind, channel, 0, flags, plain_tail(body))

    def _add_whole(self, chunk: Chunk, flags: int) -> None:
        record = chunk.record
        body = record.abridged or record.body
        tail = record_tail(record.sequence, self._age_us(record.born), body)
        form = SEQUENCED | ABRIDGED if record.abridged else SEQUENCED
        self._add(record.kind, record.channel, record.sequence & 0xFF, flags | form, tail)
        self._frames.append(chunk)
        if self._ack_policy and not flags:
            self._note_new()
            if self._repair and len(body) <= LARGEST_COPIED:
                self._small.append(record)
            self._is_covered |= len(body) > LARGEST_COPIED

    def _add_run(self, chunk: Chunk, flags: int) -> int:
        """Send a protected record's fragments one by one, because a symbol covers only compact datagrams."""
        record, start, end = chunk.record, chunk.start, chunk.end
        if not (self._repair and self._repair.sends_symbols) or flags or len(record.body) > LARGEST_COVERED:
            return super()._add_run(chunk, flags)
        end = min(end, start + self._room - compact.LARGEST_FRAGMENT_HEAD)
        tail = record_tail(
            record.sequence, self._age_us(record.born), record.body[start:end], start, len(record.body)
        )
        self._add(record.kind, record.channel, record.sequence & 0xFF, SEQUENCED | FRAGMENT, tail)
        self._frames.append(Chunk(record, start, end))
        self._note_new()
        self._is_covered = True
        return end

    def _note_new(self) -> None:
        if self._ack_policy and not self._has_new:
            self._has_new = True
            self._ack_policy.on_new_records(self._now)

    def _add_copies(self, copies: list[RedundantCopy], repair: RepairSender) -> None:
        for copy in copies:
            record, distance = copy.record, self._recovery.next_number - copy.number
            body = record.abridged or record.body
            tail = record_tail(record.sequence, self._age_us(record.born), body, distance)
            size = compact.LARGEST_PLAIN_HEAD + len(tail)
            if size <= self._room and distance <= MAX_DISTANCE and repair.spend(len(tail) + 4):
                flags = SEQUENCED | REDUNDANT | (ABRIDGED if record.abridged else 0)
                self._add(record.kind, record.channel, record.sequence & 0xFF, flags, tail)
                self._frames.append(Chunk(record, 0, len(record.body), is_copy=True))
