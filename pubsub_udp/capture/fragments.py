"""Joins IP fragments, in one pass over a file or in many splits of it, with the same outcome."""

import heapq
from collections import OrderedDict
from collections.abc import Iterable
from typing import Final, NamedTuple

# A datagram's fragments must lie within so many bytes of the file. That bounds the memory for those that
# wait, and keeps a stray one from joining a later datagram with the same identification.
REACH: Final = 4 << 20

DatagramKey = tuple[int, ...]


class Fragment(NamedTuple):
    offset: int  # of its bytes in the file
    key: DatagramKey
    protocol: int
    place: int  # of its bytes in the datagram
    size: int
    is_last: bool
    content: bytes = b""  # left out where only the outcome matters


class _Datagram:
    def __init__(self) -> None:
        self.fragments: list[Fragment] = []
        self.size: int | None = None
        self._covered = 0
        self._beyond_a_hole: list[tuple[int, int]] = []

    def add(self, fragment: Fragment) -> bool:
        """Returns whether it is now complete."""
        self.fragments.append(fragment)
        end = fragment.place + fragment.size
        if fragment.is_last:
            self.size = end
        heapq.heappush(self._beyond_a_hole, (fragment.place, end))
        while self._beyond_a_hole and self._beyond_a_hole[0][0] <= self._covered:
            self._covered = max(self._covered, heapq.heappop(self._beyond_a_hole)[1])
        return self.size is not None and self._covered >= self.size


class Reassembler:
    """Takes fragments in file order."""

    def __init__(self, waiting: Iterable[Fragment] = ()) -> None:
        self._datagrams: OrderedDict[DatagramKey, _Datagram] = OrderedDict()  # oldest first
        for fragment in waiting:
            self.add(fragment)

    def add(self, fragment: Fragment) -> list[Fragment]:
        """All fragments of the datagram that this one completes, if it does."""
        while self._datagrams and self._oldest_offset() + REACH < fragment.offset:
            self._datagrams.popitem(last=False)
        datagram = self._datagrams.setdefault(fragment.key, _Datagram())
        return self._datagrams.pop(fragment.key).fragments if datagram.add(fragment) else []

    def waiting(self, keys: Iterable[DatagramKey] | None = None) -> list[Fragment]:
        keys = self._datagrams if keys is None else [key for key in keys if key in self._datagrams]
        return sorted(fragment for key in keys for fragment in self._datagrams[key].fragments)

    def _oldest_offset(self) -> int:
        return next(iter(self._datagrams.values())).fragments[0].offset


def join(fragments: list[Fragment]) -> tuple[int, bytes]:
    """A complete datagram's protocol and bytes. Where fragments overlap, the later one counts."""
    content = bytearray(max(fragment.place + fragment.size for fragment in fragments))
    for fragment in fragments:
        content[fragment.place : fragment.place + fragment.size] = fragment.content
    return next(fragment.protocol for fragment in fragments if not fragment.place), bytes(content)


class LooseEnds:
    """Of a split's fragments, those that may belong with another split's. The rest need not leave it."""

    def __init__(self, split_start: int) -> None:
        self._out_of_reach = split_start + REACH
        self._early_keys: set[DatagramKey] = set()
        self._with_early_keys: list[Fragment] = []
        self._others = Reassembler()

    def add(self, fragment: Fragment) -> None:
        if fragment.offset <= self._out_of_reach:
            self._early_keys.add(fragment.key)
        if fragment.key in self._early_keys:
            self._with_early_keys.append(fragment)
        else:
            self._others.add(fragment)

    def fragments(self) -> tuple[Fragment, ...]:
        return tuple(sorted(self._with_early_keys + self._others.waiting()))
