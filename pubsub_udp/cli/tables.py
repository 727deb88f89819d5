"""Plain tables, whose cells may hold other people's text."""

from collections.abc import Iterable, Sequence
from typing import Final

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from pubsub_udp.text import printable

UNLIMITED_WIDTH: Final = 2000  # in a pipe, nothing is folded


def open_console(is_terminal: bool) -> Console:
    return Console(width=None if is_terminal else UNLIMITED_WIDTH, highlight=False)


def heading(text: str) -> Text:
    return Text(printable(text), style="bold")


def table(headers: Sequence[str], rows: Iterable[Iterable[object]], title: str = "") -> list[RenderableType]:
    """Nothing if there are no rows. A header with > is a number's. An empty column is left out."""
    cells = [[_cell(value) for value in row] for row in rows]
    shown = [position for position in range(len(headers)) if any(row[position] for row in cells)]
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in (headers[position] for position in shown):
        drawn.add_column(header.lstrip(">"), justify="right" if header[0] == ">" else "left", overflow="fold")
    for row in cells:
        drawn.add_row(*(Text(row[position]) for position in shown))
    return [Text(), *([heading(title)] if title else []), drawn] if cells else []


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,.1f}" if isinstance(value, float) else f"{value:,}"
    return "" if value is None else printable(str(value))
