"""Implements content filters, which are conjunctions of conditions on a message's attributes."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

from pubsub_udp.matching.values import ANY_VALUE, Value, ValueSet, contains, intersection, satisfying

BARE_NAME: Final = re.compile(r"""[^\s=!<>"',\[\]()&|]+""")


class Condition(NamedTuple):
    attribute: str
    operator: str
    value: Value | None  # None stands for *: the attribute is present

    def __str__(self) -> str:
        name = self.attribute if BARE_NAME.fullmatch(self.attribute) else _literal(self.attribute)
        return f"{name} {self.operator} {'*' if self.value is None else _literal(self.value)}"


def _literal(value: Value) -> str:
    return json.dumps(value, ensure_ascii=False)


class Filter:
    def __init__(self, conditions: Iterable[Condition] = ()) -> None:
        """Without conditions, a filter matches every message."""
        self.conditions = tuple(conditions)
        self._allowed: dict[str, ValueSet] = {}
        for attribute, operator, value in self.conditions:
            values = ANY_VALUE if value is None else satisfying(operator, value)
            self._allowed[attribute] = intersection(self._allowed.get(attribute, ANY_VALUE), values)

    def __bool__(self) -> bool:
        return bool(self.conditions)

    def __str__(self) -> str:
        return " and ".join(map(str, self.conditions))

    @property
    def equalities(self) -> dict[str, Value]:
        """Return the value that the filter demands of each attribute that it tests with =."""
        return {name: value for name, sign, value in self.conditions if sign == "=" and value is not None}

    def matches(self, attributes: Mapping[str, Value]) -> bool:
        return all(
            name in attributes and contains(values, attributes[name])
            for name, values in self._allowed.items()
        )

    def covers(self, other: "Filter") -> bool:
        """Return whether this filter matches every message that `other` matches."""
        theirs = other._allowed
        return not all(theirs.values()) or all(
            name in theirs and intersection(theirs[name], values) == theirs[name]
            for name, values in self._allowed.items()
        )

    def overlaps(self, other: "Filter") -> bool:
        """Return whether some message matches both filters."""
        return all(Filter(self.conditions + other.conditions)._allowed.values())


EVERYTHING: Final = Filter()
