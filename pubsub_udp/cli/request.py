"""`pubsub-udp request`"""

import os
from typing import Any, BinaryIO

import click

from pubsub_udp.cli.options import client_options
from pubsub_udp.cli.running import run
from pubsub_udp.cli.stdio import print_data, read_whole, source_of
from pubsub_udp.matching.names import check_command
from pubsub_udp.runtime.trio.connect import connect


@click.command(short_help="Call a command, and print its reply.")
@click.argument("command", metavar="NAME")
@click.argument("body", required=False)
@click.option("-f", "--file", type=click.File("rb"), help="The file is the body; - is standard input.")
@client_options
def request(command: str, body: str | None, file: BinaryIO | None, **options: Any) -> int:
    """Have one server of a command run it, at most once, and print the reply.

    \b
    Example:
      pubsub-udp request shout hello
    """
    if file and body is not None:
        raise click.UsageError("Give either a BODY or -f.")
    check_command(command)

    async def job() -> None:
        payload = await read_whole(*source_of(file)) if file else os.fsencode(body or "")
        async with connect(**options) as client:
            reply = await client.request(command, payload)
        await print_data(reply)

    return run(job)
