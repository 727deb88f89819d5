"""Derives figures from the JSON document, and sorts its rows with the worst first."""

from collections.abc import Iterable, Mapping
from typing import Any, Final, NamedTuple

from pubsub_udp.analysis.results import LATENCY_PARTS

Report = Mapping[str, Any]
Row = Mapping[str, Any]

# Added to a link's datagrams for ranking, so that 1 lost of 2 does not outrank 400 of 1,000.
_BENEFIT_OF_DOUBT: Final = 100


class Span(NamedTuple):
    start_ns: int
    end_ns: int


def file_span(file: Row) -> Span | None:
    if None in (file["first_ns"], file["last_ns"]):
        return None
    # A document from the first release has only the first and the last time.
    return Span(file["earliest_ns"] or file["first_ns"], file["latest_ns"] or file["last_ns"])


def capture_span(report: Report) -> Span | None:
    spans = [span for span in map(file_span, report["files"]) if span]
    return Span(min(span.start_ns for span in spans), max(span.end_ns for span in spans)) if spans else None


def total(rows: Iterable[Row], name: str) -> int:
    """Return the sum of a figure over the rows in which it is known."""
    return sum(row[name] or 0 for row in rows)


def member(row: Row, group: str, name: str) -> Any:
    return row[group][name] if row[group] else None


def judged(link: Row) -> int:
    """Return the number of datagrams whose fate is known."""
    return 0 if link["lost"] is None else (link["sent"] or 0) - (link["undecided"] or 0)


def has_outage(link: Row) -> bool:
    return bool(member(link, "outages", "count"))


def mean_parts_ms(row: Row, group: str = "latency_parts_ms") -> dict[str, float]:
    """Return the mean of each known part. Means add up to the mean latency, which percentiles do not."""
    parts = row[group] or {}
    return {name: parts[name]["mean"] for name in LATENCY_PARTS if parts.get(name)}


def worst_links(links: Iterable[Row]) -> list[Row]:
    def badness(link: Row) -> tuple[float, ...]:
        return (
            (link["lost"] or 0) / (judged(link) + _BENEFIT_OF_DOUBT),
            member(link, "outages", "total_ms") or 0,
            (link["retransmitted"] or 0) / ((link["sent"] or 0) + _BENEFIT_OF_DOUBT),
            member(link, "rtt_ms", "p99") or 0,
            link["sent"] or 0,
        )

    return sorted(links, key=badness, reverse=True)


def worst_subscribers(subscribers: Iterable[Row]) -> list[Row]:
    return sorted(
        subscribers,
        key=lambda row: (row["undelivered"] or 0, member(row, "latency_ms", "p99") or 0),
        reverse=True,
    )


def notable_events(events: Iterable[Row]) -> list[Row]:
    """Return the events other than `connected` and `closed`, which every connection has."""
    return [event for event in events if event["kind"] not in ("connected", "closed")]


def worst_topics(topics: Iterable[Row]) -> list[Row]:
    """Sort topics with the worst first. This also sorts publishers, which have the same figures."""

    def badness(topic: Row) -> tuple[float, ...]:
        return topic["undelivered"] or 0, member(topic, "latency_ms", "p99") or 0, topic["published"] or 0

    return sorted(topics, key=badness, reverse=True)


def hops_of_worst_topics(report: Report) -> list[Row]:
    """Sort hops with the worst topic's first. Each topic's hops stay in the order of the path."""
    ranks = {topic["name"]: rank for rank, topic in enumerate(worst_topics(report["topics"]))}
    return sorted(report["hops"], key=lambda hop: ranks.get(hop["topic"], len(ranks)))


def worst_intervals(intervals: Iterable[Row]) -> list[Row]:
    return sorted(
        intervals, key=lambda row: (row["lost"] or 0, member(row, "latency_ms", "p99") or 0), reverse=True
    )


def worst_files(files: Iterable[Row]) -> list[Row]:
    return sorted(files, key=lambda file: not file["problem"])
