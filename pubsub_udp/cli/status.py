"""`pubsub-udp status`"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import click
import trio
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from pubsub_udp.cli import exits
from pubsub_udp.cli.options import POSITIVE, client_options
from pubsub_udp.cli.running import run
from pubsub_udp.cli.stdio import Output, print_data
from pubsub_udp.cli.text import printable
from pubsub_udp.errors import BrokerUnreachable
from pubsub_udp.runtime.client import Client
from pubsub_udp.runtime.connect import connect

Status = dict[str, Any]
UNLIMITED_WIDTH = 2000  # in a pipe, nothing is folded


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, a line each time.")
@click.option("--watch", is_flag=True, help="Keep it up to date, with message rates, until Ctrl-C.")
@click.option(
    "--interval", metavar="SECONDS", type=POSITIVE, default=1.0, show_default=True, help="For --watch."
)
@client_options
def status(as_json: bool, watch: bool, interval: float, **options: Any) -> int:
    """Show a broker's clients, topics, subscriptions and advertisements.

    \b
    Example:
      pubsub-udp status --watch
    """
    output = Output()
    console = Console(width=None if output.is_terminal else UNLIMITED_WIDTH, highlight=False)

    async def job() -> None:
        async with connect(**options) as client:
            if watch:
                with suppress(BrokenPipeError):
                    await (
                        _watch_json(client, output, interval)
                        if as_json
                        else _watch(client, console, interval)
                    )
                return
            found = await _fetch(client)
        if as_json:
            await print_data(_as_json(found))
        else:
            console.print(_render(found, {}))

    return run(job, on_sigterm=lambda: exits.DONE if watch else exits.INTERRUPTED, verbose=False)


async def _fetch(client: Client) -> Status:
    """Without the client that asks."""
    found = await client.status()
    found["clients"] = [row for row in found["clients"] if row["name"] != client.name]
    found["routes"] = [row for row in found["routes"] if row["client"] != client.name]
    return found


def _as_json(found: Status) -> bytes:
    return json.dumps(found).encode() + b"\n"


async def _watch_json(client: Client, output: Output, interval: float) -> None:
    while True:
        with suppress(BrokerUnreachable):
            await output.write(_as_json(await _fetch(client)))
        await trio.sleep(interval)


async def _watch(client: Client, console: Console, interval: float) -> None:
    before: dict[str, int] = {}
    before_at = trio.current_time()
    with Live(console=console, screen=console.is_terminal, auto_refresh=False, transient=True) as live:
        while True:
            view: RenderableType
            try:
                found = await _fetch(client)
            except BrokerUnreachable as error:
                view, before = Text(printable(str(error))), {}
            else:
                published, now = (
                    {row["name"]: row["published"] for row in found["topics"]},
                    trio.current_time(),
                )
                rates = {
                    name: max(0, count - before[name]) / (now - before_at)
                    for name, count in published.items()
                    if name in before
                }
                view, before, before_at = _render(found, rates), published, now
            if console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view)
            await trio.sleep(interval)


def _render(found: Status, rates: dict[str, float]) -> RenderableType:
    nice = {route["client"]: route["nice"] for route in found["routes"]}
    counts = ", ".join(f"{len(found[name])} {name}" for name in ("clients", "topics", "subscriptions"))
    dropped = "".join(
        f"; {count:,} {what.replace('_', ' ')}" for what, count in found["dropped"].items() if count
    )
    clients = (
        (
            row["name"],
            row["address"],
            "away" if row["away"] else row["rtt_ms"],
            row["queued_bytes"],
            row["missed"],
            nice[row["name"]],
            ", ".join(row["commands"]),
        )
        for row in found["clients"]
    )
    topics = (
        (
            row["name"],
            row["published"],
            rates.get(row["name"]),
            row["history"],
            ", ".join(map(_publisher, row["publishers"])),
        )
        for row in found["topics"]
    )
    return Group(
        Text(printable(f"{found['name']}: {counts}{dropped}"), style="bold"),
        *_table(("client", "address", ">rtt ms", ">queued", ">missed", ">nice", "serves"), clients),
        *_table(("topic", ">published", ">msg/s", ">history", "publishers"), topics),
        *_table(("subscription", "filter", "client"), (row.values() for row in found["subscriptions"])),
        *_table(
            ("advertisement", "filter", "client"),
            (row.values() for row in found["advertisements"] if row["filter"]),
        ),
    )


def _publisher(row: Status) -> str:
    if row["strength"] is None:
        return str(row["name"])
    return f"{row['name']} (strength {row['strength']}{', owner' if row['owner'] else ''})"


def _table(headers: Sequence[str], rows: Iterable[Iterable[object]]) -> list[RenderableType]:
    """Nothing if there are no rows. A header with > is a number's. An empty column is left out."""
    cells = [[_cell(value) for value in row] for row in rows]
    shown = [position for position in range(len(headers)) if any(row[position] for row in cells)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in (headers[position] for position in shown):
        table.add_column(header.lstrip(">"), justify="right" if header[0] == ">" else "left", overflow="fold")
    for row in cells:
        table.add_row(*(Text(row[position]) for position in shown))
    return [Text(), table] if cells else []


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,.1f}" if isinstance(value, float) else f"{value:,}"
    return "" if value is None else printable(str(value))
