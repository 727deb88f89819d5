"""Places topics, commands and client names on members by consistent hashing. Clients use it too."""

import struct
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from hashlib import shake_128
from typing import Final

from pubsub_udp.wire.ring import RingMember

POINTS: Final = 512  # for each member; shares then differ by about 4%


def _hashes(name: str, count: int) -> tuple[int, ...]:
    return struct.unpack(f">{count}Q", shake_128(name.encode()).digest(8 * count))


@lru_cache(maxsize=16)
def _circle(names: tuple[str, ...]) -> tuple[list[int], list[int]]:
    points = sorted((point, index) for index, name in enumerate(names) for point in _hashes(name, POINTS))
    return [point for point, _ in points], [index for _, index in points]


class ConsistentHash:
    def __init__(self, members: Sequence[RingMember], copies: int) -> None:
        self.members = members
        self.copies = min(copies, len(members))
        self.majority = self.copies // 2 + 1  # of a topic's replicas
        self._points, self._indices = _circle(tuple(member.name for member in members))

    def owner(self, key: str) -> RingMember:
        return self.members[self._indices[self._position(key) % len(self._points)]]

    def replicas(self, key: str) -> list[RingMember]:
        """Return the owner, and then its followers, which are the next distinct members on the circle."""
        position, found = self._position(key), dict[int, None]()
        while len(found) < self.copies:
            found[self._indices[position % len(self._points)]] = None
            position += 1
        return [self.members[index] for index in found]

    def neighbours(self, name: str) -> tuple[str, str]:
        """Return the members before and after this one, going by each member's first point."""
        order = sorted((member.name for member in self.members), key=lambda each: _hashes(each, 1))
        position = order.index(name)
        return order[position - 1], order[(position + 1) % len(order)]

    def _position(self, key: str) -> int:
        return bisect_left(self._points, _hashes(key, 1)[0])
