"""Keeps one broker's routing tables, from what its neighbours and its own clients announce.

Link states are flooded over every link, and give the spanning tree (`topology.py`). Each tree is an *epoch*.
*Facts* travel on the tree only: subscriptions and advertisements go to the routing model, and the others to
the directory. A neighbour's facts are applied when its link joins the tree, and withdrawn when it leaves.

A link state is always passed on before any update that follows from it. So a broker that receives an update
has already left the epoch that the update would break.
"""

from collections import Counter
from collections.abc import Callable
from typing import Final, Protocol

from pubsub_udp.broker.trace import Trace
from pubsub_udp.cluster.tree.convergence import Convergence
from pubsub_udp.cluster.tree.directory import Directory
from pubsub_udp.cluster.tree.hop import Control, Hop, Ingress
from pubsub_udp.cluster.tree.models.advertise import Advertise
from pubsub_udp.cluster.tree.models.flood import Flood
from pubsub_udp.cluster.tree.models.model import Model, filter_of
from pubsub_udp.cluster.tree.models.rendezvous import Rendezvous
from pubsub_udp.cluster.tree.topology import Topology, Tree
from pubsub_udp.wire.peering import (
    BacklogInterest,
    BacklogUpdate,
    Fact,
    Links,
    Phase,
    Registration,
    RemoteAdvertisement,
    RemoteSubscription,
    Settled,
    TopicUpdate,
    Update,
)

MODELS: Final[dict[str, Callable[[bool, Trace], Model]]] = {
    "advertise": Advertise,
    "flood": Flood,
    "rendezvous": Rendezvous,
}


class Listener(Protocol):
    def on_epoch(self, before: Tree, joined: list[Hop], now: float) -> None:
        """Start on a new tree. `joined` lists the hops that were not on the tree before."""

    def on_ready(self, now: float) -> None:
        """Act on tables that have converged for the present tree. This is called after each change."""

    def on_topic_update(self, news: TopicUpdate, hop: Hop) -> None: ...

    def on_backlog_update(self, update: BacklogUpdate, hop: Hop, now: float) -> None: ...


