"""The root of the tree knows every subscription, and writes each message's way down into its packet."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, Final, NamedTuple

from pubsub_udp.broker.trace import Trace
from pubsub_udp.cluster.tree.flooding import FloodedTable
from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.cluster.tree.models.bloom import LinkId, false_positive_rate, make_bloom, may_contain
from pubsub_udp.cluster.tree.models.model import Messages, Model, NextHop, Row, filter_of
from pubsub_udp.cluster.tree.topology import Tree
from pubsub_udp.matching.index import SubscriptionIndex
from pubsub_udp.wire.peering import Registration, RemoteAdvertisement, RemoteSubscription

CACHED_LINKS: Final = 100_000

Receivers = frozenset[LinkId]  # the last links of the ways down


class _Way(NamedTuple):
    links: list[LinkId]
    bloom: bytes
    false_positive_rate: float


class Rendezvous(Model):
    _tree: Tree

    def __init__(self, covering: bool, trace: Trace) -> None:
        super().__init__(covering, trace)
        # Subscriptions to the brokers' own topics, which no broker publishes until it knows of one.
        self._watchers = FloodedTable[RemoteSubscription](lambda line: line.pattern)
        self._own: dict[RemoteSubscription, None] = {}
        self._hops: Mapping[int, Hop] = {}
        self._registered: dict[Registration, Hop] = {}
        self._index: SubscriptionIndex[Registration] = SubscriptionIndex()
        self._ways: dict[Receivers, _Way] = {}
        self._cached_links = 0
        self._last_way: _Way | None = None
        self._filters_sent = 0
        self._sum_of_rates = 0.0

    def enter(self, tree: Tree, hops: Mapping[int, Hop]) -> None:
        """Brokers on the way keep nothing that could be mended, so all register afresh."""
        self._tree, self._hops = tree, hops
        self.upstream = hops[tree.branches[tree.own].link] if tree.root != tree.own else None
        self._registered, self._index, self._ways, self._last_way = {}, SubscriptionIndex(), {}, None
        for line in self._own:
            self._register(line)

    def attach(self, hop: Hop) -> None:
        self._watchers.attach(hop)

    def detach(self, hop: Hop) -> None:
        self._watchers.detach(hop)

    def may_be_wanted(self, topic: str) -> bool:
        return bool(self._watchers.rows)

    def apply(self, update: RemoteSubscription | RemoteAdvertisement | Registration, via: Ingress) -> None:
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
                self._keep(update, via)
            elif via is not self.upstream:
                self._pass_up(update)

    def route(
        self, topic: str, messages: Messages, came_from: Ingress, origin: int, bloom: bytes
    ) -> list[NextHop]:
        if self.upstream:
            return [NextHop(hop, None, bloom) for hop in self._hops_in(bloom)]
        shares = []
        for receivers, positions in self._receivers(topic, messages, origin):
            way = self._way_to(receivers)
            self._note(topic, way)
            shares += [NextHop(hop, positions, way.bloom) for hop in self._hops_in(way.bloom)]
        return shares

    def reaches(self, client: str, bloom: bytes) -> bool:
        return self.upstream is None or may_contain(bloom, (self._tree.own, client))

    def subscriptions(self) -> Iterable[Row]:
        for each, hop in self._registered.copy().items():
            yield Row(each.pattern, each.where, hop, each.client)

    def status(self) -> dict[str, Any]:
        way, sent = self._last_way, self._filters_sent
        bloom = {
            "filters_sent": sent,
            "false_positive_rate": self._sum_of_rates / sent if sent else None,
            "last_bits": 8 * len(way.bloom) if way else None,
            "last_links": self._names(way) if way else [],
        }
        return {"rendezvous": self._tree.name_of(self._tree.root), "bloom": bloom}

    def _register(self, line: RemoteSubscription) -> None:
        self._pass_up(Registration(*line[:3], self._tree.own, self._tree.epoch, line.present))

    def _pass_up(self, update: Registration) -> None:
        if self.upstream:
            self.upstream.update(update)
            if update.present:
                details = {"filter": update.where, "client": update.client, "to": self.upstream.name}
                self.trace.note("forwarded", "subscription", update.pattern, **details)

    def _keep(self, update: Registration, hop: Hop) -> None:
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
        """Only downwards on the tree, so a false positive can neither loop nor repeat."""
        own = self._tree.own
        return [
            hop
            for hop in self._hops.values()
            if hop is not self.upstream and may_contain(bloom, (own, hop.broker))
        ]

    def _receivers(
        self, topic: str, messages: Messages, origin: int
    ) -> list[tuple[Receivers, list[int] | None]]:
        """For each stretch of messages that go to the same clients. The origin has served its own."""

        def links(registrations: Iterable[Registration]) -> Receivers:
            return frozenset((each.broker, each.client) for each in registrations if each.broker != origin)

        groups = self._index.groups_for(topic)
        always = links(each for group in groups for each in group.unfiltered)
        filtering = [group for group in groups if group.has_filters]
        if not filtering or not messages.attributes:
            return [(always, None)] if always else []
        further = [
            links(each for group in filtering for each in group.filtered(attributes))
            for attributes in messages.attributes
        ]
        stretches = groupby(range(len(messages)), further.__getitem__)
        return [(always | some, list(positions)) for some, positions in stretches if always or some]

    def _way_to(self, receivers: Receivers) -> _Way:
        if receivers not in self._ways:
            if self._cached_links > CACHED_LINKS:
                self._ways, self._cached_links = {}, 0
            links: dict[LinkId, None] = dict.fromkeys(receivers)
            for broker, _ in receivers:
                while (branch := self._tree.branches.get(broker)) and (branch.parent, broker) not in links:
                    links[branch.parent, broker] = None
                    broker = branch.parent
            bloom = make_bloom(links)
            self._ways[receivers] = _Way(list(links), bloom, false_positive_rate(bloom))
            self._cached_links += len(links)
        return self._ways[receivers]

    def _note(self, topic: str, way: _Way) -> None:
        self._last_way = way
        self._filters_sent += 1
        self._sum_of_rates += way.false_positive_rate
        if self.trace.watchers:
            details = {"bits": 8 * len(way.bloom), "false_positive_rate": way.false_positive_rate}
            self.trace.note("computed", "bloom filter", topic, links=self._names(way), **details)

    def _names(self, way: _Way) -> list[str]:
        name_of = self._tree.name_of
        return sorted(f"{name_of(a)}>{b if isinstance(b, str) else name_of(b)}" for a, b in way.links)
