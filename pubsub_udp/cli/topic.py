"""`pubsub-udp topic`"""

from contextlib import suppress
from typing import Any

import click

from pubsub_udp.cli.options import client_options
from pubsub_udp.cli.running import run, say
from pubsub_udp.cli.stdio import Output
from pubsub_udp.cli.text import printable
from pubsub_udp.runtime.connect import connect


@click.group()
def topic() -> None:
    """Create, drop and list topics.

    \b
    Example:
      pubsub-udp topic create weather
    """


@topic.command()
@click.argument("topic_name", metavar="NAME")
@client_options
def create(topic_name: str, **options: Any) -> int:
    """Create a topic. It is no error if it exists.

    \b
    Example:
      pubsub-udp topic create weather
    """

    async def job() -> None:
        async with connect(**options) as client:
            created = await client.create_topic(topic_name)
        say(f"created {topic_name}" if created else f"{topic_name} already exists")

    return run(job)


@topic.command()
@click.argument("topic_name", metavar="NAME")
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
        with suppress(BrokenPipeError):
            await Output().write("".join(f"{printable(name)}\n" for name in names).encode())

    return run(job)
