"""Sends subscriptions to every broker. Publications follow them back."""

from collections.abc import Iterable
from typing import NamedTuple

from pubsub_udp.broker.opened_batch import OpenedBatch
from pubsub_udp.broker.trace import Trace
from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.cluster.tree.models.covering import ForwardedSubscriptions, Interest
from pubsub_udp.cluster.tree.models.model import Model, ModelUpdate, NextHop, Row, filter_of
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.index import SubscriptionIndex
from pubsub_udp.wire.peering import RemoteSubscription


class Subscribers(NamedTuple):
    where: Filter
    by_via: dict[Ingress, dict[str, None]]  # the clients that have one interest


class Flood(Model):
    def __init__(self, covering: bool, trace: Trace) -> None:
        super().__init__(covering, trace)
        self.table: dict[Interest, Subscribers] = {}
        self.forwarded: dict[Hop, ForwardedSubscriptions] = {}
        self._remote: SubscriptionIndex[tuple[Interest, Hop]] = SubscriptionIndex()

    def apply(self, update: ModelUpdate, via: Ingress) -> None:
        if not isinstance(update, RemoteSubscription):
            return
        interest = Interest(update.pattern, update.where)
        (self._add if update.present else self._remove)(interest, update.client, via)
        for hop, forwarded in self.forwarded.items():
            self.review(interest, hop)
            if update.present and hop is not via and self.trace.watchers:
                forwarded.note_repeat(interest, update.client)

    def is_needed(self, interest: Interest, hop: Hop) -> bool:
        """Return whether messages for the interest may come from that hop."""
        return True

    def review(self, interest: Interest, hop: Hop) -> None:
        """Send the interest over the hop, or withdraw it, as the table now requires."""
        subscribers = self.table.get(interest)
        by_via = subscribers.by_via if subscribers else {}
        clients = next((clients for via, clients in by_via.items() if via is not hop), None)
        if subscribers and clients and self.is_needed(interest, hop):
            self.forwarded[hop].want(interest, subscribers.where, next(iter(clients)))
        else:
            self.forwarded[hop].drop(interest)

    def attach(self, hop: Hop) -> None:
        self.forwarded[hop] = ForwardedSubscriptions(hop, self.covering, self.trace)
        for interest in self.table:
            self.review(interest, hop)

    def detach(self, hop: Hop) -> None:
        self.forwarded.pop(hop).drop_all()

    def route(self, topic: str, batch: OpenedBatch, via: Ingress, origin: int, bloom: bytes) -> list[NextHop]:
        groups = self._remote.groups_for(topic)
        whole = {
            hop: None for group in groups for _, hop in (group if batch.is_for_all else group.unfiltered)
        }
        next_hops = [NextHop(hop, None) for hop in whole if hop is not via]
        filtering = [group for group in groups if group.has_filters]
        if filtering and len(next_hops) < len(self.forwarded) - (via is not None):
            positions: dict[Hop, dict[int, None]] = {}
            for position, attributes in enumerate(batch.attributes):
                for group in filtering:
                    for _, hop in group.filtered(attributes):
                        if hop is not via and hop not in whole:
                            positions.setdefault(hop, {})[position] = None
            next_hops += (NextHop(hop, wanted) for hop, wanted in positions.items())
        return next_hops

    def may_be_wanted(self, topic: str) -> bool:
        return bool(self._remote.groups_for(topic))

    def subscriptions(self) -> Iterable[Row | None]:
        for interest, subscribers in self.table.copy().items():
            by_via = subscribers.by_via.items()
            yield from [
                Row(*interest, via, next(reversed(clients))) if via else None for via, clients in by_via
            ]

    def on_interest(self, interest: Interest, where: Filter, present: bool) -> None:
        """Let a subclass act when the table gains or loses an interest."""

    def _add(self, interest: Interest, client: str, via: Ingress) -> None:
        if interest not in self.table:
            self.table[interest] = Subscribers(filter_of(interest.where), {})
            self.on_interest(interest, self.table[interest].where, True)
        subscribers = self.table[interest]
        if via and via not in subscribers.by_via:
            self._remote.add(interest.pattern, subscribers.where, (interest, via))
        subscribers.by_via.setdefault(via, {})[client] = None

    def _remove(self, interest: Interest, client: str, via: Ingress) -> None:
        subscribers = self.table[interest]
        del subscribers.by_via[via][client]
        if not subscribers.by_via[via]:
            del subscribers.by_via[via]
            if via:
                self._remote.remove(interest.pattern, subscribers.where, (interest, via))
        if not subscribers.by_via:
            del self.table[interest]
            self.on_interest(interest, subscribers.where, False)
