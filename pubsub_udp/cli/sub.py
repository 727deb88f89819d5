"""`pubsub-udp sub`"""

import base64
import json
from datetime import datetime, timedelta
from typing import Any

import click

from pubsub_udp.arguments import parse_duration
from pubsub_udp.cli.options import (
    HISTORY,
    Number,
    client_options,
    complete_topic,
    count_option,
    overflow_option,
    wait_option,
)
from pubsub_udp.cli.printer import Printer, Render
from pubsub_udp.cli.running import run, say
from pubsub_udp.cli.stdio import Output, for_terminal
from pubsub_udp.client.message import Gap, Message
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.filter_syntax import parse_filter
from pubsub_udp.matching.names import check_classic_topic, check_pattern
from pubsub_udp.runtime.trio.connect import connect


def _read_since(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> datetime | timedelta | None:
    if text is None:
        return None
    try:
        return datetime.fromisoformat(text) if "-" in text else timedelta(seconds=parse_duration(text))
    except (InvalidArgument, ValueError, OverflowError):
        raise click.BadParameter(
            f"{text!r} is neither a length of time, such as 24h, nor a date, such as 2030-01-31T08:00."
        ) from None


@click.command()
@click.argument("patterns", metavar="PATTERN...", nargs=-1, required=True, shell_complete=complete_topic)
@click.option(
    "--where", metavar="FILTER", help='Only messages whose attributes match: s = "AAPL" and p > 100'
)
@click.option(
    "--history", metavar="N", type=HISTORY, default=0, help="Begin with each topic's last N messages."
)
@click.option(
    "--durable",
    metavar="NAME",
    help="Go on where the last run with this name stopped. Needs a store or a ring.",
)
@click.option(
    "--expiry",
    metavar="SECONDS",
    type=Number(0),
    help="The broker forgets the durable subscription after so long unused.",
)
@click.option(
    "--since",
    metavar="TIME",
    callback=_read_since,
    help="Begin with what the broker has kept from then: 24h, or 2030-01-31T08:00.",
)
@click.option("--retained", is_flag=True, help="Begin with each topic's retained message.")
@click.option("--group", metavar="NAME", help="Share the messages with the other members of this group.")
@click.option(
    "--order", type=click.Choice(["topic"]), help="Give each topic to one member of the group at a time."
)
@count_option
@wait_option
@click.option("-v", "--verbose", is_flag=True, help="Print the topic before each message.")
@click.option("-N", "--no-newline", is_flag=True, help="Print no newline after a message.")
@click.option("--json", "as_json", is_flag=True, help="Print each message as a line of JSON.")
@overflow_option
@client_options
def sub(
    patterns: tuple[str, ...],
    where: str | None,
    history: int,
    durable: str | None,
    expiry: float | None,
    since: datetime | timedelta | None,
    retained: bool,
    group: str | None,
    order: str | None,
    count: int | None,
    wait: float | None,
    verbose: bool,
    no_newline: bool,
    as_json: bool,
    overflow: str,
    **options: Any,
) -> int:
    """Print the messages of topics. In a pattern, + is one level and # is all the rest.

    Exit status 3 means that messages were missed, or may have been.

    \b
    Examples:
      pubsub-udp sub 'sensors/+/temp' -v
      pubsub-udp sub '#' --where 'celsius > 20' --history 1
      pubsub-udp sub 'orders/#' --durable archive >> orders.txt
      pubsub-udp sub 'orders/#' --since 24h
      pubsub-udp sub jobs --group workers
      pubsub-udp sub firmware -C 1 -N > firmware.bin
    """
    for pattern in patterns:
        (check_classic_topic if options["classic"] else check_pattern)(pattern)
    parse_filter(where)
    output = Output()
    render = _json_renderer(output) if as_json else _plain_renderer(output, verbose, no_newline)
    printer = Printer(output, render, count)

    explained: set[str] = set()

    def on_gap(gap: Gap) -> None:
        printer.on_gap(gap)
        if since is not None and gap.reason == "retention" and gap.reason not in explained:
            explained.add(gap.reason)
            say("a broker has all past messages only for as long as its --keep says")

    async def job() -> int:
        async with connect(**options) as client:
            subscription = await client.subscribe(
                patterns,
                where=where,
                history=history,
                durable=durable,
                expiry=expiry,
                overflow=overflow,
                since=since,
                retained=retained,
                group=group,
                order=order,
                on_gap=on_gap,
            )
            for pattern in patterns:
                say(f"subscribed to {pattern}")
            await printer.print_all(subscription, wait)
        printer.check_count(wait, "messages")
        return printer.exit_status()

    return run(job, on_sigterm=printer.status_when_stopped)


def _plain_renderer(output: Output, with_topic: bool, no_newline: bool) -> Render:
    end = b"" if no_newline else b"\n"

    def render(message: Message) -> bytes:
        line = b"%b %b" % (message.topic.encode(), message.payload) if with_topic else message.payload
        return (for_terminal(line) if output.is_terminal else line) + end

    return render


def _json_renderer(output: Output) -> Render:
    def render(message: Message) -> bytes:
        try:
            payload = {"payload": message.payload.decode()}
        except UnicodeDecodeError:
            payload = {"payload_base64": base64.b64encode(message.payload).decode()}
        fields = {
            "topic": message.topic,
            **payload,
            "attributes": message.attributes,
            "publisher": message.publisher,
            "index": message.index,
            "time": round(message.time, 6),
            "missed": message.missed,
            "id": message.id,
            "time_uncertain": message.time_uncertain,
            "deliveries": message.deliveries,
            "retained": message.retained,
        }
        # A lone surrogate in an attribute comes out as its JSON escape.
        return json.dumps(fields, ensure_ascii=output.is_terminal).encode(errors="backslashreplace") + b"\n"

    return render
