"""Tracks the advertisements beyond one link, and which subscriptions overlap any of them."""

import re
from collections.abc import Iterable

from pubsub_udp.cluster.tree.models.covering import Interest
from pubsub_udp.cluster.tree.models.model import filter_of
from pubsub_udp.matching.covering import pattern_matches
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.index import SubscriptionIndex
from pubsub_udp.matching.names import has_wildcard

Advertised = tuple[str, str]  # a topic and a filter


class Overlap:
    """Keeps one overlapping advertisement as each subscription's *witness*, so the others cost it nothing."""

    def __init__(self) -> None:
        self.topics: dict[str, dict[str, Filter]] = {}  # filters by topic and text
        self._witness: dict[Interest, Advertised] = {}
        self._witnessed: dict[Advertised, dict[Interest, Filter]] = {}
        self._unmet: dict[Interest, Filter] = {}
        self._unmet_index: SubscriptionIndex[Interest] = SubscriptionIndex()

    def is_met(self, interest: Interest) -> bool:
        return interest in self._witness

    def add_interest(self, interest: Interest, where: Filter, newest_first: bool = False) -> None:
        for topic in self._topics_of(interest.pattern, newest_first):
            filters = self.topics.get(topic, {})
            for text in reversed(filters) if newest_first else filters:
                if where.overlaps(filters[text]):
                    self._set_witness(interest, where, (topic, text))
                    return
        self._unmet[interest] = where
        self._unmet_index.add(interest.pattern, where, interest)

    def remove_interest(self, interest: Interest) -> None:
        if advertised := self._witness.pop(interest, None):
            del self._witnessed[advertised][interest]
        else:
            self._unmet_index.remove(interest.pattern, self._unmet.pop(interest), interest)

    def advertise(self, topic: str, text: str) -> list[Interest]:
        """Add an advertisement, and return the interests that no other had met."""
        offered = self.topics.setdefault(topic, {})[text] = filter_of(text)
        candidates = (each for group in self._unmet_index.groups_for(topic) for each in group)
        met = [each for each in candidates if self._unmet[each].overlaps(offered)]
        for interest in met:
            where = self._unmet[interest]
            self.remove_interest(interest)
            self._set_witness(interest, where, (topic, text))
        return met

    def withdraw(self, topic: str, text: str) -> list[Interest]:
        """Remove an advertisement, and return the interests that are no longer met."""
        # Advertisements tend to go in their order of arrival, or the reverse. Pick the one to go last.
        is_oldest = topic == next(iter(self.topics)) and text == next(iter(self.topics[topic]))
        del self.topics[topic][text]
        if not self.topics[topic]:
            del self.topics[topic]
        witnessed = self._witnessed.pop((topic, text), {})
        for interest, where in witnessed.items():
            del self._witness[interest]
            self.add_interest(interest, where, newest_first=is_oldest)
        return [each for each in witnessed if not self.is_met(each)]

    def _set_witness(self, interest: Interest, where: Filter, advertised: Advertised) -> None:
        self._witness[interest] = advertised
        self._witnessed.setdefault(advertised, {})[interest] = where

    def _topics_of(self, pattern: str, newest_first: bool) -> Iterable[str]:
        if not has_wildcard(pattern):
            return [pattern]
        literal = max(re.split(r"/?[+#]/?", pattern), key=len)  # It is far cheaper to test than the pattern.
        topics = reversed(self.topics) if newest_first else self.topics
        return (topic for topic in topics if literal in topic and pattern_matches(pattern, topic))
