"""Keeps the publish confirmations that are piggybacked on ACKs.

An ACK is never retransmitted, so each one repeats a confirmation until the peer has acknowledged an ACK that
carried it. A confirmation may be piggybacked only if the peer is still waiting for an ACK. Such a peer keeps
probing until an ACK arrives, so the confirmation cannot be lost for good.
"""

from bisect import bisect_left
from typing import Final

MAX_PIGGYBACKED: Final = 8
REMEMBERED_ACKS: Final = 16


class Confirmations:
    __slots__ = ("_acks", "_first_numbers", "piggybacked")

    def __init__(self) -> None:
        self.piggybacked: dict[int, int] = {}  # by channel: the index up to which it is confirmed
        self._first_numbers: dict[int, int] = {}  # by channel: no earlier datagram has had that index
        self._acks: list[int] = []  # the numbers of the last datagrams that have had any

    def add(self, channel: int, index: int, next_number: int) -> bool:
        """Add a confirmation, and return whether there was room for it."""
        if len(self.piggybacked) >= MAX_PIGGYBACKED and channel not in self.piggybacked:
            return False
        self.piggybacked[channel], self._first_numbers[channel] = index, next_number
        return True

    def take(self, number: int) -> list[tuple[int, int]]:
        """Return the confirmations for the ACK in the datagram with this number."""
        self._acks.append(number)
        if len(self._acks) > REMEMBERED_ACKS:
            self._acks.pop(0)
        return list(self.piggybacked.items())

    def on_ack(self, ranges: list[tuple[int, int]]) -> None:
        for number in reversed(self._acks):
            position = bisect_left(ranges, (number + 1,))
            if position and ranges[position - 1][1] > number:
                for channel in [each for each, first in self._first_numbers.items() if first <= number]:
                    del self.piggybacked[channel], self._first_numbers[channel]
                return
