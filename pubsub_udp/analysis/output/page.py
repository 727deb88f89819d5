"""The HTML report: one file that loads nothing and runs nothing."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from pubsub_udp.analysis.output import columns, figures, plots, wording
from pubsub_udp.analysis.output.figures import Report, Row
from pubsub_udp.analysis.output.findings import findings_of
from pubsub_udp.analysis.output.findings.examples import EVENT_NAMES, example_frames
from pubsub_udp.text import printable

ROWS: Final = 25
DISTRIBUTIONS: Final = 6


class Plot(NamedTuple):
    title: str
    url: str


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
    timed = [topic for topic in topics if topic["latency_histogram"]]
    return environment.get_template("report.html").render(
        report=report,
        columns=columns,
        wording=wording,
        mean_parts_ms=figures.mean_parts_ms,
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


def _over_time(report: Report) -> list[Plot]:
    intervals, timeline = report["intervals"], wording.Timeline(report)
    if not intervals:
        return []
    drawn = [Plot("Loss", plots.loss_over_time(intervals, timeline))]
    if any(row["latency_ms"] for row in intervals):
        drawn.append(Plot("Latency", plots.latency_over_time(intervals, timeline)))
    return [*drawn, Plot("Traffic", plots.traffic_over_time(intervals, timeline))]


def _examples(report: Report, links: Sequence[Row]) -> list[tuple[Row, str]]:
    return [(link, example_frames(report, link, list(EVENT_NAMES))) for link in links if link["examples"]]
