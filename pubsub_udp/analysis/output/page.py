"""Renders the HTML report, which is one file that loads nothing and runs nothing."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from pubsub_udp.analysis import figures, wording
from pubsub_udp.analysis.diagnosis.link_series import surroundings
from pubsub_udp.analysis.diagnosis.traffic import Period
from pubsub_udp.analysis.figures import Report, Row, Span
from pubsub_udp.analysis.output import charts, columns, plots, verdicts
from pubsub_udp.analysis.output.findings import findings_of
from pubsub_udp.analysis.output.findings.examples import EVENT_NAMES, example_frames
from pubsub_udp.text import printable

ROWS: Final = 25
DISTRIBUTIONS: Final = 6
OPEN_VERDICTS: Final = 6
OPEN_LINKS: Final = 4
# The page has at most this many verdicts, subscribers, links and events. All but the first few are folded
# away.
MOST: Final = 1000


class Plot(NamedTuple):
    title: str
    url: str


class Incident(NamedTuple):
    verdict: Row
    charts: list[charts.Chart]  # of its link, around its period


class LinkOverTime(NamedTuple):
    row: Row
    charts: list[charts.Chart]


def html_page(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value, is_name=True) if type(value) is str else value,
    )
    links, topics = figures.worst_links(report["links"])[:ROWS], figures.worst_topics(report["topics"])
    timeline = wording.TimeFormatter(report)
    timed = [topic for topic in topics if topic["latency_histogram"]]
    return environment.get_template("report.html").render(
        report=report,
        columns=columns,
        wording=wording,
        mean_parts_ms=figures.mean_parts_ms,
        verdicts=verdicts,
        timeline=timeline,
        incidents=_incidents(report, timeline),
        time_sequence=report["verdicts"]
        and report["time_sequence"]
        and plots.time_sequence(report["time_sequence"], report["verdicts"][0], timeline),
        subscribers=figures.worst_subscribers(report["subscribers"])[:MOST],
        over_time_by_link=_by_link(report, timeline),
        events=(
            figures.notable_events(report["events"]) if len(report["events"]) > ROWS else report["events"]
        )[:MOST],
        sizes={
            "rows": ROWS,
            "verdicts": OPEN_VERDICTS,
            "links": OPEN_LINKS,
            "width": charts.WIDTH,
            "height": charts.HEIGHT,
        },
        findings=findings_of(report),
        over_time=_over_time(report),
        distributions=[
            (topic, plots.latency_distribution(topic["latency_histogram"])) for topic in timed[:DISTRIBUTIONS]
        ],
        timed_topics=len(timed),
        links=links,
        examples=_examples(report, links),
        topics=topics[:ROWS],
        publishers=figures.worst_topics(report["publishers"])[:ROWS],
        hops=figures.hops_of_worst_topics(report)[:ROWS],
        files=figures.worst_files(report["files"])[:ROWS],
    )


def _incidents(report: Report, timeline: wording.TimeFormatter) -> list[Incident]:
    links, found = {row["link"]: row for row in report["timelines"]}, []
    for verdict in report["verdicts"][:MOST]:
        period = Period(verdict["start_ns"], verdict["end_ns"])
        start_ns, end_ns = surroundings(period)
        shown, link = (
            Span(max(start_ns, timeline.start_ns), min(end_ns, timeline.end_ns)),
            links.get(verdict["link"]),
        )
        found.append(
            Incident(verdict, charts.charts_of(link, shown, [Span(*period)], timeline) if link else [])
        )
    return found


def _by_link(report: Report, timeline: wording.TimeFormatter) -> list[LinkOverTime]:
    """Return each link's charts. Links with a verdict come first, in the order of the verdicts."""
    incidents: dict[str, list[Span]] = {}
    for verdict in report["verdicts"]:
        incidents.setdefault(verdict["link"], []).append(Span(verdict["start_ns"], verdict["end_ns"]))
    ranks = {link: rank for rank, link in enumerate(incidents)}
    window = report["window"]
    whole = Span(
        window["since_ns"] or timeline.start_ns, min(window["until_ns"] or timeline.end_ns, timeline.end_ns)
    )
    return [
        LinkOverTime(row, charts.charts_of(row, whole, incidents.get(row["link"], []), timeline))
        for row in sorted(report["timelines"], key=lambda row: ranks.get(row["link"], len(ranks)))[:MOST]
    ]


def _over_time(report: Report) -> list[Plot]:
    intervals, timeline = report["intervals"], wording.TimeFormatter(report)
    if not intervals:
        return []
    drawn = [Plot("Loss", plots.loss_over_time(intervals, timeline))]
    if any(row["latency_ms"] for row in intervals):
        drawn.append(Plot("Latency", plots.latency_over_time(intervals, timeline)))
    return [*drawn, Plot("Traffic", plots.traffic_over_time(intervals, timeline))]


def _examples(report: Report, links: Sequence[Row]) -> list[tuple[Row, str]]:
    return [(link, example_frames(report, link, list(EVENT_NAMES))) for link in links if link["examples"]]
