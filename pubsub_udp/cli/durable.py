"""`pubsub-udp durable`"""

import json
from typing import Any

import click

from pubsub_udp.cli.options import client_options
from pubsub_udp.cli.running import run, say
from pubsub_udp.cli.stdio import print_data
from pubsub_udp.runtime.trio.connect import connect
from pubsub_udp.text import printable


@click.group()
def durable() -> None:
    """List and delete durable subscriptions. `sub --durable NAME` makes one.

    \b
    Example:
      pubsub-udp durable list
    """


@durable.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print each as a line of JSON.")
@client_options
def list_durable(as_json: bool, **options: Any) -> int:
    """Print the durable subscriptions, one on each line.

    \b
    Example:
      pubsub-udp durable list --json
    """

    async def job() -> None:
        async with connect(**options) as client:
            rows = await client.durables()
        await print_data("".join(f"{json.dumps(row) if as_json else _line(row)}\n" for row in rows).encode())

    return run(job)


@durable.command()
@click.argument("durable_name", metavar="NAME")
@client_options
def delete(durable_name: str, **options: Any) -> int:
    """Delete a durable subscription, and what is kept only for it.

    \b
    Example:
      pubsub-udp durable delete archive
    """

    async def job() -> None:
        async with connect(**options) as client:
            await client.delete_durable(durable_name)
        say(f"deleted {durable_name}")

    return run(job)


def _line(row: dict[str, Any]) -> str:
    terms = ", ".join(row["patterns"]) + (f" where {row['filter']}" if row["filter"] else "")
    use = f"in use by {row['client']}" if row["client"] else f"idle for {row['idle_s']:,.0f} s"
    return "\t".join(map(printable, (row["name"], terms, f"{row['unread']:,} unread", use)))
