"""Says which messages a client asks for: those on its patterns that pass its filter."""

from collections.abc import Iterable

from pubsub_udp.matching.covering import pattern_matches
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.names import has_wildcard


class Selector:
    def __init__(self, client: str, patterns: Iterable[str], where: Filter) -> None:
        self.client = client
        self.patterns = dict.fromkeys(patterns)
        self.where = where
        self._wildcards = list(filter(has_wildcard, self.patterns))

    def includes(self, topic: str) -> bool:
        return topic in self.patterns or any(pattern_matches(pattern, topic) for pattern in self._wildcards)

    def among(self, topics: Iterable[str]) -> list[str]:
        """Return the topics that it includes. Without wildcards those are its patterns, with no search."""
        return list(filter(self.includes, topics) if self._wildcards else self.patterns)
