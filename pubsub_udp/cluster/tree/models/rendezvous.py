"""Routes through the root, which knows every subscription and puts each delivery tree in a Bloom filter."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, Final, NamedTuple

from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.trace import Trace
from pubsub_udp.cluster.tree.flooding import FloodedTable
from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.cluster.tree.models.bloom import LinkId, false_positive_rate, make_bloom, may_contain
from pubsub_udp.cluster.tree.models.model import Model, ModelUpdate, NextHop, Row, filter_of
from pubsub_udp.cluster.tree.topology import Tree
from pubsub_udp.matching.index import SubscriptionIndex
from pubsub_udp.wire.peering import Registration, RemoteSubscription

CACHED_LINKS: Final = 100_000

Receivers = frozenset[LinkId]  # the last links of the paths from the root


class _DeliveryTree(NamedTuple):
    links: list[LinkId]
    bloom: bytes
    false_positive_rate: float


class Rendezvous(Model):
    routes_at_the_root = True
    _tree: Tree

    def __init__(self, covering: bool, trace: Trace) -> None:
        super().__init__(covering, trace)
        # Subscriptions to `$` topics are flooded, since no broker publishes those until it knows of one.
        self._watchers = FloodedTable[RemoteSubscription](lambda each: each.pattern)
        self._own: dict[RemoteSubscription, None] = {}
        self._hops: Mapping[int, Hop] = {}
        self._registered: dict[Registration, Hop] = {}
        self._index: SubscriptionIndex[Registration] = SubscriptionIndex()
        self._deliveries: dict[Receivers, _DeliveryTree] = {}
        self._cached_links = 0
        self._last_delivery: _DeliveryTree | None = None
        self._filters_sent = 0
        self._sum_of_rates = 0.0

    def enter(self, tree: Tree, hops: Mapping[int, Hop]) -> None:
        """Register all subscriptions afresh, since brokers on the way keep nothing that could be mended."""
        self._tree, self._hops = tree, hops
        self.upstream = hops[tree.branches[tree.own].link] if tree.root != tree.own else None
        self._registered, self._index = {}, SubscriptionIndex()
        self._deliveries, self._last_delivery = {}, None
        for subscription in self._own:
            self._register(subscription)

    def attach(self, hop: Hop) -> None:
        self._watchers.attach(hop)

    def detach(self, hop: Hop) -> None:
        self._watchers.detach(hop)

    def may_be_wanted(self, topic: str) -> bool:
        return bool(self._watchers.rows)

    def apply(self, update: ModelUpdate, via: Ingress) -> None:
        if isinstance(update, RemoteSubscription) and update.pattern.startswith("$"):
            self._watchers.apply(update, via)
        if isinstance(update, RemoteSubscription) and via is None:
            if update.present:
                self._own[update] = None
            else:
                del self._own[update._replace(present=True)]
            self._register(update)
        elif isinstance(update, Registration) and via and update.epoch == self._tree.epoch:
            if self.upstream is None:
                self._store(update, via)
            elif via is not self.upstream:
                self._pass_up(update)

    def route(self, topic: str, batch: OpenedBatch, via: Ingress, origin: int, bloom: bytes) -> list[NextHop]:
        if self.upstream:
            return [NextHop(hop, None, bloom) for hop in self._hops_in(bloom)]
        next_hops = []
        for receivers, positions in self._receivers(topic, batch, origin):
            delivery = self._delivery_tree(receivers)
            self._note(topic, delivery)
            next_hops += [NextHop(hop, positions, delivery.bloom) for hop in self._hops_in(delivery.bloom)]
        return next_hops

    def reaches(self, client: str, bloom: bytes) -> bool:
        return self.upstream is None or may_contain(bloom, (self._tree.own, client))

    def subscriptions(self) -> Iterable[Row]:
        for each, hop in self._registered.copy().items():
            yield Row(each.pattern, each.where, hop, each.client)

    def status(self) -> dict[str, Any]:
        delivery, sent = self._last_delivery, self._filters_sent
        bloom = {
            "filters_sent": sent,
            "false_positive_rate": self._sum_of_rates / sent if sent else None,
            "last_bits": 8 * len(delivery.bloom) if delivery else None,
            "last_links": self._names(delivery) if delivery else [],
        }
        return {"rendezvous": self._tree.name_of(self._tree.root), "bloom": bloom}

    def _register(self, subscription: RemoteSubscription) -> None:
        self._pass_up(Registration(*subscription[:3], self._tree.own, self._tree.epoch, subscription.present))

    def _pass_up(self, update: Registration) -> None:
        if self.upstream:
            self.upstream.update(update)
            if update.present:
                details = {"filter": update.where, "client": update.client, "to": self.upstream.name}
                self.trace.note("forwarded", "subscription", update.pattern, **details)

    def _store(self, update: Registration, hop: Hop) -> None:
        registration, where = update._replace(present=True), filter_of(update.where)
        if update.present == (registration in self._registered) or update.broker not in self._tree.branches:
            return
        if update.present:
            self._registered[registration] = hop
            self._index.add(update.pattern, where, registration)
        else:
            del self._registered[registration]
            self._index.remove(update.pattern, where, registration)
        details = {"filter": update.where, "client": update.client, "from": hop.name}
        self.trace.note("stored" if update.present else "removed", "subscription", update.pattern, **details)

    def _hops_in(self, bloom: bytes) -> list[Hop]:
        """Return the filter's downward hops only, so that a false positive can neither loop nor repeat."""
        own, hops = self._tree.own, self._hops.values()
        return [hop for hop in hops if hop is not self.upstream and may_contain(bloom, (own, hop.broker))]

    def _receivers(
        self, topic: str, batch: OpenedBatch, origin: int
    ) -> list[tuple[Receivers, list[int] | None]]:
        """Return the receivers of each run of messages, except those that the origin has served itself."""

        def links(registrations: Iterable[Registration]) -> Receivers:
            return frozenset((each.broker, each.client) for each in registrations if each.broker != origin)

        groups = self._index.groups_for(topic)
        always = links(each for group in groups for each in (group if batch.is_for_all else group.unfiltered))
        filtering = [group for group in groups if group.has_filters]
        if not filtering or not batch.attributes:
            return [(always, None)] if always else []
        further = [
            links(each for group in filtering for each in group.filtered(attributes))
            for attributes in batch.attributes
        ]
        runs = groupby(range(len(batch)), further.__getitem__)
        return [(always | some, list(positions)) for some, positions in runs if always or some]

    def _delivery_tree(self, receivers: Receivers) -> _DeliveryTree:
        if receivers not in self._deliveries:
            if self._cached_links > CACHED_LINKS:
                self._deliveries, self._cached_links = {}, 0
            links: dict[LinkId, None] = dict.fromkeys(receivers)
            for broker, _ in receivers:
                while (branch := self._tree.branches.get(broker)) and (branch.parent, broker) not in links:
                    links[branch.parent, broker] = None
                    broker = branch.parent
            bloom = make_bloom(links)
            self._deliveries[receivers] = _DeliveryTree(list(links), bloom, false_positive_rate(bloom))
            self._cached_links += len(links)
        return self._deliveries[receivers]

    def _note(self, topic: str, delivery: _DeliveryTree) -> None:
        self._last_delivery = delivery
        self._filters_sent += 1
        self._sum_of_rates += delivery.false_positive_rate
        if self.trace.watchers:
            details = {"bits": 8 * len(delivery.bloom), "false_positive_rate": delivery.false_positive_rate}
            self.trace.note("computed", "bloom filter", topic, links=self._names(delivery), **details)

    def _names(self, delivery: _DeliveryTree) -> list[str]:
        name_of = self._tree.name_of
        return sorted(f"{name_of(a)}>{b if isinstance(b, str) else name_of(b)}" for a, b in delivery.links)
