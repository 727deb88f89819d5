"""Finds the patterns that match a topic, in time that does not depend on how many others there are."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from pubsub_udp.matching.names import ALL_LEVELS, ONE_LEVEL

Item = TypeVar("Item", bound=Hashable)


class _Level(Generic[Item]):
    __slots__ = ("below", "items")

    def __init__(self) -> None:
        self.below: dict[str, _Level[Item]] = {}
        self.items: dict[Item, None] = {}


class PatternIndex(Generic[Item]):
    def __init__(self) -> None:
        self._root: _Level[Item] = _Level()

    def __bool__(self) -> bool:
        return bool(self._root.below)

    def add(self, pattern: str, item: Item) -> None:
        node = self._root
        for level in pattern.split("/"):
            node = node.below.setdefault(level, _Level())
        node.items[item] = None

    def remove(self, pattern: str, item: Item) -> None:
        levels = pattern.split("/")
        nodes = [self._root]
        for level in levels:
            nodes.append(nodes[-1].below[level])
        del nodes[-1].items[item]
        while levels and not nodes[-1].items and not nodes[-1].below:
            nodes.pop()
            del nodes[-1].below[levels.pop()]

    def matching(self, topic: str) -> list[Item]:
        """Return each matching item once, however many of its patterns match."""
        found: dict[Item, None] = {}
        nodes = [self._root]
        wildcards_apply = not topic.startswith("$")
        for level in topic.split("/"):
            keys = dict.fromkeys((level, ONE_LEVEL) if wildcards_apply else (level,))
            for node in nodes if wildcards_apply else ():
                if rest := node.below.get(ALL_LEVELS):
                    found.update(rest.items)
            nodes = [node.below[key] for node in nodes for key in keys if key in node.below]
            wildcards_apply = True
        for node in nodes:
            found.update(node.items)
            if rest := node.below.get(ALL_LEVELS):  # "a/#" also matches "a"
                found.update(rest.items)
        return list(found)
