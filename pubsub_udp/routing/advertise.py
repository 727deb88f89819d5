"""Advertisements go to every broker, and a subscription only towards those that overlap it."""

from collections.abc import Iterable

from pubsub_udp.matching.covering import pattern_matches
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.index import SubscriptionIndex
from pubsub_udp.matching.names import has_wildcard
from pubsub_udp.routing.covering import Interest
from pubsub_udp.routing.flood import Flood
from pubsub_udp.routing.flooding import FloodedTable
from pubsub_udp.routing.hop import Hop, Via
from pubsub_udp.routing.model import Row, filter_of
from pubsub_udp.routing.trace import Trace
from pubsub_udp.wire.peering import Line, Registration, Supply


class Advertise(Flood):
    needs_advertisements = True

    def __init__(self, covering: bool, trace: Trace) -> None:
        super().__init__(covering, trace)
        self._supplies = FloodedTable[Supply](lambda supply: supply.topic)
        self._beyond: dict[Hop, dict[str, dict[str, Filter]]] = {}  # filters by hop, topic and text
        self._interests: SubscriptionIndex[Interest] = SubscriptionIndex()

    def apply(self, update: Line | Supply | Registration, via: Via) -> None:
        if not isinstance(update, Supply):
            super().apply(update, via)
            return
        for hop in self._supplies.apply(update, via):
            if update.present:
                self.trace.note("forwarded", "advertisement", update.topic, filter=update.where, to=hop.name)
        if via:
            self._note_beyond(update, via)
            for group in self._interests.groups_for(update.topic):
                for interest in group:
                    self.review(interest, via)

    def is_needed(self, interest: Interest, hop: Hop) -> bool:
        pattern, topics, where = interest.pattern, self._beyond[hop], self.table[interest].where
        if pattern.startswith("$"):
            return True  # every broker publishes its own topics, unadvertised
        matching = (
            (topic for topic in topics if pattern_matches(pattern, topic))
            if has_wildcard(pattern)
            else [pattern]
        )
        return any(where.overlaps(each) for topic in matching for each in topics.get(topic, {}).values())

    def on_interest(self, interest: Interest, where: Filter, present: bool) -> None:
        (self._interests.add if present else self._interests.remove)(interest.pattern, where, interest)

    def attach(self, hop: Hop) -> None:
        self._beyond[hop] = {}
        self._supplies.attach(hop)
        super().attach(hop)

    def detach(self, hop: Hop) -> None:
        super().detach(hop)
        self._supplies.detach(hop)
        del self._beyond[hop]

    def advertisements(self) -> Iterable[Row]:
        for hop, topics in self._beyond.items():
            yield from (Row(topic, text, hop) for topic, filters in topics.items() for text in filters)

    def _note_beyond(self, update: Supply, hop: Hop) -> None:
        topics = self._beyond[hop]
        if update.present:
            topics.setdefault(update.topic, {})[update.where] = filter_of(update.where)
            return
        del topics[update.topic][update.where]
        if not topics[update.topic]:
            del topics[update.topic]
