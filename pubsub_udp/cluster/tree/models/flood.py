"""Subscriptions go to every broker, and publications follow them back."""

from collections.abc import Iterable

from pubsub_udp.broker.trace import Trace
from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.cluster.tree.models.covering import ForwardedSubscriptions, Interest
from pubsub_udp.cluster.tree.models.model import Messages, Model, NextHop, Row, filter_of
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.index import SubscriptionIndex
from pubsub_udp.wire.peering import Registration, RemoteAdvertisement, RemoteSubscription


class Subscribers:
    """All who have one interest."""

    __slots__ = ("by_via", "where")

    def __init__(self, where: Filter) -> None:
        self.where = where
        self.by_via: dict[Ingress, dict[str, None]] = {}


class Flood(Model):
    def __init__(self, covering: bool, trace: Trace) -> None:
        super().__init__(covering, trace)
        self.table: dict[Interest, Subscribers] = {}
        self.carried: dict[Hop, ForwardedSubscriptions] = {}
        self._onward: SubscriptionIndex[tuple[Interest, Hop]] = SubscriptionIndex()

    def apply(self, update: RemoteSubscription | RemoteAdvertisement | Registration, via: Ingress) -> None:
        if not isinstance(update, RemoteSubscription):
            return
        interest = Interest(update.pattern, update.where)
        (self._add if update.present else self._remove)(interest, update.client, via)
        for hop, carried in self.carried.items():
            self.review(interest, hop)
            if update.present and hop is not via and self.trace.watchers:
                carried.note_repeat(interest, update.client)

    def is_needed(self, interest: Interest, hop: Hop) -> bool:
        """Whether messages for it may come from there."""
        return True

    def review(self, interest: Interest, hop: Hop) -> None:
        subscribers = self.table.get(interest)
        by_via = subscribers.by_via if subscribers else {}
        clients = next((clients for via, clients in by_via.items() if via is not hop), None)
        if subscribers and clients and self.is_needed(interest, hop):
            self.carried[hop].want(interest, subscribers.where, next(iter(clients)))
        else:
            self.carried[hop].drop(interest)

    def attach(self, hop: Hop) -> None:
        self.carried[hop] = ForwardedSubscriptions(hop, self.covering, self.trace)
        for interest in self.table:
            self.review(interest, hop)

    def detach(self, hop: Hop) -> None:
        self.carried.pop(hop).drop_all()

    def route(
        self, topic: str, messages: Messages, came_from: Ingress, origin: int, bloom: bytes
    ) -> list[NextHop]:
        groups = self._onward.groups_for(topic)
        whole = {hop: None for group in groups for _, hop in group.unfiltered}
        shares = [NextHop(hop, None) for hop in whole if hop is not came_from]
        filtering = [group for group in groups if group.has_filters]
        if filtering and len(shares) < len(self.carried) - (came_from is not None):
            positions: dict[Hop, dict[int, None]] = {}
            for position, attributes in enumerate(messages.attributes):
                for group in filtering:
                    for _, hop in group.filtered(attributes):
                        if hop is not came_from and hop not in whole:
                            positions.setdefault(hop, {})[position] = None
            shares += (NextHop(hop, wanted) for hop, wanted in positions.items())
        return shares

    def may_be_wanted(self, topic: str) -> bool:
        return bool(self._onward.groups_for(topic))

    def subscriptions(self) -> Iterable[Row | None]:
        for interest, subscribers in self.table.copy().items():
            by_via = subscribers.by_via.items()
            yield from [
                Row(*interest, via, next(reversed(clients))) if via else None for via, clients in by_via
            ]

    def on_interest(self, interest: Interest, where: Filter, present: bool) -> None:
        """The table has gained or lost it."""

    def _add(self, interest: Interest, client: str, via: Ingress) -> None:
        if interest not in self.table:
            self.table[interest] = Subscribers(filter_of(interest.where))
            self.on_interest(interest, self.table[interest].where, True)
        subscribers = self.table[interest]
        if via and via not in subscribers.by_via:
            self._onward.add(interest.pattern, subscribers.where, (interest, via))
        subscribers.by_via.setdefault(via, {})[client] = None

    def _remove(self, interest: Interest, client: str, via: Ingress) -> None:
        subscribers = self.table[interest]
        del subscribers.by_via[via][client]
        if not subscribers.by_via[via]:
            del subscribers.by_via[via]
            if via:
                self._onward.remove(interest.pattern, subscribers.where, (interest, via))
        if not subscribers.by_via:
            del self.table[interest]
            self.on_interest(interest, subscribers.where, False)
