"""Says on which hop between brokers messages were delayed, sent again or cut off."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Final

from pubsub_udp.analysis.figures import Report, Row, mean_parts_ms, total
from pubsub_udp.analysis.output.columns import PART_MEANINGS
from pubsub_udp.analysis.output.findings.finding import Finding, Level
from pubsub_udp.analysis.wording import broker_name, duration, hop_name, listed, quoted, share, were
from pubsub_udp.text import counted

_NEGLIGIBLE: Final = 0.005  # a share of the mean delay


def hop_findings(report: Report) -> Iterator[Finding]:
    yield from _slowest(report["hops"])
    if not report["subscribers"]:  # Otherwise the findings on latency say more.
        yield from _oldest(report["hops"])
    yield from _most_resent(report["hops"])
    yield from _most_unacknowledged(report["hops"])


def _slowest(hops: Sequence[Row]) -> Iterator[Finding]:
    if not (timed := [hop for hop in hops if hop["delay_ms"]]):
        return
    hop = max(timed, key=lambda hop: hop["delay_ms"]["mean"])
    mean, p99 = hop["delay_ms"]["mean"], hop["delay_ms"]["p99"]
    which = "slowest hop" if len(timed) == len(hops) else "slowest hop that can be timed"
    headline = (
        f"The {which} was from broker {hop_name(hop)}, on topic {quoted(hop['topic'])}: "
        f"it added {duration(mean)} on average, and {duration(p99)} at the 99th percentile."
    )
    parts = sorted(mean_parts_ms(hop, "delay_parts_ms").items(), key=lambda part: part[1], reverse=True)
    pieces = [f"{duration(ms)} {PART_MEANINGS[name]}" for name, ms in parts if ms > _NEGLIGIBLE * mean]
    yield Finding(Level.NOTE, headline, [f"The average message spent {listed(pieces)}."] if pieces else [])


def _oldest(hops: Sequence[Row]) -> Iterator[Finding]:
    if aged := [hop for hop in hops if hop["age_ms"]]:
        hop = max(aged, key=lambda hop: hop["age_ms"]["p99"])
        half, most, every = (duration(hop["age_ms"][name]) for name in ("p50", "p99", "max"))
        headline = (
            f"Half of the messages of topic {quoted(hop['topic'])} reached broker {broker_name(hop, 'dst')}"
            f" within {half} of their publishing, 99% within {most}, and the slowest in {every}."
        )
        yield Finding(Level.NOTE, headline)


def _most_resent(hops: Sequence[Row]) -> Iterator[Finding]:
    if worst := _worst(hops, "resent"):
        name, resent = worst
        headline = (
            f"Between brokers, most messages were resent from {name}: "
            f"{resent:,} of {total(hops, 'resent'):,} ({share(resent, total(hops, 'resent'))})."
        )
        yield Finding(Level.NOTE, headline)


def _most_unacknowledged(hops: Sequence[Row]) -> Iterator[Finding]:
    if worst := _worst(hops, "unacknowledged"):
        name, number = worst
        yield Finding(
            Level.NOTE,
            f"{counted(number, 'message')} from broker {name} {were(number)} never acknowledged.",
            ["The link failed, or the time analysed ends first. They may have taken another way."],
        )


def _worst(hops: Sequence[Row], figure: str) -> tuple[str, int] | None:
    """Return the pair of brokers with the highest total of this figure over all topics, and that total."""
    totals: Counter[str] = Counter()
    for hop in hops:
        totals[hop_name(hop)] += hop[figure] or 0
    return totals.most_common(1)[0] if totals.total() else None