class Router:
    def __init__(self, own: Links, model: Model, listener: Listener) -> None:
        self.model = model
        self.directory = Directory()
        self.convergence = Convergence()
        self.topology = Topology(own)
        self.hops: dict[int, Hop] = {}  # by link
        self.tree_hops: dict[int, Hop] = {}
        self.has_work = False
        self._listener = listener
        self._held: Counter[tuple[type, Fact]] = Counter()  # tuples of two types can be equal
        self._changed_brokers: dict[int, None] | None = None  # since the tree was built
        model.enter(self.tree, {})

    @property
    def tree(self) -> Tree:
        return self.topology.tree

    @property
    def is_ready(self) -> bool:
        return self._changed_brokers is None and self.convergence.is_ready

    @property
    def is_settled(self) -> bool:
        return self._changed_brokers is None and self.convergence.is_settled

    def hop_towards(self, broker: int) -> Hop | None:
        return self.tree_hops.get(self.tree.towards(broker) or 0)

    def add_hop(self, hop: Hop, now: float) -> None:
        self.update_tree(now)
        self.hops[hop.link] = hop
        for state in self.tree.brokers.values():
            hop.send(state)
        self.topology.set_dead(hop.broker, False)
        self.announce(self.topology.own.leaving)

    def remove_hop(self, hop: Hop, is_dead: bool) -> None:
        del self.hops[hop.link]
        if is_dead:
            self.topology.set_dead(hop.broker, True)
        self.convergence.forget(hop)
        self.announce(self.topology.own.leaving)

    def announce(self, leaving: bool) -> None:
        self._flood(self.topology.announce(self.hops, leaving), None)

    def hold(self, fact: Fact) -> bool:
        """Announce a local fact until it is released as often as it was held. Return whether it is new."""
        key = type(fact), fact
        self._held[key] += 1
        if is_new := self._held[key] == 1:
            self._apply(fact, None)
        return is_new

    def release(self, fact: Fact) -> None:
        key = type(fact), fact
        self._held[key] -= 1
        if not self._held[key]:
            del self._held[key]
            self._apply(fact._replace(present=False), None)

    def when_settled(self, then: Callable[[float], None]) -> None:
        self.convergence.when_settled(then)
        self.has_work = True

    def receive(self, control: Control, hop: Hop, now: float) -> None:
        """Apply a neighbour's record. An unreadable filter raises InvalidArgument, and changes no table."""
        self.has_work = True
        if isinstance(control, Links):
            if self.topology.learn(control):
                self._flood(control, hop)
            return
        self.update_tree(now)
        if isinstance(control, Phase):
            hop.phase = control
        elif isinstance(control, Settled):
            hop.settled = control.updates
        else:
            self.convergence.on_update(hop)
            self._on_update(control, hop, now)

    def advance(self, now: float) -> None:
        self.has_work = False
        self.update_tree(now)
        self.convergence.advance_phases()
        if self.convergence.is_ready:
            self._listener.on_ready(now)
        self.convergence.end_waits(now)

    def update_tree(self, now: float) -> None:
        """Rebuild the tree if links have changed. This is put off until needed, so a burst costs one tree."""
        if self._changed_brokers is None:
            return
        changed, self._changed_brokers = self._changed_brokers, None
        before, tree = self.tree, self.topology.build_tree()
        if tree.epoch == before.epoch:
            return
        self.topology.tree = tree
        # Neighbours may have forgotten, or never heard of, a broker that was out of reach.
        for broker, state in tree.brokers.items():
            if broker not in before.brokers and broker not in changed:
                for hop in self.hops.values():
                    hop.send(state)
        joined = self._set_tree_hops({link: self.hops[link] for link in tree.own_links})
        self.convergence.enter(tree.epoch, list(self.tree_hops.values()))
        self.model.enter(tree, self.tree_hops)
        self._listener.on_epoch(before, joined, now)

    def _flood(self, state: Links, via: Ingress) -> None:
        self.has_work = True
        self._changed_brokers = self._changed_brokers or {}
        self._changed_brokers[state.broker] = None
        for hop in self.hops.values():
            if hop is not via:
                hop.send(state)

    def _set_tree_hops(self, hops: dict[int, Hop]) -> list[Hop]:
        for link, hop in self.tree_hops.items():
            if link not in hops:
                for _, fact in hop.facts:
                    self._apply(fact._replace(present=False), hop)
                self.model.detach(hop)
                self.directory.detach(hop)
        joined = [hop for link, hop in hops.items() if link not in self.tree_hops]
        for hop in joined:
            self.directory.attach(hop)
            self.model.attach(hop)
            for _, fact in hop.facts:
                self._apply(fact, hop)
        self.tree_hops = hops
        return joined

    def _on_update(self, update: Update, hop: Hop, now: float) -> None:
        if isinstance(update, RemoteSubscription | RemoteAdvertisement | Registration | BacklogInterest):
            filter_of(update.where)
        if isinstance(update, TopicUpdate):
            self._listener.on_topic_update(update, hop)
        elif isinstance(update, BacklogUpdate):
            self._listener.on_backlog_update(update, hop, now)
        elif isinstance(update, Registration):
            self.model.apply(update, hop)
        elif update.present != ((key := (type(update), update._replace(present=True))) in hop.facts):
            if update.present:
                hop.facts[key] = None
            else:
                del hop.facts[key]
            if hop.link in self.tree_hops:
                self._apply(update, hop)

    def _apply(self, fact: Fact, via: Ingress) -> None:
        self.has_work = True
        if not isinstance(fact, RemoteSubscription | RemoteAdvertisement):
            self.directory.apply(fact, via)
            return
        client = fact.client if isinstance(fact, RemoteSubscription) else ""
        what = "subscription" if isinstance(fact, RemoteSubscription) else "advertisement"
        details = {"filter": fact.where, "client": client, "from": via.name if via else None}
        self.model.trace.note("stored" if fact.present else "removed", what, fact[0], **details)
        self.model.apply(fact, via)
