"""`pubsub-udp evict`"""

from typing import Any

import click

from pubsub_udp.cli.options import client_options
from pubsub_udp.cli.running import run, say
from pubsub_udp.runtime.trio.connect import connect
from pubsub_udp.wire.control import PEER_PREFIX


@click.command(short_help="Remove a client from the broker.")
@click.argument("victim", metavar="CLIENT")
@click.option("--peer", "is_peer", is_flag=True, help="Give up the broker of that name, which is cut off.")
@client_options
def evict(victim: str, is_peer: bool, **options: Any) -> int:
    """Remove a client, with its subscriptions, advertisements and commands. It is told so, and stops.

    A classic client's name is its HOST:PORT. With --peer, every broker in reach deletes what waits for a
    broker that is gone for good, and their subscribers get a gap for what it may still have held.

    \b
    Example:
      pubsub-udp evict probe-7
      pubsub-udp evict --peer edge-3
    """

    async def job() -> None:
        async with connect(**options) as client:
            await client.evict(PEER_PREFIX + victim if is_peer else victim)
        say(f"gave up {victim}" if is_peer else f"evicted {victim}")

    return run(job)
