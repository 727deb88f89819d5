"""Finds the subscriptions that want a message: first by topic, then by attributes."""

from collections.abc import Hashable, Iterator, Mapping
from itertools import chain
from typing import Generic, TypeVar

from pubsub_udp.matching.covering import pattern_covers
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.patterns import PatternIndex
from pubsub_udp.matching.values import Point, Value, point

Item = TypeVar("Item", bound=Hashable)
Names = tuple[str, ...]


class FilterGroup(Generic[Item]):
    """Holds one pattern's items. Filters are hashed by their equalities, and the rest are tried in turn."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.unfiltered: dict[Item, None] = {}
        self._without_equality: dict[Item, Filter] = {}
        # The outer key is the first attribute, so a message meets only the sets of names that it could have.
        self._by_equality: dict[str, dict[Names, dict[tuple[Point, ...], dict[Item, Filter]]]] = {}

    @property
    def has_filters(self) -> bool:
        return bool(self._without_equality or self._by_equality)

    def __iter__(self) -> Iterator[Item]:
        return chain(self.unfiltered, self.with_filters())

    def with_filters(self) -> Iterator[Item]:
        yield from self._without_equality
        for shapes in self._by_equality.values():
            for by_key in shapes.values():
                for items in by_key.values():
                    yield from items

    def add(self, item: Item, where: Filter) -> None:
        names, key = _equalities(where)
        if names:
            shapes = self._by_equality.setdefault(names[0], {})
            shapes.setdefault(names, {}).setdefault(key, {})[item] = where
        elif where:
            self._without_equality[item] = where
        else:
            self.unfiltered[item] = None

    def remove(self, item: Item, where: Filter) -> None:
        names, key = _equalities(where)
        if not names:
            del (self._without_equality if where else self.unfiltered)[item]
            return
        shapes = self._by_equality[names[0]]
        del shapes[names][key][item]
        if not shapes[names][key]:
            del shapes[names][key]
        if not shapes[names]:
            del shapes[names]
        if not shapes:
            del self._by_equality[names[0]]

    def filtered(self, attributes: Mapping[str, Value]) -> list[Item]:
        """Return the items that have a filter, and whose filter matches."""
        return [item for item, where in self._candidates(attributes) if where.matches(attributes)]

    def covering(self, narrow: Filter) -> Iterator[Item]:
        """Yield the items whose filter covers `narrow`. Their equalities must be spelled out in it too."""
        yield from self.unfiltered
        for item, where in self._candidates(narrow.equalities):
            if where.covers(narrow):
                yield item

    def _candidates(self, attributes: Mapping[str, Value]) -> Iterator[tuple[Item, Filter]]:
        candidates = [self._without_equality]
        for first in attributes:
            for names, by_key in self._by_equality.get(first, {}).items():
                key = tuple(point(attributes[name]) for name in names if name in attributes)
                if key in by_key:
                    candidates.append(by_key[key])
        return chain.from_iterable([each.items() for each in candidates])


def _equalities(where: Filter) -> tuple[Names, tuple[Point, ...]]:
    wanted = where.equalities
    names = tuple(sorted(wanted))
    return names, tuple(point(wanted[name]) for name in names)


class SubscriptionIndex(Generic[Item]):
    def __init__(self) -> None:
        self.version = 0  # changes when an answer of `groups_for` may
        self._groups: dict[str, FilterGroup[Item]] = {}
        self._patterns: PatternIndex[FilterGroup[Item]] = PatternIndex()

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add(self, pattern: str, where: Filter, item: Item) -> None:
        if pattern not in self._groups:
            self._groups[pattern] = FilterGroup(pattern)
            self._patterns.add(pattern, self._groups[pattern])
            self.version += 1
        self._groups[pattern].add(item, where)

    def remove(self, pattern: str, where: Filter, item: Item) -> None:
        group = self._groups[pattern]
        group.remove(item, where)
        if not group.unfiltered and not group.has_filters:
            self._patterns.remove(pattern, self._groups.pop(pattern))
            self.version += 1

    def groups_for(self, topic: str) -> list[FilterGroup[Item]]:
        return self._patterns.matching(topic)

    def covering(self, pattern: str, where: Filter) -> Item | None:
        """Return an item that matches every message that this pattern and filter do, or None."""
        for group in self._patterns.matching(pattern):
            if pattern_covers(group.pattern, pattern):
                for item in group.covering(where):
                    return item
        return None
