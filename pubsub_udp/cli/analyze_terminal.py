"""The terminal shows the analysis as text: verdicts, findings, then the worst rows of each table."""

from collections.abc import Iterable, Sequence
from typing import Final

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from pubsub_udp.analysis import figures
from pubsub_udp.analysis.figures import Report, Row
from pubsub_udp.analysis.output import columns, verdicts
from pubsub_udp.analysis.output.columns import Column
from pubsub_udp.analysis.output.document import completed
from pubsub_udp.analysis.output.findings import Finding, Level, findings_of
from pubsub_udp.analysis.wording import TimeFormatter, duration, scope
from pubsub_udp.text import counted, printable

ROWS: Final = 10
HOP_ROWS: Final = 20
INTERVAL_ROWS: Final = 60
_WIDEST_PROSE: Final = 100
_GAP: Final = "  "
_INDENT: Final = 12  # of figures below their name, if there is room
_STYLES: Final = {
    Level.PROBLEM: "bold red",
    Level.FINE: "bold green",
    Level.NOTE: "bold",
    Level.LIMIT: "bold",
}


class Terminal:
    def __init__(self, all_rows: bool) -> None:
        self._console = Console(highlight=False)
        self._all_rows = all_rows

    def show(self, report: Report, over_time: bool) -> None:
        report = completed(report)
        self.show_verdicts(report)
        self._subscribers(report)
        self._console.print()
        self._line("Findings", "bold")
        for finding in findings_of(report):
            self._finding(finding)
        self._links(report["links"])
        self._topics(report)
        self._hops(report)
        if over_time:
            self._intervals(report)
        files = self._first(figures.worst_files(report["files"]), ROWS)
        self._table(f"Files: {scope(report)}", files, columns.FILE_NAMES, columns.FILE_FIGURES)
        self._left_out(len(report["files"]) - len(files), "file")

    def show_verdicts(self, report: Report) -> None:
        if not report["verdicts"]:
            is_healthy, line = verdicts.all_clear(report)
            self._paragraph(Text(line, _STYLES[Level.FINE if is_healthy else Level.LIMIT]))
            return
        self._line("Verdicts, worst first", "bold")
        shown = self._first(report["verdicts"], ROWS)
        for position, verdict in enumerate(shown, 1):
            self._verdict(report, verdict, f"{position}. ")
        self._left_out(len(report["verdicts"]) - len(shown), "verdict")

    def announce(self, status: str, verdict: Row, files: Sequence[Row]) -> None:
        """Print a live analysis's news of one verdict."""
        if status == "withdrawn":
            self._paragraph(
                Text(self._safe(f"[{status}] {verdicts.headline(verdict)}. Later traffic speaks against it."))
            )
        else:
            self._verdict({"files": files}, verdict, f"[{status}] ")

    def print_lines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self._line(self._safe(line))

    def _verdict(self, report: Report, verdict: Row, mark: str) -> None:
        headline = (self._safe(f"{verdicts.headline(verdict)}."), _STYLES[Level.PROBLEM])
        extent = self._safe(f" {verdicts.extent(verdict, TimeFormatter(report))}")
        self._paragraph(Text.assemble(mark, headline, extent), "", "   ")
        details = {
            "": verdict["text"],
            "Try: ": verdict["advice"],
            "Undecided: ": verdict["capture_next"],
            "Frames: ": verdicts.evidence(report, verdict),
        }
        for label, text in details.items():
            if text:
                self._paragraph(Text.assemble((label, "bold"), self._safe(text)), "   ", "   ")

    def _subscribers(self, report: Report) -> None:
        shown = self._first(figures.worst_subscribers(report["subscribers"]), ROWS)
        title = "Subscribers, worst first, in messages, and latency, in ms"
        self._table(title, shown, columns.SUBSCRIBER_NAMES, columns.SUBSCRIBER_FIGURES)
        self._left_out(len(report["subscribers"]) - len(shown), "subscriber")
        events = figures.notable_events(report["events"])
        shown = self._first(events, ROWS)
        self._table(
            "Events", shown, columns.event_names(TimeFormatter(report)), [columns.event_frame(report)]
        )
        self._left_out(len(events) - len(shown), "event")

    def _finding(self, finding: Finding) -> None:
        text = Text.assemble((self._safe(finding.headline), _STYLES[finding.level]))
        for sentence in finding.details:
            text.append(f" {self._safe(sentence)}")
        self._paragraph(text, "- ", "  ")
        if finding.frames:
            self._paragraph(Text(self._safe(f"Frames: {finding.frames}")), "  ", "    ")

    def _links(self, links: Sequence[Row]) -> None:
        shown = self._first(figures.worst_links(links), ROWS)
        one_way = [columns.ONE_WAY] if any(link["one_way_ms"] for link in shown) else []
        title = "Links, worst first, in datagrams (lost before and after the capture point)"
        self._table(title, shown, columns.LINK_NAMES, columns.LINK_LOSS)
        title = "The same links' recovery, in datagrams, and round trips, in ms"
        self._table(
            title, shown, columns.LINK_NAMES, [*columns.LINK_RECOVERY, *one_way, *columns.LINK_TIMING]
        )
        if any(link["bytes"] for link in shown):
            self._table(
                "The same links' IP bytes in the capture", shown, columns.LINK_NAMES, columns.LINK_BYTES
            )
        self._left_out(len(links) - len(shown), "link")

    def _topics(self, report: Report) -> None:
        sections: list[tuple[str, Sequence[Row], Sequence[Column]]] = [
            ("topic", report["topics"], columns.TOPIC_NAMES)
        ]
        # Otherwise it would repeat the topics' figures.
        if len(report["publishers"]) > len(report["topics"]):
            sections.append(("publisher", report["publishers"], columns.PUBLISHER_NAMES))
        for noun, rows, names in sections:
            shown = self._first(figures.worst_topics(rows), ROWS)
            title = f"{noun.title()}s, worst first, in messages, and latency, in ms"
            self._table(title, shown, names, columns.DELIVERIES)
            self._left_out(len(rows) - len(shown), noun)

    def _hops(self, report: Report) -> None:
        shown = self._first(figures.hops_of_worst_topics(report), HOP_ROWS)
        title = "Hops between brokers, in messages, and the delay that each added, in ms"
        self._table(title, shown, columns.HOP_NAMES, columns.HOP_FIGURES)
        self._left_out(len(report["hops"]) - len(shown), "hop")

    def _intervals(self, report: Report) -> None:
        intervals = report["intervals"]
        if not intervals:
            return
        worst = self._first(figures.worst_intervals(intervals), INTERVAL_ROWS)
        which = "Intervals" if len(worst) == len(intervals) else "The worst intervals"
        length = duration(report["window"]["interval_s"] * 1000)
        self._table(
            f"{which} of {length}: datagrams, messages, and latency in ms",
            sorted(worst, key=lambda row: row["start_ns"]),
            [],
            [*columns.interval_start(TimeFormatter(report)), *columns.INTERVAL_FIGURES],
        )
        self._left_out(len(intervals) - len(worst), "interval")

    def _first(self, rows: Sequence[Row], limit: int) -> Sequence[Row]:
        return rows if self._all_rows else rows[:limit]

    def _left_out(self, number: int, noun: str) -> None:
        if number:
            self._paragraph(Text(f"{counted(number, f'more {noun}')} left out: see --all, --json or --out."))

    def _table(
        self, title: str, rows: Sequence[Row], names: Sequence[Column], values: Sequence[Column]
    ) -> None:
        """Print a table without cutting anything short.

        A row that is too wide has its name on a line above.
        """
        if not rows:
            return
        labels = [
            _GAP.join(cells) for cells in zip(*(self._cells(name, rows, "<") for name in names), strict=True)
        ]
        cells = [self._cells(column, rows, ">") for column in values]
        needed = sum(
            cell_len(_GAP + each[0])
            for column, each in zip(values, cells, strict=True)
            if not column.optional
        )
        label_width = cell_len(labels[0]) if labels else 0
        is_stacked = label_width + needed > self._console.width
        room = self._console.width - needed - (0 if is_stacked else label_width)
        kept = []
        for column, each in zip(values, cells, strict=True):
            width = cell_len(_GAP + each[0]) if column.optional else 0
            if not column.optional or width <= room:
                kept.append(each)
                room -= width
        self._console.print()
        self._paragraph(Text(self._safe(title), "bold"))
        for position, row_cells in enumerate(zip(*kept, strict=True)):
            label, style = labels[position] if labels else "", "" if position else "dim"
            if is_stacked and label:
                self._line(label.rstrip(), style)
                label = " " * min(room, _INDENT)
            self._line(_GAP.join([label, *row_cells]), style)

    def _cells(self, column: Column, rows: Sequence[Row], alignment: str) -> list[str]:
        """Return the heading and the cells, all of one width."""
        texts = [column.heading, *(self._safe(column.cell(row)) for row in rows)]
        width = max(map(cell_len, texts))
        paddings = (" " * (width - cell_len(text)) for text in texts)
        return [
            text + pad if alignment == "<" else pad + text for text, pad in zip(texts, paddings, strict=True)
        ]

    def _paragraph(self, text: Text, first_indent: str = "", indent: str = "") -> None:
        width = max(min(self._console.width, _WIDEST_PROSE) - len(indent), 20)
        for position, line in enumerate(text.wrap(self._console, width)):
            line.rstrip()
            self._console.print(Text(indent if position else first_indent) + line, soft_wrap=True)

    def _line(self, text: str, style: str = "") -> None:
        self._console.print(Text(text, style), soft_wrap=True)

    def _safe(self, text: str) -> str:
        """Escape a name from the network, which must neither control the terminal nor break its encoding."""
        encoding = self._console.encoding
        return printable(text).replace("\t", r"\t").encode(encoding, "backslashreplace").decode(encoding)
