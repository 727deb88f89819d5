"""`pubsub-udp status`"""

import json
from contextlib import suppress
from typing import Any

import click
import trio
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from pubsub_udp.cli import exits
from pubsub_udp.cli.options import POSITIVE, client_options
from pubsub_udp.cli.running import run
from pubsub_udp.cli.status_dot import draw_network, draw_ring
from pubsub_udp.cli.status_tables import Status, render_status
from pubsub_udp.cli.stdio import Output, print_data
from pubsub_udp.cli.tables import open_console
from pubsub_udp.errors import BrokerUnreachable
from pubsub_udp.runtime.trio.client import Client
from pubsub_udp.runtime.trio.connect import connect
from pubsub_udp.text import printable


@click.command(short_help="Show the tables of a broker.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, a line each time.")
@click.option("--dot", is_flag=True, help="Draw the network or the ring, in Graphviz's DOT language.")
@click.option("--watch", is_flag=True, help="Keep it up to date, with message rates, until Ctrl-C.")
@click.option(
    "--interval", metavar="SECONDS", type=POSITIVE, default=1.0, show_default=True, help="For --watch."
)
@client_options
def status(as_json: bool, dot: bool, watch: bool, interval: float, **options: Any) -> int:
    """Show a broker's clients, topics, peers and routing tables, and its ring and store.

    \b
    Examples:
      pubsub-udp status --watch
      pubsub-udp status --dot | dot -Tsvg > network.svg
    """
    if dot and (as_json or watch):
        raise click.UsageError("--dot goes with neither --json nor --watch")
    output = Output()
    console = open_console(output.is_terminal)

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
        elif dot:
            await print_data((draw_ring if "ring" in found else draw_network)(found).encode())
        else:
            console.print(render_status(found, {}), crop=False)

    return run(job, on_sigterm=lambda: exits.DONE if watch else exits.INTERRUPTED, verbose=False)


async def _fetch(client: Client) -> Status:
    """Return the broker's status, without the client that asks for it."""
    found = await client.status()
    others = (row for row in found["clients"] if row["name"] != client.name)
    found["clients"] = sorted(others, key=lambda row: row["name"])  # An earlier release does not sort them.
    found["routes"] = [row for row in found["routes"] if row["client"] != client.name]
    if "network" in found:
        found["network"]["clients"].pop(client.name, None)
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
                view, before, before_at = render_status(found, rates), published, now
            if console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view, crop=False)
            await trio.sleep(interval)
