"""Works out how each file's clock differs from its reference, from the relations between pairs of files."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple


class ClockRelation(NamedTuple):
    """Says how far one clock is ahead of another at a time, and how fast that grows."""

    uncertainty_ns: int = 0
    offset_ns: int = 0
    drift: float = 0.0
    time_ns: int = 0

    def reversed(self) -> "ClockRelation":
        return self._replace(offset_ns=-self.offset_ns, drift=-self.drift)

    def followed_by(self, other: "ClockRelation") -> "ClockRelation":
        offset_ns = self.offset_ns + round(self.drift * (other.time_ns - self.time_ns)) + other.offset_ns
        uncertainty_ns = self.uncertainty_ns + other.uncertainty_ns
        return ClockRelation(uncertainty_ns, offset_ns, self.drift + other.drift, other.time_ns)


class RelatedClocks(NamedTuple):
    one: str
    other: str
    relation: ClockRelation  # how far the clock of `other` is ahead of that of `one`


def clock_rows(pairs: Iterable[RelatedClocks]) -> list[dict[str, Any]]:
    """Return the report's `clocks`. Of the files that are related, the first by name is the reference."""
    relations: dict[str, dict[str, ClockRelation]] = defaultdict(dict)
    for one, other, relation in pairs:
        relations[one][other], relations[other][one] = relation, relation.reversed()
    rows: dict[str, dict[str, Any]] = {}
    for reference in sorted(relations):
        for file, relation in () if reference in rows else _surest_relations(reference, relations):
            rows[file] = {
                "file": file,
                "reference": reference,
                "offset_ms": relation.offset_ns / 1e6,
                "uncertainty_ms": relation.uncertainty_ns / 1e6,
                "drift_ppm": relation.drift * 1e6 + 0.0,
                "time_ns": relation.time_ns,
            }
    return [rows[file] for file in sorted(rows)]


def _surest_relations(
    reference: str, relations: dict[str, dict[str, ClockRelation]]
) -> Iterator[tuple[str, ClockRelation]]:
    """Yield the other files that can be reached, by Dijkstra's algorithm over the uncertainties."""
    reached, settled = {reference: ClockRelation()}, set()
    while reached:
        file = min(reached, key=lambda name: (reached[name], name))
        relation = reached.pop(file)
        settled.add(file)
        if file != reference:
            yield file, relation
        for other, further in relations[file].items():
            if other not in settled:
                estimate = relation.followed_by(further)
                reached[other] = min(estimate, reached.get(other, estimate))
