"""Join IP fragments, in one pass over a file or in many splits of it, with the same outcome."""

import heapq
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Final, NamedTuple

# A datagram's fragments must lie within so many bytes of the file. That bounds the memory for those that
# wait, and keeps a stray one from joining a later datagram with the same identification.
REACH: Final = 4 << 20

# A key ends with the number of IP headers around the datagram's own.
DatagramKey = tuple[int, ...]


class Carrier(NamedTuple):
    """This names the fragments of a tunnel's packet that held an inner fragment, and where that starts."""

    fragments: tuple["Fragment", ...]
    start: int


class Fragment(NamedTuple):
    offset: int  # of its bytes in the file, or of those of its carrier's last fragment
    key: DatagramKey
    protocol: int
    fragment_offset: int  # of its bytes in the datagram
    size: int
    is_last: bool
    content: bytes = b""  # left out where only the outcome matters
    carrier: Carrier | None = None
    may_open_tunnel: bool = False  # It is the first fragment of what may be a tunnel's packet.


class _Datagram:
    def __init__(self) -> None:
        self.fragments: list[Fragment] = []
        self.size: int | None = None
        self._covered = 0
        self._beyond_a_hole: list[tuple[int, int]] = []

    def add(self, fragment: Fragment) -> bool:
        """Return whether it is now complete."""
        self.fragments.append(fragment)
        end = fragment.fragment_offset + fragment.size
        if fragment.is_last:
            self.size = end
        heapq.heappush(self._beyond_a_hole, (fragment.fragment_offset, end))
        while self._beyond_a_hole and self._beyond_a_hole[0][0] <= self._covered:
            self._covered = max(self._covered, heapq.heappop(self._beyond_a_hole)[1])
        return self.size is not None and self._covered >= self.size


class Reassembler:
    """This takes the fragments of each depth of nesting in file order."""

    def __init__(self, waiting: Iterable[Fragment] = ()) -> None:
        # Each depth has its own queue, oldest first, because the depths are read one after another.
        self._by_depth: dict[int, OrderedDict[DatagramKey, _Datagram]] = defaultdict(OrderedDict)
        for fragment in waiting:
            self.add(fragment)

    def add(self, fragment: Fragment) -> list[Fragment]:
        """Return all fragments of the datagram that this one completes, if it completes one."""
        datagrams = self._by_depth[fragment.key[-1]]
        while datagrams and next(iter(datagrams.values())).fragments[0].offset + REACH < fragment.offset:
            datagrams.popitem(last=False)
        datagram = datagrams.setdefault(fragment.key, _Datagram())
        return datagrams.pop(fragment.key).fragments if datagram.add(fragment) else []

    def waiting(self, keys: Iterable[DatagramKey] | None = None) -> list[Fragment]:
        if keys is None:
            keys = [key for datagrams in self._by_depth.values() for key in datagrams]
        found = (self._by_depth[key[-1]].get(key) for key in keys)
        return sorted(fragment for datagram in found if datagram for fragment in datagram.fragments)


def join(fragments: list[Fragment]) -> tuple[int, bytes]:
    """Return a complete datagram's protocol and bytes. Where fragments overlap, the later one counts."""
    content = bytearray(max(fragment.fragment_offset + fragment.size for fragment in fragments))
    for fragment in fragments:
        content[fragment.fragment_offset : fragment.fragment_offset + fragment.size] = fragment.content
    return next(fragment.protocol for fragment in fragments if not fragment.fragment_offset), bytes(content)


def stored_parts(fragment: Fragment) -> list[Fragment]:
    """Return the outermost fragments that hold this one's bytes, which are the ones that lie in the file."""
    if fragment.carrier is None:
        return [fragment]
    return [part for outer in fragment.carrier.fragments for part in stored_parts(outer)]


def with_content(fragment: Fragment, read: Callable[[int, int], bytes]) -> Fragment:
    """Return the fragment with its bytes. `read` takes an offset in the file and a size."""
    if fragment.carrier is None:
        return fragment._replace(content=read(fragment.offset, fragment.size))
    _, packet = join([with_content(outer, read) for outer in fragment.carrier.fragments])
    return fragment._replace(content=packet[fragment.carrier.start :][: fragment.size])


class BoundaryFragments:
    """This keeps those of a split's fragments that may belong with another split's. The rest stay in it."""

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
