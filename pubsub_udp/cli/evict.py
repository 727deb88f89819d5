"""`pubsub-udp evict`"""

from typing import Any

import click

from pubsub_udp.cli.options import client_options
from pubsub_udp.cli.running import run, say
from pubsub_udp.runtime.trio.connect import connect


@click.command(short_help="Remove a client from the broker.")
@click.argument("victim", metavar="CLIENT")
@client_options
def evict(victim: str, **options: Any) -> int:
    """Remove a client, with its subscriptions, advertisements and commands. It is told so, and stops.

    A classic client's name is its HOST:PORT.

    \b
    Example:
      pubsub-udp evict probe-7
    """

    async def job() -> None:
        async with connect(**options) as client:
            await client.evict(victim)
        say(f"evicted {victim}")

    return run(job)
