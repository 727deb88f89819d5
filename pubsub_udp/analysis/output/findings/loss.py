"""Says where and when datagrams were lost."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Final

from pubsub_udp.analysis.figures import Report, Row, has_outage, judged, member, total, worst_links
from pubsub_udp.analysis.output.findings.examples import example_frames
from pubsub_udp.analysis.output.findings.finding import Finding, Level
from pubsub_udp.analysis.wording import (
    TimeFormatter,
    count,
    duration,
    host_of,
    link_name,
    share,
    were,
)
from pubsub_udp.text import counted

_LINKS_NAMED: Final = 3
_MOST: Final = 0.8  # A period or a host stands out if it has this share of the loss,
_MINORITY: Final = 0.5  # and at most this share of the time or the traffic.
_FEW_LOSSES: Final = 10  # Fewer losses may cluster by chance.
_CHANCE: Final = 0.001

_DISORDERS: Final = {
    "retransmitted_needlessly": "resent needlessly",
    "duplicated": "duplicated",
    "reordered": "reordered",
}


def loss_findings(report: Report) -> Iterator[Finding]:
    lossy = [link for link in worst_links(report["links"]) if link["lost"]]
    named = lossy[:_LINKS_NAMED]
    yield from _overall(report, lossy)
    yield from (_lossy_link(report, link) for link in named)
    yield from _other_outages(report, named)
    yield from _repeats_without_verdict(report)
    yield from _disorders(report)


def _overall(report: Report, lossy: Sequence[Row]) -> Iterator[Finding]:
    links = report["links"]
    known = [link for link in links if judged(link)]
    datagrams, lost = sum(map(judged, known)), total(lossy, "lost")
    if lossy:
        headline = (
            f"{lost:,} of {counted(datagrams, 'datagram')} {were(lost)} lost ({share(lost, datagrams)}), "
            f"on {len(lossy):,} of {counted(len(links), 'link')}."
        )
        yield Finding(Level.PROBLEM, headline, [*_where(lossy, known), *_when(report)])
    elif len(known) < len(links) and known:
        headline = f"No loss shows on the {len(known):,} of {len(links):,} links that can be judged."
        yield Finding(Level.NOTE, headline, [f"{counted(datagrams, 'datagram')} arrived on them."])
    elif known:
        headline = (
            f"No loss shows: {counted(datagrams, 'datagram')} arrived, on {counted(len(links), 'link')}."
        )
        yield Finding(Level.FINE, headline)


def _where(lossy: Sequence[Row], links: Sequence[Row]) -> Iterator[str]:
    """Say where the loss was, but only if there are too many lossy links to name each."""
    if len(lossy) <= _LINKS_NAMED:
        return
    lost, before, after = (total(lossy, name) for name in ("lost", "lost_before", "lost_after"))
    if lost in (before, after):
        yield f"All were lost {'before' if before else 'after'} the capture point."
    elif before or after:
        yield f"{before:,} {were(before)} lost before the capture point and {after:,} after it."
    lost_at: Counter[str] = Counter()
    judged_at: Counter[str] = Counter()
    for link in links:
        for host in {host_of(link["src"]), host_of(link["dst"])}:
            lost_at[host] += link["lost"]
            judged_at[host] += judged(link)
    datagrams = sum(map(judged, links))
    for host, lost_here in sorted(lost_at.items()):
        if lost >= _FEW_LOSSES and lost_here >= _MOST * lost and judged_at[host] <= _MINORITY * datagrams:
            yield (
                f"Links to or from {host} have {share(lost_here, lost)} of the loss, "
                f"and {share(judged_at[host], datagrams)} of the traffic."
            )


def _when(report: Report) -> Iterator[str]:
    intervals, timeline = report["intervals"], TimeFormatter(report)
    lossy = [row for row in intervals if row["lost"]]
    if not lossy or len(intervals) == 1:
        return
    lost, start_ns, end_ns = total(lossy, "lost"), lossy[0]["start_ns"], lossy[-1]["end_ns"]
    # What never passed the capture point has the time of the next datagram that did: an outage's end.
    unseen_outages_ns = [
        link["outages"]["longest_at_ns"]
        for link in report["links"]
        if link["lost_before"] and has_outage(link)
    ]
    is_all = lost >= total(report["links"], "lost")  # lost handshake packets, for example, have no time
    subject = "All loss" if is_all else f"The loss with a known time ({lost:,})"
    yield f"{subject} showed {timeline.period(min([start_ns, *unseen_outages_ns]), end_ns)}."
    if len(lossy) == 1 or lost < _FEW_LOSSES or unseen_outages_ns:
        return
    core = _shortest_period(lossy, _MOST * lost)
    if core[-1]["end_ns"] - core[0]["start_ns"] <= _MINORITY * (end_ns - start_ns):
        period = timeline.period(core[0]["start_ns"], core[-1]["end_ns"])
        yield f"Most of it ({share(total(core, 'lost'), lost)}) fell {period}."
    worst = max(lossy, key=lambda row: row["lost"])
    yield (
        f"There was loss in {len(lossy):,} of the {len(intervals):,} intervals with traffic; the one from "
        f"{timeline.offset(max(worst['start_ns'], timeline.start_ns))} s had the most, "
        f"{worst['lost']:,} of {count(worst['sent'])}."
    )


def _shortest_period(intervals: Sequence[Row], losses: float) -> Sequence[Row]:
    """Return the shortest run of intervals that holds this many losses."""
    candidates = []
    first = held = 0
    for last, row in enumerate(intervals):
        held += row["lost"]
        while held - intervals[first]["lost"] >= losses:
            held -= intervals[first]["lost"]
            first += 1
        if held >= losses:
            candidates.append((row["end_ns"] - intervals[first]["start_ns"], first, last))
    _, first, last = min(candidates)
    return intervals[first : last + 1]


def _lossy_link(report: Report, link: Row) -> Finding:
    lost, of = link["lost"], judged(link)
    headline = f"{link_name(link)} lost {lost:,} of {counted(of, 'datagram')} ({share(lost, of)})."
    details = [_side(link), *_bursts(link), *_outages(report, link)]
    events = ("lost_after", "lost_before", "outage", "retransmitted")
    return Finding(Level.PROBLEM, headline, details, example_frames(report, link, events))


def _side(link: Row) -> str:
    lost, before, after = link["lost"], link["lost_before"] or 0, link["lost_after"] or 0
    sides = (
        (before, f"before the capture point, on the way from {host_of(link['src'])}"),
        (after, f"after the capture point, on the way to {host_of(link['dst'])}"),
        (lost - before - after, "on a side of the capture point that is unknown"),
    )
    (number, place), *others = (side for side in sides if side[0] > 0)
    if not others:
        return f"{'It was' if lost == 1 else 'All were'} lost {place}."
    rest = "".join(f"; {number:,} {place}" for number, place in others)
    return f"{number:,} {were(number)} lost {place}{rest}."


def _bursts(link: Row) -> Iterator[str]:
    if link["loss_bursts"] is None or link["lost"] < 2:
        return
    bursts, longest = link["loss_bursts"]["count"], link["loss_bursts"]["longest"]
    if not bursts:
        return
    # This is an upper bound on the chance of so long a run, if losses were independent.
    chance = judged(link) * min(link["lost"] / max(judged(link), 1), 1) ** longest
    verdict = (
        "too long for independent losses" if chance < _CHANCE else "which independent losses could explain"
    )
    runs = f"{bursts:,} bursts, the longest" if bursts > 1 else "one burst,"
    yield f"It had {runs} of {longest:,} in a row, {verdict}."


def _outages(report: Report, link: Row) -> Iterator[str]:
    if not has_outage(link):
        return
    outages = link["outages"]
    longest = (
        f"{duration(outages['longest_ms'])} from {TimeFormatter(report).moment(outages['longest_at_ns'])}"
    )
    if outages["count"] == 1:
        yield f"It had an outage of {longest}."
    else:
        yield (
            f"It had {outages['count']:,} outages, {duration(outages['total_ms'])} in all; "
            f"the longest lasted {longest}."
        )


def _other_outages(report: Report, named: Sequence[Row]) -> Iterator[Finding]:
    links = [link for link in report["links"] if has_outage(link) and link not in named]
    if not links:
        return
    worst = max(links, key=lambda link: member(link, "outages", "longest_ms"))
    headline = f"{counted(len(links), 'further link' if named else 'link')} had outages."
    details = [f"The longest was on {link_name(worst)}.", *_outages(report, worst)]
    yield Finding(Level.PROBLEM, headline, details, example_frames(report, worst, ["outage"]))


def _repeats_without_verdict(report: Report) -> Iterator[Finding]:
    links = [link for link in report["links"] if link["lost"] is None and link["retransmitted"]]
    if not links:
        return
    resent, worst = total(links, "retransmitted"), max(links, key=lambda link: link["retransmitted"])
    yield Finding(
        Level.PROBLEM,
        f"{counted(resent, 'datagram')} {were(resent)} resent on {counted(len(links), 'link')} "
        "whose loss is unknown.",
        [
            "Either the first copy was lost, or its ACK was lost or late.",
            f"{link_name(worst)} resent {worst['retransmitted']:,} of {count(worst['sent'])}.",
        ],
        example_frames(report, worst, ["retransmitted"]),
    )


def _disorders(report: Report) -> Iterator[Finding]:
    for name, verb in _DISORDERS.items():
        if links := [link for link in report["links"] if link[name]]:
            number, worst = total(links, name), max(links, key=lambda link: link[name])
            place = link_name(worst) if len(links) == 1 else counted(len(links), "link")
            details = [f"{link_name(worst)} had the most, {worst[name]:,}."] if len(links) > 1 else []
            headline = f"{counted(number, 'datagram')} {were(number)} {verb}, on {place}."
            yield Finding(Level.NOTE, headline, details, example_frames(report, worst, [name]))
