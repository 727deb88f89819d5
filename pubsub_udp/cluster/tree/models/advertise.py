"""Advertisements go to every broker, and a subscription only towards those that overlap it."""

from collections.abc import Iterable

from pubsub_udp.broker.trace import Trace
from pubsub_udp.cluster.tree.flooding import FloodedTable
from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.cluster.tree.models.covering import Interest
from pubsub_udp.cluster.tree.models.flood import Flood
from pubsub_udp.cluster.tree.models.model import Row
from pubsub_udp.cluster.tree.models.overlap import Overlap
from pubsub_udp.matching.filters import Filter
from pubsub_udp.wire.peering import Registration, RemoteAdvertisement, RemoteSubscription


class Advertise(Flood):
    needs_advertisements = True

    def __init__(self, covering: bool, trace: Trace) -> None:
        super().__init__(covering, trace)
        self._supplies = FloodedTable[RemoteAdvertisement](lambda supply: supply.topic)
        self._beyond: dict[Hop, Overlap] = {}

    def apply(self, update: RemoteSubscription | RemoteAdvertisement | Registration, via: Ingress) -> None:
        if not isinstance(update, RemoteAdvertisement):
            super().apply(update, via)
            return
        for hop in self._supplies.apply(update, via):
            if update.present:
                self.trace.note("forwarded", "advertisement", update.topic, filter=update.where, to=hop.name)
        if via:
            beyond = self._beyond[via]
            for interest in (beyond.advertise if update.present else beyond.withdraw)(
                update.topic, update.where
            ):
                self.review(interest, via)

    def is_needed(self, interest: Interest, hop: Hop) -> bool:
        # Every broker publishes its own topics, unadvertised.
        return interest.pattern.startswith("$") or self._beyond[hop].is_met(interest)

    def on_interest(self, interest: Interest, where: Filter, present: bool) -> None:
        for beyond in self._beyond.values():
            if present:
                beyond.add_interest(interest, where)
            else:
                beyond.remove_interest(interest)

    def attach(self, hop: Hop) -> None:
        beyond = self._beyond[hop] = Overlap()
        for interest, subscribers in self.table.items():
            beyond.add_interest(interest, subscribers.where)
        self._supplies.attach(hop)
        super().attach(hop)

    def detach(self, hop: Hop) -> None:
        super().detach(hop)
        self._supplies.detach(hop)
        del self._beyond[hop]

    def advertisements(self) -> Iterable[Row]:
        for hop, beyond in self._beyond.copy().items():
            for topic, filters in beyond.topics.copy().items():
                yield from [Row(topic, text, hop) for text in filters]
