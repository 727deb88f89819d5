"""Derives one spanning tree from the link states of all brokers, as link-state routing does.

Each broker floods a numbered list of its links, and a link counts once both its ends list it. The tree is the
shortest paths from the root. It must depend on nothing but those lists, so that all brokers derive the same
one without a vote. Its `epoch` is a hash of their versions: brokers with equal epochs have equal trees.
"""

from collections import deque
from collections.abc import Iterable
from hashlib import blake2b
from typing import Final, NamedTuple

from pubsub_udp.wire.peering import Links

REMEMBERED_DEAD: Final = 16
KEEP_UNREACHABLE: Final = 60.0  # seconds; the link state that connects such a broker may be just behind


class Branch(NamedTuple):
    parent: int
    link: int


class Tree:
    """Holds the brokers that one broker can reach, and the branch that leads to each from the root."""

    def __init__(self, own: int, states: dict[int, Links], ends: dict[int, list[int]]) -> None:
        self.own = own
        self.brokers = {broker: states[broker] for broker in _search(own, states, ends)}
        self.edges = {
            link: (ends[link][0], ends[link][1])
            for state in self.brokers.values()
            for link in state.links
            if len(ends[link]) == 2
        }
        wanted = {state.rendezvous for state in self.brokers.values()}
        self.root = min(
            self.brokers.values(), key=lambda state: (state.name not in wanted, state.name, state.broker)
        ).broker
        self.branches = {child: each for child, each in _search(self.root, states, ends).items() if each}
        versions = sorted((state.broker, state.version) for state in self.brokers.values())
        self.epoch = int.from_bytes(blake2b(repr(versions).encode(), digest_size=8).digest())

    @property
    def own_links(self) -> list[int]:
        return [each.link for child, each in self.branches.items() if self.own in (child, each.parent)]

    def name_of(self, broker: int) -> str:
        return self.brokers[broker].name if broker in self.brokers else f"{broker:016x}"

    def way_to(self, broker: int, via_the_root: bool) -> set[int]:
        """Return the brokers from this one to another, with both."""
        own, other = self._way_to_the_root(self.own), self._way_to_the_root(broker)
        fork = next(each for each in own if each in other)
        return {*own, *other} if via_the_root else {*own} ^ {*other} | {fork}

    def _way_to_the_root(self, broker: int) -> list[int]:
        way = [broker]
        while branch := self.branches.get(way[-1]):
            way.append(branch.parent)
        return way

    def towards(self, broker: int) -> int | None:
        """Return this broker's link on the path to another broker, or None."""
        if broker == self.own or broker not in self.brokers:
            return None
        while branch := self.branches.get(broker):
            if branch.parent == self.own:
                return branch.link
            broker = branch.parent
        return self.branches[self.own].link


def _search(start: int, states: dict[int, Links], ends: dict[int, list[int]]) -> dict[int, Branch | None]:
    """Search breadth first, for the shortest paths. Names break ties, so people can foresee the tree."""
    found: dict[int, Branch | None] = {start: None}
    queue = deque([start])
    while queue:
        broker = queue.popleft()
        beyond = (
            (states[other].name, link, other)
            for link in states[broker].links
            if len(ends[link]) == 2
            for other in ends[link]
            if other not in found
        )
        for _, link, other in sorted(beyond):
            if other not in found:
                found[other] = Branch(broker, link)
                queue.append(other)
    return found


class Topology:
    def __init__(self, own: Links) -> None:
        self.own = own
        self._states = {own.broker: own}
        self._unreachable_since: dict[int, float] = {}
        self.tree = self.build_tree()

    def announce(self, links: Iterable[int], leaving: bool) -> Links:
        self.own = self.own._replace(version=self.own.version + 1, links=sorted(links), leaving=leaving)
        self._states[self.own.broker] = self.own
        return self.own

    def set_dead(self, broker: int, is_dead: bool) -> None:
        """Note whether a neighbour is known to have ended, for the next announcement."""
        dead = [each for each in self.own.dead if each != broker] + [broker] * is_dead
        self.own = self._states[self.own.broker] = self.own._replace(dead=dead[-REMEMBERED_DEAD:])

    def learn(self, state: Links) -> bool:
        """Store a link state if it is newer than the known one, and return whether it was."""
        known = self._states.get(state.broker)
        self._unreachable_since.pop(state.broker, None)
        if known and (known.version >= state.version or known is self.own):
            return False
        self._states[state.broker] = state
        return True

    def build_tree(self) -> Tree:
        ends: dict[int, list[int]] = {}  # the brokers that list each link
        for state in self._states.values():
            for link in state.links:
                ends.setdefault(link, []).append(state.broker)
        return Tree(self.own.broker, self._states, ends)

    def forget_unreachable(self, now: float) -> None:
        self._unreachable_since = {
            broker: self._unreachable_since.get(broker, now)
            for broker in self._states
            if broker not in self.tree.brokers
        }
        for broker, since in self._unreachable_since.items():
            if now - since > KEEP_UNREACHABLE:
                del self._states[broker]
