"""`pubsub-udp trace`"""

import json
from datetime import datetime
from functools import partial
from typing import Any

import click

from pubsub_udp.cli.decisions import describe
from pubsub_udp.cli.options import client_options, count_option, wait_option
from pubsub_udp.cli.printer import Printer
from pubsub_udp.cli.running import run, say
from pubsub_udp.cli.stdio import Output
from pubsub_udp.client.message import Message
from pubsub_udp.runtime.trio.connect import connect
from pubsub_udp.text import printable
from pubsub_udp.wire.control import TRACE_TOPIC


@click.command(short_help="Print routing decisions as they are made.")
@count_option
@wait_option
@click.option("--json", "as_json", is_flag=True, help="Print each decision as a line of JSON.")
@client_options
def trace(count: int | None, wait: float | None, as_json: bool, **options: Any) -> int:
    """Print a broker's routing decisions as it makes them: stored, forwarded, covered, delivered, dropped.

    It never holds the broker back. Exit status 3 means that decisions were missed, or may have been.

    \b
    Example:
      pubsub-udp trace -b 127.0.0.1:50004
    """
    if options["classic"]:
        raise click.UsageError("the classic dialect has no trace; leave out --classic")
    output = Output()
    printer = Printer(
        output, partial(_as_json, ascii_only=output.is_terminal) if as_json else _as_line, count
    )

    async def job() -> int:
        async with connect(**options) as client:
            subscription = await client.subscribe(TRACE_TOPIC, overflow="drop", on_gap=printer.on_gap)
            say("tracing the broker's routing decisions")
            await printer.print_all(subscription, wait)
        printer.check_count(wait, "decisions")
        return printer.exit_status()

    return run(job, on_sigterm=printer.status_when_stopped)


def _as_line(message: Message) -> bytes:
    event = json.loads(message.payload)
    time = datetime.fromtimestamp(message.time).time().isoformat("milliseconds")
    return f"{time} {printable(event['broker'])} {describe(event)}\n".encode()


def _as_json(message: Message, ascii_only: bool) -> bytes:
    event = {"time": round(message.time, 6), **json.loads(message.payload)}
    return json.dumps(event, ensure_ascii=ascii_only).encode(errors="backslashreplace") + b"\n"
