"""Floods advertisements, and sends a subscription only towards the advertisements that overlap it."""

from collections.abc import Iterable

from pubsub_udp.broker.trace import Trace
from pubsub_udp.cluster.tree.flooding import FloodedTable
from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.cluster.tree.models.covering import Interest
from pubsub_udp.cluster.tree.models.flood import Flood
from pubsub_udp.cluster.tree.models.model import ModelUpdate, Row
from pubsub_udp.cluster.tree.models.overlap import Overlap
from pubsub_udp.matching.filters import Filter
from pubsub_udp.wire.peering import RemoteAdvertisement


class Advertise(Flood):
    needs_advertisements = True

    def __init__(self, covering: bool, trace: Trace) -> None:
        super().__init__(covering, trace)
        self._advertisements = FloodedTable[RemoteAdvertisement](lambda each: each.topic)
        self._overlaps: dict[Hop, Overlap] = {}

    def apply(self, update: ModelUpdate, via: Ingress) -> None:
        if not isinstance(update, RemoteAdvertisement):
            super().apply(update, via)
            return
        for hop in self._advertisements.apply(update, via):
            if update.present:
                self.trace.note("forwarded", "advertisement", update.topic, filter=update.where, to=hop.name)
        if via:
            change = self._overlaps[via].advertise if update.present else self._overlaps[via].withdraw
            for interest in change(update.topic, update.where):
                self.review(interest, via)

    def is_needed(self, interest: Interest, hop: Hop) -> bool:
        # Every broker publishes on the `$` topics without advertising them.
        return interest.pattern.startswith("$") or self._overlaps[hop].is_met(interest)

    def on_interest(self, interest: Interest, where: Filter, present: bool) -> None:
        for overlap in self._overlaps.values():
            if present:
                overlap.add_interest(interest, where)
            else:
                overlap.remove_interest(interest)

    def attach(self, hop: Hop) -> None:
        overlap = self._overlaps[hop] = Overlap()
        for interest, subscribers in self.table.items():
            overlap.add_interest(interest, subscribers.where)
        self._advertisements.attach(hop)
        super().attach(hop)

    def detach(self, hop: Hop) -> None:
        super().detach(hop)
        self._advertisements.detach(hop)
        del self._overlaps[hop]

    def advertisements(self) -> Iterable[Row]:
        for hop, overlap in self._overlaps.copy().items():
            for topic, filters in overlap.topics.copy().items():
                yield from [Row(topic, text, hop) for text in filters]
