"""`analyze --fail-if` checks conditions on a report, for CI and cron."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final, NamedTuple

import click

Report = Mapping[str, Any]

_COMPARISONS: Final = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_LATENCIES: Final = ("p50", "p90", "p99", "max")
_TIMES: Final = {"us": 1e-3, "ms": 1.0, "s": 1e3}
# These are each figure's units, with their size in the figure's own unit.
_UNITS: Final[dict[str, dict[str, float]]] = {
    **dict.fromkeys(_LATENCIES, _TIMES),
    "loss": {"%": 1.0},
    **{name: {"": 1.0} for name in ("undelivered", "delivered", "verdicts")},
}
_SHAPE: Final = re.compile(r"\s*(\w+)\s*(>=|<=|>|<)\s*(\d+\.?\d*|\.\d+)\s*(\S*)\s*")


class Condition(NamedTuple):
    text: str
    figure: str
    compare: Callable[[float, float], bool]
    limit: float

    def failure(self, report: Report) -> str | None:
        """Return why the gate fails. It does if the figure is unknown, since that proves nothing good."""
        known = list(_figures(report, self.figure))
        if not known:
            return f"cannot tell whether {self.text}: the capture does not show it"
        value, whose = (max if self.compare in (operator.gt, operator.ge) else min)(known)
        unit = {"loss": "%", **dict.fromkeys(_LATENCIES, " ms")}.get(self.figure, "")
        if self.compare(value, self.limit):
            return f"{self.text} holds: it is {round(value, 3):,}{unit}{whose}"
        return None


def parse_condition(text: str) -> Condition:
    if not (match := _SHAPE.fullmatch(text)):
        raise click.BadParameter(f"{text!r} is not a condition such as 'p99 > 200ms' (in quotes)")
    figure, comparison, number, unit = match.groups()
    if figure not in _UNITS:
        raise click.BadParameter(f"{figure!r} is none of {', '.join(_UNITS)}")
    if unit not in (units := _UNITS[figure]) and (unit or float(number)):
        wanted = f"the unit {' or '.join(units)}" if any(units) else "no unit"
        raise click.BadParameter(f"{figure} takes {wanted}, in {text!r}")
    return Condition(text.strip(), figure, _COMPARISONS[comparison], float(number) * units.get(unit, 1))


def _figures(report: Report, figure: str) -> Iterator[tuple[float, str]]:
    """Yield each value of the figure that the capture shows, with words for whose it is."""
    topics, subscribers, links = report["topics"], report["subscribers"], report["links"]
    if figure in _LATENCIES:
        for noun, name, rows in (("topic", "name", topics), ("subscriber", "client", subscribers)):
            yield from (
                (row["latency_ms"][figure], f" for {noun} {row[name]!r}") for row in rows if row["latency_ms"]
            )
    elif figure == "loss":
        for link in links:
            if link["lost"] is not None and (judged := link["sent"] - link["undecided"]):
                yield (
                    100 * link["lost"] / judged,
                    f" from {link['src']} to {link['dst']} ({link['lost']:,} of {judged:,})",
                )
    elif figure == "verdicts":
        if any(link["lost"] is not None and link["dialect"] != "classic" for link in links):
            yield len(report["verdicts"]), ""
    elif figure == "delivered":
        if known := [topic["delivered"] for topic in topics if topic["delivered"] is not None]:
            yield sum(known), ""
    elif (counts := [row["undelivered"] for row in subscribers or topics]) and (
        any(counts) or None not in counts
    ):
        yield sum(filter(None, counts)), ""
