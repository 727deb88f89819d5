"""These functions format plain tables, whose cells may hold untrusted text."""

from collections.abc import Iterable, Sequence
from typing import Final

from rich import box
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from pubsub_udp.text import printable

UNLIMITED_WIDTH: Final = 2000  # In a pipe, nothing is folded.
MOST_FOLDED_ROWS: Final = 1000  # rich takes minutes to lay out a table of 200,000 rows


def open_console(is_terminal: bool) -> Console:
    return Console(width=None if is_terminal else UNLIMITED_WIDTH, highlight=False)


def heading(text: str) -> Text:
    return Text(printable(text), style="bold")


def table(headers: Sequence[str], rows: Iterable[Iterable[object]], title: str = "") -> list[RenderableType]:
    """Format a table, or nothing if there are no rows.

    A header with > marks a column of numbers. An empty column is left out.
    """
    cells = [[_cell(value) for value in row] for row in rows]
    shown = [position for position in range(len(headers)) if any(row[position] for row in cells)]
    draw = _folded if len(cells) <= MOST_FOLDED_ROWS else _unfolded
    drawn = draw([headers[each] for each in shown], [[row[each] for each in shown] for row in cells])
    return [Text(), *([heading(title)] if title else []), drawn] if cells else []


def _folded(headers: list[str], rows: list[list[str]]) -> RenderableType:
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        drawn.add_column(header.lstrip(">"), justify="right" if header[0] == ">" else "left", overflow="fold")
    for row in rows:
        drawn.add_row(*map(Text, row))
    return drawn


def _unfolded(headers: list[str], rows: list[list[str]]) -> RenderableType:
    """Align the columns without fitting them to the terminal, which is much faster."""
    rows = [[header.lstrip(">") for header in headers], *rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(cell: str, header: str, width: int) -> str:
        padding = " " * (width - cell_len(cell))
        return padding + cell if header[0] == ">" else cell + padding

    lines = ["   ".join(map(padded, row, headers, widths)) for row in rows]
    lines.insert(1, "─" * cell_len(lines[0]))
    return Segments(map(Segment, lines), new_lines=True)


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,.1f}" if isinstance(value, float) else f"{value:,}"
    return "" if value is None else printable(str(value))
