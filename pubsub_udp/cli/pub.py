"""`pubsub-udp pub`"""

import json
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any, BinaryIO, Final

import click
import trio

from pubsub_udp.cli.options import POSITIVE, client_options
from pubsub_udp.cli.running import run
from pubsub_udp.cli.stdio import read_lines, read_whole
from pubsub_udp.errors import InvalidArgument, MessageTooLarge, PubSubError
from pubsub_udp.matching.names import check_classic_topic, check_topic
from pubsub_udp.runtime.client import Client
from pubsub_udp.runtime.connect import connect
from pubsub_udp.wire.attributes import Attributes, encode_attributes, is_value

STDIN: Final = 0
MAX_CATCH_UP: Final = 0.1  # seconds of messages that may leave in a rush after a pause in the input
_NEGATIVE_NUMBER: Final = re.compile(r"-\.?\d[\d.eE+-]*")


class _BadInput(PubSubError):
    """A message that cannot be sent. The command was right, so it is a failure and not wrong usage."""


class _TakesNegativeNumbers(click.Command):
    """Readings such as -3.5 are messages, not options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        takes_value = {
            name for each in self.params if not getattr(each, "is_flag", True) for name in each.opts
        }
        for position, word in enumerate(args if "--" not in args else ()):
            if position and _NEGATIVE_NUMBER.fullmatch(word) and args[position - 1] not in takes_value:
                return super().parse_args(ctx, [*args[:position], *args[position + 1 :], "--", word])
        return super().parse_args(ctx, args)


def _parse_attributes(context: click.Context, option: click.Parameter, pairs: Sequence[str]) -> Attributes:
    attributes: Attributes = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.")
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = text
        attributes[key] = value if is_value(value) and not isinstance(value, str) else text
    encode_attributes(attributes)
    return attributes


@click.command(cls=_TakesNegativeNumbers)
@click.argument("topic")
@click.argument("message", required=False)
@click.option("-l", "--lines", is_flag=True, help="A message for each line of standard input, or of -f.")
@click.option("-f", "--file", type=click.File("rb"), help="The file is the message; - is standard input.")
@click.option(
    "-a",
    "--attribute",
    "attributes",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_parse_attributes,
    help="A JSON number or boolean, else a string. Repeatable.",
)
@click.option("--repeat", metavar="N", type=click.IntRange(1), default=1, help="Send each message N times.")
@click.option("--rate", metavar="HZ", type=POSITIVE, help="At most this many messages a second.")
@client_options
def pub(
    topic: str,
    message: str | None,
    lines: bool,
    file: BinaryIO | None,
    attributes: Attributes,
    repeat: int,
    rate: float | None,
    **options: Any,
) -> int:
    """Publish messages. Exit status 0 means that the broker confirmed them all.

    \b
    Examples:
      pubsub-udp pub sensors/a/temp 21.5 -a unit=celsius
      tail -f app.log | pubsub-udp pub logs -l
    """
    if (message is None) != (lines or file is not None):
        raise click.UsageError("Give either a MESSAGE, or -l or -f.")
    (check_classic_topic if options["classic"] else check_topic)(topic)
    descriptor, title = (file.fileno(), repr(file.name)) if file else (STDIN, "")
    title = "standard input" if descriptor == STDIN else title

    async def job() -> None:
        if lines:
            groups = read_lines(descriptor, title)
        else:
            groups = _just(await read_whole(descriptor, title) if message is None else os.fsencode(message))
        async with connect(**options) as client, aclosing(groups):
            try:
                await _publish_all(client, topic, groups, attributes, repeat, rate)
            except (_BadInput, MessageTooLarge):
                await client.flush()  # the messages before the bad one are not lost with it
                raise

    return run(job)


async def _just(payload: bytes) -> AsyncGenerator[list[bytes], None]:
    yield [payload]


async def _publish_all(
    client: Client,
    topic: str,
    groups: AsyncIterator[list[bytes]],
    attributes: Attributes,
    repeat: int,
    rate: float | None,
) -> None:
    due = trio.current_time()
    number = 0
    async for payloads in groups:
        for payload in payloads:
            number += 1
            for _ in range(repeat):
                if rate:
                    due = max(due, trio.current_time() - MAX_CATCH_UP)
                    if due > trio.current_time():
                        await trio.sleep_until(due)
                    due += 1 / rate
                try:
                    await client.publish(topic, payload, attributes=attributes)
                except InvalidArgument as error:
                    raise _BadInput(f"line {number:,}: {error}" if number > 1 else str(error)) from None
