"""`pubsub-udp topic`"""

from typing import Any

import click

from pubsub_udp.cli.options import HISTORY, client_options, complete_topic
from pubsub_udp.cli.running import run, say
from pubsub_udp.cli.stdio import print_data
from pubsub_udp.runtime.trio.connect import connect
from pubsub_udp.text import printable


@click.group()
def topic() -> None:
    """Create, drop and list topics.

    \b
    Example:
      pubsub-udp topic create weather
    """


@topic.command()
@click.argument("topic_name", metavar="NAME")
@click.option(
    "--history", metavar="N", type=HISTORY, help="Keep the last N messages.  [default: the broker's]"
)
@client_options
def create(topic_name: str, history: int | None, **options: Any) -> int:
    """Create a topic. If it exists, only --history is applied.

    \b
    Example:
      pubsub-udp topic create weather --history 1
    """

    async def job() -> None:
        async with connect(**options) as client:
            created = await client.create_topic(topic_name, history)
        say(f"created {topic_name}" if created else f"{topic_name} already exists")

    return run(job)


@topic.command()
@click.argument("topic_name", metavar="NAME", shell_complete=complete_topic)
@client_options
def drop(topic_name: str, **options: Any) -> int:
    """Remove a topic, and tell its subscribers.

    \b
    Example:
      pubsub-udp topic drop weather
    """

    async def job() -> None:
        async with connect(**options) as client:
            await client.drop_topic(topic_name)
        say(f"dropped {topic_name}")

    return run(job)


@topic.command("list")
@client_options
def list_topics(**options: Any) -> int:
    """Print the topics, one on each line.

    \b
    Example:
      pubsub-udp topic list -b 127.0.0.1:50003
    """

    async def job() -> None:
        async with connect(**options) as client:
            names = await client.topics()
        await print_data("".join(f"{printable(name)}\n" for name in names).encode())

    return run(job)
