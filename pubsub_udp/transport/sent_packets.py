"""Keeps the datagrams that have been sent and are neither acknowledged nor lost (RFC 9002, appendix A.1).

A run of fragments is one entry, which is split only when an ACK or a loss covers part of it. The entries stay
in the order of their numbers, and the counts of what is in flight are always their sums.
"""

from collections import deque
from typing import cast

from pubsub_udp.transport.records import Notice, Span

Cargo = list[Span | Notice]  # what has to be resent if its datagram is lost


class Flight:
    """Describes one sent datagram, or a run of them that carries a single chunk."""

    __slots__ = ("cargo", "count", "first", "piece_size", "segment_size", "sent_at", "size")

    def __init__(
        self,
        first: int,
        count: int,
        size: int,
        segment_size: int,
        sent_at: float,
        cargo: Cargo,
        piece_size: int = 0,
    ) -> None:
        """`piece_size` is how much of its record each datagram of a run carries."""
        self.piece_size = piece_size
        self.first = first
        self.count = count
        self.size = size
        self.segment_size = segment_size
        self.sent_at = sent_at
        self.cargo = cargo

    @property
    def largest_datagram(self) -> int:
        return min(self.size, self.segment_size)

    def split_off(self, count: int) -> "Flight":
        """Remove a run's first `count` datagrams, and return them as an entry of their own."""
        record, start, end, _ = cast(Span, self.cargo[0])
        middle = start + count * self.piece_size
        size = count * self.segment_size
        head = Flight(
            self.first,
            count,
            size,
            self.segment_size,
            self.sent_at,
            [Span(record, start, middle)],
            self.piece_size,
        )
        self.first += count
        self.count -= count
        self.size -= size
        self.cargo = [Span(record, middle, end)]
        return head


def _is_still_needed(item: Span | Notice) -> bool:
    return isinstance(item, Notice) or not (item.is_copy or item.record.acked)


class SentPackets:
    def __init__(self) -> None:
        self.bytes_in_flight = 0
        self.datagrams_in_flight = 0
        self._flights: deque[Flight] = deque()  # by number

    @property
    def oldest(self) -> Flight | None:
        return self._flights[0] if self._flights else None

    def add(self, flight: Flight) -> None:
        self._flights.append(flight)
        self.bytes_in_flight += flight.size
        self.datagrams_in_flight += flight.count

    def take_acked(self, ranges: list[tuple[int, int]]) -> list[Flight]:
        flights = self._flights
        acked, passed = [], []
        for start, end in ranges:
            while flights and flights[0].first < end:
                flight = flights[0]
                if flight.first + flight.count <= start:
                    passed.append(flights.popleft())
                elif flight.first < start:
                    passed.append(flight.split_off(start - flight.first))
                else:
                    acked.append(self.take_oldest(end))
        flights.extendleft(reversed(passed))
        assert flights or self.bytes_in_flight == self.datagrams_in_flight == 0, (
            "the datagrams in flight are miscounted"
        )
        return acked

    def take_oldest(self, below: int) -> Flight:
        """Remove and return the oldest entry, or as much of it as is numbered below `below`."""
        flight = self._flights[0]
        if flight.first + flight.count > below:
            flight = flight.split_off(below - flight.first)
        else:
            self._flights.popleft()
        self.bytes_in_flight -= flight.size
        self.datagrams_in_flight -= flight.count
        return flight

    def unload_oldest(self) -> Flight | None:
        """Return a copy of the oldest datagram whose frames are needed, and leave the original empty."""
        for position, flight in enumerate(self._flights):
            if not any(map(_is_still_needed, flight.cargo)):
                continue
            single = flight
            if flight.count > 1:
                single = flight.split_off(1)
                self._flights.insert(position, single)
            cargo, single.cargo = single.cargo, []
            return Flight(single.first, 1, single.size, single.segment_size, single.sent_at, cargo)
        return None
