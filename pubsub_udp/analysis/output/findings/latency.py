"""Says which messages were late or missing, and why."""

from collections.abc import Iterator
from statistics import median
from typing import Final

from pubsub_udp.analysis.figures import Report, Row, mean_parts_ms, member, total
from pubsub_udp.analysis.output.columns import PART_MEANINGS
from pubsub_udp.analysis.output.findings.finding import Finding, Level
from pubsub_udp.analysis.results import LATENCY_PARTS
from pubsub_udp.analysis.wording import (
    TimeFormatter,
    duration,
    link_name,
    listed,
    quoted,
    share,
    were,
)
from pubsub_udp.text import counted

_TOPICS_NAMED: Final = 2
_NEGLIGIBLE: Final = 0.005  # a share of the mean latency
_SMALLEST_STALL_MS: Final = 20.0  # A shorter delay may just come from a host's scheduler.
_LONG_PATH_MS: Final = 50.0
_STANDS_OUT: Final = 2  # times the usual figure


def latency_findings(report: Report) -> Iterator[Finding]:
    yield from _deliveries(report)
    timed = [topic for topic in report["topics"] if topic["latency_ms"]]
    timed.sort(key=lambda topic: topic["latency_ms"]["p99"], reverse=True)
    for place, topic in enumerate(timed[:_TOPICS_NAMED]):
        rank = f", the {'second ' * place}slowest of {len(timed):,}," if len(timed) > _TOPICS_NAMED else ""
        yield _latency(report, topic, rank)
    if timed:
        yield from _held_up_on_the_path(report)
    yield from _slowest_interval(report)


def _deliveries(report: Report) -> Iterator[Finding]:
    topics = report["topics"]
    if failing := [topic for topic in topics if topic["undelivered"]]:
        number, worst = total(failing, "undelivered"), max(failing, key=lambda topic: topic["undelivered"])
        place = f"topic {quoted(worst['name'])}" if len(failing) == 1 else counted(len(failing), "topic")
        details = [
            "Each counts once for each subscriber that lacks it: "
            "the broker reported a gap or lost it, or the time analysed ends before the subscriber's ACK."
        ]
        if len(failing) > 1:
            details.append(f"Topic {quoted(worst['name'])} has the most, {worst['undelivered']:,}.")
        headline = f"{counted(number, 'message')} {were(number)} not delivered, on {place}"
        if report["window"]["until_ns"] is None:
            yield Finding(Level.PROBLEM, f"{headline}.", details)
        else:  # Every window ends with some messages under way.
            yield Finding(Level.NOTE, f"{headline}, by the end of the time given.", details)
    elif known := [topic for topic in topics if topic["delivered"] and topic["undelivered"] == 0]:
        among = "" if len(known) == len(topics) else f"{len(known):,} of "
        headline = (
            f"Every message sent to a subscriber was delivered: {total(known, 'delivered'):,}, "
            f"on {among}{counted(len(topics), 'topic')}."
        )
        yield Finding(Level.FINE, headline)


def _latency(report: Report, topic: Row, rank: str) -> Finding:
    p50, p99, longest = (duration(topic["latency_ms"][name]) for name in ("p50", "p99", "max"))
    headline = (
        f"Topic {quoted(topic['name'])}{rank} delivered half of its messages within {p50}, "
        f"99% within {p99}, and the slowest in {longest}."
    )
    details = [
        *_doubts(report, topic),
        *_parts(report, topic),
        *_tail(topic),
        *_slowest_publisher(report, topic),
    ]
    return Finding(Level.NOTE, headline, details)


def _doubts(report: Report, topic: Row) -> Iterator[str]:
    timed = total(topic["latency_histogram"], "count")
    if timed < (1 - _NEGLIGIBLE) * (topic["delivered"] or 0):
        yield f"That covers only {timed:,} of its {topic['delivered']:,} deliveries, and the rest may differ."
    trips_ms = [row["lowest_rtt_ms"] for row in report["subscribers"] if row["lowest_rtt_ms"]]
    if (trip_ms := max(trips_ms, default=0)) >= _LONG_PATH_MS:
        yield (
            "No capture shows how a path's lowest round trip is split between its"
            " directions, so each is given half."
            f" For the farthest subscriber, whose round trip is {duration(trip_ms)},"
            f" the truth may be {duration(trip_ms / 2)} less or more."
        )
    if (link := _queued_link(report)) and not link["stamped"]:
        yield "They rest on an estimate of the delay on the path that is named below."


