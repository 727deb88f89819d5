"""Tells a broker that has a backlog for a peer what that peer wants, so that nothing else is sent to it.

The routing tables cannot say: they know only what is wanted beyond a link, or nothing at all. So the origin
asks the peer, which answers with its subscriptions, and with each change until the query or the epoch ends.
All this travels as routing updates. So the answers are in once the query has settled, and a later
subscription is answered only when the origin has heard of it.
"""

from collections import Counter
from collections.abc import Callable

from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.cluster.tree.neighbour import Neighbours
from pubsub_udp.cluster.tree.router import Router
from pubsub_udp.wire.peering import BacklogInterest, BacklogQuery


class BacklogQueries:
    def __init__(self, router: Router, neighbours: Neighbours) -> None:
        self.on_interest: Callable[[BacklogInterest], None] = lambda interest: None
        self._router = router
        self._neighbours = neighbours
        self._interests = Counter[tuple[str, str]]()  # this broker's patterns, each with a filter
        self._askers: dict[int, None] = {}

    def ask(self, peer: int, present: bool = True) -> None:
        tree = self._router.tree
        self._pass_on(BacklogQuery(tree.epoch, tree.own, peer, present), peer, None)

    def on_epoch(self) -> None:
        self._askers.clear()

    def on_subscription(self, pattern: str, where: str, present: bool) -> None:
        if pattern.startswith("$"):
            return
        self._interests[pattern, where] += 1 if present else -1
        if self._interests[pattern, where] == present:
            for origin in self._askers:
                self._answer(origin, pattern, where, present)
        if not self._interests[pattern, where]:
            del self._interests[pattern, where]

    def receive(self, update: BacklogQuery | BacklogInterest, hop: Hop) -> None:
        tree = self._router.tree
        target = update.peer if isinstance(update, BacklogQuery) else update.origin
        if update.epoch != tree.epoch:
            return
        if target != tree.own:
            self._pass_on(update, target, hop)
        elif isinstance(update, BacklogInterest):
            self.on_interest(update)
        elif not update.present:
            self._askers.pop(update.origin, None)
        elif update.origin in tree.brokers:
            self._askers[update.origin] = None
            for pattern, where in self._interests:
                self._answer(update.origin, pattern, where, True)

    def _answer(self, origin: int, pattern: str, where: str, present: bool) -> None:
        tree = self._router.tree
        self._pass_on(BacklogInterest(tree.epoch, origin, tree.own, pattern, where, present), origin, None)

    def _pass_on(self, update: BacklogQuery | BacklogInterest, target: int, came_from: Ingress) -> None:
        hop = self._router.hop_towards(target)
        if hop and hop is not came_from and self._neighbours.at(hop).knows_backlogs:
            hop.update(update)
