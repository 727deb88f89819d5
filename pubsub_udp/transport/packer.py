"""Fills datagrams in the long form. Small packets share one; a large record goes as a run of fragments."""

from typing import Final

from pubsub_udp.transport.node import Path, Transmit
from pubsub_udp.transport.outbound import Outbound
from pubsub_udp.transport.records import Chunk
from pubsub_udp.transport.recovery import Recovery
from pubsub_udp.transport.sent_packets import Frames, SentPacket
from pubsub_udp.wire.ack import Ack, encode_ack
from pubsub_udp.wire.datagram import (
    FRAGMENT_HEAD,
    PLAIN_HEAD,
    RECORD_HEAD,
    STAMPED_HEAD,
    encode_plain,
    encode_record,
)
from pubsub_udp.wire.header import CONTROL_CHANNEL, TAG_SIZE, Kind
from pubsub_udp.wire.packet import Packet
from pubsub_udp.wire.runs import MAX_RUN, encode_run
from pubsub_udp.wire.sealing import Cipher, seal

MAX_AGE_US: Final = (1 << 63) - 1
_PLAIN_HEAD_SIZE: Final = PLAIN_HEAD.size
_RECORD_HEAD_SIZE: Final = RECORD_HEAD.size


class Packer:
    """A packer lives for one call of `Connection.poll`, and collects its datagrams in `transmits`."""

    __slots__ = (
        "_cipher",
        "_connection",
        "_direction",
        "_empty_room",
        "_frames",
        "_now",
        "_parts",
        "_path",
        "_plain_head_size",
        "_record_head_size",
        "_recovery",
        "_room",
        "_size",
        "_stamp",
        "_tag_size",
        "allowance",
        "has_fragmented",
        "transmits",
    )

    def __init__(
        self,
        connection: int,
        direction: int,
        path: Path,
        size: int,
        recovery: Recovery,
        cipher: Cipher | None,
        now: float,
    ) -> None:
        self.transmits: list[Transmit] = []
        self.allowance = 0  # datagrams; an ACK needs none
        self._connection = connection
        self._direction = direction
        self._path = path
        self._cipher = cipher
        self._tag_size = TAG_SIZE if cipher else 0
        self._size = size - self._tag_size
        self._recovery = recovery
        self._now = now
        self._plain_head_size, self._record_head_size = _PLAIN_HEAD_SIZE, _RECORD_HEAD_SIZE
        self._parts: list[bytes] = []
        self._frames: Frames = []
        self._room = self._empty_room = self._size
        self._stamp: int | None = None
        self.has_fragmented = False  # whether a record was too large for one datagram

    def add_ack(self, kind: int, ack: Ack) -> None:
        self._add_plain(kind, CONTROL_CHANNEL, 0, encode_ack(ack))

    def add_notices(self, outbound: Outbound) -> None:
        """Add the notices that are due. Those that fit beside an ACK go even when the window is full."""
        due = outbound.due_notices
        while due:
            notice, flags = due[next(iter(due))]
            if self._plain_head_size + len(notice.body) > self._room:
                self.finish_datagram()
            if self.allowance <= 0 and not self._parts:
                return
            del due[notice.key]
            self._add_plain(notice.kind, notice.channel, flags, notice.body)
            self._frames.append(notice)

    def add_records(self, outbound: Outbound) -> None:
        for _ in range(outbound.steps_per_poll):
            if self.allowance <= 0 or not (upcoming := outbound.peek(self._now)):
                return
            chunk, flags = upcoming
            record = chunk.record
            is_whole = chunk.end - chunk.start == len(record.body)
            size = self._record_head_size + len(record.abridged or record.body)
            if is_whole and size <= self._room:
                self._add_whole(chunk, flags)
                outbound.advance(chunk, chunk.end)
            elif self._parts:
                self.finish_datagram()
            else:
                self.has_fragmented = True
                outbound.advance(chunk, self._add_run(chunk, flags))

    def add_size_probe(self, size: int) -> None:
        self.finish_datagram()
        self._add_plain(Kind.HEARTBEAT, CONTROL_CHANNEL, 0, bytes(size - PLAIN_HEAD.size - self._tag_size))
        self._send_datagram(self._parts[0], is_ack_eliciting=True)

    def finish_datagram(self) -> None:
        if self._parts:
            self._send_datagram(b"".join(self._parts), is_ack_eliciting=False)

    def _send_datagram(self, data: bytes, is_ack_eliciting: bool) -> None:
        """Seal and send a datagram. With `is_ack_eliciting`, it draws an ACK even if it has no frames."""
        if self._cipher:
            data = seal(data, self._cipher)
        if self._frames or is_ack_eliciting:
            self._send(data, len(data), self._frames)
        else:
            self.transmits.append(Transmit(data, len(data), self._path))
            self._recovery.on_ack_sent(self._now)
        self._parts, self._frames, self._room = [], [], self._empty_room

    def _add_whole(self, chunk: Chunk, flags: int) -> None:
        record = chunk.record
        packet = encode_record(
            record.kind,
            record.channel,
            record.sequence,
            self._connection,
            self._recovery.next_number,
            flags | self._direction,
            self._age_us(record.born),
            record.body,
        )
        self._append(packet)
        self._frames.append(chunk)

    def _add_run(self, chunk: Chunk, flags: int) -> int:
        """Send as much of the chunk as one run may hold, and return the position reached."""
        record, start, end = chunk.record, chunk.start, chunk.end
        piece_size = self._size - (FRAGMENT_HEAD if self._stamp is None else STAMPED_HEAD).size
        end = min(end, start + min(self.allowance, MAX_RUN) * piece_size)
        fragment = Packet(
            record.kind,
            record.channel,
            record.sequence,
            flags | self._direction,
            self._age_us(record.born),
            start,
            len(record.body),
            record.body,
        )
        number = self._recovery.next_number
        data = encode_run(
            self._connection, number, fragment, piece_size, self._cipher, self._stamp, start, end
        )
        self._send(data, self._size + self._tag_size, [Chunk(record, start, end)], piece_size)
        return end

    def _age_us(self, born: float) -> int:
        return min(max(0, int((self._now - born) * 1e6)), MAX_AGE_US)

    def _add_plain(self, kind: int, channel: int, flags: int, body: bytes) -> None:
        number = self._recovery.next_number
        self._append(encode_plain(kind, channel, self._connection, number, flags | self._direction, body))

    def _append(self, packet: bytes) -> None:
        self._parts.append(packet)
        self._room -= len(packet)

    def _send(self, data: bytes, segment_size: int, frames: Frames, piece_size: int = 0) -> None:
        count = -(-len(data) // segment_size)
        recovery = self._recovery
        recovery.on_sent(
            SentPacket(recovery.next_number, count, len(data), segment_size, self._now, frames, piece_size)
        )
        recovery.next_number += count
        self.allowance -= count
        self.transmits.append(Transmit(data, segment_size, self._path))
