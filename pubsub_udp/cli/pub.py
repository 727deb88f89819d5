"""`pubsub-udp pub`"""

import json
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any, BinaryIO, Final, NamedTuple

import click
import trio

from pubsub_udp.cli.options import POSITIVE, client_options, complete_topic
from pubsub_udp.cli.running import run, say
from pubsub_udp.cli.stdio import read_lines, read_whole, source_of
from pubsub_udp.errors import InvalidArgument, PubSubError
from pubsub_udp.matching.filter_syntax import parse_filter
from pubsub_udp.matching.names import check_classic_topic, check_topic
from pubsub_udp.runtime.trio.client import Client
from pubsub_udp.runtime.trio.connect import connect
from pubsub_udp.runtime.trio.lifetime import in_background
from pubsub_udp.text import counted
from pubsub_udp.wire.attributes import Attributes, encode_attributes, is_value

MAX_CATCH_UP: Final = 0.1  # seconds of messages that may leave in a rush after a pause in the input
_NEGATIVE_NUMBER: Final = re.compile(r"-\.?\d[\d.eE+-]*")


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
@click.argument("topic", shell_complete=complete_topic)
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
@click.option(
    "--json", "is_json", is_flag=True, help="Messages are JSON objects, whose fields are attributes."
)
@click.option(
    "--advertise", metavar="FILTER", help="Declare what will be published, and fail on anything else."
)
@click.option("--strength", metavar="N", type=int, help="Only the strongest live publisher is delivered.")
@click.option("--to", metavar="CLIENT", help="Deliver only to the subscriber of this name.")
@click.option("--ttl", metavar="SECONDS", type=POSITIVE, help="Do not deliver a message that is older.")
@click.option(
    "--retain", is_flag=True, help="Keep it as the topic's last value. An empty message clears that."
)
@click.option("--repeat", metavar="N", type=click.IntRange(1), default=1, help="Send each message N times.")
@click.option("--rate", metavar="HZ", type=POSITIVE, help="At most this many messages a second.")
@click.option(
    "--spool",
    metavar="DIR",
    type=click.Path(),
    help="Keep messages in this folder until a broker confirms them.",
)
@click.option("--spool-size", metavar="SIZE", help="The spool's limit, such as 20M.  [default: 100M]")
@click.option(
    "--spool-overflow",
    type=click.Choice(["drop", "wait", "refuse"]),
    help="When the spool is full: drop the oldest messages, wait for room, or fail.  [default: drop]",
)
@click.option(
    "--spool-sync", is_flag=True, help="Sync each message to the disk, so that a power cut costs none."
)
@client_options
def pub(
    topic: str,
    message: str | None,
    lines: bool,
    file: BinaryIO | None,
    advertise: str | None,
    strength: int | None,
    **options: Any,
) -> int:
    """Publish messages. Exit status 0 means that the broker confirmed them all, or that they are spooled.

    \b
    Examples:
      pubsub-udp pub sensors/a/temp 21.5 -a unit=celsius
      pubsub-udp pub stock --json '{"s": "AAPL", "p": 120}'
      tail -f app.log | pubsub-udp pub logs -l
      pubsub-udp pub sensors/a/temp 21.5 --spool /var/lib/probe
    """
    if (message is None) != (lines or file is not None):
        raise click.UsageError("Give either a MESSAGE, or -l or -f.")
    (check_classic_topic if options["classic"] else check_topic)(topic)
    parse_filter(advertise)
    is_spooled = options["spool"] is not None
    if is_spooled and (advertise is not None or strength is not None):
        raise click.UsageError("--advertise and --strength need a broker at once, so they exclude --spool.")
    if options["retain"] and options["to"] is not None:
        raise click.UsageError("A retained message is for every subscriber, so --retain excludes --to.")
    plan = _Plan(topic, lines, **{name: options.pop(name) for name in _Plan._fields[2:]})

    tally = _Tally()

    async def job() -> None:
        try:
            await publish()
        except PubSubError:
            if is_spooled:
                say(f"the spool took {counted(tally.published, 'message')} before this error:")
            raise

    async def publish() -> None:
        if lines:
            groups = read_lines(*source_of(file))
        else:
            groups = _just(await read_whole(*source_of(file)) if message is None else os.fsencode(message))
        async with connect(**options) as client, aclosing(groups):
            if advertise is not None or strength is not None:
                await client.advertise(topic, advertise, strength)
            try:
                async with in_background(client.wait_stopped):
                    await _publish_all(client, groups, plan, tally)
            except PubSubError:
                if not is_spooled:
                    await client.flush()  # The messages before a bad one are not lost with it.
                raise
        if is_spooled:
            say(f"{counted(client.spooled, 'message')} waiting in the spool {options['spool']}")

    return run(job)


class _Plan(NamedTuple):
    topic: str
    by_line: bool
    attributes: Attributes
    is_json: bool
    to: str | None
    ttl: float | None
    repeat: int
    rate: float | None
    retain: bool


class _Tally:
    published = 0


async def _just(payload: bytes) -> AsyncGenerator[list[bytes], None]:
    yield [payload]


async def _publish_all(
    client: Client, groups: AsyncIterator[list[bytes]], plan: _Plan, tally: _Tally
) -> None:
    topic, by_line, attributes, is_json, to, ttl, repeat, rate, retain = plan
    due = trio.current_time()
    number = 0
    async for payloads in groups:
        for payload in payloads:
            number += 1
            if is_json and by_line and not payload.strip():
                continue
            try:
                if is_json:
                    payload, fields = _read_json(payload)
                    attributes = fields | plan.attributes
                for _ in range(repeat):
                    if rate:
                        due = await _wait_for_turn(due) + 1 / rate
                    await client.publish(topic, payload, attributes=attributes, ttl=ttl, to=to, retain=retain)
                    tally.published += 1
            except InvalidArgument as error:
                # The command was right, so this is a failure and not wrong usage.
                raise PubSubError(f"line {number:,}: {error}" if by_line else str(error)) from None


async def _wait_for_turn(due: float) -> float:
    if due > trio.current_time():
        await trio.sleep_until(due)
    return max(due, trio.current_time() - MAX_CATCH_UP)


def _read_json(payload: bytes) -> tuple[bytes, Attributes]:
    """Return the message as UTF-8, and those of its fields that can be attributes."""
    try:
        text = payload.decode(json.detect_encoding(payload))
        parsed = json.loads(text)
    except json.JSONDecodeError as error:
        location = f"column {error.colno}" + (f" of its line {error.lineno}" if error.lineno > 1 else "")
        raise InvalidArgument(f"the message is not JSON: {error.msg} ({location})") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"the message is not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InvalidArgument('--json needs an object, such as {"p": 1}, and the message is not one')
    return text.encode(), {key: value for key, value in parsed.items() if is_value(value)}
