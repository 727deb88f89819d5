"""Keeps the datagrams that have been sent and are neither acknowledged nor lost (RFC 9002, appendix A.1).

A run of fragments is one entry, which is split only when an ACK or a loss covers part of it. The entries stay
in the order of their numbers, and the counts of what is in flight are always their sums.
"""

from collections import deque
from typing import cast

from pubsub_udp.transport.records import Chunk, Notice

Frames = list[Chunk | Notice]  # what has to be resent if its datagram is lost


class SentPacket:
    """Describes one sent datagram, or a run of them that carries a single chunk."""

    __slots__ = ("count", "first", "frames", "piece_size", "segment_size", "sent_at", "size")

    def __init__(
        self,
        first: int,
        count: int,
        size: int,
        segment_size: int,
        sent_at: float,
        frames: Frames,
        piece_size: int = 0,
    ) -> None:
        """`piece_size` is how much of its record each datagram of a run carries."""
        self.piece_size = piece_size
        self.first = first
        self.count = count
        self.size = size
        self.segment_size = segment_size
        self.sent_at = sent_at
        self.frames = frames

    @property
    def largest_datagram(self) -> int:
        return min(self.size, self.segment_size)

    def split_off(self, count: int) -> "SentPacket":
        """Remove a run's first `count` datagrams, and return them as an entry of their own."""
        chunk = cast(Chunk, self.frames[0])
        record, start, end = chunk.record, chunk.start, chunk.end
        middle = start + count * self.piece_size
        size = count * self.segment_size
        head = SentPacket(
            self.first,
            count,
            size,
            self.segment_size,
            self.sent_at,
            [Chunk(record, start, middle)],
            self.piece_size,
        )
        self.first += count
        self.count -= count
        self.size -= size
        self.frames = [Chunk(record, middle, end)]
        return head


def _is_still_needed(item: Chunk | Notice) -> bool:
    return isinstance(item, Notice) or not (item.is_copy or item.record.acked)


class SentPackets:
    def __init__(self) -> None:
        self.bytes_in_flight = 0
        self.datagrams_in_flight = 0
        self._entries: deque[SentPacket] = deque()  # by number

    @property
    def oldest(self) -> SentPacket | None:
        return self._entries[0] if self._entries else None

    def add(self, sent: SentPacket) -> None:
        self._entries.append(sent)
        self.bytes_in_flight += sent.size
        self.datagrams_in_flight += sent.count

    def take_acked(self, ranges: list[tuple[int, int]]) -> list[SentPacket]:
        entries = self._entries
        acked, passed = [], []
        for start, end in ranges:
            while entries and entries[0].first < end:
                sent = entries[0]
                if sent.first + sent.count <= start:
                    passed.append(entries.popleft())
                elif sent.first < start:
                    passed.append(sent.split_off(start - sent.first))
                else:
                    acked.append(self.take_oldest(end))
        if passed:
            entries.extendleft(reversed(passed))
        assert entries or self.bytes_in_flight == self.datagrams_in_flight == 0, (
            "the datagrams in flight are miscounted"
        )
        return acked

    def take_oldest(self, below: int) -> SentPacket:
        """Remove and return the oldest entry, or as much of it as is numbered below `below`."""
        sent = self._entries[0]
        if sent.first + sent.count > below:
            sent = sent.split_off(below - sent.first)
        else:
            self._entries.popleft()
        self.bytes_in_flight -= sent.size
        self.datagrams_in_flight -= sent.count
        return sent

    def take_frames_for_probe(self) -> SentPacket | None:
        """Return a copy of the oldest datagram whose frames are needed, and leave the original empty."""
        for position, sent in enumerate(self._entries):
            if not any(map(_is_still_needed, sent.frames)):
                continue
            single = sent
            if sent.count > 1:
                single = sent.split_off(1)
                self._entries.insert(position, single)
            frames, single.frames = single.frames, []
            return SentPacket(single.first, 1, single.size, single.segment_size, single.sent_at, frames)
        return None