def _queued_link(report: Report) -> Row | None:
    """Return the link whose round trip rose most above its median, if it at least doubled."""
    measured = (link for link in report["links"] if link["rtt_ms"] and link["dialect"] != "classic")
    queued = (link for link in measured if _rise_ms(link) > max(_SMALLEST_STALL_MS, link["rtt_ms"]["p50"]))
    return max(queued, key=_rise_ms, default=None)


def _rise_ms(link: Row) -> float:
    return float(link["rtt_ms"]["max"] - link["rtt_ms"]["p50"])


def _held_up_on_the_path(report: Report) -> Iterator[Finding]:
    if link := _queued_link(report):
        p50, p99, longest = (duration(link["rtt_ms"][name]) for name in ("p50", "p99", "max"))
        yield Finding(
            Level.PROBLEM,
            f"A queue or a stall held datagrams up on the path of {link_name(link)}.",
            [
                f"Its round trip was {p50} at the median, {p99} at the 99th percentile, {longest} at worst.",
                "The latencies include what messages waited there."
                if link["stamped"]
                else "Without send stamps, only captures from both ends show which direction was slow. "
                "With one, the latencies take it to be the messages' own.",
            ],
        )


def _parts(report: Report, topic: Row) -> Iterator[str]:
    means = mean_parts_ms(topic)
    if not means:
        place = "every broker on the way" if report["hops"] else "the broker"
        yield f"The capture cannot show what that is made of; one taken at {place} can."
    if not (whole := sum(means.values())):
        return
    # With a part unknown, the others do not add up to the latency, and shares would mislead.
    is_complete = len(means) == len(LATENCY_PARTS)
    pieces = [
        f"{duration(mean)} {PART_MEANINGS[name]}" + (f" ({share(mean, whole)})" if is_complete else "")
        for name, mean in sorted(means.items(), key=lambda part: part[1], reverse=True)
        if mean >= _NEGLIGIBLE * whole
    ]
    yield f"The average message spent {listed(pieces)}."
    if (queue_ms := member(topic, "queue_ms", "mean") or 0) >= _NEGLIGIBLE * whole:
        p99 = duration(topic["queue_ms"]["p99"])
        yield f"Of its time on the network, {duration(queue_ms)} was in queues; {p99} at the 99th percentile."
    if not is_complete:
        unknown = [PART_MEANINGS[name] for name in LATENCY_PARTS if name not in means]
        yield f"The capture cannot show the time spent {listed(unknown)}."


def _tail(topic: Row) -> Iterator[str]:
    """Name the part that makes the slowest messages late, since the mean can hide it."""
    latency, parts = topic["latency_ms"], topic["latency_parts_ms"]
    lateness = latency["p99"] - latency["p50"]
    rises = {name: parts[name]["p99"] - parts[name]["p50"] for name in mean_parts_ms(topic)}
    if not rises or latency["p99"] < _STANDS_OUT * latency["p50"]:
        return
    name = max(rises, key=rises.__getitem__)
    if rises[name] > lateness / 2:
        yield (
            f"Time spent {PART_MEANINGS[name]} varies most: "
            f"{duration(parts[name]['p50'])} at the median, "
            f"{duration(parts[name]['p99'])} at the 99th percentile."
        )


def _slowest_publisher(report: Report, topic: Row) -> Iterator[str]:
    rows = [row for row in report["publishers"] if row["topic"] == topic["name"] and row["latency_ms"]]
    if len(rows) < 2:
        return
    *others, slowest = sorted(rows, key=lambda row: row["latency_ms"]["p99"])
    usual = median(row["latency_ms"]["p99"] for row in others)
    if slowest["publisher"] and slowest["latency_ms"]["p99"] > _STANDS_OUT * usual:
        yield (
            f"Messages from {quoted(slowest['publisher'])} were the slowest: 99% within "
            f"{duration(slowest['latency_ms']['p99'])}, "
            f"against {duration(usual)} for the median other publisher."
        )


def _slowest_interval(report: Report) -> Iterator[Finding]:
    timed = [row for row in report["intervals"] if row["latency_ms"]]
    if not timed:
        return
    slowest = max(timed, key=lambda row: row["latency_ms"]["p99"])
    peak, usual = slowest["latency_ms"]["p99"], median(member(row, "latency_ms", "p99") for row in timed)
    if peak > _STANDS_OUT * usual:
        period = TimeFormatter(report).period(slowest["start_ns"], slowest["end_ns"])
        detail = (
            f"The 99th percentile was {duration(peak)} then, and {duration(usual)} in the median interval."
        )
        yield Finding(Level.NOTE, f"Latency peaked {period}.", [detail])
